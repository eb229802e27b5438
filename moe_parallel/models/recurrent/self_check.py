"""Choosing the libraries' kernels for a model on a GPU. Each has to match plain torch first, at the model's sizes."""

import importlib.util
import itertools
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_parallel.errors import first_line, logger, warn
from moe_parallel.models.packed_batch import PackedBatch
from moe_parallel.models.recurrent import libraries
from moe_parallel.models.recurrent.ops import SequenceOps
from moe_parallel.models.recurrent.sizes import BlockSizes, ConvolutionSizes, ScanSizes

# The module, the library and how to install it.
_FLA = "fla", "flash-linear-attention", "pip install fla-core"
_CONV1D = "causal_conv1d", "causal-conv1d", "pip install --no-build-isolation causal-conv1d"
_CU_SEQLENS = [0, 2, 99, 130]  # an example within a convolution's reach, and one with two chunks
_TOLERANCE = 5e-2


def choose_fast_kernels(blocks: Iterable[BlockSizes], device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Return the usable library kernels, for `SequenceOps.fast`, and warn of each one that is missing or wrong."""
    if device.type != "cuda":
        return ()
    needed: dict[str, set[ConvolutionSizes | ScanSizes]] = {}
    for block in blocks:
        for convolution in block.convolutions:
            needed.setdefault(libraries.CONVOLUTION, set()).add(convolution)
        for scan in block.scans if dtype.itemsize == 2 else ():  # fla would round fp32 to tf32
            needed.setdefault(scan.rule, set()).add(scan)
    return tuple(kernel for kernel, sizes in needed.items() if _is_usable(kernel, sizes, device, dtype))


def _is_usable(kernel: str, cases: set[ConvolutionSizes | ScanSizes], device: torch.device, dtype: torch.dtype) -> bool:
    convolutions = [sizes for sizes in cases if isinstance(sizes, ConvolutionSizes)]
    if not all(libraries.can_convolve(sizes.channels, sizes.taps, sizes.activation) for sizes in convolutions):
        return False
    module, library, command = _CONV1D if convolutions else _FLA
    what, slower = ("short convolutions", "a little") if convolutions else ("linear attention", "many times")
    if importlib.util.find_spec(module) is None:
        warn(f"Plain torch runs the model's {what}, {slower} slower than {library}. To install that: {command}")
        return False
    try:
        for sizes in cases:
            _require_right(kernel, sizes, device, dtype)
    except Exception as failure:
        warn(
            f"{library} is installed but cannot be used, so plain torch runs the model's {what}, {slower} slower: "
            f"{first_line(failure)}",
            every_rank=True,
        )
        return False
    logger.info(f"{library} runs the model's {what}.")
    return True


def _require_right(kernel: str, sizes: ConvolutionSizes | ScanSizes, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernel matches plain torch on both packed and unpacked input, which run different kernels."""
    packed = PackedBatch.of_lengths([stop - start for start, stop in itertools.pairwise(_CU_SEQLENS)]).boundaries(
        device
    )
    for boundaries in (packed, None):
        found, expected = (_results(SequenceOps(boundaries, fast), sizes, device, dtype) for fast in ((kernel,), ()))
        for number, (ours, right) in enumerate(zip(found, expected, strict=True)):
            if not (error := (ours.float() - right).norm() / right.float().norm()) < _TOLERANCE:
                raise ArithmeticError(
                    f"on a small input its {'gradient' if number else 'output'} is off by {error.item():.0%}."
                )


def _results(
    ops: SequenceOps, sizes: ConvolutionSizes | ScanSizes, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Run the convolution or the scan on random inputs, and return the output and the inputs' gradients."""
    generator, tokens = torch.Generator().manual_seed(0), (1, _CU_SEQLENS[-1])

    def draw(*shape: int, through: Callable[[Tensor], Tensor] = torch.clone, dtype: torch.dtype = dtype) -> Tensor:
        return through(torch.randn(shape, generator=generator, device="cpu")).to(device, dtype).requires_grad_()

    with torch.inference_mode(False), torch.enable_grad():
        if isinstance(sizes, ConvolutionSizes):
            inputs = [draw(*tokens, sizes.channels), draw(sizes.channels, sizes.taps)]
            inputs += [draw(sizes.channels)] if sizes.has_bias else []
            out = ops.convolve(inputs[0], inputs[1], inputs[2] if sizes.has_bias else None, sizes.activation)
        else:
            heads, is_mamba = (*tokens, sizes.value_heads), sizes.rule == "mamba2"
            decays = (*heads, sizes.key_size) if sizes.rule == "kda" else heads
            inputs = [
                *(draw(*tokens, sizes.key_heads, sizes.key_size) for _ in ("query", "key")),
                draw(*heads, sizes.value_size),
                draw(*decays, through=lambda x: F.logsigmoid(x + 3), dtype=torch.float32),
                draw(*heads, through=torch.sigmoid, dtype=torch.float32 if is_mamba else dtype),
            ]
            out = ops.scan(sizes.rule, *inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, draw(*out.shape).detach())]
