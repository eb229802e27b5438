"""How a model is sharded. Other parts of the library attach records of their own beside this one."""

from dataclasses import dataclass, field

import torch
from torch import nn

from moe_kernels.streaming import WeightStream
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.distributed.replicas import ReplicaReducer
from moe_parallel.distributed.shards import VocabShard
from moe_parallel.models.moe.frozen import Quantization
from moe_parallel.models.patching import Record, attached, find_attached
from moe_parallel.models.wrappers import pretrained_in, unwrap


@dataclass(eq=False, kw_only=True)
class ShardedState:
    """The record of how a model is sharded.

    It is attached to the transformers model, inside the wrappers of PEFT, FSDP2, the compiler and the user. An
    unsharded model can have one too, since adapters may be added before sharding and the loss takes any model.
    """

    config: ParallelConfig = field(default_factory=ParallelConfig)
    meshes: Meshes | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # that computes, wherever a weight is
    compute_dtype: torch.dtype = torch.float32
    applies_fsdp: bool = False  # after `shard_moe`, FSDP2 and activation checkpointing are the user's
    reshards_after_forward: bool = True
    merge_up_to: int | None = None  # the most tokens that a step's micro-batches may be merged to, if they may
    vocab_shard: VocabShard | None = None  # under loss parallelism
    replica_reducer: ReplicaReducer | None = None  # where experts have replicas that FSDP2 does not manage
    weight_stream: WeightStream | None = None  # where the experts are offloaded
    quantization: Quantization | None = None  # where this run has quantized the experts

    def begin(self, config: ParallelConfig, meshes: Meshes, device: torch.device, compute_dtype: torch.dtype) -> None:
        """Record the config, the meshes, the device and the compute dtype. The model then counts as sharded."""
        self.config, self.meshes, self.device, self.compute_dtype = config, meshes, device, compute_dtype

    @property
    def layout(self) -> Layout:
        return self.config.layout


def get_state(model: nn.Module) -> ShardedState:
    """Return the state of a model, however it is wrapped. A model without a state gets an empty one."""
    return record_of(model, ShardedState)


def record_of(model: nn.Module, kind: type[Record]) -> Record:
    """Return the model's record of this kind, kept beside its state. The first call attaches an empty one."""
    return attached(holder_of(model), kind)


def holder_of(model: nn.Module) -> nn.Module:
    """Return the module that a model's records are attached to."""
    base = unwrap(pretrained_in(model))
    # A module of the user's own may hold a sharded model that has no head, or that is not its first.
    return base if has_meshes(base) else next(filter(has_meshes, model.modules()), base)


def has_meshes(module: nn.Module) -> bool:
    """Whether this module itself has been sharded, as opposed to one of its submodules."""
    state = find_attached(module, ShardedState)
    return state is not None and state.meshes is not None
