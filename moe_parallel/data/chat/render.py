"""Rendering a conversation with a stock chat template, in a form that the template renders completely."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from moe_parallel.data.chat import dropped
from moe_parallel.data.chat.conversations import Conversation, as_tool_turns
from moe_parallel.data.chat.dropped import Dropped, dropped_calls, dropped_text
from moe_parallel.data.chat.markers import Detail, Mark, MarkedConversation, Part, find_marks
from moe_parallel.data.chat.masks import Span, SpanFinder
from moe_parallel.data.chat.reasoning import (
    REASONING,
    REASONING_IS_CONTEXT,
    Message,
    with_reasoning_key,
    with_think_tags,
)
from moe_parallel.data.chat.template import ANSWER, ChatTemplate, unsuited, with_text_arguments
from moe_parallel.data.chat.turns import Opening, Served, after_its_prompt, split_by_turn
from moe_parallel.data.rows import BrokenRow

# A template may leave these out of a turn once it is history, as it does for a served model.
_OF_HISTORY = (dropped.REASONING, dropped.WORDS, dropped.PART_OF_A_TURN)
_JOINED_SYSTEM = "a system message that the chat template lacks, so it leads the user's first turn"
_END_OF_THOUGHT = re.compile(r"\s*(</think>\s*)?")


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # that are trained
    notes: set[str]  # what the template changes. Each completes "3 examples have ...".
    dropped: frozenset[Dropped] = frozenset()
    opening: Callable[[], Opening] | None = None  # of its last turn, if that is the assistant's

    def noting(self, note: str) -> "Rendered":
        return self._replace(notes={*self.notes, note})


def render(
    template: ChatTemplate, conversation: Conversation, as_before: bool = False, split_turns: bool = False
) -> list[Rendered]:
    """Render a conversation and find its trained spans. Refuse the row if the template cannot show a part of it.

    The result is one text, or with `split_turns` as many as it takes to train each turn as it is served.

    `as_before` is for a run begun by release 0.2.0, which did not convert reasoning or tool calls to the template's
    form, and trained without the ones that the template left out.
    """
    if clash := template.reserved & conversation.variables.keys():
        raise BrokenRow(
            f"chat_template_kwargs sets {min(clash)}, which is not a template variable that a row may set. Remove it."
        )
    conversation = _with_results(template, conversation)
    conversation = conversation if as_before else _with_reasoning(template, conversation)
    rendered = _render(template, conversation)
    loses_a_call = any(what == dropped.CALL for what, _ in rendered.dropped)
    if loses_a_call and not as_before and (apart := _one_call_a_turn(conversation)):
        with contextlib.suppress(BrokenRow):
            rendered, conversation = _render(template, apart), apart
    # What an untrained turn loses is not missed, since a served model would not see it either.
    losses = [each for each in rendered.dropped if each.what not in _OF_HISTORY or conversation.trained[each.turn]]
    for what, turn in {each.what: each for each in sorted(losses, reverse=True)}.values():
        if not (as_before or (what in _OF_HISTORY and _is_shown_when_last(template, conversation, what, turn))):
            if turn < len(conversation.messages):
                raise unsuited(f"leaves out {what} in turn {turn + 1}")
            raise BrokenRow(
                f"the chat template leaves out {what}. Write it into the system message and remove its column, or give "
                "another --chat_template."
            )
    if not (split_turns and rendered.spans):
        return [rendered._replace(notes=rendered.notes | _notes_of(losses))]

    def as_served(turn: int) -> Served | None:
        start = dataclasses.replace(
            conversation, messages=conversation.messages[: turn + 1], trained=[False] * turn + [True]
        )
        try:
            served = rendered if turn == len(conversation.messages) - 1 else _render(template, start)
            own = Served(served.text, [span for span in served.spans if span.turn == turn], set())
            own = after_its_prompt(own, served.opening(), conversation.messages[turn]) if served.opening else own
        except BrokenRow:  # as for a greeting before the first question, which no server could be asked for either
            return None
        return own._replace(notes=own.notes | _notes_of([each for each in served.dropped if each.turn == turn]))

    paths = split_by_turn(Served(rendered.text, rendered.spans, set()), conversation.messages, as_served)
    of_all = rendered.notes - ({_JOINED_SYSTEM} if template.shows_system_in_prompts else set())
    return [Rendered(text, spans, of_all | notes) for text, spans, notes in paths]


def served_prompt(template: ChatTemplate, conversation: Conversation) -> str:
    """Return the text after which training puts the conversation's next answer. A server builds the same text."""
    [rendered] = render(template, _with_answer(conversation, [ANSWER]))
    if rendered.opening is None:
        raise unsuited("has no place for an answer after these turns")
    return rendered.opening().prompt + template.header


