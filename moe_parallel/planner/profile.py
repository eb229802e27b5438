"""The sizes of a model that decide its memory and its traffic, read off the model before it is sharded or loaded."""

import functools
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_parallel import _compat
from moe_parallel.config import FrozenModels, ParallelConfig, keeps_projection
from moe_parallel.distributed.layout import Layout, experts_per_rank, relay_size
from moe_parallel.experts.storage import Released
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.attention.packed import attention_of
from moe_parallel.models.fused.norms import rms_norm_spec
from moe_parallel.models.layers import find_layers, find_towers, layer_configs, tower_parameters
from moe_parallel.models.moe.find import count_experts, expert_weights, find_experts, unsupported_reason
from moe_parallel.models.moe.frozen import format_in_run
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.models.moe.structure import find_attention, find_routers, top_k_of
from moe_parallel.models.packing.apply import packing_unsupported_reason, recurrent_sizes, replaces_eager
from moe_parallel.models.recurrent.sizes import BlockSizes
from moe_parallel.models.sparse.sizes import find_selectors, sparse_blocks
from moe_parallel.models.vocabulary import without_token_rows
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.optim.adamw import MOMENTS
from moe_parallel.optim.adamw_8bit import BLOCK, FEWEST_QUANTIZED, with_plain_moments
from moe_parallel.parallel.tensor import plan_blocks, split_weights
from moe_parallel.parallel.tiles import count_tiles
from moe_parallel.planner.eager_attention import EagerAttention
from moe_parallel.planner.recurrent import Recurrent
from moe_parallel.planner.sparse import Sparse


class Storage(NamedTuple):
    """The settings that make the weights and the optimizer's state smaller, or move something to the host."""

    quantize_experts: str = "auto"
    offload: tuple[str, ...] = ()
    optim: str = "adamw"
    narrows_adapters: bool = False  # to bf16, where the model has them in fp32


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The inputs of an estimate other than the model. `plan_memory` tries several for one `ParallelConfig`."""

    layout: Layout  # with its expert degree
    world_size: int
    tokens: int  # in a micro-batch, which the ranks of a tensor and context group share
    compute_dtype: torch.dtype
    device_type: str
    activation_checkpointing: str = "selective"
    accumulation: int = 1
    reshard_after_forward: bool = True  # if not, a step also gathers and reduces once, under `no_sync`
    max_seqlen: int | None = None
    layer_modes: tuple[str, ...] = ()  # each layer's activation checkpointing, where they differ
    has_slow_links: bool = False  # within a node
    ranks_per_node: int | None = None  # by default all ranks are on one
    dispatch_chunks: int = 1
    may_tile: bool = False  # which compiled layers may not
    is_tiled: bool = False
    has_fast_scans: bool = True  # whether flash-linear-attention is there, for a GPU in 16 bits
    frozen_models: FrozenModels = FrozenModels()  # noqa: RUF009 - it is immutable
    storage: Storage = Storage()  # noqa: RUF009 - it is immutable

    @property
    def runs_fast_scans(self) -> bool:
        return self.has_fast_scans and self.device_type == "cuda" and self.compute_dtype.itemsize == 2

    @property
    def spans_nodes(self) -> bool:
        """Whether the expert group has ranks on several nodes."""
        return bool((self.ranks_per_node or self.world_size) % (self.layout.expert or 1))

    @property
    def relay_size(self) -> int:
        return relay_size(self.layout.expert or 1, self.ranks_per_node or self.world_size)

    @property
    def longest(self) -> int:
        """The most tokens in one example."""
        return min(self.max_seqlen or self.tokens, self.tokens)

    @property
    def tiles(self) -> int:
        """The number of tiles of the experts. Dense MLPs and norms have at least as many."""
        return count_tiles(self.tokens / (self.layout.tensor * self.layout.context)) if self.is_tiled else 1

    def mode_of(self, layer: int) -> str:
        return self.layer_modes[layer] if self.layer_modes else self.activation_checkpointing

    @classmethod
    def of(cls, config: ParallelConfig, world_size: int, compute_dtype: torch.dtype, device_type: str) -> "Workload":
        return cls(
            layout=config.layout,
            world_size=world_size,
            tokens=config.max_tokens or 0,
            compute_dtype=compute_dtype,
            device_type=device_type,
            activation_checkpointing=config.activation_checkpointing,
            accumulation=config.gradient_accumulation_steps,
            max_seqlen=config.max_seqlen,
            frozen_models=config.frozen_models,
            may_tile=config.torch_compile is not True and not config.uses_simple_fsdp,
            storage=Storage(config.quantize_experts, config.offload, config.optim),
        )


class ParamShare(NamedTuple):
    """A rank's share of a unit's parameters of one kind."""

    axis: str  # "expert" or "tensor" if that splits them, and else "dense"
    trains: bool
    itemsize: float  # of a quantized weight, with its scales
    shards: int  # how many ranks shard the elements
    copies: int  # how many ranks hold each shard
    is_quantized: bool
    is_offloaded: bool
    is_whole: bool  # on every rank that computes with it, so that FSDP2 never gathers it
    moment_bytes: float  # of each element that trains
    elements: float  # that the rank computes with

    def gathered_itemsize(self, run: Workload) -> float:
        return self.itemsize if self.is_quantized else run.compute_dtype.itemsize

    def reduced_itemsize(self, run: Workload) -> int:
        """Return the bytes of an element in FSDP2's reduce-scatter. CPU ranks send bf16 gradients as they are."""
        is_narrow = run.device_type == "cpu" and self.itemsize == run.compute_dtype.itemsize == 2
        return 2 if is_narrow and self.axis == "dense" and run.layout.replicate == 1 else 4


