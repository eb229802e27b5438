"""AdamW on each rank's shards, with stochastic rounding for weights that are stored in bf16."""

import itertools
import math
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moe_kernels import fused
from moe_parallel.distributed.devices import usable_cores
from moe_parallel.distributed.host_memory import require_host_memory
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError

MOMENTS = ("exp_avg", "exp_avg_sq")
# Elements updated at a time in fp32: what fits a CPU's cache, and what keeps a GPU busy.
CPU_CHUNK = 2**17
GPU_CHUNK = 2**24
# A smaller tensor is not worth compiling the CPU's kernel for.
FEWEST_FOR_CPU_KERNEL = 2**19


class Update(NamedTuple):
    """One parameter's share of a step on this rank."""

    weight: Tensor
    grad: Tensor
    state: dict[str, Any]
    key: str  # from which its random bits are drawn


class AdamW(torch.optim.Optimizer):
    """AdamW for sharded parameters, with stochastic rounding for weights that are stored in bf16.

    It works like torch's fused AdamW, and also takes parameters that are on different device meshes. The moments have
    their parameter's dtype and placement.

    With rounding to the nearest bf16 value, an update of 1e-5 is lost and the second moment never decays. This
    optimizer therefore computes bf16 updates in fp32 and rounds the results up or down at random, so that they are
    correct on average. The random bits depend only on the seed, the step and the parameter, so replicas stay equal.

    Args:
        params: The parameters, or the parameter groups, to optimize.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: The term that is added to the denominator for numerical stability.
        weight_decay: The coefficient of the decoupled weight decay.
        seed: The seed of the stochastic rounding. It must be the same on all ranks.
        offload: Store the moments in host memory, and compute the step on the CPU. All ranks must then create the
            optimizer together.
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
        offload: bool = False,
    ) -> None:
        """The first five arguments are those of torch's AdamW, with the same defaults."""
        if not (min(lr, eps, weight_decay, *betas) >= 0 and max(betas) < 1):
            raise UsageError("AdamW needs lr, eps and weight_decay from 0 up, and betas from 0 up to less than 1.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.seed, self.offload = seed, offload
        self._roundings: dict[torch.device, Rounding] = {}  # of the step that is being taken
        if offload:
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            require_host_memory({"optimizer": sum(self.state_bytes(p) for p in parameters if p.requires_grad)})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"seed": self.seed, "offload": self.offload}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state, converting step counts to ints. torch's own AdamW stores them as tensors.

        `load_state_dict` calls this too.
        """
        self.offload, self._roundings = getattr(self, "offload", False), {}
        super().__setstate__(state)
        for moments in filter(None, self.state.values()):
            moments["step"] = int(moments["step"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict, keeping offloaded moments on the host and 8-bit moments in their dtype.

        torch's method would cast all state to its parameter's device and dtype.
        """
        if type(self) is AdamW and not self.offload:
            super().load_state_dict(state_dict)
            return
        super().load_state_dict(state_dict | {"state": {}})
        numbers = itertools.chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        parameters = itertools.chain.from_iterable(group["params"] for group in self.param_groups)
        for number, parameter in zip(numbers, parameters, strict=True):
            if saved := state_dict["state"].get(number):
                like, device = self.new_moments(parameter, "meta"), self.state_device(parameter)
                if saved.keys() - {"step"} != like.keys():
                    raise UsageError(
                        f"The state is not that of an {type(self).__name__}. Load it into the class of optimizer that "
                        "saved it."
                    )
                moments = {name: saved[name].to(device=device, dtype=like[name].dtype) for name in like}
                self.state[parameter] = {"step": int(saved["step"]), **moments}

    def state_device(self, parameter: Tensor) -> torch.device:
        return torch.device("cpu") if self.offload else local(parameter).device

    def new_moments(self, parameter: Tensor, device: torch.device | str) -> dict[str, Tensor]:
        """Return a parameter's initial optimizer state, without the step count."""
        return {name: torch.zeros_like(parameter, device=device) for name in MOMENTS}

    def state_bytes(self, parameter: Tensor) -> int:
        return sum(local(moment).nbytes for moment in self.new_moments(parameter, "meta").values())

    def step(self, closure: Callable[[], Any] | None = None, *, gradient_factor: Tensor | None = None) -> Any:
        """Update the weights.

        Args:
            closure: A function that evaluates the model again and returns the loss, as in torch's optimizers.
            gradient_factor: A scalar by which the gradients are multiplied during the update, so that gradient clipping
                needs no separate pass. If it is NaN, no tensor is changed. Call `uncount_step` once the host has
                learned that it was NaN, so that the skipped step is not counted.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update(gradient_factor)
        return loss

    @torch.no_grad()
    def _update(self, gradient_factor: Tensor | None) -> None:
        self._require_supported()
        factor = None if gradient_factor is None else gradient_factor.float()
        factor = factor.cpu() if self.offload and factor is not None else factor
        try:
            for number, group in enumerate(self.param_groups):
                updates = list(self._updates(number, group))
                if self.offload:
                    for update in updates:
                        self._apply_on_host(update, group, factor)
                else:
                    self._apply(updates, group, factor)
        finally:
            self._roundings.clear()

    def _apply_on_host(self, update: Update, group: dict[str, Any], factor: Tensor | None) -> None:
        """Copy a weight and its gradient to the host, update the weight there, and copy it back.

        The host keeps no copy of a weight between steps, so no copy goes stale when the model is reloaded.
        """
        pins = not update.weight.is_cpu
        weight, grad = (
            torch.empty_like(each, device="cpu", pin_memory=pins).copy_(each) for each in (update.weight, update.grad)
        )
        self._apply([update._replace(weight=weight, grad=grad)], group, factor)
        update.weight.copy_(weight, non_blocking=True)

    def _updates(self, number: int, group: dict[str, Any]) -> Iterator[Update]:
        """Yield an `Update` for each of the group's parameters that has a gradient and a nonempty local shard.

        This also increments the step count, even of a parameter whose shard on this rank is empty.
        """
        for position, parameter in enumerate(group["params"]):
            if parameter.grad is None:
                continue
            if not (state := self.state[parameter]):
                state.update(step=0, **self.new_moments(parameter, self.state_device(parameter)))
            state["step"] += 1
            if (weight := local(parameter)).numel():
                key = f"{self.seed} {state['step']} {number} {position}"
                yield Update(weight, local(parameter.grad).contiguous(), state, key)

    def _apply(self, updates: list[Update], group: dict[str, Any], factor: Tensor | None) -> None:
        divisor = None if factor is None else 1 / factor
        exact, by_step = [], defaultdict(list)
        for weight, grad, state, key in updates:
            tensors = [weight, *(local(state[name]) for name in MOMENTS), grad]
            flat = [tensor.view(-1) for tensor in tensors]
            if weight.dtype != torch.bfloat16:
                exact.append((tensors, state["step"]))
            elif fused.runs_triton(weight.device):
                by_step[state["step"], weight.device].append((flat, random.Random(key).getrandbits(62)))
            elif weight.is_cpu and weight.numel() >= FEWEST_FOR_CPU_KERNEL:
                self._apply_on_cpu(flat, state["step"], group, factor, key)
            else:
                self._rounding(weight.device, state["step"]).update(flat, state["step"], group, divisor, key)
        _fused_update(exact, group, divisor)
        for (step, device), rounded in by_step.items():
            from moe_kernels.triton_kernels.adamw import adamw_step

            on_device = None if divisor is None else divisor.to(device)
            adamw_step(rounded, step, group["lr"], group["betas"], group["eps"], group["weight_decay"], on_device)

    def _apply_on_cpu(
        self, flat: list[Tensor], step: int, group: dict[str, Any], factor: Tensor | None, key: str
    ) -> None:
        from moe_parallel.optim.cpu_adamw import adamw_step

        if math.isnan(scale := 1.0 if factor is None else float(factor)):
            return
        rounding, offsets = self._rounding(flat[0].device, step), random.Random(key)
        bits = [rounding.draw(rounding.size, offsets) for _ in range(0, len(flat[0]), rounding.size)]
        # torchrun gives each rank one thread, which would leave most of a GPU node's cores idle.
        of_node = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.offload else 1
        adamw_step(flat, bits, rounding.size, step, group, scale, max(torch.get_num_threads(), of_node))

    def _rounding(self, device: torch.device, step: int) -> "Rounding":
        if device not in self._roundings:
            self._roundings[device] = Rounding(device, self.seed + (step << 32))
        return self._roundings[device]

    def _require_supported(self) -> None:
        """Refuse non-contiguous parameters, and torch's other options, which a group or a loaded state may bring."""
        for group in self.param_groups:
            if options := [name for name in ("maximize", "amsgrad") if group.get(name)]:
                raise UsageError(f"This AdamW has no {options[0]} option. Leave it out, or use torch.optim.AdamW.")
            if not all(parameter.is_contiguous() for parameter in group["params"] if parameter.grad is not None):
                raise UsageError(
                    "This AdamW takes contiguous parameters. Leave channels_last out, or use torch.optim.AdamW."
                )

    def uncount_step(self) -> None:
        for parameter, state in self.state.items():
            state["step"] -= parameter.grad is not None


