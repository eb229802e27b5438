"""Expert parallelism inside transformers' Trainer, TRL's trainers and accelerate."""

from typing import Any

from moe_parallel.integrations.accelerator import prepare_model
from moe_parallel.integrations.trainer import MoETrainer, MoETrainerMixin

__all__ = ["MoETrainer", "MoETrainerMixin", "prepare_model"]  # and MoESFTTrainer, which needs TRL


def __getattr__(name: str) -> Any:
    if name != "MoESFTTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from moe_parallel.integrations.sft import MoESFTTrainer

    return MoESFTTrainer
