"""Capturing the hidden states at a causal language model's head, for a reducer that needs no full logits.

The model runs unchanged, except that its head only records its input and returns a few probe logits, which reveal how
the model transforms its logits. The reducer then runs in a hook on the root module, before FSDP2 reshards the head's
weight.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moe_parallel.data.examples import IGNORE
from moe_parallel.distributed.collectives import local_chunk
from moe_parallel.distributed.layout import target_share
from moe_parallel.distributed.shards import VocabShard
from moe_parallel.errors import UsageError
from moe_parallel.loss.logit_transform import LogitTransform, fit_transform, probe_logits
from moe_parallel.models.packed_batch import PackedBatch
from moe_parallel.models.packing.apply import packed_attention
from moe_parallel.models.packing.sharing import share
from moe_parallel.models.patching import override_attrs
from moe_parallel.models.vocabulary import without_token_rows
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.state import ShardedState, get_state

# By the module that is called, and not in the state: a wrapper may do more to the logits than the model in it.
TRANSFORMS: WeakKeyDictionary[nn.Module, LogitTransform] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Head:
    """All that a reducer needs to make logits from hidden states."""

    module: nn.Module
    forward: Callable[[Tensor], Tensor]  # the module's own
    transform: LogitTransform
    vocab_size: int
    vocab_shard: VocabShard | None  # under loss parallelism, where the ranks of its group get the same tokens
    counts: Tensor | None = None  # [N]: in a prefix tree, how many examples have each target

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self.vocab_shard.group if self.vocab_shard else None

    @property
    def first_row(self) -> int:
        return self.vocab_shard.start if self.vocab_shard else 0


# From the head, the hidden states [N, H] of this rank's N targets, and those targets [N].
Reducer = Callable[[Head, Tensor, Tensor], Tensor]


class Reduced(NamedTuple):
    value: Tensor  # what the reducer returned
    num_targets: Tensor  # that this rank counts
    router_logits: Any  # of each MoE layer, if they were asked for
    positions: Tensor  # [N], in the flattened batch, of the tokens that predict this rank's targets
    rows: Tensor | None  # in a prefix tree there may be more `positions`, and this has each one's target among the N
    router_mask: Tensor | None  # how often each token of the router logits occurs in the batch, or None for once


class _Targets(NamedTuple):
    """This rank's targets. The fields are as in `Head` and `Reduced`."""

    counted: int  # how many of the batch's targets this rank counts
    tokens: Tensor  # the computed tokens that predict them
    ids: Tensor
    positions: Tensor
    counts: Tensor | None = None
    rows: Tensor | None = None


