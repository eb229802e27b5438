"""Choosing the attention kernel: each candidate must match FlashAttention-2, and the fastest on this GPU runs."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import attention
from transformers import PreTrainedModel

from moe_kernels.trials import median_seconds
from moe_parallel import _compat
from moe_parallel.config import USUAL_TOKENS, ParallelConfig
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import first_line, logger, warn
from moe_parallel.files.timings import installed_version, remembered_seconds
from moe_parallel.models.attention.packed import can_wrap_attention
from moe_parallel.models.attention.varlen import cudnn, flash, op
from moe_parallel.models.attention.varlen.interface import Call, Kernel
from moe_parallel.models.layers import layer_configs

MOST_TOKENS_TIMED = 16384
_TOLERANCE = 3e-2
_WINDOW_CHECKED = 24


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class Sample(NamedTuple):
    """Random inputs, on which kernels are compared or timed."""

    tensors: list[Tensor]  # the output's gradient, the query, the key and the value
    call: Call

    @classmethod
    def draw(cls, heads: Heads, lengths: list[int], device: torch.device, dtype: torch.dtype) -> "Sample":
        generator, bounds = torch.Generator(device).manual_seed(0), [0, *itertools.accumulate(lengths)]
        tensors = [
            torch.randn(bounds[-1], count, heads.size, generator=generator, device=device, dtype=dtype)
            for count in (heads.queries, heads.queries, heads.keys, heads.keys)
        ]
        return cls(
            tensors, Call(torch.tensor(bounds, dtype=torch.int32, device=device), bounds, None, heads.size**-0.5)
        )

    def results(self, kernel: Kernel) -> list[Tensor]:
        """Return the output, its logsumexp and the three gradients."""
        out, logsumexp = (result.contiguous() for result in kernel.forward(self.tensors[1:], self.call))
        return [out, logsumexp, *kernel.backward([*self.tensors, out, logsumexp], self.call)]


def choose_attention(model: nn.Module, config: ParallelConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Rank the kernels for each of the model's head sizes, for the whole process. All ranks call this, and agree."""
    if device.type != "cuda":
        return
    # On sm90 and sm100, scaled_dot_product_attention prefers cuDNN, which would build a plan for each padded batch,
    # each image size and each generated token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if attention.current_flash_attention_impl():  # the user's own choice has replaced torch's FlashAttention-2
        return
    for heads, _ in _attention_layers(model, device, dtype):
        if (dtype, heads.size) not in op.RANKED:
            op.RANKED[dtype, heads.size] = _rank(heads, config, device, dtype)


