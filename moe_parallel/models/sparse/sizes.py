"""Finding a model's indexers and compressors by their structure, and reading their sizes."""

from typing import Any, NamedTuple

from torch import nn

from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.structure import attends, find_attention, is_selector, names_in


class IndexerSizes(NamedTuple):
    heads: int
    selected: int  # at least this many places are selected for a query, if it sees as many
    span: int  # how many consecutive keys a place stands for
    rate: int  # the tokens in each key that it scores

    @classmethod
    def of(cls, indexer: nn.Module) -> "IndexerSizes":
        return cls(
            heads=_size(indexer, "n_heads", "num_heads", "index_n_heads") or 1,
            selected=_size(indexer, "index_topk", "token_budget", "topk", "topk_blocks"),
            span=_size(indexer, "block_size") or 1,
            rate=compression_rate(indexer) or 1,
        )


def compression_rate(selector: nn.Module) -> int:
    return _size(selector, "compress_rate", "compress_ratio")


def _size(module: nn.Module, *names: str) -> int:
    """Return the first of these attributes that the module has, or 0. The families name the same size differently."""
    return next((value for name in names if isinstance(value := getattr(module, name, None), int)), 0)


def find_selectors(module: nn.Module) -> list[nn.Module]:
    """Return the indexers and compressors within a layer or a block."""
    return [inner for inner in module.modules() if inner is not module and is_selector(inner)]


def is_compressor(selector: nn.Module) -> bool:
    """Whether a selector returns pooled keys. An indexer, which returns places, ends by selecting some."""
    selector_class: Any = type(selector)
    return not any(name.startswith("select_") or name == "topk" for name in names_in(selector_class))


def sparse_blocks(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Return the layer of each attention block of a class that has selectors. Some reuse an earlier one's choice."""
    layers = {block: layer for layer in find_layers(model) for block in find_attention(layer) if attends(block)}
    classes = {type(block) for block in layers if find_selectors(block)}
    return {block: layer for block, layer in layers.items() if type(block) in classes}
