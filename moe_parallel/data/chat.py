"""Rendering a conversation with a stock chat template, and finding the assistant's turns in the text.

A template may have no generation markers, and may render a turn differently once another follows it. So the
conversation is rendered whole, and once more with a marker at both ends of every content:

    <user>[0<]Hi[0>]<end><assistant>[1<]Hello[1>]<end>
                    `--------------'`----------------'
                    generation prompt     trained

A turn starts after the generation prompt that follows the content before it, and stops with its end token.
"""

import contextlib
import inspect
import json
import os
import re
from collections import Counter
from datetime import datetime
from typing import Any

from moe_parallel.data.conversations import Conversation, Message, exchange
from moe_parallel.data.rows import BrokenRow
from moe_parallel.messages import UsageError, first_line

Span = tuple[int, int]
Marks = dict[str, int]  # the place in the text of "3s", "3e" and "3r": turn 3's start, end and reasoning

# Letters and digits alone, which no filter of a template escapes.
_MARKER = "Zq7mark{}kram7qZ"
_MARKERS = re.compile(_MARKER.format(r"(\d+[ser])"))


class Chat:
    def __init__(self, tokenizer: Any, now: datetime, notes: Counter[str]) -> None:
        """`notes` counts the rows of which the template changes or drops something."""
        self.tokenizer, self.notes = tokenizer, notes
        self.templates = [dated_template(tokenizer, now, tools) for tools in (False, True)]
        self.reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self.reserved -= {"tools", "documents"}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        names = sorted(filter(None, {*special, tokenizer.eos_token}), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self.call_ends: list[str] | None = None
        try:
            self.header, self.closing = self._probe()
        except BrokenRow as error:
            raise UsageError(f"On a plain question and answer, {error}") from error

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Return the text, and the span of each turn that is trained."""
        messages, trained, variables = conversation.messages, conversation.trained, conversation.variables
        if clash := self.reserved & variables.keys():
            raise BrokenRow(f"chat_template_kwargs sets {min(clash)}, which is no variable of a template. Remove it.")
        try:
            return self._render_turns(messages, trained, variables)
        except BrokenRow as error:
            first_error = error
        if any("tool_calls" in message for message in messages):
            with contextlib.suppress(BrokenRow):
                return self._render_turns([_with_text_arguments(m) for m in messages], trained, variables)
            if "tool_calls" not in self.templates["tools" in variables]:
                as_text = [_with_text_calls(message, "<|tool_call|>" in self.templates[True]) for message in messages]
                rendered = self.render(Conversation(as_text, trained, variables))
                self.notes["have tool calls, which the chat template lacks, so they are trained as JSON text"] += 1
                return rendered
        if [message["role"] for message in messages[:2]] == ["system", "user"]:
            joined = {**messages[1], "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            rendered = self.render(Conversation([joined, *messages[2:]], trained[1:], variables))
            self.notes["have a system message that the chat template lacks, so it leads the user's first turn"] += 1
            return rendered
        raise first_error

    def _render_turns(self, messages: list[Message], trained: list[bool], variables: Any) -> tuple[str, list[Span]]:
        text, marked = self._apply(messages, variables), [_mark(m, n) for n, m in enumerate(messages)]
        unmarked, marks = _find_marks(self._apply(marked, variables))
        if unmarked != text:
            raise _unsuited("renders a turn differently once it is marked, so the turns cannot be told apart")
        spans: list[Span] = []
        prompts: dict[str, str] = {}
        for number, message in enumerate(messages):
            # Some templates show only the last turn's reasoning, and what was said along with an earlier tool call.
            optional = message["role"] == "assistant" and ("tool_calls" in message or "</think>" in message["content"])
            if message["content"].strip() and f"{number}e" not in marks and not optional:
                raise _unsuited(f"leaves out turn {number + 1}, the {message['role']}'s")
            if message["role"] == "assistant":
                start = self._start(text, marks, marked, number, variables, prompts, spans[-1][1] if spans else 0)
                end = self._end(text, marks, marked, number, variables, start)
                if end is None:
                    text, end = self._closed(text, marks.get(f"{number}e", start), number == len(messages) - 1)
                if not all(call["function"]["name"] in text[start:end] for call in message.get("tool_calls", ())):
                    raise _unsuited(f"leaves out the tool calls of turn {number + 1}")
                spans.append((start, end))

        thinks = (n for n, m in enumerate(messages) if trained[n] and ("reasoning_content" in m or _inline_thought(m)))
        if any(f"{number}r" not in marks for number in thinks):
            self.notes["have reasoning that the chat template leaves out, and that is not learned"] += 1
        if "tools" in variables and "tools" not in self.templates[True]:
            self.notes["list tools that the chat template leaves out"] += 1
        wanted = (flag for flag, message in zip(trained, messages, strict=True) if message["role"] == "assistant")
        return text, [span for span, flag in zip(spans, wanted, strict=True) if flag]

    def _start(
        self, text: str, marks: Marks, marked: list[Message], n: int, variables: Any, prompts: dict[str, str], low: int
    ) -> int:
        """`prompts` remembers the generation prompt after each role, and `low` is where the turn before ended."""
        own = min(marks.get(f"{n}{part}", len(text)) for part in "ser")
        anchor = marks.get(f"{n - 1}e", len(text) + 1)
        role = marked[n - 1]["role"]
        if anchor > own or role not in prompts or not text.startswith(prompts[role], anchor):
            prompt, before = _find_marks(self._apply(marked[:n], variables, prompt=True)) if n else ("", {})
            if anchor > own or f"{n - 1}e" not in before:
                if n and text.startswith(prompt) and low <= len(prompt) <= own:
                    return len(prompt) + len(_shared(self.header, text, len(prompt)))
                if f"{n}s" in marks:
                    return own
                raise _unsuited(f"does not show where turn {n + 1} starts")
            prompts[role] = prompt[before[f"{n - 1}e"] :]
        start = anchor + len(_shared(prompts[role] + self.header, text, anchor))
        return max(low, min(start, own))

    def _end(self, text: str, marks: Marks, marked: list[Message], n: int, variables: Any, start: int) -> int | None:
        after = max(start, *(marks.get(f"{n}{part}", 0) for part in "er"))
        later = (marks.get(f"{m}{part}", 0) for m in range(n + 1, len(marked)) for part in "rse")
        limit = next((place for place in later if place >= after), len(text))
        ends = [self._end_token(self.closing)]
        if "tool_calls" in marked[n]:
            # A call may have an end token of its own, and follows or precedes what was said with it.
            if self.call_ends is None:
                alone = self._apply(marked[: n + 1], variables).rstrip()
                self.call_ends = [token for token in self.special.findall(alone[-100:])[-1:] if alone.endswith(token)]
            ends = [ends[0] or self.closing.strip(), *self.call_ends]
        found = [place + len(end) for end in ends if end and (place := text.find(end, after, limit)) >= 0]
        if found:
            return min(found)
        token = self.special.search(text, after, limit)
        if token and ("tool_calls" in marked[n] or not text[after : token.start()].strip()):
            return limit if "tool_calls" in marked[n] and limit == len(text) else token.end()
        if "tool_calls" in marked[n] and n < len(marked) - 1:
            raise _unsuited(f"does not show where turn {n + 1} ends")
        return None

    def _closed(self, text: str, after: int, last: bool) -> tuple[str, int]:
        """A template with no end token: the last turn gets the tokenizer's, or the model would never stop."""
        if not last:
            return text, after + len(_shared(self.closing.rstrip(), text, after))
        if not self.tokenizer.eos_token:
            raise UsageError("Neither the chat template nor the tokenizer has an end token. Give --eos_token.")
        text = text.rstrip("\n") + self.tokenizer.eos_token
        return text, len(text)

    def _end_token(self, closing: str) -> str | None:
        """The last of the special tokens that follow an answer, or the tokenizer's end token among them."""
        token, place = None, len(closing) - len(closing.lstrip())
        while token != self.tokenizer.eos_token and (match := self.special.match(closing, place)):
            token, place = match[0], match.end()
        return token

    def _probe(self) -> tuple[str, str]:
        """What a template with no generation prompt puts before an answer, and what any puts after the last."""
        turns = exchange("a", "b")
        text, marks = _find_marks(self._apply([_mark(m, n) for n, m in enumerate(turns)], {}))
        if not {"0e", "1s", "1e"} <= marks.keys():
            raise _unsuited("leaves out a turn")
        question, prompt = (self._apply(turns[:1], {}, prompt) for prompt in (False, True))
        header = text[len(question) : marks["1s"]] if question == prompt and text.startswith(question) else ""
        return header.rstrip(" "), text[marks["1e"] :]

    def _apply(self, messages: list[Message], variables: dict[str, Any], prompt: bool = False) -> str:
        """transformers renders in Jinja's sandbox."""
        template = self.templates["tools" in variables]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=prompt, **variables
            )
        except Exception as error:
            raise BrokenRow(
                f"the chat template fails ({first_line(error)[:200]}). Change the row, or give another --chat_template."
            ) from error


