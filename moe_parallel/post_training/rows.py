"""From a run's data files to the rows that TRL's trainer of a method takes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase

from moe_parallel.data.chat import render as chat
from moe_parallel.data.chat.conversations import Conversation
from moe_parallel.data.prompts import Answer, Asked, has_pair, read_label, read_pair, read_prompts
from moe_parallel.data.rows import BrokenRow, UnsupportedRow, is_blank
from moe_parallel.data.shapes import Fields
from moe_parallel.data.sources.find import EVALUATION_SPLITS, TRAINING_SPLITS
from moe_parallel.data.values import as_plain
from moe_parallel.errors import UsageError, counted, logger, some, warn
from moe_parallel.models.packing.adaptive_rope import context_length
from moe_parallel.options.data import DataOptions
from moe_parallel.options.method import MethodOptions
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.train.data.prompts import PromptReader
from moe_parallel.train.data.reader import draw_held_out
from moe_parallel.train.data.tokenizer import tokenizer_source, unchanged_vocabulary

# TRL gives these names a meaning of its own, so a column that has one is not passed to the rewards.
_RESERVED = {"prompt", "prompts", "completion", "completions", "completion_ids", "messages", "chosen", "rejected"}
_RESERVED |= {"image", "images", "trainer_state"}
_ANSWERS_OF = {"dpo": ("chosen", "rejected"), "kto": ("completion",)}


class Item(NamedTuple):
    row: dict[str, Any]  # as TRL takes it
    texts: list[str]  # the rendered prompt, and then that with each answer
    prompt_length: int
    length: int  # of the prompt with its longest answer, or with the longest that may be generated


@dataclass(frozen=True)
class Rows:
    training: list[Item]
    evaluation: list[Item]

    @property
    def longest(self) -> int:
        return max(item.length for item in (*self.training, *self.evaluation))


def digest_of(items: Sequence[Item]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([item.row for item in items], default=str).encode())


def tokenizer_for(options: DataOptions, spec: ModelSpec) -> PreTrainedTokenizerBase:
    if (tokenizer := unchanged_vocabulary(options.tokenizer, tokenizer_source(spec), spec.trusts_code)) is None:
        raise UsageError(f"{spec.configs} has no tokenizer. Add one to its folder.")
    return tokenizer


def read_rows(
    options: DataOptions, loss: MethodOptions, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, evaluates: bool
) -> Rows:
    """Read the training and the evaluation data, in one process."""
    reader, context = PromptReader(options, tokenizer, datetime.now()), context_length(spec.read_config())
    maker = _Maker(reader, loss, None if options.max_seq_length else context)

    def read(title: str, paths: Sequence[str], splits: Sequence[str]) -> list[Item]:
        items = _within_length(reader.read(paths, splits, lambda row: maker.items_of(row.value)), options, loss)
        if len({isinstance(item.row["prompt"], str) for item in items}) > 1:
            raise UsageError(f"{some(paths)} has both conversations and plain texts. Write all rows in one way.")
        longest = max(item.length for item in items)
        logger.info(
            f"{title}: {len(items):,} examples for {loss.method} in {some(paths)}, of up to {longest:,} tokens."
        )
        return items

    training = read("Data", options.data_path or (), TRAINING_SPLITS)
    evaluation = []
    if options.eval_data_path and evaluates:
        evaluation = read("Evaluation data", options.eval_data_path, EVALUATION_SPLITS)
    elif options.eval_fraction:
        # The answers to one prompt stay together, so that no held-out prompt is trained on.
        numbers: dict[str, int] = {}
        owners = [numbers.setdefault(item.texts[0], len(numbers)) for item in training]
        is_held = draw_held_out(len(numbers), options)[owners]
        evaluation = [item for item, held in zip(training, is_held, strict=True) if held and evaluates]
        if not (training := [item for item, held in zip(training, is_held, strict=True) if not held]):
            raise UsageError(f"--eval_fraction {options.eval_fraction} leaves no example to train on. Lower it.")
        logger.info(f"{np.count_nonzero(is_held):,} of the examples are held out for evaluation.")
    return Rows(training, evaluation)


def _within_length(items: list[Item], options: DataOptions, loss: MethodOptions) -> list[Item]:
    """Drop the examples that cannot be truncated to --max_seq_length, or that are not to be."""
    if not (limit := options.max_seq_length):
        return items
    drops = options.long_examples == "drop" and not loss.generates
    kept = [item for item in items if (item.length <= limit if drops else item.prompt_length < limit)]
    if not kept:
        raise UsageError(f"No example fits into --max_seq_length {limit}. Raise it.")
    if dropped := len(items) - len(kept):
        why = "for exceeding" if drops else "because the prompt alone fills"
        warn(f"{counted(dropped, 'example is', 'examples are')} dropped {why} --max_seq_length {limit}.")
    if loss.generates:
        return kept
    if cut := sum(item.length > limit for item in kept):
        truncated = counted(cut, "example is", "examples are")
        warn(f"{truncated} truncated to {limit:,} tokens, which cuts off the end of an answer.")
    return [item._replace(length=min(item.length, limit)) for item in kept]


@dataclass(frozen=True)
class _Maker:
    reader: PromptReader
    loss: MethodOptions
    context: int | None  # which no example may pass

    def items_of(self, row: Fields) -> list[Item]:
        shapes, method = self.reader.shapes, self.loss.method
        if is_blank(row):
            return []
        if method == "dpo":
            return [self._item(read_pair(shapes, row), {})]
        if method == "kto" and has_pair(shapes, row):
            pair = read_pair(shapes, row)
            return [self._item(pair._replace(answers=[pair.answers[n]]), {"label": not n}) for n in range(2)]
        if method == "kto":
            label = read_label(shapes, row)
            return [self._item(asked, {"label": label}) for asked in read_prompts(shapes, row)]
        found = [read_pair(shapes, row)] if has_pair(shapes, row) else read_prompts(shapes, row)
        columns = {name: as_plain(value) for name, value in row.items() if name not in _RESERVED}
        items = []
        for asked in found:
            answer = as_plain(shapes.fields_of(row).get("answer")) or self.reader.answer_text(asked)
            of_rewards = (dict.fromkeys(("answer", "solution"), answer) | columns) if method == "grpo" else {}
            items.append(self._item(asked._replace(answers=[]), of_rewards))
        return items

    def _item(self, asked: Asked, columns: Fields) -> Item:
        prompt, names, reader = asked.prompt, _ANSWERS_OF.get(self.loss.method, ()), self.reader
        reader.refuse_media(asked, "only the trainers in Python take images")
        if isinstance(prompt, list):
            raise UnsupportedRow(f"the row has input_ids, and {self.loss.method} needs text. Give the text.")
        if len(asked.answers) != len(names):
            raise BrokenRow("the row has no answer after its prompt. Add one, or remove the row.")
        if isinstance(prompt, str):
            row = dict(zip(("prompt", *names), (prompt, *asked.answers), strict=True))
            end = reader.tokenizer.eos_token
            texts = [prompt, *(f"{prompt}{str(answer).removesuffix(end)}{end}" for answer in asked.answers)]
        else:
            row, texts = self._of_conversation(prompt, dict(zip(names, asked.answers, strict=True)))
        lengths = [len(reader.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))) for text in texts]
        if self.context and max(lengths) > self.context:
            raise BrokenRow(
                f"it has {max(lengths):,} tokens, and the model's context has {self.context:,}. Shorten it."
            )
        return Item(columns | row, texts, lengths[0], max(lengths) + self.loss.generated_tokens)

    def _of_conversation(self, prompt: Conversation, answers: dict[str, Answer]) -> tuple[dict[str, Any], list[str]]:
        template, variables, spelled = self.reader.template, prompt.variables, self.reader.in_templates_keys
        if variables and self.loss.generates:
            raise UnsupportedRow(
                f"the row has {min(variables)}, which TRL would leave out of the prompt. Remove it, or give "
                "--chat_template_kwargs for all rows."
            )
        row: dict[str, Any] = {"prompt": spelled(prompt.messages)}
        texts = [template.apply(row["prompt"], variables, generation_prompt=True)]
        for name, turns in answers.items():
            messages: Any = [*prompt.messages, *turns]
            is_trained = [n >= len(prompt.messages) and turn["role"] == "assistant" for n, turn in enumerate(messages)]
            chat.render(template, Conversation(messages, is_trained, variables))  # which refuses what would be lost
            row[name] = spelled(messages[len(prompt.messages) :])
            texts.append(template.apply([*row["prompt"], *row[name]], variables))
        if answers:
            others = {name: value for name, value in variables.items() if name != "tools"}
            row |= {"tools": json.dumps(variables.get("tools")), "chat_template_kwargs": others}
        return as_plain(row), texts
