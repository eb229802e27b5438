"""A model's answers to prompts from the command line, to a file of data, or in a chat."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import TextStreamer

from moe_parallel.answers.generate import Answer, Generator, Prompt
from moe_parallel.data.chat.conversations import Conversation
from moe_parallel.data.chat.reasoning import Message
from moe_parallel.data.rows import BrokenRow, Row
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import from_rank_zero, get_rank
from moe_parallel.errors import UsageError, logger, print_line
from moe_parallel.inference.answer_file import warn_of_unfinished, with_answer, write_rows
from moe_parallel.terminal import printable
from moe_parallel.train.data.questions import Question, QuestionReader
from moe_parallel.train.launch.ranks import set_timeout

_LONGEST_PAUSE_SECONDS = 7 * 24 * 3600


def questions_of_prompts(reader: QuestionReader, texts: Sequence[str], use_chat_template: bool) -> list[Question]:
    """Return the questions of --prompt. All ranks call it."""
    as_chat, questions = use_chat_template and getattr(reader.tokenizer, "chat_template", None), []
    with raise_on_all_ranks():
        for number, text in enumerate(texts, 1):
            row = Row(f"Prompt {number}", {"prompt": text})
            try:
                prompt = reader.prompt_of(_conversation([_turn("user", text)]) if as_chat else text, row)
            except BrokenRow as error:
                raise UsageError(f"{row.place}: {error}") from error
            questions.append(Question(prompt, text, None, row.value, row.place))
    return questions


def print_answers(generator: Generator, questions: Sequence[Question]) -> None:
    """Print each answer, and nothing else, to standard output."""
    answers = list(generator.answer_all([question.prompt for question in questions]))
    for answer in answers:
        if get_rank() == 0:
            print(printable(answer.text), flush=True)
        if answer.stop is not None:
            logger.info(f"Stopped at {answer.stop} after {answer.length:,} tokens.")
    warn_of_unfinished(answers)


def write_answers(generator: Generator, questions: Sequence[Question], output_file: str | None) -> None:
    """Write each question's row with its answer as a line of JSON."""
    answers: list[Answer] = []

    def rows() -> Iterator[dict[str, Any]]:
        for question, answer in zip(questions, generator.answer_all([q.prompt for q in questions]), strict=True):
            answers.append(answer)
            yield with_answer(question.row, answer)

    write_rows(rows(), output_file)
    warn_of_unfinished(answers)
    if output_file:
        logger.info(f"Wrote {len(answers):,} answers to {output_file}.")


def chat(generator: Generator, reader: QuestionReader) -> None:
    """Answer each line of standard input as the next turn of a conversation, until the input ends."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # which lets `input` edit a line and recall earlier ones
    logger.info("Type a message and press Enter. /clear starts a new conversation, and /exit or Ctrl-D ends the chat.")
    set_timeout(generator.model, _LONGEST_PAUSE_SECONDS)  # the other ranks wait in a collective while the user types
    messages: list[Message] = []
    turn = 0
    while prompt := from_rank_zero(_next_prompt(reader, messages) if get_rank() == 0 else None):
        printer = _Printer(generator.tokenizer, generator.stop_tokens()) if get_rank() == 0 else None
        answer = generator.answer_live(prompt, turn := turn + 1, printer)
        messages.append(_turn("assistant", answer.final))
        warn_of_unfinished([answer])


def _next_prompt(reader: QuestionReader, messages: list[Message]) -> Prompt | None:
    """Read the user's next message, add it to the `messages`, and return their prompt. None ends the chat."""
    while True:
        try:
            text = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return None
        if text == "/exit":
            return None
        if text == "/clear":
            messages.clear()
        elif text:
            try:
                prompt = reader.prompt_of(_conversation([*messages, _turn("user", text)]), Row("The chat", {}))
            except BrokenRow as error:
                print_line(f"That message is left out: {error} /clear starts a new conversation.")
            else:
                messages.append(_turn("user", text))
                return prompt


class _Printer(TextStreamer):
    """Prints an answer word by word, without its stop token."""

    def __init__(self, tokenizer: Any, stops: Sequence[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.stops = stops

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or int(value) not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def _turn(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _conversation(messages: list[Message]) -> Conversation:
    return Conversation(messages, [False] * len(messages))