def dated_template(tokenizer: Any, now: datetime, tools: bool) -> str:
    """Put the date itself for each call that asks for it. transformers' sandbox takes no function from us."""
    template = tokenizer.get_chat_template(tools=[] if tools else None)
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: f"({match[1]}{now.strftime(match[2])}{match[1]})", template)


def _mark(message: Message, number: int) -> Message:
    """The markers go inside the whitespace that a template may trim, and inside tags that it may look for."""
    content, marked = message["content"], dict(message)
    start, end = len(content) - len(content.lstrip()), len(content.rstrip())
    if message["role"] != "assistant" and content.startswith("<") and content.endswith(">"):
        inner = content.find(">") + 1, content.rfind("<")
        start, end = inner if inner[0] <= inner[1] else (start, end)
    elif message["role"] == "assistant" and "</think>" in content:
        start = len(content) - len(content.rpartition("</think>")[2].lstrip())
    if start < end:
        first, last = (_MARKER.format(f"{number}{part}") for part in "se")
        marked["content"] = content[:start] + first + content[start:end] + last + content[end:]
    if place := message["role"] == "assistant" and _inline_thought(message):
        marked["content"] = marked["content"][:place] + _MARKER.format(f"{number}r") + marked["content"][place:]
    if thought := message.get("reasoning_content", "").rstrip():
        marked["reasoning_content"] = (
            thought + _MARKER.format(f"{number}r") + message["reasoning_content"][len(thought) :]
        )
    return marked


