"""What sparse or compressed attention adds to a layer's memory."""

from typing import NamedTuple

from torch import nn

from moe_parallel.models.sparse.indexer import MOST_SCORES
from moe_parallel.models.sparse.sizes import IndexerSizes, compression_rate, find_selectors, is_compressor

_FP32 = _INT32 = 4
_COPIES_OF_SCORES = 2.5  # an indexer's scores before and after their activation, and their sum over the heads


class Sparse(NamedTuple):
    indexer: IndexerSizes | None
    rate: int  # the tokens in a pooled key, or 0 if there is no compressor
    pooled_inputs: int  # the outputs of the compressor's projections, for each token

    @classmethod
    def of(cls, layer: nn.Module) -> "Sparse":
        compressors = list(filter(is_compressor, selectors := find_selectors(layer)))
        indexers = [IndexerSizes.of(selector) for selector in selectors if selector not in compressors]
        linears = (
            each for compressor in compressors for each in compressor.children() if hasattr(each, "out_features")
        )
        rate = max(map(compression_rate, compressors), default=0)
        return cls(next(iter(indexers), None), rate, sum(getattr(each, "out_features", 0) for each in linears))

    def drops_keys(self, length: int) -> bool:
        return self.indexer is not None and length > self.indexer.selected * self.indexer.span * (self.rate or 1)

    def choice_bytes(self, tokens: int, length: int) -> int:
        """Return the bytes of the indexer's choice, which every rank has for the whole sequence."""
        return tokens * self.indexer.selected * _INT32 if self.indexer and self.drops_keys(length) else 0

    def indexer_temporaries(self, length: int) -> float:
        if not (self.indexer and self.drops_keys(length)):
            return 0
        return _COPIES_OF_SCORES * _FP32 * min(MOST_SCORES, self.indexer.heads * length**2 / self.indexer.rate)
