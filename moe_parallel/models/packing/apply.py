"""Which models can take packed examples, and running one on them."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_parallel import _compat
from moe_parallel.errors import UsageError, some, warn
from moe_parallel.models.attention.packed import attention_of, can_wrap_attention, has_only_eager, wrap_attention
from moe_parallel.models.layers import LayerStack, find_layers
from moe_parallel.models.packed_batch import PackedBatch, running_packed
from moe_parallel.models.packing.adaptive_rope import scale_rope_by_example
from moe_parallel.models.packing.decoder_call import Mixers, call_decoder, unpackable
from moe_parallel.models.packing.probe import Findings, probe
from moe_parallel.models.patching import attached, wrap_forward
from moe_parallel.models.recurrent.blocks import blocks_on_our_ops, find_recurrent, wrap_recurrent
from moe_parallel.models.recurrent.self_check import choose_fast_kernels
from moe_parallel.models.recurrent.sizes import BlockSizes, sizes_of
from moe_parallel.models.sparse.blocks import wrap_sparse
from moe_parallel.models.sparse.sizes import sparse_blocks
from moe_parallel.models.wrappers import pretrained_in, unwrap

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


@dataclass
class PackingState:
    """The cached facts about how a model mixes tokens. The two dictionaries are keyed by attention implementation."""

    findings: dict[str, Findings] = field(default_factory=dict)
    packing_unsupported_reasons: dict[str, str | None] = field(default_factory=dict)
    has_our_kernels: bool = False  # `apply_linear_memory_kernels` has been called
    fast_kernels: tuple[str, ...] = ()  # those of the libraries that its recurrent blocks run on

    @property
    def has_fast_scans(self) -> bool:
        return bool(set(self.fast_kernels) - {"convolution"})


def packing_state(model: nn.Module) -> PackingState:
    return attached(unwrap(pretrained_in(model)), PackingState)


def packing_unsupported_reason(model: PreTrainedModel) -> str | None:
    """Return why packed examples would affect each other, as the end of the sentence "The model ...", or None."""
    if reason := _reason_in_its_structure(model):
        return reason
    findings = findings_of(model)
    if findings.failure and not any(Mixers.of(model)):  # it mixes tokens only through the attention that we wrap
        return None
    if findings.failure:
        kind = "recurrent blocks" if is_hybrid(model) else "sparse attention"
        return f"has {kind}, and a small copy of it fails to run ({findings.failure})"
    return findings.why_not_isolated


def findings_of(model: PreTrainedModel) -> Findings:
    known = packing_state(model).findings
    if (implementation := attention_of(model)) not in known:
        known[implementation] = probe(model, may_pack=_reason_in_its_structure(model) is None)
    return known[implementation]


def is_hybrid(model: nn.Module) -> bool:
    return any(find_recurrent(layer) for layer in find_layers(model))


def replaces_eager(model: PreTrainedModel) -> bool:
    """Whether our kernels run in the place of the model's eager attention."""
    return has_only_eager(model) and cached_unsupported_reason(model) is None and findings_of(model).uses_our_kernels


def recurrent_sizes(model: PreTrainedModel, layer: nn.Module) -> dict[nn.Module, BlockSizes | None]:
    """Return the sizes of each recurrent block in the layer, with None for one that runs its family's own code."""
    blocks = find_recurrent(layer)
    ours = blocks_on_our_ops(layer) if blocks and findings_of(model).uses_our_kernels else []
    return {
        block: sizes_of(block, model.config.get_text_config().hidden_size) if block in ours else None
        for block in blocks
    }


def _has_attention_interface(model: PreTrainedModel) -> bool:
    """Whether the model uses transformers' attention interface. Most hybrids use it without declaring so."""
    sources = [sys.modules.get(type(layer).forward.__module__) for layer in find_layers(model)]
    uses_it = all(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources)
    return model.is_backend_compatible() or (uses_it and any(Mixers.of(model)))


def _reason_in_its_structure(model: PreTrainedModel) -> str | None:
    """Return a reason against packing that is visible in the model's structure, or None.

    These are the reasons that a few tokens on a tiny copy would not reveal, or that keep the copy from being tried.
    """
    config, implementation = model.config.get_text_config(), attention_of(model)
    if not _has_attention_interface(model) or "position_ids" not in inspect.signature(model.forward).parameters:
        return "does not use transformers' attention interface"
    if any(type(module).__name__.endswith("NgramEmbedding") for module in model.modules()):
        return "mixes tokens outside its attention"
    mixers = Mixers.of(model)
    if mixers.own_masks and not can_wrap_attention(model):
        return f"runs its {'sparse' if mixers.sparse else 'biased'} attention on {implementation}"
    if mixers.sparse and getattr(config, "attention_dropout", None):
        return "has dropout in its sparse attention"
    layers = find_layers(model)
    recurrent = {module for layer in layers for block in find_recurrent(layer) for module in block.modules()}
    kinds = {*(getattr(config, "layer_types", None) or ()), *(getattr(config, "layers_block_type", None) or ())}
    if (others := kinds - _ATTENTION_LAYERS - {"moe", "mlp"}) and not any(mixers):
        return f"has layers of type {min(map(str, others))}"
    modules = (module for layer in layers for module in layer.modules() if module not in recurrent)
    if any(isinstance(module, nn.Conv1d) or hasattr(module, "dt_proj") for module in modules):
        return "mixes tokens outside its attention"
    if can_wrap_attention(model):
        return None
    if getattr(config, "attn_temperature_tuning", False):
        return f"scales {implementation} by a token's place in the sequence"
    return (
        None if "flash" in implementation or implementation == "flex_attention" else f"runs {implementation} attention"
    )


