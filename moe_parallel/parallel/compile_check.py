"""Comparing a compiled layer with the same layer run eagerly: its output and its gradients, on a real batch.

The two round differently, so at a near-tie a router may pick another expert. A few tokens may therefore differ a lot.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel import _compat
from moe_parallel.distributed.local_weights import ModuleAttr
from moe_parallel.experts.module import sharded_experts
from moe_parallel.models.patching import override_attrs

Run = Callable[[Any, dict[str, Any]], Any]  # from a layer's arguments to what `run_layer` returns

_TOKEN_TOLERANCE = 0.1  # of what the layer adds to a token, or to its gradient
_MOST_TOKENS_OFF = 0.25
_STD_FOR_ZEROS = 0.02
_WEIGHT_TOLERANCE = 0.4  # half or twice a gradient is off by more


def mismatch_with_eager(layer: nn.Module, eager: Run, compiled: Run, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Return a description of how the compiled layer differs from the eager one, or None if they match.

    The comparison leaves no gradients, and restores the random state and the experts' load counts.
    """
    places = [(m, name) for m in layer.modules() for name, p in m.named_parameters(recurse=False) if p.requires_grad]
    hidden, loads = args[0], [experts.load for experts in sharded_experts(layer) if experts.load is not None]
    generator = torch.Generator(hidden.device)

    def random_like(tensor: Tensor, std: float) -> Tensor:
        return torch.empty_like(tensor).normal_(std=std, generator=generator)

    grad, weights = random_like(hidden, 1.0), {at: getattr(*at) for at in places}
    # LoRA's B starts at zero, which would hide all that the adapter does.
    values = {at: weight if weight.any() else random_like(weight, _STD_FOR_ZEROS) for at, weight in weights.items()}

    def results(run: Run) -> list[Any]:
        """Return the output and gradients of `run`, on fresh leaf tensors and always the same random numbers."""
        leaves = {at: _leaf(values[at], like=weights[at]) for at in places}
        x = _leaf(hidden, like=hidden)
        with _in_place_of_weights(leaves), torch.random.fork_rng([] if hidden.is_cpu else [hidden.device]):
            out = _compat.tensors_in(run((x, *args[1:]), kwargs)[0])[0]
            grads = torch.autograd.grad(out, [x, *leaves.values()], grad, allow_unused=True)
        return [out.detach(), *grads]

    before = [load.clone() for load in loads]
    expected, found = results(eager), results(compiled)
    for load, counts in zip(loads, before, strict=True):
        load.copy_(counts)

    for name, through, ours, right in zip(
        ("output", "input's gradient"), (hidden, grad), found, expected, strict=False
    ):
        if (share := _share_of_tokens_off(ours, right, through.detach())) > _MOST_TOKENS_OFF:
            return f"the compiled {type(layer).__name__}'s {name} differs from eager for {share:.0%} of the tokens"
    names = {module: name for name, module in layer.named_modules()}
    # A gradient that is nearly zero, as that of a key's bias is, is all rounding.
    floor = max((right.float().norm() for right in expected[2:] if right is not None), default=0) * 1e-3
    for (owner, leaf), ours, right in zip(places, found[2:], expected[2:], strict=True):
        if right is not None and right.isfinite().all():
            error = (right.float() - (0 if ours is None else ours)).norm()
            if not error <= _WEIGHT_TOLERANCE * right.float().norm() + floor:
                return (
                    f"the compiled gradient of {names[owner]}.{leaf} differs from eager by {error / right.norm():.0%}"
                )
    return None


@contextlib.contextmanager
def _in_place_of_weights(leaves: dict[ModuleAttr, Any]) -> Iterator[None]:
    """Put each leaf where its weight is stored now, within this context, since the compiler's guards look there."""
    overridden = {(module, name): leaf for (module, name), leaf in leaves.items() if name in vars(module)}
    registered = {at: getattr(*at) for at in leaves if at not in overridden}
    try:
        for module, name in registered:
            module.register_parameter(name, leaves[module, name])
        with override_attrs(overridden):
            yield
    finally:
        for (module, name), parameter in registered.items():
            module.register_parameter(name, parameter)


def _leaf(values: Tensor, like: Tensor) -> Tensor:
    """Return `values` as a leaf tensor with the type and the dynamic-shape marks of `like`.

    The graph that is checked is then the same one that trains.
    """
    leaf = nn.Parameter(values.detach()) if type(like) is nn.Parameter else values.detach().requires_grad_()
    leaf.__dict__.update(like.__dict__)
    return leaf


def _share_of_tokens_off(found: Tensor, expected: Tensor, through: Tensor) -> float:
    """Return the fraction of tokens whose error exceeds the tolerance, or 1 if there is a new NaN or infinity.

    `through` is the residual stream, whose rounding error is allowed for.
    """
    if expected.isfinite().all() and not found.isfinite().all():
        return 1.0
    error, added, size = (part.float().norm(dim=-1) for part in (found - expected, expected - through, expected))
    rounding = 4 * torch.finfo(expected.dtype).eps * size
    return float((error > _TOKEN_TOLERANCE * added + rounding).float().mean())
