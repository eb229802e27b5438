"""Finding the spans of a rendered conversation that the assistant writes.

A template may have no generation markers, and may render a turn differently once another follows it. So the
conversation is rendered whole, and once more with markers in every text:

    <user>[0<]Hi[0>]<end><assistant>[1<]Hello[1>]<end>
                    `--------------'`----------------'
                    generation prompt     trained

A span starts after the generation prompt that follows the marker before it, and stops with its end token. It never
passes a marker of another turn. So where a template puts a tool's result inside the turn, that turn has two spans:

    <assistant><call>add[1]<result>[2<]4[2>]</result>[1<]Four.[1>]<end>
               `------------------'                  `----------------'
"""

import contextlib
import itertools
import os
import re
from typing import NamedTuple

from moe_parallel.data.chat.markers import Mark, MarkedConversation, Marker, Part, find_marks
from moe_parallel.data.chat.template import ChatTemplate, unsuited
from moe_parallel.data.rows import BrokenRow
from moe_parallel.errors import UsageError

_END_OF_THOUGHT = re.compile(r"\s*</think>")


class Span(NamedTuple):
    start: int
    end: int
    turn: int = 0


class _Passage(NamedTuple):
    """A run of one assistant turn's markers, with no marker of another turn between them.

    `marks` is empty for a turn that shows no marker.
    """

    turn: int
    marks: list[Mark]
    previous: Mark | None  # the marker before them
    limit: int  # where the marker after them stands


