"""Reading a run's data files as prompts, for the methods and the commands that generate or compare answers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

from moe_parallel.data.chat.reasoning import REASONING, Message
from moe_parallel.data.chat.template import ChatTemplate
from moe_parallel.data.encoding import NumberedRow, chat_template_of, in_chunks, one_thread_for_the_tokenizer
from moe_parallel.data.prompts import Asked
from moe_parallel.data.rows import BrokenRow, Row, UnsupportedRow, row_error
from moe_parallel.data.shapes import Shapes
from moe_parallel.data.sources.find import find_sources
from moe_parallel.data.sources.text_files import ReadOptions
from moe_parallel.data.workers import map_on_cores
from moe_parallel.distributed.devices import usable_cores
from moe_parallel.errors import UsageError, counted, some, warn
from moe_parallel.options.data import DataOptions
from moe_parallel.progress import working_on

Item = TypeVar("Item")


class PromptReader:
    def __init__(self, options: DataOptions, tokenizer: Any, now: datetime, takes_images: bool = False) -> None:
        self.options, self.tokenizer, self.now = options, tokenizer, now
        self.shapes = Shapes(options.columns, options.response_template, False, options.alpaca_prompt, takes_images)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return chat_template_of(self.tokenizer, self.now)

    def read(
        self,
        paths: Sequence[str],
        splits: Sequence[str],
        items_of: Callable[[Row], list[Item]],
        select: Callable[[Iterator[NumberedRow]], Iterator[NumberedRow]] = iter,
    ) -> list[Item]:
        """Return the items of the rows that `select` keeps, in order.

        A broken row is refused, or skipped under --skip_bad_rows.
        """

        def of_chunk(chunk: list[NumberedRow]) -> tuple[list[Item], list[str]]:
            items, skipped = [], []
            for _, row in chunk:
                try:
                    if isinstance(row.value, BrokenRow):
                        raise row.value
                    items += items_of(row)
                except BrokenRow as error:
                    if not self.options.skip_bad_rows:
                        raise row_error(row, error) from error
                    skipped.append(f"{row.place}: {error}")
            return items, skipped

        found: list[tuple[list[Item], list[str]]] = []
        with one_thread_for_the_tokenizer(), working_on("Reading the data", unit="examples") as task:
            for each in map_on_cores(of_chunk, in_chunks(select(self._rows(paths, splits))), usable_cores()):
                found.append(each)
                task.done += len(each[0])
        items, skipped = (list(itertools.chain.from_iterable(each[n] for each in found)) for n in range(2))
        if not items:
            why = f"The first row is broken: {skipped[0]}" if skipped else "Check that the file is complete."
            raise UsageError(f"{some(paths)} has no rows that can be used. {why}")
        if skipped:
            warn(f"{counted(len(skipped), 'broken row is', 'broken rows are')} skipped. The first: {skipped[0]}")
        return items  # type: ignore[return-value]

    def _rows(self, paths: Sequence[str], splits: Sequence[str]) -> Iterator[NumberedRow]:
        options = ReadOptions(self.shapes.rate_prompts_header, self.options.data_encoding, self.options.text_unit)
        for number, source in enumerate(find_sources(paths, splits)):
            remarks: list[str] = []
            yield from ((number, row) for row in source.rows(options, remarks.append))
            for remark in remarks:
                warn(f"{source.name} {remark}")

    def in_templates_keys(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their reasoning under the key that the chat template reads."""
        key = self.template.reasoning_key or REASONING
        return [{key if name == REASONING else name: value for name, value in each.items()} for each in messages]

    def answer_text(self, asked: Asked) -> str | None:
        """Return the text of the row's own answer, without any reasoning, or None if it has none."""
        answer: Any = asked.answers[0] if asked.answers else None
        if answer is None or isinstance(answer, str):
            return answer
        if isinstance(asked.prompt, list):
            return self.tokenizer.decode(answer, skip_special_tokens=True)
        return answer[-1]["content"]

    def refuse_media(self, asked: Asked, why: str) -> None:
        if asked.has_media and self.options.images.use_images:
            raise UnsupportedRow(
                f"the row has a column of images or other media, and {why}. To use the text alone, pass "
                "--use_images False."
            )
