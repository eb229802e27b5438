"""The memory of eager attention, which keeps a probability for every query, key and head."""

from typing import Any, NamedTuple

from torch import nn

from moe_parallel.parallel.packed import query_blocks

# While a block's scores are made, or their gradient is, about this many tensors of that size exist beside what is kept.
_TEMPORARIES = 3


class EagerAttention(NamedTuple):
    """Of one layer."""

    heads: int
    repeated: int  # elements a key that are copied, so that each head has its own key and value
    window: int | None
    has_sinks: bool  # with which the softmax is in the compute dtype, and not in fp32
    extra_copies: int  # of the scores, for a soft cap and for dropout

    @classmethod
    def of(cls, block: nn.Module, config: Any, heads: int, repeated: int) -> "EagerAttention":
        window = getattr(block, "sliding_window", getattr(config, "sliding_window", None))
        has_sinks = any(name.endswith("sinks") for name, _ in block.named_parameters())
        caps, drops = (bool(getattr(config, name, None)) for name in ("attn_logit_softcapping", "attention_dropout"))
        return cls(heads, repeated, window, has_sinks, extra_copies=caps + 2 * drops)

    def bytes_for(self, tokens: int, longest: int | None, itemsize: int) -> tuple[float, float]:
        """What the layer keeps for its backward, and its largest temporaries, for all heads.

        `longest` is that of a packed row's examples, which run one by one. With None, all tokens are one square.
        """
        if longest is None:
            blocks = [(range(tokens), range(tokens))]
        else:
            whole, rest = divmod(tokens, longest)
            blocks = whole * query_blocks(longest, self.window) + query_blocks(rest, self.window)
        softmax_size = itemsize if self.has_sinks else 4
        kept_size = softmax_size + self.extra_copies * itemsize
        if softmax_size > itemsize:
            kept_size += itemsize  # the probabilities once more, as they multiply the values
        scores = [self.heads * len(queries) * len(keys) for queries, keys in blocks]
        repeated = self.repeated * sum(len(keys) for _, keys in blocks)
        return kept_size * sum(scores) + itemsize * repeated, _TEMPORARIES * softmax_size * max(scores, default=0)
