"""Rendering a conversation with a stock chat template, in a form that the template takes, and saying what it drops."""

import contextlib
import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from moe_parallel.data.chat_template import REASONING_KEYS, ChatTemplate, unsuited, with_text_arguments
from moe_parallel.data.conversations import Conversation, Message, as_tool_turns
from moe_parallel.data.markers import Detail, Mark, MarkedConversation, Marker, Part, find_marks
from moe_parallel.data.masks import Span, SpanFinder
from moe_parallel.data.rows import BrokenRow

# Each completes "3 examples ...".
_DROPPED_REASONING = "have reasoning that the chat template leaves out, and that is not learned"
_DROPPED_WORDS = "have text beside a tool call or a thought that the chat template leaves out, and that is not learned"
_DROPPED_CALLS = "have a tool call that the chat template leaves out, and that is not learned"
_DROPPED_NAME = "have a name on a turn that the chat template leaves out"
_SHORTENED = "have a turn that the chat template shortens"
_DROPPED = {
    Part.REASONING_START: _DROPPED_REASONING,
    Part.REASONING_END: _DROPPED_REASONING,
    Part.ARGUMENT: "have arguments of a tool call that the chat template leaves out",
    Part.RESULT: "have tool_responses of which the chat template leaves something out",
    Part.TOOL: "list tools that the chat template leaves out",
}


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # that are trained
    notes: set[str]  # what the template changes or drops

    def noting(self, note: str) -> "Rendered":
        return self._replace(notes={*self.notes, note})


def render(template: ChatTemplate, conversation: Conversation) -> Rendered:
    messages, with_tools = conversation.messages, "tools" in conversation.variables
    if clash := template.reserved & conversation.variables.keys():
        raise BrokenRow(f"chat_template_kwargs sets {min(clash)}, which is no variable of a template. Remove it.")
    if _any_has(messages, "tool_responses") and not template.mentions("tool_responses", with_tools):
        return render(template, as_tool_turns(conversation))
    for turn, message in enumerate(messages, 1):
        # Its name is the one text that a result is sure to have, and so what shows where the template puts it.
        if not all(isinstance(name := r.get("name"), str) and name.strip() for r in message.get("tool_responses", ())):
            raise BrokenRow(f"one of the tool_responses of turn {turn} has no name. Give it its function's name.")
    errors = []
    for respell in _spellings(template, messages):
        try:
            return _render_as(template, conversation, respell)
        except BrokenRow as error:
            errors.append(error)

    if _any_has(messages, "tool_calls") and not template.mentions("tool_calls", with_tools):
        as_list = template.mentions("<|tool_call|>", with_tools=True)
        as_text = dataclasses.replace(conversation, messages=[_with_text_calls(m, as_list) for m in messages])
        note = "have tool calls, which the chat template lacks, so they are trained as JSON text"
        return render(template, as_text).noting(note)
    if [message["role"] for message in messages[:2]] == ["system", "user"]:
        system, user, *others = messages
        joined = {**user, "content": f"{system['content']}\n\n{user['content']}"}
        without_system = dataclasses.replace(conversation, messages=[joined, *others], trained=conversation.trained[1:])
        note = "have a system message that the chat template lacks, so it leads the user's first turn"
        return render(template, without_system).noting(note)
    raise errors[0]


def _spellings(template: ChatTemplate, messages: list[Message]) -> Iterator[Callable[[Message], Message]]:
    """Ways to write a turn for this template, the most faithful first."""

    def with_own_key(message: Message) -> Message:
        return {template.reasoning_key if key == REASONING_KEYS[0] else key: value for key, value in message.items()}

    def without_reasoning_beside_words(message: Message) -> Message:
        """GPT-OSS's template takes a call with reasoning or with words, and not with both."""
        if "tool_calls" in message and message["content"]:
            return {key: value for key, value in message.items() if key != REASONING_KEYS[0]}
        return with_own_key(message)

    has_reasoning = _any_has(messages, REASONING_KEYS[0])
    spellings: list[Callable[[Message], Message]] = (
        [with_own_key, without_reasoning_beside_words] if has_reasoning else [dict]
    )
    for spelling in spellings:
        yield spelling
        if _any_has(messages, "tool_calls"):
            yield lambda message, spelling=spelling: with_text_arguments(spelling(message))  # type: ignore[misc]


