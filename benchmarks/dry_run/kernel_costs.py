"""What one kernel costs, from its arguments: the bytes that it reads and writes, its FLOPs and its launches.

Every tensor counts once for being read, and once for being written. No cache is assumed between kernels.
"""

import math
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

_OVERWRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_")
_READS_NOTHING = ("new_", "zeros_like", "ones_like", "full_like")
_GATHERS = ("index", "index_select", "gather", "embedding")
_SCATTERS = ("scatter_", "index_put_", "_index_put_impl_", "index_add_", "scatter_add_")
# torch passes a multi-tensor kernel's work in its arguments, which hold this much.
_TENSORS_A_LAUNCH, _ELEMENTS_A_LAUNCH = 36, 320 * 2**16


def of_aten(func: Any, name: str, args: Any, kwargs: Any, result: Any) -> tuple[str, float, float, int]:
    """Return the kind, the bytes, the FLOPs and the kernel launches of an ATen operation."""
    read = [*args, *(value for key, value in kwargs.items() if key != "out")]
    written = args[0] if result is None else result
    if name in _OVERWRITES or name.startswith(_READS_NOTHING) or kwargs.get("beta") == 0:
        read = read[1:]
    if name in _GATHERS:
        read = [*read[1:], written]
    elif name in _SCATTERS:
        read, written = read[1:], read[1:]
    elif name == "_fused_adamw_":
        written = args[0], args[2], args[3]
    elif name == "_fused_rms_norm_backward" and args[5][1]:  # a second pass gives the weight's gradient
        read += args[:2]
    size = _bytes(read) + _bytes(written)

    if name in ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm"):
        left, right = args[1:3] if "add" in name else args[:2]
        return "matmul", size, 2 * left.numel() * right.shape[-1], 1
    if "attention" in name:
        return "attention", size, _attention_flops(name, args, kwargs), 1
    if name.startswith(("_foreach", "_fused_adamw")):
        elements = sum(tensor.numel() for tensor in args[0])
        return "other", size, 0, math.ceil(max(len(args[0]) / _TENSORS_A_LAUNCH, elements / _ELEMENTS_A_LAUNCH))
    return "other", size, 0, int(size > 0)


def of_triton(name: str, arguments: dict[str, Any]) -> tuple[str, float, float]:
    """Return the kind, the bytes and the FLOPs of one of our Triton kernels."""
    tensors = {key: getattr(value, "base", value) for key, value in arguments.items()}  # from a descriptor
    size = _bytes(tensors)
    if name.startswith("project"):
        rows = len(next(tensors[key] for key in ("out", "grad_pre", "hidden") if key in tensors))
        if arguments["index"] is not None:
            size += _gathered(tensors["source"], rows)
        columns = arguments["N"] * (2 if name == "project_up" else 1)
        return "matmul", size, 2 * rows * columns * (arguments["K"] + arguments["R"])
    if name == "outer":
        rows = len(tensors["right"])
        size += _gathered(arguments["left"], rows)
        return "matmul", size, 2 * rows * arguments["M"] * arguments["N"]
    if name in ("_adamw", "_sum_of_squares"):  # whose tensors are in a table
        itemsize = 7 * 2 if name == "_adamw" else arguments["DTYPE"].primitive_bitwidth // 8
        size += itemsize * int(arguments["table"][:, 1].sum())
    elif name == "_logit_gradient":
        size += arguments["logits"].nbytes
    return "other", size, 0


def _bytes(values: Any) -> int:
    """Return the bytes of the CUDA tensors in `values`. An expanded dimension counts once, since it is read once."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_cuda]
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tensors
    )


def _gathered(source: Tensor, rows: int) -> int:
    """Return the extra bytes that gathering `rows` rows of `source` reads, compared with reading it once."""
    return (rows - len(source)) * source.shape[1] * source.itemsize


def _attention_flops(name: str, args: Any, kwargs: Any) -> float:
    """Return the FLOPs of causal attention, which has two matmuls in its forward and five in its backward."""
    is_backward = name.endswith("backward")
    query = args[1 if is_backward else 0]
    if query.ndim == 4:  # [batch, heads, tokens, size]
        pairs, width = len(query) * query.shape[2] ** 2 / 2, query.shape[1] * query.shape[3]
    else:
        lengths = args[6 if is_backward else 3].cpu().diff().double()
        behind = kwargs.get("window_size_left")
        unseen = lengths.new_zeros(()) if behind is None or behind < 0 else (lengths - behind - 1).clamp(min=0)
        pairs, width = float((lengths.square() - unseen.square()).sum()) / 2, query.shape[1] * query.shape[2]
    return 2 * pairs * width * (5 if is_backward else 2)
