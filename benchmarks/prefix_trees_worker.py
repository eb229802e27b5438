"""TRL's SFT, or our GRPO on fixed completions, on the paths that prefix_trees.py has written. It starts this."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, SFTConfig, SFTTrainer

from moe_parallel.config import DtypePolicy
from moe_parallel.integrations import MoEGRPOTrainer

DEVICE = torch.accelerator.current_accelerator() or torch.device("cpu")
ATTENTION, EXPERTS = ["q_proj", "k_proj", "v_proj", "o_proj"], ["experts.gate_up_proj", "experts.down_proj"]
LORA = LoraConfig(r=16, lora_alpha=16, target_modules=ATTENTION, target_parameters=EXPERTS)
COMMON: dict[str, Any] = {
    "optim": "adamw_torch_fused",
    "bf16": False,
    "use_cpu": DEVICE.type == "cpu",
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


class PrintSteps(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **others: Any) -> None:
        if "loss" in logs:
            print(json.dumps({"step": state.global_step, "loss": logs["loss"]}), flush=True)


def stock_sft(folder: Path, paths: list[dict[str, Any]], job: dict[str, Any]) -> Any:
    """Return TRL's trainer. Neighbouring paths have similar lengths, so in their order a batch has little padding."""
    experts, batch_size = job["setting"]
    config = SFTConfig(
        str(folder / "out"),
        model_init_kwargs={"dtype": DtypePolicy().resolve(torch.bfloat16, DEVICE), "experts_implementation": experts},
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=len(paths) // job["steps"] // batch_size,
        max_steps=job["steps"],
        max_length=None,
        train_sampling_strategy="sequential",
        router_aux_loss_coef=0.0,
        **COMMON,
    )
    return SFTTrainer(str(folder / "model"), config, train_dataset=Dataset.from_list(paths), peft_config=LORA)


def our_grpo(folder: Path, paths: list[dict[str, Any]], job: dict[str, Any]) -> Any:
    """Return our trainer with a rollout that takes no time, so that a step is the update alone."""
    size, coming = len(paths) // job["steps"], iter(paths)

    def roll_out(prompts: list[str], trainer: Any) -> dict[str, Any]:
        group = [(path["input_ids"], path["labels"].count(-100)) for path in (next(coming) for _ in prompts)]
        return {
            "prompt_ids": [ids[:start] for ids, start in group],
            "completion_ids": [ids[start:] for ids, start in group],
            "logprobs": None,
        }

    def reward(completions: list[str], **others: Any) -> list[float]:
        return [float(len(completion)) for completion in completions]

    config = GRPOConfig(
        str(folder / "out"),
        model_init_kwargs={"dtype": torch.bfloat16},
        per_device_train_batch_size=size,
        num_generations=size,
        max_steps=job["steps"],
        **COMMON,
    )
    prompts = Dataset.from_dict({"prompt": ["Go."] * job["steps"]})
    parts = {"peft_config": LORA, "rollout_func": roll_out, "share_prefixes": job["shares"]}
    return MoEGRPOTrainer(str(folder / "model"), reward, config, train_dataset=prompts, **parts)


if __name__ == "__main__":
    scratch, wanted = Path(sys.argv[1]), json.loads(sys.argv[2])
    make = stock_sft if wanted["job"] == "sft" else our_grpo
    made = make(scratch, json.loads((scratch / "paths.json").read_text()), wanted)
    made.add_callback(PrintSteps())
    made.train()
    os._exit(0)
