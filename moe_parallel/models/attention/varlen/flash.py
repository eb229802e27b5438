"""FlashAttention-2, which comes with torch, and FlashAttention-3 and -4 where the user has installed them."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import huggingface_hub
import torch
from torch import Tensor

from moe_parallel import _compat
from moe_parallel.errors import first_line
from moe_parallel.files.timings import installed_version
from moe_parallel.models.attention.varlen.interface import Call, Kernel

# Each version of a hub kernel keeps its interface. transformers pins the same one.
HUB_KERNEL, HUB_VERSION = "kernels-community/flash-attn3", 2
HUB_SECONDS = 2  # for which a node waits to learn whether it can reach the hub


def _flash_2_forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    out, logsumexp = _compat.flash_attention(tensors, call.sizes, call.window, call.scale)
    if logsumexp.ndim == 3:
        logsumexp = torch.cat([row[:, :length] for row, length in zip(logsumexp, call.lengths, strict=True)], dim=1)
    return out, logsumexp


def _flash_2_backward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    *others, logsumexp = tensors
    if torch.version.hip is not None and _pads_logsumexp(logsumexp.device):
        rows = torch.nn.utils.rnn.pad_sequence(list(logsumexp.T.split(call.lengths)), batch_first=True)
        logsumexp = rows.mT.contiguous()
    settings = call.sizes, call.window, call.scale
    return _compat.flash_attention_backward([*others, logsumexp.contiguous()], *settings)


@functools.cache
def _pads_logsumexp(device: torch.device) -> bool:
    """Return whether the kernel's logsumexp is [N, H, max_seqlen], as on ROCm in older releases of torch."""
    token = torch.zeros(1, 1, 64, dtype=torch.float16, device=device)
    cu_seqlens = torch.arange(2, dtype=torch.int32, device=device)
    return _compat.flash_attention([token] * 3, (cu_seqlens, cu_seqlens, 1, 1), None, 1.0)[1].ndim == 3


FLASH_2 = Kernel("FlashAttention-2", _flash_2_forward, _flash_2_backward)


def has_flash_3() -> bool:
    return bool(importlib.util.find_spec("flash_attn_interface") or installed_version("kernels"))


def load_flash_3() -> Kernel:
    """Load FlashAttention-3 from its own package, or else through Hugging Face's `kernels`."""
    has_package = importlib.util.find_spec("flash_attn_interface")
    module = importlib.import_module("flash_attn_interface") if has_package else _flash_3_from_hub()

    def forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
        window = (-1, -1) if call.window is None else (call.window - 1, 0)
        return module.flash_attn_varlen_func(
            *tensors, *call.sizes, softmax_scale=call.scale, causal=True, window_size=window, return_attn_probs=True
        )

    def backward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
        return _compat.flash_3_backward(module, tensors, call.sizes, call.window, call.scale)

    return Kernel("FlashAttention-3", forward, backward)


class NotDownloadedError(Exception):
    """The hub's build of FlashAttention-3 is not in the cache, and cannot be downloaded now."""


def _flash_3_from_hub() -> ModuleType:
    """Import the hub's build of FlashAttention-3, and download it first if it is not cached.

    A cached build is loaded with no request, so a node with no network does not wait.
    """
    kernels = importlib.import_module("kernels")
    # The download has checked the publisher. Without the second keyword, every rank would warn that this call does not.
    from_cache = {"local_files_only": True, "trust_remote_code": [HUB_KERNEL]}
    try:
        folder = kernels.install_kernel(HUB_KERNEL, version=HUB_VERSION, **from_cache)
    except (OSError, ValueError):
        folder = _download_flash_3(kernels)
    return importlib.import_module(f"{kernels.get_local_kernel(folder).__name__}.flash_attn_interface")


def _download_flash_3(kernels: ModuleType) -> Path:
    try:
        # One short request comes first, since the download would retry for minutes. HF_HUB_OFFLINE makes it raise.
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=HUB_SECONDS)
        return kernels.install_kernel(HUB_KERNEL, version=HUB_VERSION)
    except Exception as error:  # of the network, of the hub, or for want of a build for this torch
        raise NotDownloadedError(f"{HUB_KERNEL} could not be downloaded: {first_line(error)}") from error


def load_flash_4() -> Kernel:
    """Load FlashAttention-4 from its own package, since torch 2.11's adapter for it refuses a packed backward."""
    module = importlib.import_module("flash_attn.cute.interface")

    def forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
        sizes = _compat.flash_size_keywords(call.sizes)
        window = (None, None) if call.window is None else (call.window - 1, 0)
        return module.flash_attn_varlen_func(
            *tensors, **sizes, softmax_scale=call.scale, causal=True, window_size=window, return_lse=True
        )

    def backward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
        return _compat.flash_4_backward(module, tensors, call.sizes, call.window, call.scale)

    return Kernel("FlashAttention-4", forward, backward)
