"""The sizes of a model that decide its memory and its traffic, read off the model before it is sharded or loaded."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig

from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.layout import Layout, experts_per_rank
from moe_parallel.experts.find import count_experts, find_experts, unsupported_reason
from moe_parallel.experts.spec import ExpertsSpec
from moe_parallel.models.attention import attention_of, packing_unsupported_reason
from moe_parallel.models.layers import find_layers, find_towers, layer_configs
from moe_parallel.models.structure import find_attention, find_routers, top_k_of
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.parallel.tensor import plan_blocks, split_weights
from moe_parallel.planner.eager_attention import EagerAttention


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All that an estimate needs beside the model. `plan_memory` tries several for one `ParallelConfig`."""

    layout: Layout  # with its expert degree
    world_size: int
    tokens: int  # in a micro-batch, which the ranks of a tensor and context group share
    compute_dtype: torch.dtype
    device_type: str
    activation_checkpointing: str = "selective"
    accumulation: int = 1
    reshard_after_forward: bool = True  # if not, a step also gathers and reduces once, under `no_sync`
    max_seqlen: int | None = None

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
        )


class ParamShare(NamedTuple):
    """A rank's share of a unit's parameters of one kind."""

    axis: str  # "expert" or "tensor" if that splits them, and else "dense"
    trains: bool
    itemsize: int
    shards: int  # how many ranks shard the elements
    copies: int  # how many ranks hold each shard
    elements: float  # that the rank computes with


class LayerSizes(NamedTuple):
    """Of one layer, in elements a token."""

    hidden: int
    heads: int
    norms: tuple[int, ...]  # outside the attention
    attention_norms: int
    queries: int
    keys: int
    values: int
    attended: int
    mixed: int  # outputs of other projections in blocks that mix tokens
    mlps: tuple[int, ...]  # the width of each dense MLP and shared expert
    gated_mlps: int  # those whose output is multiplied by a gate, and so is needed in the backward
    experts: int
    top_k: int
    pre_activation: int  # an expert's pre-activation
    adapters: int  # the ranks of all dense adapters
    expert_adapters: int
    eager: EagerAttention | None


