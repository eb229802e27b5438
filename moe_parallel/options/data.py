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
    """Return the default of `data_path`: data.json if the working directory has that file, or else None."""
    return (DEFAULT_DATA,) if Path(DEFAULT_DATA).exists() else None


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Group):
    TITLE = "tokenizer"

    chat_template: str | None = flag(
        None,
        "Use this chat template instead of the model's own: a Jinja file, Jinja text, the name of another model, "
        "alpaca or chatml.",
    )
    eos_token: str | None = flag(
        None, "Use this end-of-sequence token instead of the tokenizer's own. It must be a single token."
    )
    add_special_tokens: tuple[str, ...] | bool = flag(
        False,
        "Special tokens to add to the vocabulary. Any markers of --chat_template that the tokenizer lacks are added "
        "too. Give the flag without a value to add only those markers.",
    )
    add_tokens: tuple[str, ...] | None = flag(
        None, "Ordinary tokens to add to the vocabulary. Unlike special tokens, they stay in decoded text."
    )

    @property
    def adds_tokens(self) -> bool:
        return bool(self.add_special_tokens or self.add_tokens)

    def problems(self) -> Iterator[str]:
        if self.add_special_tokens is True and not self.chat_template:
            yield (
                "--add_special_tokens names no token. List the tokens to add, or give a --chat_template to add its "
                "markers."
            )


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Group):
    TITLE = "images"

    use_images: bool = flag(
        True,
        "Pass the data's images to a model that has a vision tower. With False, the data's image column is ignored, "
        "whatever the model.",
    )
    image_folder: str | None = flag(
        None,
        "The folder that image paths in the data are relative to. The default is the data file's folder, or else the "
        "working directory.",
        Trait.PATH,
    )
    max_image_pixels: int = flag(
        2**20, "Scale larger images down to this many pixels before the model's processor sees them.", least=1
    )
    allow_image_urls: bool = flag(
        False, "Download images that the data gives as URLs. Each is downloaded once and cached."
    )
    train_vision: Literal["projector", "all", "none"] = flag(
        "projector",
        "Which part of the vision tower to train. With LoRA, the projector is still trained in full, and the value "
        "all adds adapters to the rest of the tower.",
        Trait.RESULT,
    )
    projector_learning_rate: float | None = flag(
        None, "A separate peak learning rate for the vision projector.", Trait.FOLLOWED, least=0
    )

    def problems(self) -> Iterator[str]:
        if self.projector_learning_rate is not None and self.train_vision == "none":
            yield "--projector_learning_rate conflicts with --train_vision none. Leave one out."