def _render_as(template: ChatTemplate, conversation: Conversation, respell: Callable[[Message], Message]) -> Rendered:
    messages, variables = conversation.messages, conversation.variables
    text = template.apply(list(map(respell, messages)), variables)
    for detail in Detail:
        marked = MarkedConversation(messages, variables, detail)
        marked.messages = list(map(respell, marked.messages))
        with contextlib.suppress(BrokenRow):
            unmarked, marks = find_marks(template.apply(marked.messages, marked.variables))
            if unmarked == text:
                break
    else:
        raise unsuited("renders a turn differently once it is marked, so the turns cannot be told apart")

    notes = _dropped_text(messages, marked, text, marks)
    notes |= {
        f"list {name} that the chat template leaves out"
        for name in ("tools", "documents")
        if variables.get(name) and not template.mentions(name, "tools" in variables)
    }
    if any(str(message.get("name", "")) not in text for message in messages if message["role"] != "tool"):
        notes.add(_DROPPED_NAME)
    finder = SpanFinder(template, marked, text, marks)
    spans = finder.find()
    notes |= _dropped_calls(messages, finder.text, spans, marks)
    return Rendered(finder.text, [span for span in spans if conversation.trained[span.turn]], notes)


def _dropped_text(messages: list[Message], marked: MarkedConversation, text: str, marks: list[Mark]) -> set[str]:
    """Refuse a turn that is left out whole, and return a note for each kind of smaller loss."""
    found, notes = {mark.marker: mark.position for mark in marks}, set()
    for turn, content in marked.contents.items():
        start, end = (found.get(Marker(turn, part)) for part in (Part.CONTENT_START, Part.CONTENT_END))
        message = messages[turn]
        has_more = message["role"] == "assistant" and ("tool_calls" in message or "</think>" in message["content"])
        if content and end is None and not has_more:
            raise unsuited(f"leaves out turn {turn + 1}, the {message['role']}'s")
        if content and end is None:
            notes.add(_DROPPED_WORDS)
        elif content and (start is None or _is_shorter(text[start:end], content)):
            notes.add(_SHORTENED)
    missing = [marker for marker in marked.planted if marker not in found and marker.part in _DROPPED]
    # A call that is left out takes its arguments with it.
    lose_calls = {marker.turn for marker in marked.planted if marker.part is Part.CALL and marker not in found}
    return notes | {
        _DROPPED[marker.part] for marker in missing if not (marker.part is Part.ARGUMENT and marker.turn in lose_calls)
    }


def _dropped_calls(messages: list[Message], text: str, spans: list[Span], marks: list[Mark]) -> set[str]:
    """Refuse a turn of whose calls none is left, and return a note if only some are."""
    found, notes = {mark.marker for mark in marks}, set()
    written: defaultdict[int, str] = defaultdict(str)
    for span in spans:
        written[span.turn] += text[span.start : span.end]
    for turn, message in enumerate(messages):
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        # With no marker, as where the template prints a call's id alone, the names have to show the calls.
        shown = sum(Marker(turn, Part.CALL, number) in found for number in range(len(names))) or sum(
            min(count, written[turn].count(name) - message["content"].count(name))
            for name, count in Counter(names).items()
        )
        if names and shown <= 0:
            raise unsuited(f"leaves out the tool calls of turn {turn + 1}")
        if shown < len(names):
            notes.add(_DROPPED_CALLS)
    return notes


def _is_shorter(rendered: str, content: str) -> bool:
    return len(rendered) < len(content) and len("".join(rendered.split())) < len("".join(content.split()))


def _any_has(messages: list[Message], key: str) -> bool:
    return any(key in message for message in messages)


def _with_text_calls(message: Message, as_list: bool) -> Message:
    """As a list after <|tool_call|> if the template asks the model for that, and else each in <tool_call> tags."""
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    texts = [json.dumps(call, ensure_ascii=False, default=str) for call in calls]
    parts = [f"<|tool_call|>[{', '.join(texts)}]"] if as_list else [f"<tool_call>{text}</tool_call>" for text in texts]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *parts]))}