class ModelProfile:
    def __init__(self, model: nn.Module) -> None:
        self.base = base = unwrap(pretrained_in(model))
        layers = find_layers(model)
        configs = layer_configs(base.config)
        eager = attention_of(base) == "eager"
        self.layer_sizes = [
            _layer_sizes(layer, configs[min(n, len(configs) - 1)], eager) for n, layer in enumerate(layers)
        ]
        self.packs = packing_unsupported_reason(base) is None
        self._attention = {p for layer in layers for block in find_attention(layer) for p in block.parameters()}
        head, embedding = base.get_output_embeddings(), base.get_input_embeddings()
        self.vocab_size, self.hidden = embedding.weight.shape
        self.head_trains = head is not None and any(
            p.requires_grad and len(p) == self.vocab_size for p in head.parameters()
        )
        self.embedding_trains = embedding.weight.requires_grad
        self.frozen_base = not any(p.requires_grad for name, p in base.named_parameters() if "norm" in name)

        units = [list(layer.parameters()) for layer in layers]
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
        self.parts = functools.cache(self._parts)

    def attention_ranks(self, layout: Layout) -> int:
        """How many ranks shard the heads. A model's `tp_plan` may leave its attention whole."""
        whole = self._attention.isdisjoint(self._split(layout.tensor, layout.loss_parallel))
        return layout.context * (1 if whole else layout.tensor)

    def _find_split(self, degree: int, head: bool) -> set[nn.Parameter]:
        return set(split_weights(self.base, plan_blocks(self.base, degree)[0], degree, head)) if degree > 1 else set()

    def _parts(self, layout: Layout, world_size: int) -> list[list[ParamShare]]:
        """For each layer, then for an untied embedding, and then for all the rest."""
        ranks, degree = world_size // layout.replicate, layout.expert or 1
        split, found = self._split(layout.tensor, layout.loss_parallel), []
        for unit in self.units:
            sizes: dict[Any, float] = defaultdict(float)
            for parameter in unit:
                axis, share, over, copies = "dense", 1.0, 1, layout.replicate
                if parameter in self.of_experts and (degree > 1 or world_size == 1):
                    count, whole = self.of_experts[parameter]
                    axis, share, over = "expert", experts_per_rank(count, degree) / count, degree
                    if layout.split_experts:
                        share, copies = (1.0, copies * degree) if whole else (1 / degree, copies)
                elif parameter in split:
                    axis, share, over = "tensor", 1 / layout.tensor, layout.tensor
                elif parameter.ndim:  # FSDP pads dimension 0, which for experts may be shorter than the ranks
                    share = -(-len(parameter) // ranks) * ranks / len(parameter)
                sizes[axis, parameter.requires_grad, parameter.element_size(), ranks // over, copies] += (
                    share * parameter.numel()
                )
            found.append([ParamShare._make((*key, size)) for key, size in sizes.items()])
        return found


def is_fsdp_managed(part: ParamShare, layout: Layout) -> bool:
    """Whether FSDP manages it. A split parameter with no replicas is used where it lies."""
    return part.axis == "dense" or part.shards * layout.replicate > 1


def ranks_per_token(layer_sizes: LayerSizes, layout: Layout) -> float:
    """How many ranks get a token, if the router picks its experts evenly."""
    degree = layout.expert or 1
    if layout.split_experts or degree == 1 or not layer_sizes.experts:
        return degree * bool(layer_sizes.experts)
    each = experts_per_rank(layer_sizes.experts, degree)
    missed = math.comb(layer_sizes.experts - each, layer_sizes.top_k) / math.comb(
        layer_sizes.experts, layer_sizes.top_k
    )
    return layer_sizes.experts / each * (1 - missed)


def _layer_sizes(layer: nn.Module, config: PretrainedConfig, eager: bool) -> LayerSizes:
    hidden, experts = config.hidden_size, list(find_experts(layer).values())
    blocks = find_attention(layer)
    mixing = {module for block in blocks for module in block.modules()}
    routing = {module for block in (*experts, *find_routers(layer).values()) for module in block.modules()}
    linear = {name: m for name, m in layer.named_modules() if isinstance(m, nn.Linear) and m not in routing}
    plain = [module for name, module in linear.items() if "lora_" not in name]

    heads = getattr(config, "num_attention_heads", None) or 1
    shared = heads if hasattr(config, "kv_lora_rank") else getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or hidden // heads
    value = getattr(config, "v_head_dim", None) or size
    attending = [block for block in blocks if not any(isinstance(module, nn.Conv1d) for module in block.modules())]
    attends = len(attending)
    repeated = attends * heads * (size + value) if shared < heads else 0
    # A recurrent block keeps several tensors as wide as its projections, most of them in fp32.
    mixed = 0 if attends == len(blocks) else 6 * sum(module.out_features for module in plain if module in mixing)

    def width(name: str, norm: nn.Module) -> int:
        own = max((parameter.numel() for parameter in norm.parameters()), default=hidden)
        return own * (shared if name.rpartition(".")[2].startswith("k") else heads) if own == size != hidden else own

    norms = {m: width(name, m) for name, m in layer.named_modules() if "Norm" in type(m).__name__ and m not in routing}
    count = count_experts({str(number): module for number, module in enumerate(experts)})
    weights = sum(p.numel() for module in experts for name, p in module.named_parameters() if "lora_" not in name)
    gated = all(getattr(module, "has_gate", True) for module in experts)
    return LayerSizes(
        hidden=hidden,
        heads=heads,
        norms=tuple(wide for module, wide in norms.items() if module not in mixing),
        attention_norms=sum(wide for module, wide in norms.items() if module in mixing),
        queries=attends * heads * size,
        keys=attends * shared * size,
        values=attends * shared * value,
        attended=attends * heads * value,
        mixed=mixed,
        mlps=tuple(m.in_features for m in plain if m not in mixing and m.out_features == hidden != m.in_features),
        gated_mlps=sum(module.out_features == 1 for module in plain if module not in mixing),
        experts=count,
        top_k=min(top_k_of(config), count),
        pre_activation=weights * (1 + gated) // ((2 + gated) * hidden * count) if count else 0,
        adapters=sum(module.out_features for name, module in linear.items() if "lora_A" in name),
        expert_adapters=sum(p.shape[1] for m in experts for name, p in m.named_parameters() if "lora_A" in name),
        eager=EagerAttention.of(attending[0], config, attends * heads, repeated) if eager and attending else None,
    )
