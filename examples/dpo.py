"""TRL's DPO on all weights, with a sharded reference. It learns to prefer the short answer to a sum.

torchrun --nproc_per_node 2 examples/dpo.py [MODEL] [--max_steps 20 ...]
"""

from typing import Any

import fire
import torch
from datasets import Dataset
from trl import DPOConfig

from moe_parallel.integrations import MoEDPOTrainer


def pair(a: int, b: int) -> dict[str, Any]:
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "chosen": [{"role": "assistant", "content": f"{a + b}"}],
        "rejected": [{"role": "assistant", "content": f"If you add {a} and {b}, you get {a + b}."}],
    }


def main(model: str = "ibm-granite/granite-3.1-1b-a400m-instruct", **changes: Any) -> None:
    settings = {
        "output_dir": "runs/dpo",
        "model_init_kwargs": {"dtype": "bfloat16"},
        "per_device_train_batch_size": 2,
        "max_steps": 20,
        "logging_steps": 1,
        "use_cpu": not torch.accelerator.is_available(),
    }
    pairs = Dataset.from_list([pair(a, b) for a in range(12) for b in range(12)])
    trainer = MoEDPOTrainer(model, args=DPOConfig(**settings | changes), train_dataset=pairs)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    fire.Fire(main)
