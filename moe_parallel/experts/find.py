"""Finding a model's experts by their interface, and saying why when they have a form that we cannot shard."""

from typing import Any

import torch
from torch import nn

from moe_kernels import ACTIVATIONS
from moe_parallel import private
from moe_parallel.messages import UsageError

# transformers' `use_experts_implementation` sets these flags, here with the values of the default form.
_DEFAULT_FORM = {
    "has_gate": (True, "have no gate"),
    "has_bias": (False, "have biases"),
    "is_transposed": (False, "store their weights transposed"),
    "is_concatenated": (True, "interleave their gate and up weights"),
    "has_post_expert_norm": (False, "apply a norm after each expert"),
}
PROJECTIONS = ("gate_up_proj", "down_proj")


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


def count_experts(experts: dict[str, nn.Module]) -> int:
    """The fewest experts that any of these modules holds, and 0 if there are none."""
    return min((_count(module) for module in experts.values()), default=0)


def obstacle(module: nn.Module) -> str | None:
    """Complete "These experts ...", if there is a reason why they cannot be sharded."""
    if getattr(module, "runs_on_our_kernels", False):
        return None
    if not _has_interface(module):
        return "do not use transformers' experts interface"
    for flag, (default, otherwise) in _DEFAULT_FORM.items():
        if getattr(module, flag, default) != default:
            return otherwise
    if set(module.state_dict()) != set(PROJECTIONS):
        return f"hold other tensors than {' and '.join(PROJECTIONS)}"
    if any(getattr(module, name).dtype.itemsize < 2 for name in PROJECTIONS):
        return "are quantised"
    if activation_name(module) is None:
        return "have an activation that the kernels lack"
    return None


def require_shardable(experts: dict[str, nn.Module], way_out: str) -> None:
    for name, module in experts.items():
        if reason := obstacle(module):
            raise UsageError(
                f"The experts {name} ({type(module).__name__}) cannot be sharded: they {reason}. {way_out}"
            )


def activation_name(module: nn.Module) -> str | None:
    """Recognise the activation by its values, so that a clamp or a scale of the model's own cannot slip through."""
    width = module.get_parameter("down_proj").shape[2]
    points = torch.tensor([-1e3, -20, -2.7, -0.6, 0.3, 1.7, 20, 1e3], device="cpu", dtype=torch.float64)
    pre = torch.cartesian_prod(points, points).repeat_interleave(width, dim=1)
    actual = private.gate_function(module)(pre.clone())
    for name, activation in ACTIVATIONS.items():
        if activation.gated and torch.allclose(actual.double(), activation(pre), rtol=1e-6, atol=1e-6):
            return name
    return None


def _has_interface(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def _holds_experts(name: str, module: nn.Module) -> bool:
    # Experts of other forms are known by name only so that they are refused, and not taken for a dense layer.
    named = name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
    return _has_interface(module) or named


def _count(module: Any) -> int:
    if _has_interface(module):
        return int(module.down_proj.shape[0])
    return len(module) if isinstance(module, nn.ModuleList) else int(getattr(module, "num_experts", 2**30))
