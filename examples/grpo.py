"""TRL's GRPO with LoRA and router replay. The reward is for a format: the answer to a sum is a number and no more.

torchrun --nproc_per_node 2 examples/grpo.py [MODEL] [--max_steps 8 ...]
"""

from typing import Any

import fire
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from moe_parallel.integrations import MoEGRPOTrainer


def share_of_digits(completions: list[list[dict[str, str]]], **columns: Any) -> list[float]:
    answers = [turns[-1]["content"] for turns in completions]
    return [sum(map(str.isdecimal, answer)) / max(len(answer), 1) for answer in answers]


def main(model: str = "ibm-granite/granite-3.1-1b-a400m-instruct", **changes: Any) -> None:
    settings = {
        "output_dir": "runs/grpo",
        "model_init_kwargs": {"dtype": "bfloat16"},
        "learning_rate": 1.5e-4,
        "per_device_train_batch_size": 8,
        "num_generations": 8,
        "max_completion_length": 12,
        "max_steps": 8,
        "logging_steps": 1,
        "use_cpu": not torch.accelerator.is_available(),
    }
    system = {"role": "system", "content": "You are a calculator."}
    prompts = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a in range(12) for b in range(12)]
    trainer = MoEGRPOTrainer(
        model,
        share_of_digits,
        GRPOConfig(**settings | changes),
        train_dataset=Dataset.from_list([{"prompt": prompt} for prompt in prompts]),
        peft_config=LoraConfig(
            r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "experts"], task_type="CAUSAL_LM"
        ),
        replay_routing=True,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    fire.Fire(main)
