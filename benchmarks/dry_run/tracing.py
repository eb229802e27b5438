"""A dry run on a CUDA device, which lists the kernels that would be launched and launches few of them.

Work on integers and on small tensors is done, since sizes depend on it. A larger operation only gets memory for its
results. A router's choices are drawn at random. So a step at real sizes takes seconds, on the simulated GPU too.
"""

import contextlib
import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from dry_run import kernel_costs
from moe_kernels import fused, sorting
from moe_kernels.triton_kernels import launch, tuning
from moe_parallel.models.attention import choice

_SMALL = 2**16  # elements
_NO_KERNEL = ("empty", "new_empty", "set_", "resize_", "record_stream", "_unsafe_view", "is_pinned", "lift_fresh")
_READS_BACK = ("_local_scalar_dense", "nonzero", "bincount", "equal", "allclose", "masked_select", "_unique2")
# A kernel belongs to the part of the innermost of these files that is on the stack, and else to "dense".
_PARTS = {
    "/fsdp/": "FSDP",
    "/moe_parallel/optim/": "optimizer",
    "/moe_parallel/loss/cross_entropy": "loss",
    "/moe_parallel/experts/": "experts",
    "/moe_kernels/op.py": "experts",
    "/moe_parallel/models/attention/packed.py": "attention",
    "/moe_parallel/models/attention/varlen/": "attention",
}


class Event(NamedTuple):
    part: str  # of the step: "dense", "attention", "experts", "FSDP", "loss" or "optimizer"
    name: str
    kind: str  # a kernel is a "matmul", "attention" or "other". The rest are a "collective" or a "sync".
    bytes: float = 0  # read and written, or sent
    flops: float = 0
    launches: int = 0


def stay_on_flash_2() -> None:
    """Keep attention on torch's own kernel in this process, since timing the others would run them at real sizes."""
    mock.patch.object(choice, "candidates", return_value={}).start()


@contextlib.contextmanager
def dry_run() -> Iterator[list[Event]]:
    """Trace the kernels of this block in a dry run, and yield the list to which their events are appended."""
    tracer = _Tracer()

    def note_launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        with tracer.unlisted():
            kind, size, flops = kernel_costs.of_triton(kernel.__name__, arguments)
            if kernel.__name__ == "_counting_sort":
                _sort_in_torch(arguments)
        tracer.events.append(Event(_part(), kernel.__name__, kind, size, flops, launches=1))

    # Tuning waits for outputs that are not zero, so in a dry run it would go on adding launches to the counts.
    untuned = mock.patch.object(tuning, "can_time", return_value=False)
    with tracer, untuned, mock.patch.object(launch, "launch", note_launch):
        yield tracer.events


