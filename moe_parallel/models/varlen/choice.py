"""FlashAttention-3 in the place of torch's own flash kernel, on a Hopper card that has it installed."""

import importlib.util

import torch
from torch import Tensor
from torch.nn import attention
from transformers import PreTrainedModel

from moe_parallel.errors import first_line, logger, warn
from moe_parallel.models import varlen
from moe_parallel.models.layers import layer_configs
from moe_parallel.models.wrappers import Model

_PACKAGE, _NAME = "flash_attn_interface", "FA3"
_TOLERANCE = 3e-2


def use_flash_attention_3(model: Model, device: torch.device, dtype: torch.dtype) -> None:
    """It holds for the whole process, so a kernel that the user has chosen stays. It has to match torch's first."""
    is_hopper = device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9
    if not (is_hopper and importlib.util.find_spec(_PACKAGE)) or attention.current_flash_attention_impl():
        return
    if not isinstance(model, PreTrainedModel):
        return
    configs = [config for config in layer_configs(model.config) if getattr(config, "num_attention_heads", None)]
    sizes = {
        getattr(c, "qk_head_dim", getattr(c, "head_dim", None)) or c.hidden_size // c.num_attention_heads
        for c in configs
    }
    sizes = {size for size in sizes if varlen.has_kernel(device, dtype, size)}
    if not sizes or any(getattr(config, "attention_dropout", 0) for config in configs):  # which it lacks
        return

    expected = [_small_case(device, dtype, size) for size in sizes]
    try:
        attention.activate_flash_attention_impl(_NAME)
        for size, right in zip(sizes, expected, strict=True):
            if not (error := (_small_case(device, dtype, size) - right).norm() / right.norm()) < _TOLERANCE:
                raise ArithmeticError(f"on a small input it is off torch's own by {error.item():.1e}")
    except Exception as failure:
        if attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()
        warn(
            f"FlashAttention-3 is installed but cannot run, so torch's own does: {first_line(failure)}", every_rank=True
        )
        return
    logger.info("Attention runs on FlashAttention-3.")


def runs_flash_attention_3() -> bool:
    return attention.current_flash_attention_impl() == _NAME


def _small_case(device: torch.device, dtype: torch.dtype, head_size: int) -> Tensor:
    """The outputs and the gradients of two packed examples with grouped heads, with and without a window."""
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [
            torch.randn(48, heads, head_size, generator=generator, device="cpu").to(device, dtype).requires_grad_()
            for heads in (4, 2, 2)
        ]
        cu_seqlens, results = torch.tensor([0, 29, 48], dtype=torch.int32, device=device), []
        for window in (None, 8):
            out = varlen.attend(inputs[0], inputs[1], inputs[2], cu_seqlens, 29, window, None)
            results += [out.detach(), *torch.autograd.grad(out, inputs, inputs[0].detach())]
    return torch.cat([result.float().flatten() for result in results])