def served_answer(template: ChatTemplate, conversation: Conversation, answer: list[Message]) -> str:
    """Return the text of an answer to the conversation as the model is trained to write it, with its stop token."""
    last = render(template, _with_answer(conversation, answer), split_turns=True)[-1]
    return "".join(last.text[span.start : span.end] for span in last.spans)


def _with_answer(conversation: Conversation, answer: list[Message]) -> Conversation:
    trained = [False] * len(conversation.messages) + [True] * len(answer)
    return dataclasses.replace(conversation, messages=[*conversation.messages, *answer], trained=trained)


def _notes_of(losses: list[Dropped]) -> set[str]:
    return {f"{what} that the chat template leaves out, and that is not learned" for what, _ in losses}


def _with_results(template: ChatTemplate, conversation: Conversation) -> Conversation:
    """Give the tools' results the form that this template reads."""
    if not _any_has(conversation.messages, "tool_responses"):
        return conversation
    if not template.mentions("tool_responses", "tools" in conversation.variables):
        return as_tool_turns(conversation)
    for turn, message in enumerate(conversation.messages, 1):
        # Its name is the one text that a result is sure to have, and so what shows where the template puts it.
        if not all(isinstance(name := r.get("name"), str) and name.strip() for r in message.get("tool_responses", ())):
            raise BrokenRow(f"one of the tool_responses of turn {turn} has no name. Give it its function's name.")
    return conversation


def _with_reasoning(template: ChatTemplate, conversation: Conversation) -> Conversation:
    """Give the reasoning the form that this template reads. If it reads no reasoning, the tags stay plain text."""
    knows_tags = template.mentions("</think>", "tools" in conversation.variables)

    def respelled(message: Message) -> Message:
        has_key = template.reasoning_key if "tool_calls" in message else template.shows_reasoning_of_answers
        message = with_reasoning_key(message, knows_tags) if has_key or knows_tags else message
        return with_think_tags(message) if knows_tags and not template.reasoning_key else message

    return dataclasses.replace(conversation, messages=list(map(respelled, conversation.messages)))


def _is_shown_when_last(template: ChatTemplate, conversation: Conversation, what: str, turn: int) -> bool:
    if turn == len(conversation.messages) - 1:
        return False
    start = {name: getattr(conversation, name)[: turn + 1] for name in ("messages", "trained")}
    return Dropped(what, turn) not in _render(template, dataclasses.replace(conversation, **start)).dropped


def _one_call_a_turn(conversation: Conversation) -> Conversation | None:
    """Give each tool call a turn of its own, followed by its result. Return None if a call has no result.

    GPT-OSS needs this form, because it stops at each call.
    """
    turns: list[tuple[Message, bool]] = []
    given = iter(zip(conversation.messages, conversation.trained, strict=True))
    for message, is_trained in given:
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append((message, is_trained))
            continue
        results = [result for result, _ in itertools.islice(given, len(calls))]
        if [result["role"] for result in results] != ["tool"] * len(calls):
            return None
        if (calls := _in_order_of(results, calls)) is None:
            return None
        for number, (call, result) in enumerate(zip(calls, results, strict=True)):
            calling = {"role": "assistant", "content": ""} if number else message
            turns += [(calling | {"tool_calls": [call]}, is_trained), (result, False)]
    return dataclasses.replace(conversation, messages=[m for m, _ in turns], trained=[each for _, each in turns])


def _in_order_of(results: list[Message], calls: list[Message]) -> list[Message] | None:
    """Return the calls in the order of their results, or None if a result answers no call.

    Each result takes the first remaining call with its id, or else with its name.
    """
    left, ordered = list(calls), []
    for result in results:
        name, answered = result.get("name"), result.get("tool_call_id")
        fitting = [call for call in left if answered and call.get("id") == answered]
        if not (fitting := fitting or [call for call in left if name in (None, call["function"]["name"])]):
            return None
        ordered.append(left.pop(left.index(fitting[0])))
    return ordered