def reduce_at_head(
    model: Model,
    batch: Mapping[str, Any],
    reducer: Reducer,
    router_logits: bool = False,
    forward: Callable[..., Any] | None = None,
    share_prefixes: bool = False,
) -> Reduced:
    """Run the model on the batch, with `reducer` in place of its head.

    From within a call of the model, whose hooks have already run, pass the model's `forward`. With `share_prefixes`,
    the batch is searched for prefixes that can be computed once. A loader's batch brings its own.
    """
    if "labels" not in batch:
        raise UsageError(
            "The batch has no labels. Add labels as a copy of input_ids, with -100 where there is to be no loss."
        )
    state, head = get_state(model), model.get_output_embeddings()
    weight = without_token_rows(head).weight
    device, vocab_size = state.device if state.meshes else weight.device, len(weight)
    labels, packed = batch["labels"], PackedBatch.of_labelled(batch)
    if packed is not None:
        labels = labels.masked_fill(packed.starts.to(labels.device), IGNORE)
    shifted = F.pad(labels[..., 1:], (0, 1), value=IGNORE).flatten()
    mask, num_tokens = batch.get("attention_mask"), len(shifted)
    if shared := share(unwrap(model), batch, packed, share_prefixes):
        batch, mask, num_tokens = shared.inputs, shared.counts, shared.forest.size
        packed = PackedBatch.of_forest(shared.forest)
    targets = (
        _shared_targets(state, shifted.cpu(), shared.computed, device) if shared else _targets(state, shifted, device)
    )
    num_targets = shifted.new_full((), targets.counted, device=device)

    inputs = {k: v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for k, v in batch.items()}
    inputs.update(labels=None, use_cache=False, return_dict=True)
    if router_logits or getattr(model.config, "output_router_logits", False):
        inputs["output_router_logits"] = router_logits
    head_forward, noted = head.forward, []

    def note_input(hidden: Tensor) -> Tensor:
        noted.append(hidden)
        return hidden.new_zeros(1, 1, vocab_size) if model in TRANSFORMS else probe_logits(vocab_size, device)

    def reduce(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, Any]:
        if len(noted) != 1 or noted[0].shape[:-1].numel() != num_tokens:
            raise UsageError(
                "The labels do not line up with the positions that the model predicts. Give one label for each "
                "position."
            )
        if model not in TRANSFORMS:
            TRANSFORMS[model] = fit_transform(output.logits, vocab_size)
        whole = Head(
            module=head,
            forward=head_forward,
            transform=TRANSFORMS[model],
            vocab_size=vocab_size,
            vocab_shard=state.vocab_shard,
            counts=targets.counts,
        )
        # Through the head's own call, in case it is an FSDP2 unit of its own.
        with override_attrs({(head, "forward"): lambda hidden: reducer(whole, hidden, targets.ids)}):
            value = head(noted.pop().flatten(0, -2).index_select(0, targets.tokens))
        return value, output.get("router_logits") if router_logits else None

    with packed_attention(unwrap(model), packed, device) as packing, override_attrs({(head, "forward"): note_input}):
        if forward:
            value, logits = reduce(model, (), forward(**inputs | packing))
        else:
            with model.register_forward_hook(reduce, prepend=True):
                value, logits = model(**inputs | packing)
    return Reduced(value, num_targets, logits, targets.positions, targets.rows, mask)


def _targets(state: ShardedState, shifted: Tensor, device: torch.device) -> _Targets:
    positions = (shifted != IGNORE).nonzero()[:, 0]
    own, counted = _local_targets(state, len(positions))
    positions = positions[own.start : own.stop]
    positions, ids = (t.to(device, non_blocking=True) for t in (positions, shifted[positions].long()))
    return _Targets(len(counted), positions, ids, positions)


def _shared_targets(state: ShardedState, shifted: Tensor, computed: Tensor, device: torch.device) -> _Targets:
    """Return the targets of a prefix tree. Where several examples have the same target of a token, it is one target."""
    positions = (shifted != IGNORE).nonzero()[:, 0]
    pairs, rows, counts = (computed[positions] << 32 | shifted[positions]).unique(
        return_inverse=True, return_counts=True
    )
    own, counted = _local_targets(state, len(pairs))
    is_own, pairs = (rows >= own.start) & (rows < own.stop), pairs[own.start : own.stop]
    tensors = pairs >> 32, pairs & 2**32 - 1, positions[is_own], counts[own.start : own.stop], rows[is_own] - own.start
    on_device = (tensor.to(device, non_blocking=True) for tensor in tensors)
    return _Targets(int(counts[counted.start : counted.stop].sum()), *on_device)


def _local_targets(state: ShardedState, count: int) -> tuple[range, range]:
    """Return which of `count` targets this rank computes, and which of those it counts.

    The ranks that have the same batch shard its targets.
    """
    if state.meshes is None:
        return range(count), range(count)
    part, parts = target_share(state.layout, dist.get_rank())
    each, rest = divmod(count, parts)
    own = range(part * each + min(part, rest), (part + 1) * each + min(part + 1, rest))
    return own, own[local_chunk(len(own), state.meshes.groups["tensor"])] if state.layout.loss_parallel else own