def _sort_in_torch(arguments: dict[str, Any]) -> None:
    """Compute the dispatch plan's counting sort in torch, and fill any other sort's indices with 0.

    Tensor sizes depend on the dispatch plan, and Triton's interpreter would take minutes to compute it.
    """
    if not arguments["DISTINCT"]:
        for name in ("position", "ends", "token"):
            arguments[name].zero_()
        return
    with mock.patch.object(fused, "fuses", return_value=False):
        position, counts = sorting.place_tokens(arguments["index"], arguments["SHARE"], arguments["BUCKETS"])
    arguments["position"].copy_(position)
    arguments["counts"].copy_(counts)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.routing = torch.Generator().manual_seed(0)

    @contextlib.contextmanager
    def unlisted(self) -> Iterator[None]:
        count = len(self.events)
        yield
        del self.events[count:]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # its local operations come back here
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = [tensor for tensor in tensors if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cuda]
        target = kwargs.get("device")
        if not (on_device or (target and target.type == "cuda")) or func.is_view or name.startswith(_NO_KERNEL):
            return self._decomposed(func, args, kwargs) if _is_composite(func) else func(*args, **kwargs)
        if func.namespace == "c10d":
            self.events.append(Event(_part(), name, "collective", _bytes_sent(name, args)))
            with self, self.unlisted():
                return func.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        if func.namespace != "aten":  # a custom operation, whose own kernels count
            with self:
                return func.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        if _is_composite(func):
            return self._decomposed(func, args, kwargs)
        if _waits_for_the_device(name, args, kwargs, tensors):
            self.events.append(Event(_part(), name, "sync"))
            return func(*args, **kwargs)

        result = self._run(func, name, args, kwargs, on_device)
        self.events.append(Event(_part(), name, *kernel_costs.of_aten(func, name, args, kwargs, result)))
        return result

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a composite operation's decomposition, which torch skips below autograd, as in a custom operation."""
        with self:
            return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _run(self, func: Any, name: str, args: Any, kwargs: Any, on_device: list[Tensor]) -> Any:
        if func._schema.is_mutable:
            if all(map(_is_computed, on_device)):
                return func(*args, **kwargs)
            written = [kwargs[a.name] for a in func._schema.arguments if a.is_out] or [args[0]]
            return written[0] if func._schema.returns else None
        shapes = _on_meta(func, name, args, kwargs)
        results = [leaf for leaf in tree_leaves(shapes) if isinstance(leaf, Tensor)]
        if name != "topk" and all(map(_is_computed, on_device + results)):
            return func(*args, **kwargs)
        result = tree_map(_allocate, shapes)
        if name == "topk":
            choices = torch.rand(args[0].shape, generator=self.routing).topk(args[1]).indices
            result[1].copy_(choices)
        return result


def _waits_for_the_device(name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    if name in ("copy_", "_to_copy"):
        devices = {tensor.device.type for tensor in tensors} | {(kwargs.get("device") or args[0].device).type}
        is_async = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))
        return len(devices) > 1 and not is_async
    if name in ("index", "index_put_", "index_put"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _READS_BACK or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _is_composite(func: Any) -> bool:
    has_kernel = func.namespace == "aten" and func.has_kernel_for_dispatch_key
    return has_kernel and has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CUDA)


def _is_computed(tensor: Tensor) -> bool:
    """Whether the dry run really computes this tensor's values.

    It computes small tensors, indices, masks and the float64 probe of the logits. It skips large byte tensors, which
    are the all-to-all's buffers.
    """
    return tensor.numel() <= _SMALL or tensor.dtype in (torch.int32, torch.int64, torch.bool, torch.float64)


def _on_meta(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    def to_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        if isinstance(value, torch.Generator):
            return None
        return torch.device("meta") if isinstance(value, torch.device) else value

    args, kwargs = tree_map(to_meta, (args, kwargs))
    if name == "_fused_rms_norm":
        return torch.empty_like(args[0]), args[0].new_empty(*args[0].shape[:-1], 1, dtype=torch.float32)
    return func(*args, **kwargs)


def _allocate(like: Any) -> Any:
    if not isinstance(like, Tensor):
        return like
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cuda")
    return tensor.zero_() if _is_computed(tensor) and tensor.dtype != torch.uint64 else tensor


def _part() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if part := next((part for path, part in _PARTS.items() if path in frame.f_code.co_filename), None):
            return part
        if frame.f_code.co_name in ("_engine_run_backward", "recompute_fn"):
            break
        frame = frame.f_back
    return "dense"


def _bytes_sent(name: str, args: Any) -> float:
    """Return the bytes that this rank sends in a collective.

    Gathers and reductions are counted as a ring algorithm, and an all-to-all token by token.
    """
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    if name == "alltoall_base_" and args[4]:
        return (sum(args[4]) - args[4][group.rank()]) * math.prod(args[1].shape[1:]) * args[1].itemsize
    whole = max(leaf.nbytes for leaf in tree_leaves(args[:2]) if isinstance(leaf, Tensor))
    return whole * (group.size() - 1) / group.size() * (2 if name == "allreduce_" else 1)