def chosen_kernels(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[Kernel]:
    """Return the kernels on which the model's layers run a packed batch whose examples are longer than any window."""
    layers = _attention_layers(model, device, dtype)
    return list(dict.fromkeys(op.kernel_for(dtype, heads.size, has_window) for heads, has_window in layers))


def candidates(device: torch.device, head_size: int) -> dict[str, Callable[[], Kernel]]:
    """Return, by title, a function that loads each kernel that may beat FlashAttention-2 here."""
    major, found = torch.cuda.get_device_capability(device)[0], dict[str, Callable[[], Kernel]]()
    if torch.version.hip is not None or major not in (9, 10):
        return found
    if torch.backends.cudnn.enabled and torch.backends.cudnn.is_available() and head_size <= cudnn.MOST_HEAD_SIZE:
        if _compat.has_packed_cudnn(device):
            found[cudnn.CUDNN.title] = lambda: cudnn.CUDNN
        found[cudnn.CUDNN_BY_EXAMPLE.title] = lambda: cudnn.CUDNN_BY_EXAMPLE
    if major == 9 and flash.has_flash_3():
        found["FlashAttention-3"] = flash.load_flash_3
    if installed_version("flash-attn-4"):
        found["FlashAttention-4"] = flash.load_flash_4
    return found


def check(kernel: Kernel, heads: Heads, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the output, the logsumexp and the gradients are FlashAttention-2's, for long and short examples."""
    # Kernels are specialized for the number of query heads that share a key. Two such groups are enough.
    long, keys = cudnn.SHORTEST_ALONE, min(heads.keys, 2)
    heads = Heads(heads.queries // heads.keys * keys, keys, heads.size)
    sample = Sample.draw(heads, [29, long + 37, 1, 150, long, long], device, dtype)
    for window in (None, _WINDOW_CHECKED) if kernel.takes_windows else (None,):
        sample = sample._replace(call=sample.call._replace(window=window))
        names = "output", "logsumexp", "query's gradient", "key's gradient", "value's gradient"
        for name, found, right in zip(names, sample.results(kernel), sample.results(flash.FLASH_2), strict=True):
            if not (error := (found.float() - right).norm() / right.float().norm()) < _TOLERANCE:
                raise ArithmeticError(f"its {name} is off FlashAttention-2's by {error.item():.1e}")


def _attention_layers(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[tuple[Heads, bool]]:
    """Return the heads of each kind of layer that these kernels can run, and whether it has a sliding window."""
    if not (isinstance(model, PreTrainedModel) and can_wrap_attention(model)):
        return []
    found, configs = [], layer_configs(model.config)
    kinds = getattr(configs[-1], "layer_types", None) or ["sliding_attention"] * len(configs)
    for config, kind in zip(configs, kinds, strict=False):
        queries = getattr(config, "num_attention_heads", None)
        if not queries or getattr(config, "attn_logit_softcapping", None) or getattr(config, "attention_dropout", 0):
            continue
        size = getattr(config, "qk_head_dim", getattr(config, "head_dim", None)) or config.hidden_size // queries
        keys = getattr(config, "num_key_value_heads", None) or queries
        heads = Heads(queries, keys if queries % keys == 0 else queries, op.padded_head_size(size))
        if op.has_kernel(device, dtype, heads.size):
            found.append((heads, kind == "sliding_attention" and bool(getattr(config, "sliding_window", None))))
    return list(dict.fromkeys(found))


def _lengths_to_time(config: ParallelConfig) -> list[int]:
    """Return the example lengths on which to time the kernels. Similar runs get the same lengths.

    The examples fill a micro-batch with decreasing lengths, starting from the run's longest.
    """
    tokens = config.max_tokens or USUAL_TOKENS
    tokens, longest = (
        min(2 ** (size - 1).bit_length(), MOST_TOKENS_TIMED) for size in (tokens, config.max_seqlen or tokens)
    )
    tokens -= tokens // 50  # real batches are not quite full, and cuDNN has to pad them
    lengths: list[int] = []
    for share in itertools.cycle((1, 0.7, 0.4, 0.15)):
        if sum(lengths) == tokens:
            break
        lengths.append(min(math.ceil(share * longest), tokens - sum(lengths)))
    return lengths


def usable_kernels(heads: Heads, device: torch.device, dtype: torch.dtype) -> list[Kernel]:
    """Return the kernels that load and pass their check on every rank. All ranks call this."""
    kernels, failures = [flash.FLASH_2], {}
    for title, load in candidates(device, heads.size).items():
        try:
            check(kernel := load(), heads, device, dtype)
            kernels.append(kernel)
        except flash.NotDownloadedError as error:  # no fault of the user's: transformers installs `kernels`
            logger.info(f"{title} is left out, because {error}")
        except Exception as error:  # each library has errors of its own
            failures[title] = first_line(error)
    reports = gather_objects(([kernel.title for kernel in kernels], failures))
    for title, reason in {title: why for _, own in reports for title, why in own.items()}.items():
        warn(f"{title} cannot run here, so attention uses another kernel: {reason}")
    return [kernel for kernel in kernels if all(kernel.title in titles for titles, _ in reports)]


def _rank(heads: Heads, config: ParallelConfig, device: torch.device, dtype: torch.dtype) -> list[Kernel]:
    """Return the usable kernels, fastest first by rank 0's timings, or FlashAttention-2 alone if none was timed."""
    kernels, lengths, seconds = usable_kernels(heads, device, dtype), _lengths_to_time(config), {}
    if (config.max_seqlen or math.inf) < cudnn.SHORTEST_ALONE:  # then it is FlashAttention-2 by another name
        kernels = [kernel for kernel in kernels if kernel is not cudnn.CUDNN_BY_EXAMPLE]
    if len(kernels) > 1 and dist.get_rank() == 0:
        versions = [installed_version(name) for name in ("flash-attn-3", "flash-attn-4", "kernels")]
        key = [dtype, heads, lengths, [kernel.title for kernel in kernels], torch.backends.cudnn.version(), *versions]
        measure = functools.partial(time_kernels, kernels, heads, lengths, device, dtype)
        seconds = remembered_seconds("attention kernels", device, key, measure)
    seconds = gather_objects(seconds)[0]
    timed = [kernel for kernel in kernels if kernel.title in seconds]
    return sorted(timed, key=lambda kernel: seconds[kernel.title]) or [flash.FLASH_2]


def time_kernels(
    kernels: list[Kernel], heads: Heads, lengths: list[int], device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    """Return the seconds of a forward and a backward, by title. A kernel that fails at these sizes is left out."""
    sample, seconds = Sample.draw(heads, lengths, device, dtype), {}
    for kernel in kernels:
        try:
            seconds[kernel.title] = median_seconds(functools.partial(sample.results, kernel), device)
        except torch.OutOfMemoryError:  # which says nothing of the next run, and must not be remembered
            raise
        except Exception as error:
            warn(f"{kernel.title} fails at this model's heads, so attention uses another kernel: {first_line(error)}")
    return seconds