class Rounding:
    """One step's random bits for stochastic rounding.

    Drawing 16 bits for every value would cost more than the update, so the chunks share one table, each from an offset
    of its own. Every value still gets bits that are uniform, and new in every step.
    """

    def __init__(self, device: torch.device, seed: int) -> None:
        self.size = CPU_CHUNK if device.type == "cpu" else GPU_CHUNK
        generator = torch.Generator(device).manual_seed(random.Random(seed).getrandbits(63))
        self.bits = torch.randint(2**16, (2 * self.size,), generator=generator, device=device, dtype=torch.int32)
        self.scratch = torch.empty(4 * self.size, device=device, dtype=torch.float32)

    def update(self, flat: list[Tensor], step: int, group: dict[str, Any], divisor: Tensor | None, key: str) -> None:
        offsets = random.Random(key)
        for chunks in zip(*(tensor.split(self.size) for tensor in flat), strict=True):
            count = len(chunks[0])
            rows = self.scratch[: 4 * count].view(4, count)
            wide = [row.copy_(chunk) for row, chunk in zip(rows, chunks, strict=True)]
            _fused_update([(wide, step)], group, divisor)
            self.round_(rows[:3], offsets)
            for value, stored in zip(wide[:3], chunks, strict=False):
                stored.copy_(value)

    def round_(self, rows: Tensor, offsets: random.Random) -> None:
        """Round fp32 values stochastically to bf16 precision, in place.

        bf16 is the upper half of fp32, so this adds random lower bits and then clears the lower half.
        """
        rows.view(torch.int32).add_(self.draw(rows.shape[-1], offsets)).bitwise_and_(-(2**16))

    def draw(self, count: int, offsets: random.Random) -> Tensor:
        """Return `count` values of 16 random bits, at most a chunk's."""
        offset = offsets.randrange(self.size)
        return self.bits[offset : offset + count]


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
