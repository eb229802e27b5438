"""The memory of eager attention, which keeps a probability for every query, key and head."""

from typing import NamedTuple

from torch import nn
from transformers import PretrainedConfig

from moe_parallel.models.attention.by_example import query_blocks

# While a block's scores are made, or their gradient is, about this many tensors of that size exist beside what is kept.
_TEMPORARIES = 2


class Bytes(NamedTuple):
    kept: float = 0  # for the backward, unless it is recomputed
    temporaries: float = 0
    mask: float = 0  # which all layers with the same window share, and keep in every mode


class EagerAttention(NamedTuple):
    """The settings that decide the memory of one layer's eager attention."""

    heads: int
    repeated: int  # elements a key that are copied, so that each head has its own key and value
    window: int | None
    has_sinks: bool  # with which the softmax is in the compute dtype, and not in fp32
    extra_copies: int  # of the scores, for a soft cap and for dropout

    @classmethod
    def of(cls, block: nn.Module, config: PretrainedConfig, heads: int, repeated: int) -> "EagerAttention":
        window = getattr(block, "sliding_window", getattr(config, "sliding_window", None))
        has_sinks = any(name.endswith("sinks") for name, _ in block.named_parameters())
        caps, drops = (bool(getattr(config, name, None)) for name in ("attn_logit_softcapping", "attention_dropout"))
        return cls(heads, repeated, window, has_sinks, extra_copies=caps + 2 * drops)

    def bytes_for(self, tokens: int, max_seqlen: int, packed: bool, itemsize: int) -> Bytes:
        """Return the bytes for all heads, on examples of `max_seqlen` tokens.

        Unless the examples are `packed`, each one has a whole T x T attention matrix.
        """
        blocks = query_blocks if packed else lambda length, window: [(range(length), range(length))]
        examples, rest = divmod(tokens, max_seqlen)
        one_example = blocks(max_seqlen, self.window)
        everything = examples * one_example + blocks(rest, self.window)
        scores = [self.heads * len(queries) * len(keys) for queries, keys in everything]
        repeated = self.repeated * sum(len(keys) for _, keys in everything)

        softmax_size = itemsize if self.has_sinks else 4
        # The probabilities once more, as they multiply the values. The softmax's backward finds that copy freed.
        narrowed_size = itemsize if softmax_size > itemsize else 0
        kept_size = softmax_size + narrowed_size + self.extra_copies * itemsize
        # Packed examples run in turn, and those of one length share their masks.
        at_once = max(scores) if packed else sum(scores)
        mask = sum(len(queries) * len(keys) for queries, keys in (one_example if packed else everything))
        return Bytes(
            kept=kept_size * sum(scores) + itemsize * repeated,
            temporaries=(_TEMPORARIES * softmax_size - narrowed_size) * at_once,
            mask=itemsize * mask,
        )
