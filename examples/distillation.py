"""TRL's on-policy distillation with LoRA, from a teacher of which each rank holds a share.

    torchrun --nproc_per_node 2 examples/distillation.py [STUDENT] [TEACHER] [--max_steps 12 ...]

The two must have the same vocabulary.
"""

from typing import Any

import fire
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DistillationConfig

from moe_parallel.integrations import MoEDistillationTrainer


def main(
    student: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    teacher: str = "ibm-granite/granite-3.1-3b-a800m-instruct",
    **changes: Any,
) -> None:
    settings = {
        "output_dir": "runs/distillation",
        "model_init_kwargs": {"dtype": "bfloat16"},
        "teacher_model_init_kwargs": {"dtype": "bfloat16"},
        "learning_rate": 1e-4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 16,
        "max_steps": 12,
        "logging_steps": 1,
        "use_cpu": not torch.accelerator.is_available(),
    }
    questions = [f"What is {a} times {b}?" for a in range(12) for b in range(12)]
    trainer = MoEDistillationTrainer(
        student,
        teacher,
        DistillationConfig(**settings | changes),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions]),
        peft_config=LoraConfig(
            r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "experts"], task_type="CAUSAL_LM"
        ),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    fire.Fire(main)
