"""The hidden states at a causal language model's head, for a reducer that needs no full logits.

The model runs as it is, but its head only notes its input and returns a few probe logits, which show what the model
does to logits. The reducer then runs in a hook on the root module, before FSDP2 lets go of the head's weight.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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


def reduce_at_head(
    model: Model,
    batch: Mapping[str, Any],
    reducer: Reducer,
    router_logits: bool = False,
    forward: Callable[..., Any] | None = None,
) -> Reduced:
    """Run the model on the batch, with `reducer` in place of its head.

    From within a call of the model, whose hooks have already run, pass the model's `forward`.
    """
    if "labels" not in batch:
        raise UsageError("The batch has no labels. Give a copy of input_ids, with -100 where there is to be no loss.")
    state, head = get_state(model), model.get_output_embeddings()
    weight = without_token_rows(head).weight
    device, vocab_size = state.device if state.meshes else weight.device, len(weight)
    labels, packed = batch["labels"], PackedBatch.of_labelled(batch)
    if packed is not None:
        labels = labels.masked_fill(packed.starts.to(labels.device), IGNORE)
    shifted = F.pad(labels[..., 1:], (0, 1), value=IGNORE).flatten()
    positions, count = _local_targets(state, (shifted != IGNORE).nonzero()[:, 0])
    num_targets = shifted.new_full((), count, device=device)
    positions, targets = (t.to(device, non_blocking=True) for t in (positions, shifted[positions].long()))

    inputs = {k: v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for k, v in batch.items()}
    inputs.update(labels=None, use_cache=False, return_dict=True)
    if router_logits or getattr(model.config, "output_router_logits", False):
        inputs["output_router_logits"] = router_logits
    head_forward, noted = head.forward, []

    def note_input(hidden: Tensor) -> Tensor:
        noted.append(hidden)
        return hidden.new_zeros(1, 1, vocab_size) if model in TRANSFORMS else probe_logits(vocab_size, device)

    def reduce(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, Any]:
        if len(noted) != 1 or noted[0].shape[:-1].numel() != len(shifted):
            raise UsageError("The labels do not line up with the positions that the model predicts. Give one for each.")
        if model not in TRANSFORMS:
            TRANSFORMS[model] = fit_transform(output.logits, vocab_size)
        whole = Head(
            module=head,
            forward=head_forward,
            transform=TRANSFORMS[model],
            vocab_size=vocab_size,
            vocab_shard=state.vocab_shard,
        )
        # Through the head's own call, in case it is an FSDP2 unit of its own.
        with override_attrs({(head, "forward"): lambda hidden: reducer(whole, hidden, targets)}):
            value = head(noted.pop().flatten(0, -2).index_select(0, positions))
        return value, output.get("router_logits") if router_logits else None

    with packed_attention(unwrap(model), packed, device) as packing, override_attrs({(head, "forward"): note_input}):
        if forward:
            value, logits = reduce(model, (), forward(**inputs | packing))
        else:
            with model.register_forward_hook(reduce, prepend=True):
                value, logits = model(**inputs | packing)
    return Reduced(value, num_targets, logits, positions)


def _local_targets(state: ShardedState, positions: Tensor) -> tuple[Tensor, int]:
    """Return the positions of this rank's targets, and how many of them this rank counts.

    The ranks that have the same batch shard its targets.
    """
    if state.meshes is None:
        return positions, len(positions)
    part, parts = target_share(state.layout, dist.get_rank())
    positions = positions.tensor_split(parts)[part]
    if not state.layout.loss_parallel:
        return positions, len(positions)
    counted = local_chunk(len(positions), state.meshes.groups["tensor"])
    return positions, counted.stop - counted.start