def _inline_thought(message: Message) -> int:
    """Where the reasoning ends that stands in the content itself, or 0."""
    thought = message["content"].partition("</think>")[0].rstrip() if "</think>" in message["content"] else ""
    return len(thought) if thought.strip() not in ("", "<think>") else 0


def _find_marks(marked: str) -> tuple[str, Marks]:
    pieces, marks, place = _MARKERS.split(marked), {}, 0
    for piece, name in zip(pieces[::2], pieces[1::2], strict=False):
        place += len(piece)
        marks[name] = place
    return "".join(pieces[::2]), marks


def _shared(expected: str, text: str, place: int) -> str:
    """As much of `expected` as stands at `place`, short of a tag that only starts alike."""
    shared = os.path.commonprefix([expected, text[place : place + len(expected)]])  # noqa: RUF071
    return shared if shared == expected else re.sub(r"<[^<>]*$", "", shared)


def _with_text_arguments(message: Message) -> Message:
    """Some templates join a call's arguments to a string."""

    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    calls = [{**call, "function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _with_text_calls(message: Message, as_list: bool) -> Message:
    """As a list after <|tool_call|> if the template asks the model for that, and else each in <tool_call> tags."""
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    texts = [json.dumps(call, ensure_ascii=False, default=str) for call in calls]
    parts = [f"<|tool_call|>[{', '.join(texts)}]"] if as_list else [f"<tool_call>{text}</tool_call>" for text in texts]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *parts]))}


def _unsuited(problem: str) -> BrokenRow:
    return BrokenRow(f"the chat template {problem}. Change the row, or give another --chat_template.")