@dataclass(frozen=True, kw_only=True)
class DataOptions(Group):
    TITLE = "data"

    data_path: tuple[str, ...] | None = flag(
        None,
        "The data: one or more files, globs, folders, or Hub datasets written as OWNER/NAME[:SUBSET][:SPLIT]. Each "
        "may end in a slice of its rows, such as [:1000]. train and data default to data.json if that file exists, "
        "or else to a small bundled sample.",
        Trait.PATH,
    )
    data_weights: tuple[float, ...] | None = flag(
        None,
        "Mix the sources of --data_path in these proportions, such as 0.7 0.3. Give one weight for each source, in "
        "the same order. The proportions count examples, not tokens.",
        least=0,
    )
    data_stopping_strategy: Literal["all_exhausted", "first_exhausted"] = flag(
        "all_exhausted",
        "When an epoch ends under --data_weights. all_exhausted continues until every example has been drawn, so "
        "some examples repeat. first_exhausted stops when one source runs out, so the last examples of the other "
        "sources are left out.",
    )
    eval_data_path: tuple[str, ...] | None = flag(
        None,
        "The evaluation data, in the same forms as --data_path. With several sources, the loss is also reported for "
        "each source.",
        Trait.PATH,
    )
    data_encoding: str | None = flag(
        None, "The encoding of a CSV, TSV or text file that is not Unicode, such as cp1250 or shift_jis."
    )
    eval_fraction: float = flag(
        0, "Hold out this fraction of the examples for evaluation.", Trait.DATA_ORDER, least=0, below=1
    )
    columns: dict[str, str] | None = flag(
        None,
        "Map the expected column names to those in your data, as EXPECTED=YOURS pairs, such as "
        "question=problem,answer=solution.",
    )
    skip_bad_rows: bool = flag(
        False, "Skip the malformed rows of a data file and report their number, instead of stopping with an error."
    )
    train_on_prompt: bool | Literal["conversations", "completions"] = flag(
        False,
        "Compute the loss on every token, not only on the responses. Give True for all rows, completions for "
        "prompt-completion rows only, or conversations for all other rows that have turns.",
    )
    split_turns: bool = flag(
        True,
        "Train each assistant turn on the prompt that an inference server would build for that turn. With False, "
        "each conversation is rendered once, so earlier turns are trained as the chat template renders history, "
        "which may leave out their reasoning.",
        Trait.DATA_ORDER,
    )
    alpaca_prompt: bool = flag(
        False, "Format Alpaca rows with the original Stanford Alpaca prompt instead of the chat template."
    )
    response_template: str | None = flag(
        None,
        "The marker at which the response starts in an output or text column. Only the tokens after it count in the "
        "loss. For an output column, the default is ### Response.",
    )
    max_seq_length: int | None = flag(
        None,
        "The maximum sequence length in tokens, and the length that --packing fills. If it is not set, the length is "
        "4096, but a longer conversation is kept whole, as a sequence of its own.",
        Trait.DATA_ORDER,
        least=2,
        below=NEVER,
    )
    long_examples: Literal["split", "truncate", "drop"] | None = flag(
        None,
        "What to do with an example that is longer than --max_seq_length: split, truncate or drop. By default plain "
        "text is split, and any other example is truncated if --max_seq_length is set.",
        Trait.DATA_ORDER,
    )
    text_unit: Literal["line", "paragraph", "file"] | None = flag(
        None,
        "What counts as one example in a plain text file: line, paragraph or file. If it is not set, each line is an "
        "example, and a file whose lines are wrapped in mid-sentence is refused.",
        Trait.DATA_ORDER,
    )
    packing: bool = flag(
        False, "Pack several examples into each sequence, up to --max_seq_length tokens.", Trait.DATA_ORDER
    )
    packing_strategy: Literal["bfd", "wrapped"] = flag(
        "bfd",
        "How --packing fills a sequence. bfd (best-fit decreasing) keeps examples whole, and they do not attend to "
        "each other. wrapped joins all examples into one stream and cuts it into sequences, with attention across "
        "examples.",
        Trait.DATA_ORDER,
    )
    share_prefixes: bool = flag(
        True,
        "When turns or examples in a micro-batch start with the same tokens, compute that prefix only once. The "
        "result is the same.",
    )
    shuffle: bool = flag(True, "Reshuffle the data in each epoch.", Trait.DATA_ORDER)
    seed: int = flag(
        42,
        "The random seed. It also determines the data order and the stochastic rounding of an export.",
        Trait.DATA_ORDER,
        least=0,
        below=2**32,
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
            yield (
                f"--data_encoding {encoding} is no encoding that Python knows. Use a name such as cp1250 or shift_jis."
            )
        if self.packing_strategy != "bfd" and not self.packing:
            yield "--packing_strategy has no effect without packing. Add --packing, or leave it out."
        if self.data_weights and not any(self.data_weights):
            yield "--data_weights are all 0. Give a source a weight above 0."
        if self.data_stopping_strategy != "all_exhausted" and not self.data_weights:
            yield "--data_stopping_strategy has no effect without a mix. Add --data_weights, or leave it out."
        if self.eval_data_path and self.eval_fraction:
            yield "--eval_data_path conflicts with --eval_fraction. Give one of them."
