"""Splitting a conversation, so that each answer is trained after the prompt that a server would build for it.

Many templates rewrite an answer once it is history: they drop its reasoning, or end it with another token. So each
answer is rendered as the last turn, after the generation prompt:

    <user>Q<assistant>[<think>T</think>A<return>]
    <user>Q<assistant>A<end><user>R<assistant>[<think>U</think>B<return>]

Such a text is a path. A path that is the start of the next one is trained within it, so a template that only appends
gives one path, which is the whole conversation.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from moe_parallel.data.chat.masks import Span
from moe_parallel.data.chat.reasoning import Message, ends_a_thought, has_thought, opened_thought

_THINKING_IS_OFF = (
    "reasoning, though the chat template's generation prompt turns thinking off. Turn it on in the "
    "chat_template_kwargs, as a request to the server would"
)


class Served(NamedTuple):
    text: str
    spans: list[Span]  # that are trained
    notes: set[str]  # each completes "3 examples have ..."


class Opening(NamedTuple):
    """How the last turn of a rendered conversation begins."""

    prompt: str  # what a server gives the model for that turn
    start: int  # where the assistant's own text starts in the rendered conversation


def after_its_prompt(turn: Served, opening: Opening, message: Message) -> Served:
    """Return a conversation's last turn placed after the server's prompt, where the rendered text starts differently.

    A generation prompt may open a thought, or hold an empty one. And some templates put the system message and the
    tools only before a question that has no answer yet.
    """
    prompt, start = opening
    if turn.text.startswith(prompt):
        return turn
    if has_thought(message) and ends_a_thought(prompt):  # the turn would have two thoughts
        return turn._replace(notes={_THINKING_IS_OFF})
    added = ""
    if tags := opened_thought(prompt):
        before, closing, _ = turn.text[start:].partition(tags[1])
        if not closing:
            added = "\n</think>\n\n" if prompt.endswith("<think>\n") else tags[1]
        elif again := re.search(f"{re.escape(tags[0])}\n?", before):
            start += again.end()
    answer, moved = turn.text[start:], len(prompt) + len(added) - start
    spans = [
        span._replace(start=len(prompt) if span.start <= start else span.start + moved, end=span.end + moved)
        for span in turn.spans
    ]
    return Served(prompt + added + answer, spans, turn.notes)


def split_by_turn(whole: Served, messages: list[Message], as_served: Callable[[int], Served | None]) -> list[Served]:
    """Return the paths that train each of the whole conversation's trained turns once.

    `as_served` renders one turn after its prompt. If it returns None, the turn is trained as it is rendered in `whole`.
    """
    as_served = functools.cache(as_served)
    spans_of = {
        turn: list(spans)
        for turn, spans in itertools.groupby(sorted(whole.spans, key=lambda span: span.turn), lambda span: span.turn)
    }
    # One turn of each kind shows whether the template rewrites any, which keeps the time linear where it does not.
    last_question = max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=0)
    samples = {(_kind_of(messages, turn), turn > last_question): turn for turn in reversed(spans_of)}.values()
    found = [(turn, served) for turn in sorted({*samples, max(spans_of)}) if (served := as_served(turn))]
    if all(_starts(whole, served) and served.spans == spans_of[turn] for turn, served in found):
        return [whole._replace(notes={note for _, served in found for note in served.notes})]

    paths = [Served(whole.text, [], set())]  # the last one first
    for turn in reversed(spans_of):
        if (served := as_served(turn)) is None:
            paths[0].spans.extend(spans_of[turn])
        elif _starts(paths[-1], served):
            paths[-1].spans.extend(served.spans)
            paths[-1].notes.update(served.notes)
        else:
            paths.append(Served(served.text, list(served.spans), set(served.notes)))
    return [path for path in reversed(paths) if path.spans] or [whole]


def _starts(path: Served, turn: Served) -> bool:
    """Whether `path` starts with the text of `turn`, as far as that is trained."""
    return path.text.startswith(turn.text[: max((span.end for span in turn.spans), default=0)])


def _kind_of(messages: list[Message], turn: int) -> tuple[Any, ...]:
    """Return what a template may look at when it decides how to render a turn."""
    message, neighbours = messages[turn], messages[max(turn - 1, 0) : turn + 2]
    content = message["content"]
    shape = bool(content), content == content.strip(), "</think>" in content, len(message.get("tool_calls", ())) > 1
    return *(each["role"] for each in neighbours), frozenset(message), shape
