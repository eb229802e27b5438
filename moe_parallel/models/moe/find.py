"""Finding a model's experts by their interface, and saying why when they have a form that we cannot shard."""

from typing import Any, NamedTuple

from torch import nn

from moe_parallel.errors import UsageError, some
from moe_parallel.models.moe.llama4 import is_llama4_experts
from moe_parallel.models.moe.spec import ExpertsSpec, activation_of


class ExpertWeight(NamedTuple):
    owner: str  # the name of the experts' module
    projection: str
    parameter: nn.Parameter
    spec: ExpertsSpec

    @property
    def is_frozen(self) -> bool:
        return not self.parameter.requires_grad


def find_experts(model: nn.Module, block_class: type | None = None) -> dict[str, nn.Module]:
    """Return the modules that hold routed experts, in any form, by name. `block_class` limits the search."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        inside_another = any(name.startswith(f"{outer}.") for outer in found)
        if name and not inside_another and _holds_experts(name, module):
            found[name] = module
    if block_class is None:
        return found
    blocks = tuple(f"{name}." if name else "" for name, m in model.named_modules() if isinstance(m, block_class))
    return {name: module for name, module in found.items() if f"{name}.".startswith(blocks)}


def expert_weights(model: nn.Module) -> dict[str, ExpertWeight]:
    """Return, by name, the weights of the experts that we can shard, except those that are no longer parameters."""
    found = {}
    for owner, module in find_experts(model).items():
        if not unsupported_reason(module):
            spec = ExpertsSpec.of(module)
            for projection in spec.projections:
                if isinstance(parameter := getattr(module, projection), nn.Parameter):
                    found[f"{owner}.{projection}"] = ExpertWeight(owner, projection, parameter, spec)
    return found


def count_experts(experts: dict[str, nn.Module]) -> int:
    """Return the smallest number of experts that any of these modules holds, or 0 if there are no modules."""
    return min((_count(module) for module in experts.values()), default=0)


def projections_of(module: nn.Module) -> tuple[str, str]:
    return ExpertsSpec.of(module).projections if has_interface(module) else ("gate_up_proj", "down_proj")


def unsupported_reason(module: nn.Module) -> str | None:
    """Return why the experts cannot be sharded, as the end of the sentence "These experts ...", or else None."""
    if getattr(module, "runs_on_our_kernels", False):
        return None
    if not has_interface(module):
        return "do not use transformers' experts interface"
    spec = ExpertsSpec.of(module)
    held = {name for name in module.state_dict() if not (spec.has_norm and name.startswith("post_expert_norm."))}
    if held != set(spec.tensors):
        return f"hold {some(sorted(held), 5)}, and not just {some(spec.tensors, 4)}"
    if any(getattr(module, name).dtype.itemsize < 2 for name in spec.projections):
        return "are quantized"
    if activation_of(module) is None:
        return "have an activation that mixes their units"
    return None


def require_shardable(experts: dict[str, nn.Module], way_out: str) -> None:
    for name, module in experts.items():
        if reason := unsupported_reason(module):
            raise UsageError(
                f"The experts {name} ({type(module).__name__}) cannot be sharded: they {reason}. {way_out}"
            )


def has_interface(module: nn.Module) -> bool:
    """Whether the module has transformers' experts interface. Llama 4's experts gain it when they are swapped."""
    return (hasattr(module, "has_gate") and hasattr(module, "is_transposed")) or is_llama4_experts(module)


def _holds_experts(name: str, module: nn.Module) -> bool:
    # Experts of other forms are known by name only so that they are refused, and not taken for a dense layer.
    named = name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
    return has_interface(module) or (named and "shared" not in name.rpartition(".")[2])


def _count(module: Any) -> int:
    if has_interface(module):
        return int(module.down_proj.shape[0])
    return len(module) if isinstance(module, nn.ModuleList) else int(getattr(module, "num_experts", 2**30))
