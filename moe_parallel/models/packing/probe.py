"""Testing a tiny copy of a model, mainly to learn whether its examples stay independent when they are packed.

The copy has the model's own code and settings, small sizes and random weights, and runs on the CPU. So the answer is
the same on every rank, and is known before any weight is read.
"""

import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.utils import logging

from moe_parallel import _compat
from moe_parallel.data.prefixes import Forest
from moe_parallel.errors import first_line
from moe_parallel.models.attention.packed import attention_of, has_only_eager, wrap_attention
from moe_parallel.models.layers import LayerStack, find_layers
from moe_parallel.models.moe.structure import find_attention
from moe_parallel.models.packed_batch import PackedBatch, running_packed
from moe_parallel.models.packing.decoder_call import Mixers, call_decoder
from moe_parallel.models.patching import argument_names, as_keywords, original_class, override_attrs
from moe_parallel.models.recurrent.blocks import blocks_on_our_ops, find_recurrent, wrap_recurrent
from moe_parallel.models.shrink import FEW_HEADS_AND_EXPERTS, layers_with_every_kind, shrunk
from moe_parallel.models.sparse.blocks import wrap_sparse
from moe_parallel.models.sparse.sizes import find_selectors, is_compressor, sparse_blocks

# One is longer than the copy's windows and chunks, and one shorter than a convolution. No other size is one of these.
_LENGTHS = (7, 19, 3)
_TOLERANCE = 1e-4
_CPU = torch.device("cpu")


class LayerInput(NamedTuple):
    """A tensor that layers get beside the hidden states."""

    token_dims: set[int]  # those of its dimensions that have an entry for each token
    is_carried: bool  # an earlier layer has returned it
    is_for_attention: bool  # the layer hands it to a block that mixes tokens
    grows: bool  # from layer to layer, as the decoder appends the layers' outputs to it


@dataclass(frozen=True, kw_only=True)
class Findings:
    failure: str | None = None  # why the copy could not be built or run
    why_not_isolated: str | None = None  # completes "The model ...", unless packed examples come out as they do alone
    why_not_shared: str | None = None  # the same, unless the paths of a prefix tree come out as they do when packed
    uses_our_kernels: bool = False  # they give the values of its eager attention and of its recurrent blocks
    layer_inputs: dict[str, LayerInput] = field(default_factory=dict)
    router_outputs: Literal["logits", "probabilities", "neither"] | None = None  # what it returns as `router_logits`


def probe(model: PreTrainedModel, may_pack: bool) -> Findings:
    """Compare a tiny copy of the model on a packed sequence with the same examples run one by one.

    The copy is tried on our kernels first, and then without them. The examples are packed only if `may_pack` is set.
    """
    with _quiet_on_the_cpu():
        try:
            tiny = _tiny_copy(model)
            ids = torch.randint(2, tiny.get_input_embeddings().num_embeddings, (1, sum(_LENGTHS)))
            alone, seen = _run_alone(tiny, ids)
        except Exception as error:  # each family's sizes depend on each other in its own way
            return Findings(failure=f"{type(error).__name__}: {first_line(error)}")
        replaces_eager = may_pack and has_only_eager(model)
        has_kernels = replaces_eager or any(blocks_on_our_ops(layer) for layer in find_layers(tiny))
        prepared = _prepared(copy.deepcopy(tiny), True, replaces_eager, may_pack) if has_kernels else None
        if prepared and not _mismatch(prepared, ids, alone, may_pack):
            return Findings(
                uses_our_kernels=True, why_not_shared=_tree_mismatch(prepared, ids) if may_pack else None, **seen
            )
        if not may_pack:
            return Findings(**seen)
        reason = _mismatch(_prepared(tiny, False, False, True), ids, alone, True)
        return Findings(why_not_isolated=reason, why_not_shared=reason or _tree_mismatch(tiny, ids), **seen)


def _tiny_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Build a tiny copy of the model's decoder, with random weights."""
    decoder: Any = LayerStack.of(model, "Packing", allows_towers=True).decoder
    config = shrunk(decoder.config, FEW_HEADS_AND_EXPERTS, layers_with_every_kind(model))
    if getattr(config, "attn_logit_softcapping", None):
        config.attn_logit_softcapping = 1.0  # so that it shows
    _compat.set_attention_implementation(config, "eager" if attention_of(model) == "eager" else "sdpa")
    _compat.set_experts_implementation(config, "eager")
    with original_class(decoder), no_init_weights():
        tiny = type(decoder)(config).float().eval()
    # A family's own initialization may forget a token at once, or leave a branch at zero.
    for parameter in tiny.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.5)
    if missing := _recurrent_classes(model) - _recurrent_classes(tiny):
        raise LookupError(f"its config builds no {min(missing)}")
    return tiny


def _recurrent_classes(model: nn.Module) -> set[str]:
    blocks = [block for layer in find_layers(model) for block in find_recurrent(layer)]
    return {type(block).forward.__qualname__.partition(".")[0] for block in blocks}


