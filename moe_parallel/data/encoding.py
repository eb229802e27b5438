"""From rows to tokens and labels."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from moe_parallel.data.chat import Chat, Span, dated_template
from moe_parallel.data.conversations import Conversation
from moe_parallel.data.examples import Example
from moe_parallel.data.rows import BrokenRow, Row, checked_fields
from moe_parallel.data.shapes import IGNORE, Shapes, Text, Tokens
from moe_parallel.data.tokenizer import BUILT_IN_TEMPLATES
from moe_parallel.messages import UsageError, either

# What is tokenised at a time: enough to keep all cores busy, and little enough to leave memory flat.
_BATCH_CHARACTERS = 2**19


@dataclass
class Report:
    shapes: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)  # each completes "3 rows ..."
    skipped: int = 0
    first_skipped: str = ""


@dataclass(frozen=True)
class _Draft:
    """A text that waits for the tokenizer."""

    text: str
    spans: list[Span]
    plain: bool  # it is from no chat template, so it needs a start and an end token


@dataclass
class Encoder:
    tokenizer: Any
    vocab_size: int
    now: datetime  # some chat templates insert the date, which must not change within a run
    response_template: str | None = None
    train_on_prompt: bool = False
    columns: dict[str, str] | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        self.shapes = Shapes(self.columns, self.response_template, self.train_on_prompt)
        self._notes: Counter[str] = Counter()

    def describe(self) -> str:
        """All that the tokens depend on, beside the rows."""
        settings = [self.vocab_size, self.response_template, self.train_on_prompt, self.columns, self.skip_bad_rows]
        if (tokenizer := self.tokenizer) is not None and tokenizer.is_fast:
            tokenizer("")  # this resets the truncation and padding that the next line would record
            settings += [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]
            settings += [
                dated_template(tokenizer, self.now, tools) for tools in (False, True) if tokenizer.chat_template
            ]
        return json.dumps(settings, sort_keys=True, default=str)

    def encode(self, rows: Iterable[Row], report: Report) -> Iterator[list[Example]]:
        """Yield the examples in order, a batch at a time."""
        batch: list[tuple[Row, str, _Draft | list[Tokens]]] = []
        size = 0
        for row in rows:
            try:
                read = self.shapes.read(checked_fields(row))
                draft = read and self._draft(read[1])
            except BrokenRow as error:
                self._reject(row, error, report)
                continue
            if read and draft:
                batch.append((Row(row.place, None), read[0], draft))
                size += len(draft.text) + 64 if isinstance(draft, _Draft) else 4 * sum(len(t.labels) for t in draft)
            if size >= _BATCH_CHARACTERS:
                yield self._finish(batch, report)
                batch, size = [], 0
        yield self._finish(batch, report)

    def _draft(self, content: Conversation | Text | list[Tokens]) -> _Draft | list[Tokens]:
        if isinstance(content, list):
            return content
        if self.tokenizer is None or not self.tokenizer.is_fast:
            raise UsageError(
                "The model has no tokenizer that can say where its tokens lie in a text. "
                "Add a tokenizer.json to its folder, or give rows of input_ids and labels."
            )
        if isinstance(content, Text):
            draft = _Draft(content.text, [(content.start, len(content.text))], plain=True)
        elif self.train_on_prompt or any(message["role"] == "assistant" for message in content.messages):
            draft = _Draft(*self._chat.render(content), plain=False)
        else:
            raise BrokenRow(
                "the conversation has no assistant turn, so there is nothing to learn from it. "
                "Add one, or remove the row."
            )
        try:
            draft.text.encode()
        except UnicodeEncodeError as error:
            raise BrokenRow("the row holds half of a surrogate pair, which is not text. Remove it.") from error
        return draft

    @functools.cached_property
    def _chat(self) -> Chat:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "The rows are conversations, and the model has no chat template. Give --chat_template a Jinja file, "
                f"a model that has one, {either(BUILT_IN_TEMPLATES)}."
            )
        return Chat(self.tokenizer, self.now, self._notes)

    @functools.cached_property
    def _start_tokens(self) -> list[int]:
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]

    def _finish(self, batch: list[tuple[Row, str, _Draft | list[Tokens]]], report: Report) -> list[Example]:
        texts = [draft.text for _, _, draft in batch if isinstance(draft, _Draft)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encodings = iter(self.tokenizer(texts, **options).encodings if texts else ())
        examples = []
        for row, shape, draft in batch:
            try:
                parts = [self._labelled(draft, next(encodings))] if isinstance(draft, _Draft) else draft
                examples += [self._checked(tokens) for tokens in parts]
            except BrokenRow as error:
                self._reject(row, error, report)
            else:
                report.shapes[shape] += 1
        report.notes += self._notes
        self._notes.clear()
        return examples

    def _labelled(self, draft: _Draft, encoding: Any) -> Tokens:
        """Train on each token that reaches into a span. The text is tokenised whole, as it is at inference."""
        input_ids, labels = encoding.ids, [IGNORE] * len(encoding)
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
        for start, end in draft.spans:
            first = int(offsets[:, 1].searchsorted(start, "right"))
            last = len(labels) if end == len(draft.text) else int(offsets[:, 0].searchsorted(end))
            labels[first:last] = input_ids[first:last]
        if draft.plain:
            if (end_token := self.tokenizer.eos_token_id) is None:
                raise UsageError("The model's tokenizer has no end token to close a text with. Give --eos_token.")
            lead = [] if input_ids[: len(self._start_tokens)] == self._start_tokens else self._start_tokens
            # A text that was rendered for a chat has its end token, and often a line break after that.
            ended = draft.text.rstrip().endswith(self.tokenizer.eos_token) and end_token in input_ids
            kept = len(input_ids) - input_ids[::-1].index(end_token) - 1 if ended else len(input_ids)
            input_ids = [*lead, *input_ids[:kept], end_token]
            labels = [*[IGNORE] * len(lead), *labels[:kept], end_token]
        return Tokens(input_ids, input_ids if self.train_on_prompt else labels)

    def _checked(self, tokens: Tokens) -> Example:
        if not tokens.input_ids:
            raise BrokenRow("the row has no tokens. Remove it.")
        targets = set(tokens.labels) - {IGNORE}
        for token in (min(tokens.input_ids), max(tokens.input_ids), min(targets, default=0), max(targets, default=0)):
            if not 0 <= token < self.vocab_size:
                raise BrokenRow(f"token {token} is not among the model's {self.vocab_size}. Use the model's tokenizer.")
        return Example(np.array(tokens.input_ids, np.int32), np.array(tokens.labels, np.int32))

    def _reject(self, row: Row, error: BrokenRow, report: Report) -> None:
        if not self.skip_bad_rows:
            raise UsageError(f"{row.place}: {error} (--skip_bad_rows goes on without such rows.)") from error
        report.skipped += 1
        report.first_skipped = report.first_skipped or f"{row.place}: {error}"
