"""The module that stands in for a transformers experts module."""

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from moe_kernels import Experts, ExpertShapes, Projection, WeightFormat, expert_mlp
from moe_kernels.interface import Weight
from moe_parallel import _compat
from moe_parallel.distributed.collectives import all_gather
from moe_parallel.distributed.layout import experts_per_rank
from moe_parallel.distributed.local_weights import ModuleAttr, distributed_parameters, to_local_weight
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.distributed.shards import place
from moe_parallel.experts.dispatch import Schedule, parallel_expert_mlp
from moe_parallel.models.moe.frozen import FrozenWeight
from moe_parallel.models.moe.llama4 import routed_block
from moe_parallel.models.moe.spec import ExpertsSpec, activation_of
from moe_parallel.models.patching import override_attrs, wrap_forward

LOAD = "moe_parallel_load"  # the key under which a compiled layer collects its experts' choices and counts


class ShardedExperts(nn.Module):
    """Holds this rank's shard of a layer's experts, under their usual names. Other ranks compute the rest.

    The gradient of an expert is the mean over the group's ranks of what each rank's tokens contribute.
    """

    # `unsupported_reason` checks this attribute.
    runs_on_our_kernels = True

    def __init__(self, source: Any, backend: str) -> None:
        """Take over the parameters of `source` as they are. Until it has a `group`, all experts are on this rank."""
        super().__init__()
        self.spec = ExpertsSpec.of(source)
        self.has_gate, self.is_transposed = self.spec.has_gate, self.spec.transposed
        for name, parameter in source.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        if self.spec.has_norm:
            self.post_expert_norm = source.post_expert_norm
            self.apply_norm = _compat.post_norm_function(source)
        self.num_experts, self.hidden_size, self.intermediate_size = self.spec.shape(source.down_proj)
        self.activation = str(activation_of(source))
        self.backend = backend
        self.has_joined = False
        self.group: ProcessGroup | None = None
        self.hops: tuple[ProcessGroup, ...] = ()  # across nodes and within this one, where the group spans nodes
        self.chunks = 1  # in which the all-to-alls are pipelined
        self.tiles = 1  # of the tokens, each of which is dispatched and computed before the next
        self.tensor_parallel = False  # each rank of the group has a slice of every expert
        self.tp_group: ProcessGroup | None = (
            None  # the ranks that call with the same tokens, of which each takes a slice
        )
        self.mesh: DeviceMesh | None = None  # that of shard_moe, for adapters that come later
        self.slots: Tensor | None = None  # where each expert is stored, while they are placed by their load
        self.load: Tensor | None = None  # how often each has been chosen in training, if anyone counts
        self.notes_choices = False
        self.choices: Tensor | None = None  # the routing of the last forward, while it notes them
        self.register_state_dict_pre_hook(_require_original_order)
        self.recomputes = self.resends = False  # as in `Schedule`
        self.adapters: Any = nn.ModuleDict()  # an ExpertLoRA for each adapted projection
        self.train(source.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        if self.notes_choices:
            self._note(top_k_index)
        if self.tp_group is None:
            return self._weighted_sum(*inputs)
        # The last token fills up the last slices. Its extra results are dropped, and so carry no gradient.
        tokens, ranks = hidden_states.shape[0], self.tp_group.size()
        size = (tokens + ranks - 1) // ranks
        mine = (torch.arange(size, device=hidden_states.device) + size * self.tp_group.rank()).clamp(max=tokens - 1)
        out = self._weighted_sum(*(tensor.index_select(0, mine) for tensor in inputs))
        return all_gather(out, 0, self.tp_group).narrow(0, 0, tokens)

    def join(self, meshes: Meshes) -> None:
        """From here on, dispatch tokens over these meshes' expert group. `apply_ep` calls it."""
        self.group = meshes.groups.get("expert")
        self.tensor_parallel = meshes.layout.split_experts
        # Under sequence parallelism, each rank of the tensor group has tokens of its own already.
        self.tp_group = None if meshes.layout.sequence_parallel else meshes.groups.get("tensor")
        self.hops, self.has_joined = meshes.expert_hops, True

    def local_shapes(self) -> ExpertShapes:
        """Return the shapes of the shard that the group's first rank computes with."""
        count, width, ranks = self.num_experts, self.intermediate_size, self.group.size() if self.group else 1
        adapters = [self.adapters[name] if name in self.adapters else None for name in self.spec.projections]  # noqa: SIM401
        up_rank, down_rank = (adapter.rank if adapter is not None else 0 for adapter in adapters)
        up_format, down_format = (getattr(self.weight_of(name), "format", None) for name in self.spec.projections)
        return ExpertShapes(
            num_experts=count if self.tensor_parallel else experts_per_rank(count, ranks),
            hidden_size=self.hidden_size,
            intermediate_size=width // ranks if self.tensor_parallel else width,
            activation=self.activation,
            has_bias=self.spec.has_bias,
            transposed=self.spec.transposed,
            trains_weights=self.weight_of("down_proj").requires_grad,
            lora_ranks=(up_rank, down_rank),
            lora_dropout=max((adapter.dropout.p for adapter in self.adapters.values()), default=0.0),
            formats=(up_format, down_format),
        )

    def weight_of(self, projection: str) -> Tensor | FrozenWeight:
        return getattr(self, projection)

    def freeze(
        self, projection: str, form: WeightFormat | None, method: str | None, host_mesh: DeviceMesh | None
    ) -> None:
        """Replace a projection's weight, which is not yet sharded, with a `FrozenWeight` in the format `form`.

        With a `host_mesh`, the weight is offloaded to host memory.
        """
        weight = FrozenWeight(getattr(self, projection), form, method, self.spec.transposed)
        if host_mesh is not None:
            weight.offload(host_mesh, lambda part: self.placement(f"{projection}.{part}"))
        delattr(self, projection)
        self.add_module(projection, weight)

    def host_tensors(self) -> list[Tensor]:
        weights = map(self.weight_of, self.spec.projections)
        return [part for weight in weights if isinstance(weight, FrozenWeight) for part in weight.on_host.values()]

    def placement(self, name: str) -> Placement:
        """Return the placement of the parameter `name` over the expert group."""
        if name.startswith("post_expert_norm."):
            return Replicate()
        return self.spec.tp_placement(name) if self.tensor_parallel else Shard(0)

    def place_on(self, mesh: DeviceMesh) -> None:
        """Split the parameters that are still whole over the mesh's last dimension."""
        self.mesh = mesh
        for name, parameter in list(self.named_parameters()):
            if not isinstance(parameter, DTensor):
                owner, _, leaf = name.rpartition(".")
                self.get_submodule(owner).register_parameter(leaf, place(parameter, mesh, self.placement(name)))

    def prescaled(self) -> set[nn.Module]:
        """Return the modules whose parameters' gradients the kernels divide by the size of the group."""
        return {self, *self.adapters.modules()}

    def _weighted_sum(self, x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
        if self.load is not None and torch.is_grad_enabled():
            self._count(index.flatten(), self.load)
        # With no backward, one rank's kernels keep their temporaries small by themselves.
        if self.tiles == 1 or not (self.group or torch.is_grad_enabled()):
            return self._sum_of_tile(x, index, weight)
        # Every rank has as many tiles, however few tokens it has.
        sizes = [len(x) // self.tiles + (tile < len(x) % self.tiles) for tile in range(self.tiles)]
        return torch.cat(list(map(self._sum_of_tile, x.split(sizes), index.split(sizes), weight.split(sizes))))

    def _sum_of_tile(self, x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
        if not (self.spec.has_norm or self.spec.scales_input):
            return self._run(x, index, weight)
        # The routing weight is not next to an expert's output, so each choice travels as a token of its own.
        choices = index.reshape(-1, 1)
        if self.spec.scales_input:
            scaled = (x[:, None] * weight[..., None].to(x.dtype)).flatten(0, 1)
            return self._run(scaled, choices, torch.ones_like(weight).reshape(-1, 1)).unflatten(0, index.shape).sum(1)
        out = self._run(x.repeat_interleave(index.shape[1], dim=0), choices, torch.ones_like(weight).reshape(-1, 1))
        if torch.compiler.is_compiling():
            out = self.apply_norm(self, out, choices[:, 0])
        else:
            with override_attrs(self._norm_weights(out.dtype)):
                out = self.apply_norm(self, out, choices[:, 0])
        return (out.unflatten(0, index.shape) * weight[..., None]).sum(1).to(x.dtype)

    def _count(self, chosen: Tensor, load: Tensor) -> None:
        """Count how often each expert is chosen, for `load`. A recompute does not count again."""
        if torch.compiler.is_compiling():  # a compiled recompute may change nothing outside it
            # inductor fuses this, and would run an index_add of integers by sorting.
            counts = (chosen[:, None] == torch.arange(len(load), device=load.device)).sum(0, dtype=load.dtype)
            _compat.OUTPUT_COLLECTOR.get()[LOAD].append(counts)
        elif not _compat.is_in_backward():
            load.index_add_(0, chosen, torch.ones_like(chosen, dtype=load.dtype))

    def _note(self, choices: Tensor) -> None:
        if torch.compiler.is_compiling():
            _compat.OUTPUT_COLLECTOR.get()[LOAD].append(choices)
        elif not _compat.is_in_backward():
            self.choices = choices

    def take_collected(self, collected: Iterator[Tensor]) -> None:
        """Store the choices and add the counts that a compiled forward collected, as an eager forward does itself."""
        if self.notes_choices:
            self.choices = next(collected)
        if self.load is not None:
            self.load += next(collected)

    def _norm_weights(self, dtype: torch.dtype) -> dict[ModuleAttr, Tensor]:
        places = distributed_parameters(self.post_expert_norm)
        return {(owner, name): to_local_weight(getattr(owner, name)).to(dtype) for owner, name in places}

    def _run(self, hidden_states: Tensor, index: Tensor, weight: Tensor) -> Tensor:
        device_type = hidden_states.device.type
        x, index = hidden_states, index if self.slots is None else self.slots[index]
        if torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        experts = Experts(self._projection(self.spec.up), self._projection("down_proj"), self.activation)
        if self.group is None:
            out = expert_mlp(x, index, weight, experts, backend=self.backend, recompute=self.recomputes)
        else:
            share = None if self.tensor_parallel else experts_per_rank(self.num_experts, self.group.size())
            # A token that needs one rank crosses the network once without a relay.
            hops = self.hops if self.tensor_parallel or index.shape[1] > 1 else ()
            schedule = Schedule(self.chunks, self.recomputes, self.resends, hops)
            out = parallel_expert_mlp(x, index, weight, experts, share, self.group, self.backend, schedule)
        return out.to(hidden_states.dtype)

    def _projection(self, name: str) -> Projection:
        weight: Weight
        if isinstance(held := self.weight_of(name), FrozenWeight):
            weight = held.local_weight()
        else:
            weight = to_local_weight(held, prescaled=True)
            weight = weight.mT if self.spec.transposed else weight
        bias = to_local_weight(getattr(self, f"{name}_bias"), prescaled=True) if self.spec.has_bias else None
        if bias is not None and name == "down_proj" and self.tensor_parallel and self.group is not None:
            bias = bias.float() / self.group.size()  # the ranks' results are summed, and must have it once
        lora = self.adapters[name].factors() if name in self.adapters else None
        return Projection(weight, bias, lora)

    def extra_repr(self) -> str:
        ranks = f"{self.group.size() if self.group else 1} ranks{', tensor parallel' if self.tensor_parallel else ''}"
        return f"{self.num_experts} experts on {ranks}, {self.activation}, backend={self.backend}"


def _require_original_order(experts: ShardedExperts, *call: Any) -> None:
    if experts.slots is not None:
        raise RuntimeError("The experts are placed by their load. Read them within `ExpertBalancer.original_order`.")


def swap_experts(model: nn.Module, name: str, backend: str) -> ShardedExperts:
    """Replace the experts module `name` with a `ShardedExperts`, unless it is one already, and return it."""
    module = model.get_submodule(name)
    if not isinstance(module, ShardedExperts):
        model.set_submodule(name, module := ShardedExperts(module, backend))
        if module.spec.scales_input:
            block = model.get_submodule(name.rpartition(".")[0])
            wrap_forward(block, routed_block, block)
    return module


def sharded_experts(model: nn.Module) -> list[ShardedExperts]:
    return [module for module in model.modules() if isinstance(module, ShardedExperts)]


def prescaled_owners(model: nn.Module) -> set[nn.Module]:
    return {owner for experts in sharded_experts(model) for owner in experts.prescaled()}


def common_intermediate_size(experts: dict[str, nn.Module]) -> int:
    """Return the greatest common divisor of the intermediate sizes of these experts, which must be shardable."""
    return math.gcd(*(ExpertsSpec.of(module).shape(cast(Any, module).down_proj)[2] for module in experts.values()))
