"""TRL's SFTTrainer with expert parallelism: ShareGPT examples, wrapped packing and compiled layers.

    torchrun --nproc_per_node 2 examples/sft_sharegpt.py [MODEL] [SHAREGPT.json] [--max_steps 20 ...]

Only the import and the `layout` differ from a plain TRL script.
"""

from typing import Any

import fire
import torch
from datasets import Dataset, load_dataset
from trl import SFTConfig

from moe_parallel import Layout
from moe_parallel.integrations import MoESFTTrainer


def sums() -> Dataset:
    turns = [[("human", f"What is {a} + {b}?"), ("gpt", f"It is {a + b}.")] for a in range(20) for b in range(20)]
    return Dataset.from_list([{"conversations": [{"from": who, "value": text} for who, text in row]} for row in turns])


def main(model: str = "ibm-granite/granite-3.1-1b-a400m-instruct", data: str | None = None, **changes: Any) -> None:
    settings = {
        "output_dir": "runs/sft_sharegpt",
        "model_init_kwargs": {"dtype": "bfloat16"},
        "packing": True,
        "packing_strategy": "wrapped",
        "max_length": 256,
        "torch_compile": True,
        "per_device_train_batch_size": 1,
        "logging_steps": 1,
        "use_cpu": not torch.accelerator.is_available(),
    }
    rows = load_dataset("json", data_files=data, split="train") if data else sums()
    trainer = MoESFTTrainer(model, args=SFTConfig(**settings | changes), train_dataset=rows, layout=Layout())
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    fire.Fire(main)
