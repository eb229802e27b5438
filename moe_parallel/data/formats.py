"""From a row, in any shape that we know, to tokens and labels."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from moe_parallel.data.files import Row
from moe_parallel.messages import either, first_line, some

IGNORE = -100

Tokens = tuple[list[int], list[int]]  # input_ids, and unshifted labels


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any | None
    vocab_size: int
    response_template: str
    now: datetime  # some chat templates insert the date, which must not change within a run

    def encode(self, row: Row) -> tuple[str, Tokens]:
        """Return the name of the row's shape, and its tokens."""
        present = {name for name, value in row.fields.items() if value is not None}
        shapes = [columns for columns in _SHAPES if present.issuperset(columns)]
        if not shapes:
            known = either("/".join(columns) for columns in _SHAPES)
            raise row.error(f"the columns are {some(sorted(present), 8) or 'all empty'}. Name them {known}.")
        if len(shapes) > 1 and "input_ids" not in present:
            raise row.error(f"the row could be read as {either('/'.join(s) for s in shapes)}. Keep one of these.")
        if self.tokenizer is None and "input_ids" not in present:
            raise row.error("the model has no tokenizer for this text. Add one to its folder, or give input_ids.")
        input_ids, labels = _SHAPES[shapes[0]](self, row)
        for token in (min(input_ids), max(input_ids), *set(labels) - {IGNORE}):
            if not 0 <= token < self.vocab_size:
                raise row.error(f"token {token} is not among the model's {self.vocab_size}. Use the model's tokenizer.")
        return "/".join(shapes[0]), (input_ids, labels)


def _pretokenised(encoder: Encoder, row: Row) -> Tokens:
    input_ids = row.fields["input_ids"]
    columns = {name: row.fields.get(name) for name in ("input_ids", "labels", "attention_mask")}
    for name, values in columns.items():
        if values is not None and not (isinstance(values, list) and all(type(value) is int for value in values)):
            raise row.error(f"{name} is not a list of whole numbers. Give one flat list for each row.")
        if values is not None and len(values) != len(input_ids):
            raise row.error(f"there are {len(input_ids)} input_ids and {len(values)} {name}. Give one for each token.")
    labels, mask = columns["labels"] or input_ids, columns["attention_mask"] or [1] * len(input_ids)
    real = [position for position, seen in enumerate(mask) if seen]
    if not real:
        raise row.error("the row has no tokens. Remove it.")
    return [input_ids[position] for position in real], [labels[position] for position in real]


def _marked_text(encoder: Encoder, row: Row) -> Tokens:
    text, marker = _text(row, "output"), encoder.response_template
    if marker not in text:
        raise row.error(f"the output has no {marker!r} to show where the response starts. Set --response_template.")
    return _plain(encoder.tokenizer, row, text, text.rindex(marker) + len(marker))


def _completion(encoder: Encoder, row: Row) -> Tokens:
    prompt = _text(row, "prompt")
    return _plain(encoder.tokenizer, row, prompt + _text(row, "completion"), len(prompt))


def _exchange(encoder: Encoder, row: Row) -> Tokens:
    tokenizer: Any = encoder.tokenizer
    if not tokenizer.chat_template:
        raise row.error("question/answer rows need a chat template, and the model has none. Use prompt/completion.")
    answer = _text(row, "answer")
    turns = [{"role": "user", "content": _text(row, "question")}, {"role": "assistant", "content": answer}]
    options = {"tokenize": False, "chat_template": _with_fixed_date(tokenizer.get_chat_template(), encoder.now)}
    try:
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, **options)
        text = tokenizer.apply_chat_template(turns, **options)
    except TemplateError as error:
        raise row.error(f"the model's chat template fails ({first_line(error)}). Use prompt/completion.") from error

    start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
    found = text.find(answer.strip(), start)
    # Templates trim an answer, and some rewrite its reasoning. Its last line survives both.
    tail = answer.strip() if found >= 0 else answer.strip().rpartition("\n")[2].rpartition("</think>")[2].strip()
    if (found := text.find(tail, start) if found >= 0 else text.rfind(tail, start)) < 0:
        raise row.error("the model's chat template leaves the answer out. Use prompt/completion.")
    input_ids, spans = _tokenise(tokenizer, row, text, add_special_tokens=False)
    # The turn ends with the first special token after the answer. What follows it leads into the next turn.
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    after = [position for position, span in enumerate(spans) if span[0] >= found + len(tail)]
    end = next((position + 1 for position in after if input_ids[position] in special), None)
    if end is None:
        return _ended(tokenizer, row, _labelled(input_ids, spans, start))
    return _labelled(input_ids[:end], spans[:end], start)


@functools.cache
def _with_fixed_date(template: str, now: datetime) -> str:
    """Put the date itself for each call that asks for it. transformers' sandbox takes no function from us."""
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: f"({match[1]}{now.strftime(match[2])}{match[1]})", template)


def _plain(tokenizer: Any, row: Row, text: str, start: int) -> Tokens:
    has_start_token = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    input_ids, spans = _tokenise(tokenizer, row, text, add_special_tokens=not has_start_token)
    return _ended(tokenizer, row, _labelled(input_ids, spans, start))


def _tokenise(tokenizer: Any, row: Row, text: str, add_special_tokens: bool) -> tuple[list[int], list[Any]]:
    if not tokenizer.is_fast:
        raise row.error("the model's tokenizer cannot say where its tokens lie in the text. Give input_ids and labels.")
    encoded = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], encoded["offset_mapping"]


def _labelled(input_ids: list[int], spans: list[Any], start: int) -> Tokens:
    """Train on each token that reaches past character `start`. The text is tokenised whole, as at inference."""
    first = next((position for position, span in enumerate(spans) if span[1] > start), len(spans))
    return input_ids, [IGNORE] * first + input_ids[first:]


def _ended(tokenizer: Any, row: Row, tokens: Tokens) -> Tokens:
    (input_ids, labels), end = tokens, tokenizer.eos_token_id
    if end is None:
        raise row.error("the model's tokenizer has no end token to close the text. Set eos_token in its config.")
    if input_ids[-1:] == [end]:
        return input_ids, [*labels[:-1], end]
    return [*input_ids, end], [*labels, end]


def _text(row: Row, column: str) -> str:
    value = row.fields[column]
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise row.error(f"{column} is a {type(value).__name__}, not text. Give it as one string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"{column} holds half of a surrogate pair, which is not text. Remove it.") from error
    return value


_SHAPES: dict[tuple[str, ...], Callable[[Encoder, Row], Tokens]] = {
    ("input_ids",): _pretokenised,
    ("prompt", "completion"): _completion,
    ("question", "answer"): _exchange,
    ("output",): _marked_text,
}
