"""Converting rows to tokens and labels."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moe_parallel.data.chat import render as chat
from moe_parallel.data.chat.conversations import Conversation, exchange
from moe_parallel.data.chat.masks import Span
from moe_parallel.data.chat.offsets import tokenize_with_offsets
from moe_parallel.data.chat.template import ChatTemplate
from moe_parallel.data.chat.tokenizer import BUILT_IN_TEMPLATES
from moe_parallel.data.examples import IGNORE, Example, ImageRef, Tokens
from moe_parallel.data.images.processor import BrokenImage, Images
from moe_parallel.data.images.slots import ImageStyle, placeholder_in, render_with_images
from moe_parallel.data.report import Report
from moe_parallel.data.rows import BrokenRow, Row, UnsupportedRow, checked, row_error
from moe_parallel.data.shapes import Shaped, Shapes, Text
from moe_parallel.data.stored import StoredPath, as_stored
from moe_parallel.data.workers import map_on_cores
from moe_parallel.errors import UsageError, either

# What one core tokenizes at a time: a fraction of a second of work.
CHUNK_CHARACTERS = 2**17
_CHARACTERS_FOR_A_ROW = 256  # what a row costs, however short it is

NumberedRow = tuple[int, Row]  # with the number of its source
Label = TypeVar("Label")


class Encoded(NamedTuple):
    """Several examples in their stored form, concatenated into flat arrays."""

    input_ids: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray
    paths: list[list[StoredPath]]
    images: list[tuple[ImageRef, ...]]
    is_text: list[bool]
    places: list[str]


@dataclass(frozen=True)
class _Draft:
    """A text and its trained spans, before tokenization."""

    text: str
    spans: list[Span]
    plain: bool  # it is from no chat template, so it needs a start and an end token


@dataclass
class Encoder:
    tokenizer: Any  # a fast tokenizer, or None where the examples are tokens already
    vocab_size: int
    now: datetime  # some chat templates insert the date, which must not change within a run
    response_template: str | None = None
    train_on_prompt: bool | str = False  # or only in "conversations", or in "completions"
    columns: dict[str, str] | None = None
    skip_bad_rows: bool = False
    data_encoding: str | None = None
    alpaca_prompt: bool = False
    images: Images | None = None  # for a model that takes them
    text_unit: str | None = None
    leaves_out_media: bool = False  # as the user has asked
    as_before: bool = False  # read the rows as release 0.2.0 did, for a run that it began
    split_turns: bool = False

    def __post_init__(self) -> None:
        self.shapes = Shapes(
            self.columns,
            self.response_template,
            self.train_on_prompt is True,
            self.alpaca_prompt,
            self.images is not None,
            self.as_before,
        )

    def describe(self) -> str:
        """Return, as JSON, the user's settings that the tokens depend on. The rows are not included."""
        settings: list[Any] = [
            self.vocab_size,
            self.response_template,
            self.train_on_prompt,
            self.columns,
            self.skip_bad_rows,
        ]
        settings += [self.data_encoding, *(["alpaca_prompt"] if self.alpaca_prompt else [])]
        if (tokenizer := self.tokenizer) is not None:
            tokenizer("")  # this resets the truncation and padding that the next line would record
            vocabulary = (
                tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
            )
            settings += [vocabulary, tokenizer.special_tokens_map, tokenizer.chat_template]
            settings += [tokenizer.split_special_tokens, type(tokenizer).__name__]
            if "strftime_now" in str(tokenizer.chat_template):
                settings += [str(self.now.date()), self._rendered_exchange()]
        return json.dumps(settings, sort_keys=True, default=str)

    def describe_rules(self) -> str:
        """Return the settings that `describe` has to leave out, because checkpoints have recorded its digest."""
        return f"{self.text_unit} {self.leaves_out_media} {self.as_before} {self.split_turns}"

    def encode(
        self, chunks: Iterable[tuple[Label, list[NumberedRow]]], cores: int = 1
    ) -> Iterator[tuple[Label, Encoded | None, Report]]:
        """Yield each chunk's examples and its report, in order, with the label that the chunk came with."""
        with one_thread_for_the_tokenizer():
            yield from map_on_cores(lambda chunk: (chunk[0], *self._encode_chunk(chunk[1])), chunks, cores)

    def _rendered_exchange(self) -> str:
        """Render a sample question and answer, which show the time of day if the template inserts it."""
        with contextlib.suppress(UsageError):
            return self._template.apply(exchange("a", "b"), {})
        return ""

    def _encode_chunk(self, rows: list[NumberedRow]) -> tuple[Encoded | None, Report]:
        examples: list[Example] = []
        report, is_text, places = Report(), list[bool](), list[str]()
        for source, row in rows:
            try:
                of_row = self._encode_row(row, report)
            except BrokenRow as error:
                if not self.skip_bad_rows:
                    raise row_error(row, error) from error
                report.skipped[source] += 1
                report.failed_images |= error.stamps if isinstance(error, BrokenImage) else {}
                report.first_skipped = report.first_skipped or f"{row.place}: {error}"
            else:
                examples += [example for example, _ in of_row]
                is_text += [each for _, each in of_row]
                places += [row.place.encode(errors="backslashreplace").decode()] * len(of_row)
                report.examples[source] += len(of_row)
        if not examples:
            return None, report
        stored = list(map(as_stored, examples))
        examples = [tokens for tokens, _ in stored]
        return Encoded(
            input_ids=np.concatenate([example.input_ids for example in examples]),
            labels=np.concatenate([example.labels for example in examples]),
            lengths=np.array([len(example) for example in examples], np.int32),
            paths=[paths for _, paths in stored],
            images=[example.images for example in examples],
            is_text=is_text,
            places=places,
        ), report

    def _encode_row(self, row: Row, report: Report) -> list[tuple[Example, bool]]:
        """Return each of the row's examples, and whether it is a plain text. Only a valid row counts in `report`."""
        if isinstance(row.value, BrokenRow):
            raise row.value
        shaped, notes = self.shapes.read(row.value), set[str]()
        found = [
            (Example.of_paths(list(map(self._checked, paths))), _is_plain_text(each, paths[0]))
            for each in shaped
            for paths in self._tokenize(each, row, notes)
        ]
        examples = [example for example, _ in found]
        if self._lacks_an_image(shaped, [path for example in examples for path in example.paths]):
            report.first_stray_image_token = report.first_stray_image_token or row.place
        report.shapes.update({each.shape for each in shaped})
        report.unused_columns.update(sorted({column for each in shaped for column in each.unused_columns}))
        report.notes.update(sorted(notes))
        for example in examples:
            trained = (
                token for path in example.paths for token in self._added_tokens.intersection(path.labels[1:].tolist())
            )
            report.added_targets.update(set(trained))
        return found

    @functools.cached_property
    def _added_tokens(self) -> set[int]:
        return set(getattr(self.tokenizer, "added_tokens_decoder", ()))

    def _lacks_an_image(self, shaped: list[Shaped], examples: list[Example]) -> bool:
        """Whether a row has an image's token or placeholder that no image fills."""
        if self.images is None:
            return False
        has_token = any(not each.images and self.images.image_token_id in each.input_ids for each in examples)
        return has_token or any(
            placeholder_in(each.content) for each in shaped if isinstance(each.content, Conversation)
        )

    def _tokenize(self, shaped: Shaped, row: Row, notes: set[str]) -> list[list[Tokens]]:
        """Return the paths of each example that a part of a row gives."""
        content = shaped.content
        if shaped.has_media:
            self._refuse_blind_answer(shaped)
            notes.add("a column of images or other media, which is left out")
        if isinstance(content, list):
            return [[tokens] for tokens in content]
        if self.tokenizer is None:
            raise UsageError(
                "The model has no tokenizer. Add a tokenizer.json to its folder, or give rows of input_ids and labels."
            )
        trains_prompt = self._trains_prompt(shaped)
        if isinstance(content, Text):
            return [
                [
                    self._tokens_of(
                        _Draft(content.text, [Span(content.start, len(content.text))], plain=True), trains_prompt
                    )
                ]
            ]
        if not (trains_prompt or any(message["role"] == "assistant" for message in content.messages)):
            raise BrokenRow(
                "the conversation has no assistant turn, so there is nothing to learn from it. "
                "Add one, or remove the row."
            )
        splits = self.split_turns and not trains_prompt
        if content.images:
            rendered = render_with_images(self._template, content, self._image_style, self.as_before, splits)
        else:
            rendered = [(path, 0) for path in chat.render(self._template, content, self.as_before, splits)]
        notes.update(*(path.notes for path, _ in rendered))
        notes.update(f"{key} on a turn, which is ignored" for key in content.ignored_keys)
        paths = [
            (self._tokens_of(_Draft(path.text, path.spans, plain=False), trains_prompt), images)
            for path, images in rendered
        ]
        return [
            self.images.expand(paths, content.images, row)
            if self.images and content.images
            else [tokens for tokens, _ in paths]
        ]

    def _tokens_of(self, draft: _Draft, trains_prompt: bool) -> Tokens:
        try:
            draft.text.encode()
        except UnicodeEncodeError as error:
            raise BrokenRow("the row holds half of a surrogate pair, which is not text. Remove it.") from error
        tokens = self._labelled(draft, *tokenize_with_offsets(self.tokenizer, draft.text))
        return Tokens(tokens.input_ids, tokens.input_ids) if trains_prompt else tokens

    def _refuse_blind_answer(self, shaped: Shaped) -> None:
        """Refuse a row whose answer would be trained without the row's column of images or other media.

        A column of media beside a request belongs to that request. A plain text does not depend on the column.
        """
        if self.leaves_out_media or self.as_before or shaped.shape in ("text", "input_ids"):
            return
        why = "the model has no vision tower"
        if self.images:
            why = (
                "only a conversation takes images, from one column. To read a prompt and its completion as a "
                "conversation, pass --columns question=prompt,answer=completion"
            )
        raise UnsupportedRow(
            "the row has a column of images or other media, and its answer would be trained without that column: "
            f"{why}. To train on the text alone, pass --use_images False."
        )

    @functools.cached_property
    def _image_style(self) -> ImageStyle:
        assert self.images is not None
        return ImageStyle.of(self._template, self.images.processor.image_token, self.images.plain_marker)

    def _trains_prompt(self, shaped: Shaped) -> bool:
        if shaped.shape == "prompt/completion":
            return self.train_on_prompt in (True, "completions")
        has_turns = isinstance(shaped.content, Conversation)
        return self.train_on_prompt is True or (has_turns and self.train_on_prompt == "conversations")

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return chat_template_of(self.tokenizer, self.now)

    @functools.cached_property
    def _start_tokens(self) -> list[int]:
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]

    def _labelled(self, draft: _Draft, input_ids: list[int], spans: list[tuple[int, int]]) -> Tokens:
        """Return the tokens with labels that train each token that overlaps one of the draft's spans.

        The text is tokenized whole, as it is at inference.
        """
        labels = [IGNORE] * len(input_ids)
        offsets = np.fromiter(itertools.chain.from_iterable(spans), np.int64).reshape(-1, 2)
        for start, end, _ in draft.spans:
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
        return Tokens(input_ids, labels)

    def _checked(self, tokens: Tokens) -> Example:
        if not tokens.input_ids:
            raise BrokenRow("the row has no tokens. Remove it.")
        targets = set(tokens.labels) - {IGNORE}
        for token in (min(tokens.input_ids), max(tokens.input_ids), min(targets, default=0), max(targets, default=0)):
            if not 0 <= token < self.vocab_size:
                raise BrokenRow(
                    f"token {token} is not among the model's {self.vocab_size} tokens. Use the model's tokenizer."
                )
        return Example(np.array(tokens.input_ids, np.int32), np.array(tokens.labels, np.int32), tokens.images)


