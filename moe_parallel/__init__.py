"""Fine-tune Hugging Face mixture-of-experts models with expert parallelism and FSDP2.

Names are imported on first use, so that the command line can answer before torch has loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_parallel.adapters import prepare_peft
    from moe_parallel.api import get_moe_kwargs, load_model, parallelize, shard_moe
    from moe_parallel.checkpoint.state import load_checkpoint, save_checkpoint
    from moe_parallel.distributed.layout import Layout
    from moe_parallel.errors import MoeParallelWarning, UsageError
    from moe_parallel.export.save import save_pretrained
    from moe_parallel.export.stream import iter_hf_weights
    from moe_parallel.loss.causal_lm import causal_lm_loss
    from moe_parallel.loss.logprobs import token_logprobs
    from moe_parallel.optim.adamw import AdamW
    from moe_parallel.optim.adamw_8bit import AdamW8bit
    from moe_parallel.optim.grad_norm import clip_grad_norm_
    from moe_parallel.parallel.fsdp import no_sync
    from moe_parallel.routing.record import record_routing
    from moe_parallel.routing.replay import replay_routing

__version__ = "0.3.0"

_HOMES = {
    "AdamW": "optim.adamw",
    "AdamW8bit": "optim.adamw_8bit",
    "Layout": "distributed.layout",
    "MoeParallelWarning": "errors",
    "UsageError": "errors",
    "causal_lm_loss": "loss.causal_lm",
    "clip_grad_norm_": "optim.grad_norm",
    "get_moe_kwargs": "api",
    "iter_hf_weights": "export.stream",
    "load_checkpoint": "checkpoint.state",
    "load_model": "api",
    "no_sync": "parallel.fsdp",
    "parallelize": "api",
    "prepare_peft": "adapters",
    "record_routing": "routing.record",
    "replay_routing": "routing.replay",
    "save_checkpoint": "checkpoint.state",
    "save_pretrained": "export.save",
    "shard_moe": "api",
    "token_logprobs": "loss.logprobs",
}

__all__ = [
    "AdamW",
    "AdamW8bit",
    "Layout",
    "MoeParallelWarning",
    "UsageError",
    "causal_lm_loss",
    "clip_grad_norm_",
    "get_moe_kwargs",
    "iter_hf_weights",
    "load_checkpoint",
    "load_model",
    "no_sync",
    "parallelize",
    "prepare_peft",
    "record_routing",
    "replay_routing",
    "save_checkpoint",
    "save_pretrained",
    "shard_moe",
    "token_logprobs",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
