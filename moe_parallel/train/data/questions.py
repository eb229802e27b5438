"""Reading data files as questions for the model to answer: each row's prompt as tokens, and its own answer as text."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from moe_parallel.answers.generate import Prompt
from moe_parallel.answers.scores import Metric
from moe_parallel.data.chat import render as chat
from moe_parallel.data.chat.conversations import IMAGE_SLOT, Conversation
from moe_parallel.data.chat.reasoning import without_thought
from moe_parallel.data.encoding import NumberedRow
from moe_parallel.data.examples import Tokens
from moe_parallel.data.images.processor import Images
from moe_parallel.data.images.slots import ImageStyle, prompt_with_images
from moe_parallel.data.prompts import Asked, has_pair, read_pair, read_prompts
from moe_parallel.data.rows import BrokenRow, Row, is_blank
from moe_parallel.data.sources.find import EVALUATION_SPLITS, SAMPLE, TRAINING_SPLITS
from moe_parallel.data.values import as_plain
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import from_rank_zero, get_rank
from moe_parallel.errors import UsageError, logger
from moe_parallel.options.data import DataOptions
from moe_parallel.train.data.prompts import PromptReader
from moe_parallel.train.data.reader import HeldOut


class Question(NamedTuple):
    prompt: Prompt
    request: str  # the last turn or the plain text, to show
    expected: str | None  # the row's own answer, without its reasoning
    row: dict[str, Any]
    place: str
    is_plain: bool = False  # a text to continue, with no chat template


@dataclass(frozen=True, kw_only=True)
class QuestionReader:
    """Reads questions on rank 0. All ranks call its methods, and the others get only the prompts."""

    options: DataOptions
    tokenizer: Any
    images: Images | None
    vocab_size: int
    context: int | None  # the model's, in tokens
    now: datetime  # which a chat template may insert
    system_prompt: str | None = None  # for the conversations that have none
    metrics: Sequence[Metric] = ()  # that need each row's answer

    def read_data_path(self) -> list[Question]:
        return self._read(self.options.data_path or [str(SAMPLE)], TRAINING_SPLITS, None, None)

    def read_evaluation(self, held_out: HeldOut | None, limit: int | None = None) -> list[Question]:
        """Read eval_data_path, or else the rows of data_path that are `held_out`, or else all of data_path."""
        if self.options.eval_data_path:
            return self._read(self.options.eval_data_path, EVALUATION_SPLITS, None, limit)
        return self._read(self.options.data_path or [str(SAMPLE)], TRAINING_SPLITS, held_out, limit)

    def prompt_of(self, asked: Conversation | str | list[int], row: Row) -> Prompt:
        """Tokenize a prompt as a server would. It runs in any one process."""
        if isinstance(asked, list):
            tokens = Tokens(asked, asked)
        elif isinstance(asked, str):
            if self.system_prompt:
                raise UsageError(
                    "--system_prompt needs a chat template, and a plain text gets none. Write it into the text."
                )
            tokens = self._tokenize(asked, add_special_tokens=True)
        else:
            tokens = self._of_conversation(asked, row)
        ids = tokens.input_ids
        if not ids:
            raise BrokenRow("the prompt is empty. Write something into it.")
        if not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise BrokenRow(
                f"the prompt has a token that is not among the model's {self.vocab_size}. Use its tokenizer."
            )
        if self.context and len(ids) >= self.context:
            raise BrokenRow(
                f"the prompt has {len(ids):,} tokens, and the model's context has {self.context:,}. Shorten it."
            )
        return Prompt(np.array(ids, np.int32), tokens.images)

    @functools.cached_property
    def _reader(self) -> PromptReader:
        if self.tokenizer is None:
            raise UsageError("The model has no tokenizer to write its answers with. Add one to its folder.")
        return PromptReader(self.options, self.tokenizer, self.now, takes_images=self.images is not None)

    @functools.cached_property
    def _image_style(self) -> ImageStyle:
        assert self.images is not None
        return ImageStyle.of(self._reader.template, self.images.processor.image_token, self.images.plain_marker)

    def _read(
        self, paths: Sequence[str], splits: Sequence[str], held_out: HeldOut | None, limit: int | None
    ) -> list[Question]:
        def select(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
            return itertools.islice(held_out.among(rows) if held_out else rows, limit)

        questions = []
        with raise_on_all_ranks():
            if get_rank() == 0:
                questions = self._reader.read(paths, splits, self._questions_of, select)
        if (plain := sum(question.is_plain for question in questions)) and self.tokenizer.chat_template:
            logger.info(
                f"{plain:,} prompts are plain texts, so they are continued with no chat template, as in training. "
                "To ask a column as the user's turn, pass --columns question=COLUMN."
            )
        prompts = from_rank_zero([question.prompt for question in questions])
        return questions or [Question(prompt, "", None, {}, "") for prompt in prompts]

    def _questions_of(self, row: Row) -> list[Question]:
        shapes, questions = self._reader.shapes, []
        if is_blank(row.value):
            return []
        for asked in [read_pair(shapes, row.value)] if has_pair(shapes, row.value) else read_prompts(shapes, row.value):
            self._reader.refuse_media(asked, "only a conversation for a model with a vision tower can use it")
            expected = self._expected(asked)
            for metric in self.metrics:
                metric.check(expected)
            prompt, is_plain = self.prompt_of(asked.prompt, row), isinstance(asked.prompt, str)
            questions.append(Question(prompt, self._request(asked), expected, as_plain(row.value), row.place, is_plain))
        return questions

    def _request(self, asked: Asked) -> str:
        if isinstance(asked.prompt, Conversation):
            return asked.prompt.messages[-1]["content"].replace(IMAGE_SLOT, "<image>")
        return asked.prompt if isinstance(asked.prompt, str) else self.tokenizer.decode(asked.prompt)

    def _expected(self, asked: Asked) -> str | None:
        """Return the row's own answer. A tool call is given in the chat template's spelling, as the model writes it."""
        answer: Any = asked.answers[0] if asked.answers else None
        if isinstance(asked.prompt, Conversation) and answer and "tool_calls" in answer[0]:
            template = self._reader.template
            text = chat.served_answer(template, asked.prompt, answer[:1]).rstrip()
            return without_thought(text.removesuffix(template.call_ending.token or template.answer_ending.token))
        own = self._reader.answer_text(asked)
        return None if own is None else without_thought(own.removesuffix(self.tokenizer.eos_token or ""))

    def _of_conversation(self, conversation: Conversation, row: Row) -> Tokens:
        if self.system_prompt and conversation.messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *conversation.messages]
            conversation = dataclasses.replace(conversation, messages=messages, trained=[False] * len(messages))
        if not (self.images and conversation.images):
            return self._tokenize(chat.served_prompt(self._reader.template, conversation))
        tokens = self._tokenize(prompt_with_images(self._reader.template, conversation, self._image_style))
        return self.images.expand([(tokens, len(conversation.images))], conversation.images, row)[0]

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> Tokens:
        if text.encode(errors="replace").decode() != text:
            raise BrokenRow("the prompt holds half of a surrogate pair, which is not text. Remove it.")
        ids = self._reader.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return Tokens(ids, ids)
