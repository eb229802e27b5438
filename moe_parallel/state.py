"""All that this library knows of a model, in one object under one attribute."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.distributed.replicas import ReplicaReducer
from moe_parallel.errors import UsageError
from moe_parallel.models.wrappers import pretrained_in, unwrap

if TYPE_CHECKING:
    from moe_kernels.streaming import WeightStream
    from moe_parallel.models.moe.frozen import Quantization
    from moe_parallel.models.packing.probe import Findings
    from moe_parallel.parallel.compile import Compiler
    from moe_parallel.parallel.tensor import VocabShard
    from moe_parallel.planner.memory_plan import MemoryPlan
    from moe_parallel.pretrained.adapter import Facts
    from moe_parallel.pretrained.origin import Origin

_ATTRIBUTE = "_moe_parallel_state"


@dataclass(eq=False, kw_only=True)
class ShardedState:
    """It hangs on the transformers model, below the wrappers of PEFT, FSDP2, the compiler and the user.

    Adapters may come before the sharding, and the loss takes any model. So a state can be one of an unsharded model.
    """

    # From `shard_moe` or `parallelize`.
    config: ParallelConfig = field(default_factory=ParallelConfig)
    meshes: Meshes | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # that computes, wherever a weight lies
    compute_dtype: torch.dtype = torch.float32
    applies_fsdp: bool = False  # after `shard_moe`, FSDP2 and activation checkpointing are the user's
    memory_plan: MemoryPlan | None = None
    vocab_shard: VocabShard | None = None  # under loss parallelism
    compiler: Compiler | None = None
    replica_reducer: ReplicaReducer | None = None  # where experts have replicas that FSDP2 does not manage
    weight_stream: WeightStream | None = None  # where they are offloaded

    # Where the weights come from.
    source: str | None = None  # the pretrained model that fills those on the meta device
    origin: Origin | None = None  # its files and keys, once it has been read
    has_default_dtype: bool = False  # the user has named none, so an export leaves untrained tensors in the source's
    max_image_pixels: int | None = None  # to which the training has scaled its images, and so an export's processor
    quantization: Quantization | None = None  # where this run has quantized the experts
    new_tokens: tuple[int, ...] = ()  # the ids whose rows start as the mean of the source's others
    adapter_seed: int | None = None  # of a model that has our adapters
    adapter_keys: dict[str, str] = field(default_factory=dict)  # the model's name for each key of a loaded adapter
    adapter_facts: Facts | None = None  # of an adapter that is only converted, and so keeps its own
    restored: set[str] = field(default_factory=set)  # the tensors that a checkpoint has overwritten
    updated: set[str] = field(default_factory=set)  # those that change with no gradient: routers' balancing biases

    # How the model mixes its tokens. The first two go by the attention implementation.
    findings: dict[str, Findings] = field(default_factory=dict)
    packing_unsupported_reasons: dict[str, str | None] = field(default_factory=dict)
    has_our_kernels: bool = False  # `apply_linear_memory_kernels` has been called
    fast_kernels: tuple[str, ...] = ()  # those of the libraries that its recurrent blocks run on

    def begin(
        self,
        config: ParallelConfig,
        meshes: Meshes,
        device: torch.device,
        compute_dtype: torch.dtype,
        source: str | None,
    ) -> None:
        """From here on the model counts as sharded."""
        self.config, self.meshes, self.device = config, meshes, device
        self.compute_dtype, self.source = compute_dtype, source

    @property
    def layout(self) -> Layout:
        return self.config.layout

    @property
    def reshards_after_forward(self) -> bool:
        return self.memory_plan is None or self.memory_plan.reshard_after_forward

    @property
    def has_fast_scans(self) -> bool:
        return bool(set(self.fast_kernels) - {"convolution"})

    @property
    def merge_up_to(self) -> int | None:
        """The most tokens that a step's micro-batches may be merged to, if they may."""
        return self.memory_plan.tokens if self.memory_plan and self.config.merged_tokens else None

    @property
    def compilations(self) -> int:
        """How often a graph of the model has been compiled so far."""
        return self.compiler.count if self.compiler else 0


def get_state(model: nn.Module) -> ShardedState:
    """Return the state of a model in any wrapper. One that has none gets an empty one."""
    base = unwrap(pretrained_in(model))
    if (state := _own_state(base)) is None:
        state = base.__dict__[_ATTRIBUTE] = ShardedState()
    if state.meshes:
        return state
    # A module of the user's own may hold a sharded model that has no head, or that is not its first.
    return next((other for other in states_in(model) if other.meshes), state)


def states_in(model: nn.Module) -> list[ShardedState]:
    """A module of the user's own may hold several models."""
    return [state for module in model.modules() if (state := _own_state(module))]


def is_adapted(model: nn.Module) -> bool:
    """Whether this is a model with our adapters, with or without PEFT's wrapper."""
    state = _own_state(unwrap(model))
    return state is not None and state.adapter_seed is not None


def require_no_stock_peft(model: nn.Module) -> None:
    base = unwrap(pretrained_in(model))
    if getattr(base, "peft_config", None) and not is_adapted(base):
        raise UsageError(
            "This model's adapters come from PEFT's own get_peft_model, which cannot adapt sharded experts. "
            "Call moe_parallel.prepare_peft(model, peft_config) in its place."
        )


def _own_state(module: Any) -> ShardedState | None:
    return module.__dict__.get(_ATTRIBUTE)
