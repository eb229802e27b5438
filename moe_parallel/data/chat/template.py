"""A tokenizer's chat template, and its behaviour as found by rendering a few probe conversations."""

import contextlib
import functools
import inspect
import json
import os
import re
from datetime import datetime
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_parallel import _compat
from moe_parallel.data.chat.conversations import exchange
from moe_parallel.data.chat.markers import Detail, MarkedConversation, Part, find_marks
from moe_parallel.data.chat.reasoning import Message
from moe_parallel.data.rows import BrokenRow
from moe_parallel.errors import UsageError, first_line

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

QUESTION, ANSWER = exchange("a", "b")
# Mistral's templates take only ids of nine letters and digits.
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT: Message = {"role": "tool", "content": "c", "name": "f", "tool_call_id": _CALL["id"]}


class Ending(NamedTuple):
    """How the template ends an answer, or a tool call."""

    token: str = ""  # a special token, if there is one
    # In some templates, such as GLM's, that token opens the next turn. Then a last turn lacks this much of its ending.
    missing_when_last: str = ""


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime) -> None:
        self.tokenizer, self.now = tokenizer, now
        self.reserved = {"messages", "strftime_now", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self.reserved -= {"tools", "documents"}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        names = sorted(filter(None, {*special, tokenizer.eos_token}), key=len, reverse=True)
        self.special_tokens = re.compile("|".join(map(re.escape, names)) or "(?!)")
        try:
            self.header, self.closing = self._probe_answer()
        except BrokenRow as error:
            raise UsageError(f"On a plain question and answer, {error}") from error

    def apply(self, messages: list[Message], variables: dict[str, Any], generation_prompt: bool = False) -> str:
        """Render the messages as text. transformers runs the template in Jinja's sandbox."""
        try:
            source = self._source(variables.get("tools") is not None)
            with _compat.chat_template_global(source, "strftime_now", lambda form: self.now.strftime(form)):
                return self.tokenizer.apply_chat_template(
                    messages, chat_template=source, tokenize=False, add_generation_prompt=generation_prompt, **variables
                )
        except Exception as error:
            raise unsuited(f"fails ({first_line(error)[:200]})") from error

    def mentions(self, word: str, with_tools: bool) -> bool:
        return word in self._source(with_tools)

    def _source(self, with_tools: bool) -> str:
        """Return the template's Jinja source. A tokenizer may have a second template for conversations with tools."""
        return self.tokenizer.get_chat_template(tools=[] if with_tools else None)

    @functools.cached_property
    def answer_ending(self) -> Ending:
        """The ending of an answer: the last special token after it, or the tokenizer's end token if that is earlier."""
        token, position = "", len(self.closing) - len(self.closing.lstrip())
        while token != self.tokenizer.eos_token and (match := self.special_tokens.match(self.closing, position)):
            token, position = match[0], match.end()
        if self.closing.strip():
            return Ending(token)
        return self._ending_in_next_turn(ANSWER, QUESTION)

    @functools.cached_property
    def call_ending(self) -> Ending:
        for calling in (CALLING, with_text_arguments(CALLING)):
            with contextlib.suppress(BrokenRow):
                tail = self._after_reply([QUESTION, calling]).rstrip()
                if self.answer_ending.missing_when_last:
                    return self._ending_in_next_turn(calling, RESULT)
                last_tokens = self.special_tokens.findall(tail)[-1:]
                return Ending(*(token for token in last_tokens if tail.endswith(token)))
        return Ending()

    @functools.cached_property
    def tokens_after_call(self) -> list[str]:
        """The special tokens that close a tool call in the last turn.

        Where a tool result follows the call, only the first few of these tokens may be present.
        """
        with contextlib.suppress(BrokenRow):
            return self.special_tokens.findall(self._after_reply([QUESTION, CALLING]))
        return []

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """The key under which the template reads a turn's reasoning, or None.

        Some templates show the reasoning only beside a tool call.
        """
        return next((key for key in REASONING_KEYS if self._shows(key, ANSWER) or self._shows(key, CALLING)), None)

    @functools.cached_property
    def shows_reasoning_of_answers(self) -> bool:
        return self.reasoning_key is not None and self._shows(self.reasoning_key, ANSWER)

    @functools.cached_property
    def shows_system_in_prompts(self) -> bool:
        """Whether a generation prompt has the system message.

        Mistral's templates drop it once the question has an answer.
        """
        with contextlib.suppress(BrokenRow):
            return "Qx5system" in self.apply([{"role": "system", "content": "Qx5system"}, QUESTION], {}, True)
        return False

    def _shows(self, key: str, reply: Message) -> bool:
        with contextlib.suppress(BrokenRow):
            return "Qx5thought" in self.apply([QUESTION, {**reply, key: "Qx5thought"}], {})
        return False

    def _probe_answer(self) -> tuple[str, str]:
        """Return the text that the template puts before an answer, and the text that it puts after the last answer.

        The text before an answer is empty if the template has a generation prompt.
        """
        text, marks = find_marks(self.apply(MarkedConversation([QUESTION, ANSWER], {}).messages, {}))
        found = {(mark.marker.turn, mark.marker.part): mark.position for mark in marks}
        if not {(0, Part.CONTENT_END), (1, Part.CONTENT_START), (1, Part.CONTENT_END)} <= found.keys():
            raise unsuited("leaves out a turn")
        question, prompt = (self.apply([QUESTION], {}, generation_prompt) for generation_prompt in (False, True))
        has_no_prompt = question == prompt and text.startswith(question)
        header = text[len(question) : found[1, Part.CONTENT_START]] if has_no_prompt else ""
        return header.rstrip(" "), text[found[1, Part.CONTENT_END] :]

    def _after_reply(self, messages: list[Message]) -> str:
        """Return the rendered text between the second turn's last marker and the third turn's content."""
        text, marks = find_marks(self.apply(MarkedConversation(messages, {}, Detail.NO_EMPTY_TURNS).messages, {}))
        firsts = {mark.marker: mark.position for mark in reversed(marks)}
        start = max((position for marker, position in firsts.items() if marker.turn == 1), default=0)
        return text[start : min((position for marker, position in firsts.items() if marker.turn == 2), default=None)]

    def _ending_in_next_turn(self, reply: Message, following: Message) -> Ending:
        with contextlib.suppress(BrokenRow):
            alone, followed = self._after_reply([QUESTION, reply]), self._after_reply([QUESTION, reply, following])
            added = followed[len(os.path.commonprefix([alone, followed])) :]  # noqa: RUF071
            if token := self.special_tokens.match(added, len(added) - len(added.lstrip())):
                return Ending(token[0], missing_when_last=added[: token.end()])
        return Ending()


def with_text_arguments(message: Message) -> Message:
    """Serialize each tool call's arguments as JSON, for templates that concatenate them with a string."""

    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    calls = [{**call, "function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def unsuited(problem: str) -> BrokenRow:
    return BrokenRow.of(f"the chat template {problem}.", "Change the row, or give another --chat_template.")