class Linears(NamedTuple):
    number: int
    inputs: int  # summed, like the next two
    outputs: int
    weights: int
    kept_outputs: int  # by the mode "projections"
    stream_outputs: int  # those of them that join the residual stream, which tensor parallelism does not shard
    kept_weights: int  # of the projections that it does not repeat

    @classmethod
    def of(cls, modules: list[nn.Linear], hidden: int) -> "Linears":
        inputs, outputs = [m.in_features for m in modules], [m.out_features for m in modules]
        kept = [m for m in modules if keeps_projection(m.in_features, m.out_features)]
        weights, kept_weights = (sum(m.weight.numel() for m in each) for each in (modules, kept))
        stream = sum(m.out_features for m in kept if m.out_features == hidden)
        outputs_kept = sum(m.out_features for m in kept)
        return cls(len(modules), sum(inputs), sum(outputs), weights, outputs_kept, stream, kept_weights)


class MoeSizes(NamedTuple):
    """The fields of `LayerSizes` that decide the experts' traffic."""

    hidden: int
    experts: int
    top_k: int
    expert_weights: int


class LayerSizes(NamedTuple):
    """The sizes of one layer, in elements per token."""

    hidden: int
    streams: int  # how many residual streams pass between the layers
    heads: int
    key_heads: int
    norms: tuple[int, ...]  # outside the attention
    attention_norms: int
    queries: int
    keys: int
    values: int
    attended: int
    gates: int  # that multiply the attention's output
    recurrent: Recurrent
    mlps: tuple[int, ...]  # the width of each dense MLP and shared expert
    gated_mlps: int  # those whose output is multiplied by a gate, and so is needed in the backward
    experts: int
    top_k: int
    pre_activation: int  # an expert's pre-activation
    adapters: int  # the ranks of all dense adapters
    expert_adapters: int
    eager: EagerAttention | None
    sparse: Sparse | None
    is_capped: bool  # its attention's scores have a soft cap, which takes matmuls
    linears: Linears  # the dense projections
    adapted: Linears  # those of them that have an adapter
    expert_weights: int  # of one expert


