"""Expert parallelism inside transformers' Trainer, TRL's trainers and accelerate."""

import importlib
import importlib.metadata
import importlib.util
from typing import Any

from packaging.version import Version

from moe_parallel.integrations.accelerator import prepare_model
from moe_parallel.integrations.trainer import MoETrainer, MoETrainerMixin

__all__ = ["MoETrainer", "MoETrainerMixin", "prepare_model"]  # and those below, which need TRL

_OLDEST_TRL = "1.21"
_ON_TRL = {
    "MoESFTTrainer": "sft",
    "MoEDPOTrainer": "preference",
    "MoEKTOTrainer": "preference",
    "MoEGRPOTrainer": "grpo",
    "MoEDistillationTrainer": "distillation",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_TRL:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("trl") is None:
        raise ImportError(f"{name} needs TRL. Run pip install trl.")
    if name != "MoESFTTrainer" and Version(found := importlib.metadata.version("trl")) < Version(_OLDEST_TRL):
        raise ImportError(
            f"{name} needs TRL {_OLDEST_TRL} or later, and the installed version is {found}. Run pip install -U trl."
        )
    return getattr(importlib.import_module(f"{__name__}.{_ON_TRL[name]}"), name)
