"""Encoding small Python values as JSON, so that they round-trip unchanged and decoding them runs no code."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from moe_parallel.errors import UsageError


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return list(map(encode, value))
    if isinstance(value, tuple):
        return {"$tuple": list(map(encode, value))}
    if isinstance(value, torch.Tensor):
        return {"$tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    if isinstance(value, Counter):
        return {"$counter": encode(dict(value))}
    if isinstance(value, dict) and all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, dict):
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    raise UsageError(
        f"A checkpoint cannot hold a {type(value).__name__}, since opening it must run no code. "
        "Give numbers, strings, small tensors, and lists, tuples and dicts of those."
    )


def decode(value: Any) -> Any:
    match value:
        case {"$tuple": items}:
            return tuple(map(decode, items))
        case {"$tensor": [items, dtype]}:
            return torch.tensor(items, dtype=getattr(torch, dtype))
        case {"$counter": items}:
            return Counter(decode(items))
        case {"$dict": items}:
            return {decode(key): decode(item) for key, item in items}
        case dict():
            return {key: decode(item) for key, item in value.items()}
        case list():
            return list(map(decode, value))
    return value
