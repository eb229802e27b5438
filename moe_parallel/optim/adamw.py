"""AdamW on each rank's shards, with stochastic rounding for weights that are stored in bf16."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moe_kernels import fused
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError

# Elements updated at a time in fp32: what fits a CPU's cache, and what keeps a GPU busy.
CPU_CHUNK = 2**18
GPU_CHUNK = 2**24


class AdamW(torch.optim.Optimizer):
    """torch's fused AdamW, for parameters on any meshes. The moments have their parameter's dtype and placement.

    Rounded to the nearest bf16, an update of 1e-5 is lost and the second moment never decays. So bf16 values are
    updated in fp32 and rounded up or down at random, which is right on average. The random bits depend on the seed, the
    step and the parameter alone, so replicas stay equal.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        seed: int = 0,
    ) -> None:
        """The first five are torch's, with its defaults. `seed` is that of the rounding, and the same on all ranks."""
        if not (min(lr, eps, weight_decay, *betas) >= 0 and max(betas) < 1):
            raise UsageError("AdamW needs lr, eps and weight_decay from 0 up, and betas from 0 up to less than 1.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.seed = seed

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"seed": self.seed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too. torch's own AdamW counts its steps in tensors."""
        super().__setstate__(state)
        for moments in filter(None, self.state.values()):
            moments["step"] = int(moments["step"])

    def step(self, closure: Callable[[], Any] | None = None, *, gradient_factor: Tensor | None = None) -> Any:
        """Update from the gradients times `gradient_factor`, so that clipping needs no pass of its own.

        A factor of NaN changes no tensor. Call `uncount_step` once the host knows that it was.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update(gradient_factor)
        return loss

    @torch.no_grad()
    def _update(self, gradient_factor: Tensor | None) -> None:
        divisor = None if gradient_factor is None else 1 / gradient_factor.float()
        self._require_supported()
        rounding = None
        for number, group in enumerate(self.param_groups):
            exact = []
            for position, parameter in enumerate(group["params"]):
                if parameter.grad is None:
                    continue
                state = self.state[parameter] or self._start(parameter)
                tensors = [local(t) for t in (parameter, state["exp_avg"], state["exp_avg_sq"], parameter.grad)]
                state["step"] += 1
                if not tensors[0].numel():
                    continue
                key = f"{self.seed} {state['step']} {number} {position}"
                flat = [*(tensor.view(-1) for tensor in tensors[:3]), tensors[3].reshape(-1)]
                if parameter.dtype != torch.bfloat16:
                    exact.append((tensors, state["step"]))
                elif fused.runs_triton(parameter.device):
                    from moe_kernels.triton_kernels.adamw import adamw_step

                    settings = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
                    adamw_step(
                        flat, state["step"], **settings, divisor=divisor, seed=random.Random(key).getrandbits(62)
                    )
                else:
                    rounding = rounding or _Rounding(parameter.device, self.seed + (state["step"] << 32))
                    rounding.update(flat, state["step"], group, divisor, key)
            _fused_update(exact, group, divisor)

    def _require_supported(self) -> None:
        """A group or a loaded state may bring torch's other options."""
        for group in self.param_groups:
            if options := [name for name in ("maximize", "amsgrad") if group.get(name)]:
                raise UsageError(f"This AdamW has no {options[0]}. Leave it out, or use torch's.")
            if not all(parameter.is_contiguous() for parameter in group["params"] if parameter.grad is not None):
                raise UsageError("This AdamW takes contiguous parameters. Leave channels_last out, or use torch's.")

    def uncount_step(self) -> None:
        for parameter, state in self.state.items():
            state["step"] -= parameter.grad is not None

    def _start(self, parameter: Tensor) -> dict[str, Any]:
        moments = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
        self.state[parameter].update(step=0, **moments)
        return self.state[parameter]


class _Rounding:
    """One step's random bits. Drawing 16 for every value would cost more than the update, so chunks share one table,
    each from an offset of its own: every value still meets bits that are uniform, and new in every step."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.size = CPU_CHUNK if device.type == "cpu" else GPU_CHUNK
        generator = torch.Generator(device).manual_seed(random.Random(seed).getrandbits(63))
        self.bits = torch.randint(2**16, (2 * self.size,), generator=generator, device=device, dtype=torch.int32)
        self.scratch = torch.empty(4, self.size, device=device, dtype=torch.float32)

    def update(self, flat: list[Tensor], step: int, group: dict[str, Any], divisor: Tensor | None, key: str) -> None:
        offsets = random.Random(key)
        for chunks in zip(*(tensor.split(self.size) for tensor in flat), strict=True):
            count = len(chunks[0])
            wide = [row.copy_(chunk) for row, chunk in zip(self.scratch[:, :count], chunks, strict=True)]
            _fused_update([(wide, step)], group, divisor)
            for value, stored in zip(wide[:3], chunks, strict=False):
                offset = offsets.randrange(self.size)
                # bf16 is the upper half of fp32: add random lower bits, and cut them off.
                value.view(torch.int32).add_(self.bits[offset : offset + count]).bitwise_and_(-(2**16))
                stored.copy_(value)


def _fused_update(updates: list[tuple[list[Tensor], int]], group: dict[str, Any], divisor: Tensor | None) -> None:
    if not updates:
        return
    params, averages, squares, grads = (list(column) for column in zip(*(t for t, _ in updates), strict=True))
    # torch counts the step itself before it uses it.
    counts = torch.tensor([step - 1.0 for _, step in updates], device="cpu", pin_memory=not params[0].is_cpu)
    steps = list(counts.to(params[0].device, non_blocking=True).unbind())
    adamw(
        params,
        [grad.contiguous() for grad in grads],
        averages,
        squares,
        [],
        steps,
        fused=True,
        grad_scale=divisor,
        found_inf=None if divisor is None else divisor.isnan().float(),
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=False,
    )