class SpanFinder:
    def __init__(self, template: ChatTemplate, marked: MarkedConversation, text: str, marks: list[Mark]) -> None:
        """Take the rendered `text`, and the `marks` that the `marked` conversation left in it.

        `find` appends an end token to `self.text` if the last turn has none.
        """
        self.template, self.text = template, text
        self.messages, self.variables = marked.messages, marked.variables
        self.marks = self._without_echoes(marks)
        self._turns_with_marked_calls = {mark.marker.turn for mark in marks if _is_of_call(mark)}
        users = (turn if message["role"] == "user" else -1 for turn, message in enumerate(self.messages))
        self._last_user = list(itertools.accumulate(users, max))
        self._prompt_lengths: dict[tuple[str, str], int] = {}

    def find(self) -> list[Span]:
        """Return the spans of every assistant turn, in the order of the text."""
        spans: list[Span] = []
        started: set[int] = set()
        for passage in self._passages():
            lowest = spans[-1].end if spans else 0
            start = passage.marks[0].position if passage.turn in started else self._start(passage, lowest)
            start = max(start, lowest)
            spans.append(Span(start, self._end(passage, start), passage.turn))
            started.add(passage.turn)
        return spans

    def _is_assistants(self, marker: Marker) -> bool:
        return marker.part not in (Part.RESULT, Part.TOOL) and self.messages[marker.turn]["role"] == "assistant"

    def _without_echoes(self, marks: list[Mark]) -> list[Mark]:
        """Keep only the first occurrence of each of the assistant's markers.

        A template may repeat a call's name around its result, where the assistant does not write it.
        """
        firsts = {mark.marker: index for index, mark in reversed(list(enumerate(marks)))}
        return [
            mark
            for index, mark in enumerate(marks)
            if firsts[mark.marker] == index or not self._is_assistants(mark.marker)
        ]

    def _passages(self) -> list[_Passage]:
        def owner(index: int) -> int | None:
            marker = self.marks[index].marker
            return marker.turn if self._is_assistants(marker) else None

        def passage(turn: int, first: int, stop: int) -> _Passage:
            limit = self.marks[stop].position if stop < len(self.marks) else len(self.text)
            return _Passage(turn, self.marks[first:stop], self.marks[first - 1] if first else None, limit)

        ranges = []
        for turn, indices in itertools.groupby(range(len(self.marks)), owner):
            if turn is not None:
                first, *others = indices
                ranges.append((first, first + 1 + len(others), turn))
        # A turn with no markers stands after those of the turn before it.
        marked_turns = {turn for _, _, turn in ranges}
        stops, stop = {mark.marker.turn: index + 1 for index, mark in enumerate(self.marks)}, 0
        for turn, message in enumerate(self.messages):
            if message["role"] == "assistant" and turn not in marked_turns:
                ranges.append((stop, stop, turn))
            stop = stops.get(turn, stop)
        return [passage(turn, first, stop) for first, stop, turn in sorted(ranges)]

    def _start(self, passage: _Passage, lowest: int) -> int:
        highest = passage.marks[0].position if passage.marks else passage.limit
        lowest = max(lowest, passage.previous.position if passage.previous else 0)
        if (length := self._prompt_length(passage, highest)) is not None and passage.previous:
            return min(passage.previous.position + length, highest)
        if passage.turn:
            prompt = find_marks(self.template.apply(self.messages[: passage.turn], self.variables, True))[0]
            if self.text.startswith(prompt) and lowest <= len(prompt) <= highest:
                return len(prompt) + len(_shared(self.template.header, self.text, len(prompt)))
        if passage.marks and not _is_of_call(passage.marks[0]):
            return highest
        raise unsuited(f"does not show where turn {passage.turn + 1} starts")

    def _prompt_length(self, passage: _Passage, highest: int) -> int | None:
        """Return how many characters after the previous marker belong to the prompt, or None if that is unknown."""
        if passage.previous is None or not passage.turn:
            return None
        marker, position = passage.previous
        key = self.messages[passage.turn - 1]["role"], self.text[position:highest]
        if passage.marks and key in self._prompt_lengths:
            return self._prompt_lengths[key]
        # The last exchange shows the prompt too, and keeps the time linear in the number of turns.
        for turns in (self._last_exchange(marker.turn, passage.turn), range(passage.turn)):
            with contextlib.suppress(BrokenRow):
                prompt, marks = find_marks(self.template.apply([self.messages[n] for n in turns], self.variables, True))
                if found := [mark.position for mark in marks if mark.marker == marker]:
                    length = len(_shared(prompt[found[-1] :] + self.template.header, self.text, position))
                    if passage.marks:
                        self._prompt_lengths[key] = length
                    return length
        return None

    def _last_exchange(self, first: int, stop: int) -> list[int]:
        """Return the numbers of the turns from `first` up to `stop`, and of the turns that they depend on.

        Those are the call that a tool result answers, the user's request and the system message.
        """
        first = min(first, stop - 1)
        while first and self.messages[first]["role"] == "tool":
            first -= 1
        system = 0 if self.messages[0]["role"] == "system" else -1
        return sorted({system, self._last_user[first], *range(first, stop)} - {-1})

    def _end(self, passage: _Passage, start: int) -> int:
        template, text, limit = self.template, self.text, passage.limit
        after = max(start, passage.marks[-1].position) if passage.marks else start
        if passage.marks and passage.marks[-1].marker.part is Part.REASONING_END:
            after = closed.end() if (closed := _END_OF_THOUGHT.match(text, after, limit)) else after
        calls = any(map(_is_of_call, passage.marks)) or (
            "tool_calls" in self.messages[passage.turn] and passage.turn not in self._turns_with_marked_calls
        )
        endings = [template.answer_ending.token]
        if calls:
            endings = [template.answer_ending.token or template.closing.strip(), template.call_ending.token]
        found = [at + len(ending) for ending in endings if ending and (at := text.find(ending, after, limit)) >= 0]
        if found:
            return min(found)

        is_last = passage.turn == len(self.messages) - 1 and limit == len(text)
        missing = (template.call_ending if calls else template.answer_ending).missing_when_last
        if is_last and missing:
            self.text += missing
            return len(self.text)
        token = template.special_tokens.search(text, after, limit)
        if token and (calls or not text[after : token.start()].strip()):
            if calls and is_last:
                return limit
            closers = [closer for closer in template.tokens_after_call if calls and closer in text[after:limit]]
            return text.index(closers[-1], after) + len(closers[-1]) if closers else token.end()
        if is_last:
            return self._close_with_end_token()
        if calls:
            raise unsuited(f"does not show where turn {passage.turn + 1} ends")
        return min(after + len(_shared(template.closing.rstrip(), text, after)), limit)

    def _close_with_end_token(self) -> int:
        """Append the tokenizer's end token to the text, and return the text's new length.

        Under a template with no end token, the model would otherwise never learn to stop.
        """
        if not (end_token := self.template.tokenizer.eos_token):
            raise UsageError("Neither the chat template nor the tokenizer has an end token. Give --eos_token.")
        self.text = self.text.rstrip("\n") + end_token
        return len(self.text)


def _is_of_call(mark: Mark) -> bool:
    return mark.marker.part in (Part.CALL, Part.ARGUMENT)


def _shared(expected: str, text: str, position: int) -> str:
    """Return the longest prefix of `expected` that `text` has at `position`, without a partly matching tag."""
    shared = os.path.commonprefix([expected, text[position : position + len(expected)]])  # noqa: RUF071
    return shared if shared == expected else re.sub(r"<[^<>]*$", "", shared)
