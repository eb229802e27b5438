"""A reward for `moe-parallel grpo --reward_funcs examples/bookings/rewards.py:right_fields`."""

import json
from typing import Any


def right_fields(completions: list[list[dict[str, str]]], answer: list[str], **others: Any) -> list[float]:
    """Return the share of each booking's fields that the completion has right. `answer` has the data's own answers."""
    return [_share(turns[-1]["content"], json.loads(own)) for turns, own in zip(completions, answer, strict=True)]


def _share(text: str, expected: dict[str, Any]) -> float:
    try:
        written = json.loads(text)
        return sum(written.get(key) == value for key, value in expected.items()) / len(expected)
    except (ValueError, AttributeError):
        return 0.0
