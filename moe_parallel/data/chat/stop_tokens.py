"""Finding a fine-tuned model's stop tokens: the tokens that end its last turn or a tool call."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from moe_parallel.data.chat.conversations import Conversation
from moe_parallel.data.chat.reasoning import Message
from moe_parallel.data.chat.render import render
from moe_parallel.data.chat.template import ANSWER, CALLING, QUESTION, RESULT, ChatTemplate
from moe_parallel.data.rows import BrokenRow
from moe_parallel.errors import UsageError

_SYSTEM = {"role": "system", "content": "f"}
_THINKING = {"reasoning_content": "d"}
_SECOND_CALL = CALLING["tool_calls"][0] | {"id": "call00002"}
# Each kind of reply, and what follows it. Only the reply is looked at.
_PROBES: list[list[Message]] = [
    [ANSWER],
    [ANSWER | _THINKING],
    [CALLING],
    [CALLING, RESULT],
    [CALLING | _THINKING],
    [CALLING | {"content": "e"}],
    [CALLING | {"tool_calls": [*CALLING["tool_calls"], _SECOND_CALL]}],
]


def find_stop_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of the end token and of the tokens with which the chat template ends a reply in training.

    A token that also occurs inside a reply, like GPT-OSS's <|end|> after the reasoning, is left out, because it would
    cut the reply short.
    """
    endings, inside = [tokenizer.eos_token], set()
    for reply, tokens in _trained_replies(tokenizer):
        if tokens and reply.rstrip().endswith(tokens[-1]):
            endings.append(tokens.pop())
        inside.update(tokens)
    stops = [token for token in dict.fromkeys(endings) if token and token not in inside]
    return tokenizer.convert_tokens_to_ids(stops)


def plain_markers(tokenizer: PreTrainedTokenizerBase, candidates: Sequence[str] = ()) -> list[str]:
    """Return the control tokens that the chat template writes but that the vocabulary lacks.

    A control token looks like <|im_end|>, or is among the `candidates`.
    """
    text = ""
    for turns in _PROBES:
        for opening in ([QUESTION], [_SYSTEM, QUESTION]):
            with contextlib.suppress(UsageError):
                text += ChatTemplate(tokenizer, datetime.now()).apply([*opening, *turns], {})
    found = [*re.findall(r"<\|\w+\|>", text), *(token for token in candidates if token.strip() and token in text)]
    tokens = tokenizer.get_vocab()
    return [marker for marker in dict.fromkeys(found) if marker not in tokens]


def _trained_replies(tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, list[str]]]:
    """Yield the text of the reply and the special tokens in it, for each probe that the template can render."""
    if not tokenizer.chat_template:
        return
    try:
        template = ChatTemplate(tokenizer, datetime.now())
    except UsageError:  # no conversation was trained with such a template
        return
    for turns in _PROBES:
        messages = [QUESTION, *turns]
        with contextlib.suppress(BrokenRow, UsageError):
            probe = Conversation(messages, [turn == 1 for turn in range(len(messages))])
            [rendered] = render(template, probe, as_before=True)  # a reply ends alike whatever is left out of it
            for span in rendered.spans:
                reply = rendered.text[span.start : span.end]
                yield reply, template.special_tokens.findall(reply)
