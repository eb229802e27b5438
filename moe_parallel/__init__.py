"""Fine-tune Hugging Face mixture-of-experts models with expert parallelism and FSDP2.

Names are imported on first use, so that the command line can answer before torch has loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_parallel.adapters.prepare import prepare_peft
    from moe_parallel.checkpoint.export import save_pretrained
    from moe_parallel.checkpoint.state import load_checkpoint, save_checkpoint
    from moe_parallel.layout import Layout
    from moe_parallel.messages import MoeParallelWarning, UsageError
    from moe_parallel.parallel.grad_norm import clip_grad_norm_
    from moe_parallel.shard import get_moe_kwargs, load_model, parallelize, shard_moe
    from moe_parallel.train.loss import causal_lm_loss

_HOMES = {
    "Layout": "layout",
    "MoeParallelWarning": "messages",
    "UsageError": "messages",
    "causal_lm_loss": "train.loss",
    "clip_grad_norm_": "parallel.grad_norm",
    "get_moe_kwargs": "shard",
    "load_checkpoint": "checkpoint.state",
    "load_model": "shard",
    "parallelize": "shard",
    "prepare_peft": "adapters.prepare",
    "save_checkpoint": "checkpoint.state",
    "save_pretrained": "checkpoint.export",
    "shard_moe": "shard",
}

__all__ = [
    "Layout",
    "MoeParallelWarning",
    "UsageError",
    "causal_lm_loss",
    "clip_grad_norm_",
    "get_moe_kwargs",
    "load_checkpoint",
    "load_model",
    "parallelize",
    "prepare_peft",
    "save_checkpoint",
    "save_pretrained",
    "shard_moe",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
