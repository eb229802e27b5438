"""Which examples release 0.1.0 may have masked otherwise.

Its checkpoints know their data only by a digest of the tokens and labels. Where that digest differs, this tells a mask
that has been corrected from data that has been changed.
"""

from enum import StrEnum
from typing import Any

from moe_parallel.data.chat.conversations import Conversation
from moe_parallel.data.chat.template import REASONING_KEYS, ChatTemplate
from moe_parallel.data.values import TypedNumber

_SWITCHES_THAT_WERE_READ = {"weight", "train", "training", "loss"}


class Correction(StrEnum):
    LABELS = "labels"
    TOKENS = "tokens"


def correction_of_conversation(conversation: Conversation, template: ChatTemplate) -> Correction | None:
    keys = {key for message in conversation.messages for key in message}
    if (
        "tool_responses" in keys
        or (REASONING_KEYS[0] in keys and template.reasoning_key in REASONING_KEYS[1:])
        or template.answer_ending.missing_when_last
    ):
        return Correction.TOKENS
    uses_tools = "tool_calls" in keys or any(message["role"] == "tool" for message in conversation.messages)
    has_empty_turn = any(not message["content"].split("</think>")[-1].strip() for message in conversation.messages)
    has_new_switch = bool(conversation.switches - _SWITCHES_THAT_WERE_READ)
    return Correction.LABELS if uses_tools or has_empty_turn or has_new_switch else None


def correction_of_columns(row: dict[str, Any]) -> Correction | None:
    if any(isinstance(value, TypedNumber) for value in row.values()):
        return Correction.TOKENS
    return Correction.LABELS if "loss_mask" in row and "input_ids" in row else None