def _render(template: ChatTemplate, conversation: Conversation, asked: list[Message] | None = None) -> Rendered:
    """Render in the first form that the template takes.

    `asked` are the messages that a server gets, if those differ.
    """
    messages, errors = conversation.messages, []
    for respell in _spellings(template, messages):
        try:
            return _render_as(template, conversation, respell, asked or messages)
        except BrokenRow as error:
            errors.append(error)

    if _any_has(messages, "tool_calls") and not template.mentions("tool_calls", "tools" in conversation.variables):
        as_list = template.mentions("<|tool_call|>", with_tools=True)
        as_text = dataclasses.replace(conversation, messages=[_with_text_calls(m, as_list) for m in messages])
        note = "tool calls, which the chat template lacks, so they are trained as JSON text"
        return _render(template, as_text).noting(note)
    if (roles := [message["role"] for message in messages[:2]]) in (["system", "user"], ["system", "system"]):
        system, following, *others = messages
        joined = {**following, "content": f"{system['content']}\n\n{following['content']}"}
        fewer = dataclasses.replace(conversation, messages=[joined, *others], trained=conversation.trained[1:])
        rendered = _render(
            template, fewer, messages if roles[1] == "user" and template.shows_system_in_prompts else None
        )
        rendered = rendered._replace(
            spans=[span._replace(turn=span.turn + 1) for span in rendered.spans],
            dropped=frozenset(Dropped(what, turn + 1) for what, turn in rendered.dropped),
        )
        return rendered.noting(_JOINED_SYSTEM) if roles[1] == "user" else rendered
    raise errors[0]


def _spellings(template: ChatTemplate, messages: list[Message]) -> Iterator[Callable[[Message], Message]]:
    """Yield functions that each rewrite a turn in a form that this template may take, the most faithful first."""

    def with_own_key(message: Message) -> Message:
        return {(template.reasoning_key or key) if key == REASONING else key: value for key, value in message.items()}

    def with_words_as_reasoning(message: Message) -> Message:
        """Append the text beside a tool call to the turn's reasoning.

        GPT-OSS's template takes a call with either reasoning or text, and writes either as reasoning.
        """
        if "tool_calls" in message and REASONING in message and message["content"]:
            message = message | {REASONING: f"{message[REASONING]}\n\n{message['content']}", "content": ""}
        return with_own_key(message)

    spellings: list[Callable[[Message], Message]] = (
        [with_own_key, with_words_as_reasoning] if _any_has(messages, REASONING) else [dict]
    )
    for spelling in spellings:
        yield spelling
        if _any_has(messages, "tool_calls"):
            yield lambda message, spelling=spelling: with_text_arguments(spelling(message))  # type: ignore[misc]


def _render_as(
    template: ChatTemplate, conversation: Conversation, respell: Callable[[Message], Message], asked: list[Message]
) -> Rendered:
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

    losses = dropped_text(messages, marked, text, marks) | {
        Dropped(f"the list of {name}", len(messages))
        for name in ("tools", "documents")
        if variables.get(name) and not template.mentions(name, "tools" in variables)
    }
    if isinstance(tools := variables.get("tools"), list) and _names_all_tools(messages[0]["content"], tools):
        losses.discard(Dropped("the list of tools", len(messages)))
    notes = set()
    if any(str(message.get("name", "")) not in text for message in messages if message["role"] != "tool"):
        notes.add("a name on a turn that the chat template leaves out")
    finder = SpanFinder(template, marked, text, marks)
    spans = finder.find()
    losses |= dropped_calls(messages, finder.text, spans, marks)
    trained = [
        _after_reasoning(span, text, marks) if REASONING_IS_CONTEXT in messages[span.turn] else span
        for span in spans
        if conversation.trained[span.turn]
    ]
    starts = [span.start for span in spans if span.turn == len(messages) - 1]

    def opening() -> Opening:
        return Opening(template.apply(list(map(respell, asked[:-1])), variables, generation_prompt=True), starts[0])

    trained = [span for span in trained if span.start <= span.end]
    return Rendered(finder.text, trained, notes, frozenset(losses), opening if starts and len(messages) > 1 else None)


def _names_all_tools(text: str, tools: list[Any]) -> bool:
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    return all(isinstance(each, dict) and str(each.get("name")) in text for each in functions)


def _after_reasoning(span: Span, text: str, marks: list[Mark]) -> Span:
    ends = [place for (turn, part, _), place in marks if turn == span.turn and part is Part.REASONING_END]
    closed = _END_OF_THOUGHT.match(text, ends[-1]) if ends else None
    return span._replace(start=max(span.start, closed.end())) if closed else span


def _any_has(messages: list[Message], key: str) -> bool:
    return any(key in message for message in messages)


def _with_text_calls(message: Message, as_list: bool) -> Message:
    """Write a message's tool calls into its content as JSON.

    With `as_list` they are one list after <|tool_call|>, for a template that asks the model for that form. Otherwise
    each call is in <tool_call> tags.
    """
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    texts = [json.dumps(call, ensure_ascii=False, default=str) for call in calls]
    parts = [f"<|tool_call|>[{', '.join(texts)}]"] if as_list else [f"<tool_call>{text}</tool_call>" for text in texts]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *parts]))}