def chat_template_of(tokenizer: Any, now: datetime) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise UsageError(
            "The rows are conversations, and the model has no chat template. Give --chat_template a Jinja file, a "
            f"model that has a template, {either(BUILT_IN_TEMPLATES)}."
        )
    return ChatTemplate(tokenizer, now)


def _is_plain_text(shaped: Shaped, tokens: Tokens) -> bool:
    if isinstance(shaped.content, Text):
        return shaped.content.start == 0 and shaped.shape != "prompt/completion"
    return isinstance(shaped.content, list) and IGNORE not in tokens.labels[1:]


def library_versions() -> list[str]:
    """Return the versions of the libraries that render and tokenize."""
    return [importlib.metadata.version(name) for name in ("transformers", "tokenizers", "jinja2")]


def in_chunks(rows: Iterable[NumberedRow]) -> Iterator[list[NumberedRow]]:
    """Yield the rows, with their sizes checked, in chunks that each take about as long to tokenize."""
    chunk, characters = [], 0
    for source, unchecked in rows:
        row, size = checked(unchecked)
        chunk.append((source, row))
        characters += size + _CHARACTERS_FOR_A_ROW
        if characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


@contextlib.contextmanager
def one_thread_for_the_tokenizer() -> Iterator[None]:
    """Turn off the tokenizer's own threads, which would not survive the fork. Each core has a process instead."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        del os.environ["TOKENIZERS_PARALLELISM"]
        if before is not None:
            os.environ["TOKENIZERS_PARALLELISM"] = before
