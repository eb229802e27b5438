"""Markers in every text of a conversation, which show where a chat template puts that text, or that it drops it."""

import re
from collections import Counter
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from moe_parallel.data.chat.reasoning import Message

# Letters and digits alone, which no filter of a template escapes.
_FORMAT = "Zq7mark{turn}{part}{number}kram7qZ"
_PATTERN = re.compile(_FORMAT.format(turn=r"(\d{1,9})", part="([sebrcaot])", number=r"(\d{1,9})"))
_THINK, _END_THINK = "<think>", "</think>"


class Part(StrEnum):
    CONTENT_START = "s"
    CONTENT_END = "e"
    REASONING_START = "b"
    REASONING_END = "r"
    CALL = "c"  # after a tool call's name
    ARGUMENT = "a"  # after each string among its arguments
    RESULT = "o"  # after each string of the `tool_responses` that an assistant's turn carries
    TOOL = "t"  # after the name of the first tool that is offered


class Detail(Enum):
    """How many of a conversation's texts get markers.

    A template may render an empty turn or a name differently once it has a marker.
    """

    EVERYTHING = auto()
    NO_EMPTY_TURNS = auto()
    TEXT_ONLY = auto()


class Marker(NamedTuple):
    turn: int
    part: Part
    number: int = 0  # among the turn's markers of that part


class Mark(NamedTuple):
    """A marker and the position at which it was found in the rendered text."""

    marker: Marker
    position: int  # in the text without markers


class MarkedConversation:
    """A copy of a conversation with markers in its texts.

    Markers go inside the whitespace that a template may trim, and inside the tags that it may look for.
    """

    def __init__(self, messages: list[Message], variables: dict[str, Any], detail: Detail = Detail.EVERYTHING) -> None:
        self.detail = detail
        self.planted: list[Marker] = []
        self.contents: dict[int, str] = {}  # by turn, what stands between the two markers of its content
        self._counts: Counter[tuple[int, Part]] = Counter()
        self.messages = [self._mark_turn(turn, message) for turn, message in enumerate(messages)]
        self.variables = self._mark_tools(variables, turn=len(messages))

    def _plant(self, turn: int, part: Part) -> str:
        number = self._counts[turn, part]
        self._counts[turn, part] += 1
        self.planted.append(Marker(turn, part, number))
        return _FORMAT.format(turn=turn, part=part.value, number=number)

    def _mark_turn(self, turn: int, message: Message) -> Message:
        marked = {**message, "content": self._mark_content(turn, message)}
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._mark_reasoning(turn, message["reasoning_content"])
        if "tool_calls" in message and self.detail is not Detail.TEXT_ONLY:
            marked["tool_calls"] = [self._mark_call(turn, call) for call in message["tool_calls"]]
        if "tool_responses" in message:
            marked["tool_responses"] = self._mark_strings(turn, Part.RESULT, message["tool_responses"])
        return marked

    def _mark_content(self, turn: int, message: Message) -> str:
        content, thoughts = message["content"], []
        if message["role"] == "assistant":
            *thoughts, content = content.split(_END_THINK)
        before, text, after = _split_off_whitespace(content)
        if message["role"] != "assistant" and (tagged := re.fullmatch("(<[^>]*>)(.*)(<[^<]*>)", content, re.DOTALL)):
            before, text, after = tagged.groups()
        # Templates commonly ask whether anything is said beside a call or a thought.
        is_empty_turn = not (text or thoughts or "tool_calls" in message or "reasoning_content" in message)
        if text or (is_empty_turn and self.detail is Detail.EVERYTHING):
            self.contents[turn] = text
            text = self._plant(turn, Part.CONTENT_START) + text + self._plant(turn, Part.CONTENT_END)
        return _END_THINK.join([*(self._mark_reasoning(turn, thought) for thought in thoughts), before + text + after])

    def _mark_reasoning(self, turn: int, reasoning: str) -> str:
        pieces = []
        for piece in reasoning.split(_THINK):
            before, text, after = _split_off_whitespace(piece)
            if text:
                text = self._plant(turn, Part.REASONING_START) + text + self._plant(turn, Part.REASONING_END)
            pieces.append(before + text + after)
        return _THINK.join(pieces)

    def _mark_call(self, turn: int, call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"] + self._plant(turn, Part.CALL)
        arguments = self._mark_strings(turn, Part.ARGUMENT, call["function"]["arguments"])
        return {**call, "function": {"name": name, "arguments": arguments}}

    def _mark_strings(self, turn: int, part: Part, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._mark_strings(turn, part, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mark_strings(turn, part, item) for item in value]
        if isinstance(value, str) and value.strip():
            before, text, after = _split_off_whitespace(value)
            return before + text + self._plant(turn, part) + after
        return value

    def _mark_tools(self, variables: dict[str, Any], turn: int) -> dict[str, Any]:
        tools = variables.get("tools")
        if not (tools and isinstance(tools, list) and isinstance(tools[0], dict)) or self.detail is Detail.TEXT_ONLY:
            return variables
        function = tools[0].get("function")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return variables
        first = {**tools[0], "function": {**function, "name": function["name"] + self._plant(turn, Part.TOOL)}}
        return {**variables, "tools": [first, *tools[1:]]}


def find_marks(marked: str) -> tuple[str, list[Mark]]:
    """Return the text without its markers, and each marker with its position, in the order of the text."""
    marks, removed = [], 0
    for match in _PATTERN.finditer(marked):
        turn, part, number = match.groups()
        marks.append(Mark(Marker(int(turn), Part(part), int(number)), match.start() - removed))
        removed += len(match[0])
    return _PATTERN.sub("", marked), marks


def _split_off_whitespace(text: str) -> tuple[str, str, str]:
    start = len(text) - len(text.lstrip()) if text.strip() else 0
    end = len(text.rstrip())
    return text[:start], text[start:end], text[end:]