def _run_alone(tiny: PreTrainedModel, ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Run the examples one by one on the family's own code. Return their hidden states and fields of `Findings`."""
    given: dict[str, list[Tensor]] = {}
    returned: list[Any] = []
    attended: list[Any] = []
    choices: list[Tensor] = []

    def note_inputs(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        for name, value in as_keywords(layer, args, kwargs).items():
            if isinstance(value, Tensor) and name != argument_names(layer)[0] and max(_LENGTHS) in value.shape:
                given.setdefault(name, []).append(value)

    def note_attended(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        attended.extend((*args, *kwargs.values()))

    with contextlib.ExitStack() as stack:
        for layer in find_layers(tiny):
            hooks = [
                layer.register_forward_pre_hook(note_inputs, with_kwargs=True),
                layer.register_forward_hook(lambda _, __, out: returned.extend(_as_tuple(out)[1:])),
                *(block.register_forward_pre_hook(note_attended, with_kwargs=True) for block in find_attention(layer)),
                *(
                    selector.register_forward_hook(lambda _, __, out: choices.append(_as_tuple(out)[0]))
                    for selector in find_selectors(layer)
                    if not is_compressor(selector)
                ),
            ]
            for hook in hooks:
                stack.enter_context(hook)
        stack.enter_context(_on_plain_torch(tiny))
        outputs = [tiny(input_ids=own, use_cache=False, output_router_logits=True) for own in ids.split(_LENGTHS, 1)]
    if choices and not any(map(_drops_keys, choices)):
        raise LookupError("its indexer drops no key at the sizes that we know how to set")
    layer_inputs = {
        name: LayerInput(
            token_dims={dim for dim, size in enumerate(values[0].shape) if size == max(_LENGTHS)},
            is_carried=any(values[-1] is each for each in returned),
            is_for_attention=any(value is each for value in values for each in attended),
            grows=values[0].shape != values[-1].shape,
        )
        for name, values in given.items()
    }
    hidden = torch.cat([output.last_hidden_state for output in outputs], dim=1)
    return hidden, {"layer_inputs": layer_inputs, "router_outputs": _kind_of(outputs[1].get("router_logits") or ())}


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


def _drops_keys(indices: Tensor) -> bool:
    """Whether an indexer has dropped a key for some query: it has chosen fewer positions than its last one implies."""
    return bool(indices.numel() and (indices.amax(-1) >= (indices >= 0).sum(-1)).any())


def _kind_of(router_outputs: Any) -> str:
    if not router_outputs or not all(isinstance(each, Tensor) for each in router_outputs):
        return "neither"
    if any(each.min() < 0 for each in router_outputs):
        return "logits"
    return "probabilities" if all((each.sum(-1) - 1).abs().max() < 1e-3 for each in router_outputs) else "neither"


def _prepared(tiny: PreTrainedModel, uses_our_ops: bool, replaces_eager: bool, packs: bool) -> PreTrainedModel:
    if _recurrent_classes(tiny):
        wrap_recurrent(tiny, uses_our_ops)
    if packs and sparse_blocks(tiny):
        wrap_sparse(tiny)
    if packs:
        wrap_attention(tiny, replaces_eager)
    return tiny


def _mismatch(tiny: PreTrainedModel, ids: Tensor, alone: Tensor, packed: bool) -> str | None:
    try:
        if packed:
            found = _run_packed(tiny, ids, _positions(_LENGTHS), PackedBatch.of_lengths(_LENGTHS))
        else:
            with _on_plain_torch(tiny), running_packed(None):
                parts = [tiny(input_ids=own, use_cache=False).last_hidden_state for own in ids.split(_LENGTHS, 1)]
                found = torch.cat(parts, dim=1)
    except Exception as error:  # its code needs more of a mask, or of a kernel, than ours give
        return f"fails on a packed sequence ({first_line(error)})"
    return None if _is_close(found, alone) else "lets one packed example change the next"


def _tree_mismatch(tiny: PreTrainedModel, ids: Tensor) -> str | None:
    """Compare a prefix tree with its paths as packed examples, which the model has been found to keep apart."""
    trunk, others = ids[0, : max(_LENGTHS)], ids[0, -4:]
    paths = [trunk, torch.cat([trunk[:13], others]), torch.cat([trunk[:2], others])]
    forest, lengths = Forest.of([path.numpy() for path in paths], shortest=1), list(map(len, paths))
    expanded, positions = torch.cat(paths)[None], _positions(lengths)
    try:
        expected = _run_packed(tiny, expanded, positions, PackedBatch.of_lengths(lengths))
        found = _run_packed(tiny, expanded[:, forest.kept], positions[:, forest.kept], PackedBatch.of_forest(forest))
    except Exception as error:
        return f"fails on a prefix tree ({first_line(error)})"
    return None if _is_close(found[:, forest.index], expected) else "gives other results on a prefix tree"


def _run_packed(tiny: PreTrainedModel, ids: Tensor, positions: Tensor, batch: PackedBatch) -> Tensor:
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
    with _on_plain_torch(tiny), running_packed(batch):
        return call_decoder(tiny, tiny, Mixers.of(tiny), lambda: None, **inputs).last_hidden_state


def _positions(lengths: Sequence[int]) -> Tensor:
    return torch.cat([torch.arange(length) for length in lengths])[None]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((F.pairwise_distance(found, expected, eps=0) <= _TOLERANCE * expected.norm(dim=-1)).all())


def _on_plain_torch(tiny: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the recurrent blocks call their plain torch functions.

    Older releases of transformers would call an installed library's GPU kernels with the copy's CPU tensors.
    """
    blocks = [block for layer in find_layers(tiny) for block in find_recurrent(layer)]
    sources: set[Any] = {sys.modules[type(block).forward.__module__] for block in blocks}
    return override_attrs(
        {
            (source, name): inspect.unwrap(function)
            for source in sources
            for name, function in inspect.getmembers(source, inspect.isfunction)
            if function.__module__ == source.__name__
        }
    )


@contextlib.contextmanager
def _quiet_on_the_cpu() -> Iterator[None]:
    """Run on the CPU with a separate random state, and hide warnings that would seem to be about the real model."""
    onednn: Any = torch.backends.mkldnn
    verbosity, uses_onednn = logging.get_verbosity(), onednn.enabled
    logging.set_verbosity_error()
    onednn.enabled = False  # a lower matmul precision would have it round fp32
    try:
        with (
            torch.random.fork_rng([]),
            _CPU,
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logging.set_verbosity(verbosity)
        onednn.enabled = uses_onednn