class ModelProfile:
    def __init__(self, model: nn.Module, released: Released | None = None) -> None:
        self.released = released or {}
        self.frozen_experts = {w.parameter: w.spec for w in expert_weights(model).values() if w.is_frozen}
        self._with_plain_moments = with_plain_moments(model)
        self.base = base = unwrap(pretrained_in(model))
        layers = find_layers(model)
        configs = layer_configs(base.config)
        recurrent = {layer: recurrent_sizes(base, layer) for layer in layers}
        sparse = set(sparse_blocks(base).values())
        # Our kernels have no dropout.
        has_dropout = bool(getattr(base.config.get_text_config(), "attention_dropout", None))
        eager = attention_of(base) == "eager" and (has_dropout or not replaces_eager(base))
        self.layer_sizes = [
            _layer_sizes(layer, configs[min(n, len(configs) - 1)], eager, layer in sparse, recurrent[layer])
            for n, layer in enumerate(layers)
        ]
        gated = {m for layer in layers[-1:] for block in recurrent[layer] for m in block.modules()}
        norms = [m for layer in layers[-1:] for m in layer.modules() if "Norm" in type(m).__name__ and m not in gated]
        specs = list(map(rms_norm_spec, norms))
        self.fuses_norms = None not in specs  # on a GPU
        self.norms_add_one = any(spec and spec.adds_one for spec in specs)
        # Older remote code has one function for all its layers.
        self.checkpoints_by_layer = all(isinstance(layer, GradientCheckpointingLayer) for layer in layers)
        self.packs = packing_unsupported_reason(base) is None
        self._attention = {p for layer in layers for block in find_attention(layer) for p in block.parameters()}
        head, embedding = base.get_output_embeddings(), base.get_input_embeddings()
        self.vocab_size, self.hidden = without_token_rows(embedding).weight.shape
        self.head_trains = head is not None and any(
            p.requires_grad and len(p) == self.vocab_size for p in head.parameters()
        )
        self.embedding_trains = without_token_rows(embedding).weight.requires_grad
        self.frozen_base = not any(p.requires_grad for name, p in base.named_parameters() if "norm" in name)

        self.experts_train = any(not weight.is_frozen for weight in expert_weights(model).values())

        units = [list(layer.parameters()) for layer in layers]
        before = [*embedding.parameters(), *tower_parameters(model)]
        trains = [any(p.requires_grad for p in unit) for unit in ([*before, *(units[0] if units else ())], *units[1:])]
        # The backward ends at the first layer that trains, so the layers before that keep nothing.
        self.layers_with_no_backward = trains.index(True) if any(trains) else len(layers)
        tied = head is None or not set(embedding.parameters()).isdisjoint(head.parameters()) or bool(find_towers(model))
        units.append([] if tied else list(embedding.parameters()))
        placed = {parameter for unit in units for parameter in unit}
        self.units = [*units, [parameter for parameter in model.parameters() if parameter not in placed]]
        self.of_experts = {
            parameter: (count_experts({"": module}), ExpertsSpec.of(module).tp_placement(name).is_replicate())
            for module in find_experts(model).values()
            if not unsupported_reason(module)
            for name, parameter in module.named_parameters()
            if not name.startswith("post_expert_norm.")
        }
        self._split = functools.cache(self._find_split)
        self._parts = functools.cache(self._find_parts)
        self.is_adapted = is_adapted(model)

    def parts(self, run: Workload) -> list[list[ParamShare]]:
        """Return a rank's parameter shares for each layer, then for an untied embedding, then for all the rest."""
        keeps_frozen = self.is_adapted and not run.reshard_after_forward
        return self._parts(run.layout, run.world_size, run.storage, run.compute_dtype if keeps_frozen else None)

    def attention_ranks(self, layout: Layout) -> int:
        """Return how many ranks shard the heads. A model's `tp_plan` may leave its attention unsplit."""
        whole = self._attention.isdisjoint(self._split(layout.tensor, layout.loss_parallel))
        return layout.context * (1 if whole else layout.tensor)

    def _find_split(self, degree: int, head: bool) -> set[nn.Parameter]:
        return set(split_weights(self.base, plan_blocks(self.base, degree)[0], degree, head)) if degree > 1 else set()

    def _find_parts(
        self, layout: Layout, world_size: int, storage: Storage, whole_dtype: torch.dtype | None
    ) -> list[list[ParamShare]]:
        """Find the shares. Frozen parameters that are stored in `whole_dtype` stay whole."""
        ranks, degree = world_size // layout.replicate, layout.expert or 1
        split, found = self._split(layout.tensor, layout.loss_parallel), []
        for unit in self.units:
            sizes: dict[Any, float] = defaultdict(float)
            for parameter in unit:
                axis, share, over, copies = "dense", 1.0, 1, layout.replicate
                is_offloaded = parameter in self.frozen_experts and "experts" in storage.offload
                itemsize, is_quantized, moment_bytes = self._stored_as(parameter, storage)
                stays_whole = is_offloaded or (is_quantized and not _compat.FSDP_SHARDS_INTEGERS)
                stays_whole |= not parameter.requires_grad and not is_quantized and parameter.dtype == whole_dtype
                if parameter in self.of_experts and (degree > 1 or world_size == 1 or stays_whole):
                    count, whole = self.of_experts[parameter]
                    axis, share, over = "expert", experts_per_rank(count, degree) / count, degree
                    if layout.split_experts:
                        share, copies = (1.0, copies * degree) if whole else (1 / degree, copies)
                elif parameter in split:
                    axis, share, over = "tensor", 1 / layout.tensor, layout.tensor
                elif (
                    parameter.ndim and not stays_whole
                ):  # FSDP pads dimension 0, which for experts may be shorter than the ranks
                    share = -(-len(parameter) // ranks) * ranks / len(parameter)
                shards = ranks // over
                if stays_whole or (axis != "dense" and not _compat.FSDP_TAKES_A_MESH_PER_PARAMETER):
                    shards, copies = 1, copies * shards
                kind = axis, parameter.requires_grad, itemsize, shards, copies, is_quantized, is_offloaded, stays_whole
                sizes[*kind, moment_bytes] += share * parameter.numel()
            found.append([ParamShare._make((*key, size)) for key, size in sizes.items()])
        return found

    def _stored_as(self, parameter: nn.Parameter, storage: Storage) -> tuple[float, bool, float]:
        """Return a parameter's bytes per element, whether it is quantized, and its moments' bytes per element."""
        if spec := self.frozen_experts.get(parameter):
            _, outputs, inputs = spec.shape(parameter)
            released = self.released.get(parameter)
            if form := format_in_run(storage.quantize_experts, released, outputs, inputs, parameter.dtype):
                return sum(map(math.prod, form.byte_shapes(outputs, inputs).values())) / (outputs * inputs), True, 0
        if not parameter.requires_grad:
            return parameter.itemsize, False, 0
        itemsize = 2 if storage.narrows_adapters else parameter.itemsize
        in_8_bits = parameter.numel() >= FEWEST_QUANTIZED and parameter not in self._with_plain_moments
        return (
            itemsize,
            False,
            len(MOMENTS) * (1 + 4 / BLOCK if in_8_bits and storage.optim == "adamw_8bit" else itemsize),
        )


def is_fsdp_managed(part: ParamShare, run: Workload) -> bool:
    """Whether FSDP2 gathers these parameters before they are used.

    It does not gather whole parameters, split ones that have no shards, or ones on a single rank that need no cast.
    """
    if part.is_whole:
        return False
    if part.axis == "dense":
        return run.world_size > 1 or part.itemsize != run.compute_dtype.itemsize
    return _compat.FSDP_TAKES_A_MESH_PER_PARAMETER and part.shards * run.layout.replicate > 1


@functools.cache
def ranks_per_token(layer_sizes: LayerSizes | MoeSizes, layout: Layout, together: int = 1) -> float:
    """Return how many ranks receive a token on average, if the router picks its experts uniformly.

    With `together`, that many neighbouring ranks count as one, as those of a node do in the first of two hops.
    """
    degree = (layout.expert or 1) // together
    if layout.split_experts or degree == 1 or not layer_sizes.experts:
        return degree * bool(layer_sizes.experts)
    each = min(together * experts_per_rank(layer_sizes.experts, degree * together), layer_sizes.experts)
    missed = math.comb(layer_sizes.experts - each, layer_sizes.top_k) / math.comb(
        layer_sizes.experts, layer_sizes.top_k
    )
    return layer_sizes.experts / each * (1 - missed)


def _layer_sizes(
    layer: nn.Module,
    config: PretrainedConfig,
    eager: bool,
    is_sparse: bool,
    recurrent: dict[nn.Module, BlockSizes | None],
) -> LayerSizes:
    hidden, experts = config.hidden_size, list(find_experts(layer).values())
    blocks = find_attention(layer)
    mixing = {module for block in blocks for module in block.modules()}
    in_recurrent = {module for block in recurrent for module in block.modules()}
    selecting = {module for selector in find_selectors(layer) for module in selector.modules()}
    routing = {module for block in (*experts, *find_routers(layer).values()) for module in block.modules()}
    linear = {name: m for name, m in layer.named_modules() if isinstance(m, nn.Linear) and m not in routing}
    plain = [module for name, module in linear.items() if "lora_" not in name]

    heads = getattr(config, "num_attention_heads", None) or 1
    shared = heads if hasattr(config, "kv_lora_rank") else getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or hidden // heads
    value = getattr(config, "v_head_dim", None) or size
    attending = [block for block in blocks if block not in recurrent]
    attends = len(attending)
    repeated = attends * heads * (size + value) if shared < heads else 0
    has_own_keys = sum(not getattr(block, "is_kv_shared_layer", False) for block in attending)
    # Qwen3.5's query projection also gives a gate.
    is_gated = any(re.search(r"\bq_proj", name) and m.out_features == 2 * heads * size for name, m in linear.items())

    def width(name: str, norm: nn.Module) -> int:
        own = max((parameter.numel() for parameter in norm.parameters()), default=size if norm in mixing else hidden)
        return own * (shared if name.rpartition(".")[2].startswith("k") else heads) if own == size != hidden else own

    norms = {
        m: width(name, m)
        for name, m in layer.named_modules()
        if "Norm" in type(m).__name__ and m not in routing | in_recurrent | selecting
    }
    count = count_experts({str(number): module for number, module in enumerate(experts)})
    weights = sum(p.numel() for module in experts for name, p in module.named_parameters() if "lora_" not in name)
    gated = all(getattr(module, "has_gate", True) for module in experts)
    return LayerSizes(
        hidden=hidden,
        streams=getattr(config, "hc_mult", None) or getattr(config, "hc_count", None) or 1,
        heads=heads,
        key_heads=shared,
        norms=tuple(wide for module, wide in norms.items() if module not in mixing),
        attention_norms=sum(wide for module, wide in norms.items() if module in mixing),
        queries=attends * heads * size,
        keys=has_own_keys * shared * size,
        values=has_own_keys * shared * value,
        attended=attends * heads * value,
        gates=attends * heads * value if is_gated else 0,
        recurrent=Recurrent.of(recurrent),
        mlps=tuple(m.in_features for m in plain if m not in mixing and m.out_features == hidden != m.in_features),
        gated_mlps=sum(module.out_features == 1 for module in plain if module not in mixing),
        experts=count,
        top_k=min(top_k_of(config), count),
        pre_activation=weights * (1 + gated) // ((2 + gated) * hidden * count) if count else 0,
        adapters=sum(module.out_features for name, module in linear.items() if "lora_A" in name),
        expert_adapters=sum(p.shape[1] for m in experts for name, p in m.named_parameters() if "lora_A" in name),
        eager=EagerAttention.of(attending[0], config, attends * heads, repeated) if eager and attending else None,
        sparse=Sparse.of(layer) if is_sparse else None,
        is_capped=bool(attends and getattr(config, "attn_logit_softcapping", None)),
        linears=Linears.of(plain, hidden),
        adapted=Linears.of([module for name, module in linear.items() if name.endswith("base_layer")], hidden),
        expert_weights=weights // count if count else 0,
    )