def apply_linear_memory_kernels(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Put our kernels in the place of eager attention and into the recurrent blocks, if that has not been done."""
    if not isinstance(model, PreTrainedModel):
        return
    state = packing_state(model)
    if for_eager := replaces_eager(model):
        wrap_attention(model, replaces_eager=True)
    if state.has_our_kernels:
        return
    _compat.remove_hub_kernels(model)
    if has_blocks := _has_attention_interface(model) and is_hybrid(model):
        blocks = {
            block: sizes for layer in find_layers(model) for block, sizes in recurrent_sizes(model, layer).items()
        }
        state.fast_kernels = choose_fast_kernels(filter(None, blocks.values()), device, dtype)
        wrap_recurrent(model, findings_of(model).uses_our_kernels, state.fast_kernels)
        if device.type == "cuda" and (others := {type(block).__name__ for block in blocks if blocks[block] is None}):
            warn(
                f"{some(sorted(others))} runs on transformers' own code, one example at a time, and cannot be "
                "compiled. transformers' own warnings say which kernels to install for it."
            )
    if is_sparse := bool(sparse_blocks(model)) and cached_unsupported_reason(model) is None:
        wrap_sparse(model)
    mixers = Mixers(has_blocks, is_sparse, has_blocks and Mixers.of(model).position_bias)
    if device.type == "cuda" and (mixers.position_bias or (has_only_eager(model) and not for_eager)):
        warn("This model runs its own attention code, whose memory grows with the square of an example's length.")
    with contextlib.suppress(UsageError):  # if it has no single stack of layers
        decoder = LayerStack.of(model, "Packing", allows_towers=True).decoder
        scale_rope_by_example(decoder)
        if _has_attention_interface(model) and not (has_blocks and findings_of(model).failure):
            wrap_forward(decoder, call_decoder, decoder, mixers, functools.partial(cached_unsupported_reason, model))
    state.has_our_kernels = True


def without_padding(model: PreTrainedModel, batch: Mapping[str, Any]) -> tuple[Mapping[str, Any], Tensor | None]:
    """Return a padded batch of text as one packed sequence, and each token's index in the flattened batch.

    Any other batch, and any batch for a model that cannot pack, is returned unchanged, with None for the indices.
    """
    tensors = {name for name, value in batch.items() if isinstance(value, Tensor)}
    if tensors != {"input_ids", "attention_mask", "labels"} or batch["attention_mask"].ndim != 2:
        return batch, None
    mask = batch["attention_mask"].cpu().bool()
    has_gaps = (F.pad(mask, (1, 0)).int().diff() > 0).sum(1).max() > 1
    if has_gaps or not mask.any() or cached_unsupported_reason(model):
        return batch, None
    places = mask.flatten().nonzero()[:, 0]
    packed = {name: batch[name].flatten()[places.to(batch[name].device)][None] for name in ("input_ids", "labels")}
    others = {name: value for name, value in batch.items() if name not in tensors}
    return others | packed | {"position_ids": (mask.cumsum(1) - 1)[mask][None]}, places


@contextlib.contextmanager
def packed_attention(
    model: PreTrainedModel, packed: PackedBatch | None, device: torch.device
) -> Iterator[dict[str, Any]]:
    """Yield the inputs that, within this context, make the model keep the batch's examples apart."""
    if packed is None or (cached_unsupported_reason(model) and not packed.has_several_in_a_sequence):
        yield {}
        return
    if reason := cached_unsupported_reason(model):
        raise unpackable(reason)
    apply_linear_memory_kernels(model, device, model.dtype)
    with running_packed(packed):
        yield _attention_inputs(model, packed, device)


def _attention_inputs(model: PreTrainedModel, packed: PackedBatch, device: torch.device) -> dict[str, Any]:
    if wrap_attention(model):
        # With a mask, transformers does not search the position ids for packing, which takes a host sync.
        return {"attention_mask": torch.ones(packed.starts.shape, dtype=torch.bool, device=device)}
    # flash and flex attention go by the position ids. With cu_seqlens, flash needs no host sync to find them.
    cu_seqlens = packed.cu_seqlens
    sizes = {"cu_seq_lens": cu_seqlens.to(device, non_blocking=True), "max_length": int(cu_seqlens.diff().max())}
    hints = {f"{name}_{side}": value for name, value in sizes.items() for side in "qk"}
    return {"attention_mask": None, **(hints if "flash" in attention_of(model) else {})}


def cached_unsupported_reason(model: PreTrainedModel) -> str | None:
    known = packing_state(model).packing_unsupported_reasons
    if (implementation := attention_of(model)) not in known:
        known[implementation] = packing_unsupported_reason(model)
    return known[implementation]
