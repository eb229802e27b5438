"""TRL's SFTTrainer with LoRA. A dense model runs under FSDP2 alone, and one with experts has those adapted too.

torchrun --nproc_per_node 2 examples/sft_lora.py [MODEL] [--max_steps 20 ...]
"""

from typing import Any

import fire
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from moe_parallel.integrations import MoESFTTrainer


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", **changes: Any) -> None:
    pairs = [(a, b) for a in range(12) for b in range(12)]
    rows = Dataset.from_list(
        [{"prompt": f"{a} times {b}:", "completion": f" the product is {a * b}."} for a, b in pairs]
    )
    settings = {
        "output_dir": "runs/sft_lora",
        "model_init_kwargs": {"dtype": "bfloat16"},
        "learning_rate": 5e-4,
        "logging_steps": 1,
        "use_cpu": not torch.accelerator.is_available(),
    }
    adapters = LoraConfig(
        r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "experts"], task_type="CAUSAL_LM"
    )
    trainer = MoESFTTrainer(model, args=SFTConfig(**settings | changes), train_dataset=rows, peft_config=adapters)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    fire.Fire(main)
