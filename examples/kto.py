"""TRL's KTO with LoRA, on answers that are each marked good or bad. The reference is the model with its adapters off.

torchrun --nproc_per_node 2 examples/kto.py [MODEL] [--max_steps 20 ...]
"""

from typing import Any

import fire
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import KTOConfig

from moe_parallel.integrations import MoEKTOTrainer


def example(a: int, b: int, is_good: bool) -> dict[str, Any]:
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion": [{"role": "assistant", "content": f"It is {a + b}." if is_good else "Work that out yourself!"}],
        "label": is_good,
    }


def main(model: str = "ibm-granite/granite-3.1-1b-a400m-instruct", **changes: Any) -> None:
    settings = {
        "output_dir": "runs/kto",
        "model_init_kwargs": {"dtype": "bfloat16"},
        "learning_rate": 1e-4,
        "per_device_train_batch_size": 4,
        "max_steps": 20,
        "logging_steps": 1,
        "use_cpu": not torch.accelerator.is_available(),
    }
    examples = Dataset.from_list([example(a, b, b % 2 == 0) for a in range(14) for b in range(14)])
    adapters = LoraConfig(
        r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "experts"], task_type="CAUSAL_LM"
    )
    trainer = MoEKTOTrainer(model, args=KTOConfig(**settings | changes), train_dataset=examples, peft_config=adapters)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    fire.Fire(main)
