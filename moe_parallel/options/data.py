"""The options that turn files into examples and sequences: the data, its tokenizer and its images."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moe_parallel.options.flags import NEVER, Group, Trait, flag

DEFAULT_DATA = "data.json"
DEFAULT_LENGTH = 4096


def default_data_path() -> tuple[str, ...] | None:
    """Return the value that data_path has if none is given: data.json, where the working folder has one."""
    return (DEFAULT_DATA,) if Path(DEFAULT_DATA).exists() else None


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Group):
    TITLE = "tokenizer"

    chat_template: str | None = flag(
        None, "Chat template in place of the model's: a Jinja file or text, another model's name, alpaca or chatml."
    )
    eos_token: str | None = flag(None, "End-of-sequence token in place of the tokenizer's. It must be one token.")
    add_special_tokens: tuple[str, ...] | bool = flag(
        False,
        "Tokens to add to the vocabulary. The markers of chat_template that it lacks are added too, and with no value "
        "only those.",
    )
    add_tokens: tuple[str, ...] | None = flag(None, "Tokens to add that are not special, and so stay in decoded text.")

    @property
    def adds_tokens(self) -> bool:
        return bool(self.add_special_tokens or self.add_tokens)

    def problems(self) -> Iterator[str]:
        if self.add_special_tokens is True and not self.chat_template:
            yield "--add_special_tokens names no token. Name some, or give a --chat_template whose markers to add."


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Group):
    TITLE = "images"

    use_images: bool = flag(
        True,
        "Give a model with a vision tower the data's images. With False, a column of them is left out, for any model.",
    )
    image_folder: str | None = flag(
        None,
        "Where the images' paths start. By default at the data file's folder, or else the working one.",
        Trait.PATH,
    )
    max_image_pixels: int = flag(
        2**20, "Scale a larger image down to this, before the model's processor sees it.", least=1
    )
    allow_image_urls: bool = flag(False, "Download the images that the data gives as URLs, once, into the cache.")
    train_vision: Literal["projector", "all", "none"] = flag(
        "projector",
        "What trains of the vision tower. Under LoRA the projector trains whole, and all adapts the rest.",
        Trait.RESULT,
    )
    projector_learning_rate: float | None = flag(
        None, "The projector's own peak learning rate.", Trait.FOLLOWED, least=0
    )

    def problems(self) -> Iterator[str]:
        if self.projector_learning_rate is not None and self.train_vision == "none":
            yield "--projector_learning_rate conflicts with --train_vision none. Leave one out."


@dataclass(frozen=True, kw_only=True)
class DataOptions(Group):
    TITLE = "data"

    data_path: tuple[str, ...] | None = flag(
        None,
        "Files, globs, folders, or a data set on the hub as OWNER/NAME[:SUBSET][:SPLIT], each with a slice such as "
        "[:1000] if wanted. By default data.json if it exists, or else the bundled sample.",
        Trait.PATH,
    )
    data_weights: tuple[float, ...] | None = flag(
        None, "Each source's share of the examples that are drawn, in the order of data_path, as in 0.7 0.3.", least=0
    )
    data_stopping_strategy: Literal["all_exhausted", "first_exhausted"] = flag(
        "all_exhausted",
        "When an epoch of a weighted mix ends: once every example has been drawn, so that some repeat, or once one "
        "source is used up, so that the others' last examples are left out.",
    )
    eval_data_path: tuple[str, ...] | None = flag(
        None, "Evaluation data, named like data_path. Several sets each get their own loss too.", Trait.PATH
    )
    data_encoding: str | None = flag(
        None, "Encoding of a table or text file that is not in Unicode, such as cp1250 or shift_jis."
    )
    eval_fraction: float = flag(
        0, "Hold out this fraction of the examples for evaluation.", Trait.DATA_ORDER, least=0, below=1
    )
    columns: dict[str, str] | None = flag(None, "Column mapping, as ours=yours: question=problem,answer=solution.")
    skip_bad_rows: bool = flag(False, "Skip and count the broken rows of a data file.")
    train_on_prompt: bool | Literal["conversations", "completions"] = flag(
        False,
        "Compute the loss on every token, and not only on the responses. completions does so only in rows of a prompt "
        "and a completion, and conversations in all other rows that have turns.",
    )
    split_turns: bool = flag(
        True,
        "Train each answer after the prompt that a server would build for it. With False, a conversation is rendered "
        "once, and its earlier answers are trained in the form that the chat template gives to history.",
        Trait.DATA_ORDER,
    )
    alpaca_prompt: bool = flag(False, "Put Alpaca rows into Stanford Alpaca's own prompt, with no chat template.")
    response_template: str | None = flag(
        None, "The marker in an output or text column after which the loss counts. For output, ### Response by default."
    )
    max_seq_length: int | None = flag(
        None,
        "Maximum sequence length in tokens, which packing fills. By default 4096, and a longer conversation then stays "
        "whole, as a sequence of its own.",
        Trait.DATA_ORDER,
        least=2,
        below=NEVER,
    )
    long_examples: Literal["split", "truncate", "drop"] | None = flag(
        None,
        "What happens to an example that passes max_seq_length: split, truncate or drop. By default plain text is "
        "split, and any other example is truncated if max_seq_length is set.",
        Trait.DATA_ORDER,
    )
    text_unit: Literal["line", "paragraph", "file"] | None = flag(
        None,
        "What one example of a plain text file is: a line, a paragraph or the file. By default a line, and a file "
        "with wrapped lines is refused.",
        Trait.DATA_ORDER,
    )
    packing: bool = flag(False, "Pack several examples into each sequence.", Trait.DATA_ORDER)
    packing_strategy: Literal["bfd", "wrapped"] = flag(
        "bfd",
        "bfd (best-fit decreasing) keeps examples whole, with no attention between them. wrapped cuts one stream "
        "into sequences, with attention across its examples.",
        Trait.DATA_ORDER,
    )
    share_prefixes: bool = flag(
        True, "Compute a start that turns or examples have in common once in each micro-batch, with the same result."
    )
    shuffle: bool = flag(True, "Shuffle the data anew in each epoch.", Trait.DATA_ORDER)
    seed: int = flag(
        42, "Random seed, also for the data order and an export's rounding.", Trait.DATA_ORDER, least=0, below=2**32
    )

    tokenizer: TokenizerOptions = field(default_factory=TokenizerOptions)
    images: ImageOptions = field(default_factory=ImageOptions)

    @property
    def sequence_length(self) -> int:
        """The length that packing fills."""
        return self.max_seq_length or DEFAULT_LENGTH

    @property
    def packs(self) -> str | None:
        """The packing strategy, or None without packing."""
        return self.packing_strategy if self.packing else None

    @property
    def is_demonstration(self) -> bool:
        return self.data_path is None

    @property
    def has_evaluation_data(self) -> bool:
        return bool(self.eval_data_path or self.eval_fraction)

    def problems(self) -> Iterator[str]:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding := self.data_encoding or "utf-8")
        except (LookupError, ValueError):
            yield f"--data_encoding {encoding} is no encoding. Use Python's name, such as cp1250 or shift_jis."
        if self.packing_strategy != "bfd" and not self.packing:
            yield "--packing_strategy has no effect without packing. Add --packing, or leave it out."
        if self.data_weights and not any(self.data_weights):
            yield "--data_weights are all 0. Give a source a weight above 0."
        if self.data_stopping_strategy != "all_exhausted" and not self.data_weights:
            yield "--data_stopping_strategy has no effect without a mix. Add --data_weights, or leave it out."
        if self.eval_data_path and self.eval_fraction:
            yield "--eval_data_path conflicts with --eval_fraction. Give one of them."
