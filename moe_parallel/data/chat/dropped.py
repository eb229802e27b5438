"""Using the markers in a rendered conversation to find what the chat template has left out."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from moe_parallel.data.chat.markers import Mark, MarkedConversation, Marker, Part
from moe_parallel.data.chat.masks import Span
from moe_parallel.data.chat.reasoning import Message
from moe_parallel.data.chat.template import unsuited

REASONING, WORDS, CALL = "reasoning", "text beside a tool call or a thought", "a tool call"
PART_OF_A_TURN = "a part of a turn"
_BY_PART = {
    Part.REASONING_START: REASONING,
    Part.REASONING_END: REASONING,
    Part.ARGUMENT: "arguments of a tool call",
    Part.RESULT: "a part of tool_responses",
    Part.TOOL: "the list of tools",
}


class Dropped(NamedTuple):
    what: str
    turn: int  # past the last turn for what belongs to none


def dropped_text(messages: list[Message], marked: MarkedConversation, text: str, marks: list[Mark]) -> set[Dropped]:
    """Return the parts of the conversation that the template left out, and refuse a turn that it left out whole."""
    found, dropped = {mark.marker: mark.position for mark in marks}, set()
    for turn, content in marked.contents.items():
        start, end = (found.get(Marker(turn, part)) for part in (Part.CONTENT_START, Part.CONTENT_END))
        message = messages[turn]
        has_more = message["role"] == "assistant" and ("tool_calls" in message or "</think>" in message["content"])
        if content and end is None and not has_more:
            raise unsuited(f"leaves out turn {turn + 1}, the {message['role']}'s")
        if content and end is None:
            dropped.add(Dropped(WORDS, turn))
        elif content and (start is None or _is_shorter(text[start:end], content)):
            dropped.add(Dropped(PART_OF_A_TURN, turn))
    missing = [marker for marker in marked.planted if marker not in found and marker.part in _BY_PART]
    # A call that is left out takes its arguments with it.
    lose_calls = {marker.turn for marker in marked.planted if marker.part is Part.CALL and marker not in found}
    return dropped | {
        Dropped(_BY_PART[marker.part], marker.turn)
        for marker in missing
        if not (marker.part is Part.ARGUMENT and marker.turn in lose_calls)
    }


def dropped_calls(messages: list[Message], text: str, spans: list[Span], marks: list[Mark]) -> set[Dropped]:
    """Return the turns of which the template left out some tool calls, and refuse a turn that lost all its calls."""
    found, dropped = {mark.marker for mark in marks}, set()
    written: defaultdict[int, str] = defaultdict(str)
    for span in spans:
        written[span.turn] += text[span.start : span.end]
    for turn, message in enumerate(messages):
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        # With no marker, as where the template prints a call's id alone, the names have to show the calls.
        shown = sum(Marker(turn, Part.CALL, number) in found for number in range(len(names))) or sum(
            min(count, _occurrences(name, written[turn]) - _occurrences(name, message["content"]))
            for name, count in Counter(names).items()
        )
        if names and shown <= 0:
            raise unsuited(f"leaves out the tool calls of turn {turn + 1}")
        if shown < len(names):
            dropped.add(Dropped(CALL, turn))
    return dropped


def _occurrences(name: str, text: str) -> int:
    """Count the occurrences of a name that are not part of a longer word."""
    return len(re.findall(rf"(?<![a-zA-Z]){re.escape(name)}(?![a-zA-Z])", text))


def _is_shorter(rendered: str, content: str) -> bool:
    return len(rendered) < len(content) and len("".join(rendered.split())) < len("".join(content.split()))
