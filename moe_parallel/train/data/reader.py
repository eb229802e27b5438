"""Reading a run's examples as its options describe them.

All ranks get the same examples, even if only some of the nodes can see the data files.
"""

import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from moe_parallel.data.batching import cache
from moe_parallel.data.batching.lengths import Lengths
from moe_parallel.data.batching.mix import draw_mix
from moe_parallel.data.batching.summary import report_data
from moe_parallel.data.chat.stop_tokens import find_stop_tokens, plain_markers
from moe_parallel.data.encoding import Encoder, NumberedRow
from moe_parallel.data.images.processor import Images
from moe_parallel.data.sources.find import EVALUATION_SPLITS, SAMPLE, TRAINING_SPLITS, find_sources, separate
from moe_parallel.data.sources.slices import without_slice
from moe_parallel.data.stored import Examples
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.devices import usable_cores
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger, some, warn
from moe_parallel.models.packing.adaptive_rope import context_length
from moe_parallel.models.vocabulary import vocabulary_size
from moe_parallel.options.data import DataOptions
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.train.data.images import check_images, images_of
from moe_parallel.train.data.sharing import sources_of_this_node, tokenize_alone, tokenize_together
from moe_parallel.train.data.tokenizer import configured_tokenizer, tokenizer_source


@dataclass(frozen=True)
class HeldOut:
    """The examples of --data_path that --eval_fraction holds out."""

    tokenized: cache.Tokenized
    mask: np.ndarray

    @property
    def examples(self) -> Examples:
        return self.tokenized.examples.select(np.flatnonzero(self.mask))

    def among(self, rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
        """Yield the rows of the data that the held-out examples come from."""
        counts, examples = self.tokenized.report.examples, self.tokenized.examples
        sources = (number for number in sorted(counts) for _ in range(counts[number]))
        held = set(
            itertools.compress(map(_row_finder(), sources, map(examples.place_of, range(len(examples)))), self.mask)
        )
        find = _row_finder()
        return ((source, row) for source, row in rows if find(source, row.place) in held)


def _row_finder() -> Callable[[int, str], tuple[int, int, str]]:
    """Return a function that identifies a row by its source, its file's number in that source and its line.

    The function has to see the rows in order. It leaves the file's name out, because the token cache may have been made
    from a copy with another name.
    """
    files: dict[int, dict[str, int]] = defaultdict(dict)

    def find(source: int, place: str) -> tuple[int, int, str]:
        within = re.findall(r"(?:, \w+ [\d,]*\d)*$", place)[0]
        return source, files[source].setdefault(place.removesuffix(within), len(files[source])), within

    return find


@dataclass(frozen=True)
class Data:
    options: DataOptions
    tokenizer: PreTrainedTokenizerBase | None
    vocab_size: int
    whole: Examples  # all of --data_path, in its order
    lengths: Lengths
    training: Examples
    evaluation: dict[str, Examples]  # by the name of each set
    evaluation_digest: str
    held_out: HeldOut | None
    rounds: int  # how often the training has its most frequent example
    digest: str  # of the examples
    inputs: str  # a digest of their sources and settings
    images: Images | None  # if any example has one
    added_targets: list[int]  # the added tokens among the targets


@dataclass(frozen=True)
class _Read:
    tokenized: cache.Tokenized
    sources: list[tuple[str, range]]  # each name that was given, and its examples


class DataReader:
    """Reads and tokenizes a run's data.

    All ranks create one with their device, and call every method. With no device it runs in a single process.
    """

    def __init__(
        self,
        options: DataOptions,
        vocab_size: int,
        tokenizer: PreTrainedTokenizerBase | None,
        now: datetime,
        device: torch.device | None,
        images: Images | None,
        config: PretrainedConfig,
        as_before: bool = False,
    ) -> None:
        """Set up the encoder and the length rules.

        `now` is the date that a chat template may insert. With `as_before`, rows are read as release 0.2.0 read them,
        for a run that began under that release.
        """
        self.options, self.device = options, device
        self.lengths = Lengths(
            capacity=options.sequence_length,
            is_given=options.max_seq_length is not None,
            rule=options.long_examples,
            context=context_length(config),
            skips_bad_rows=options.skip_bad_rows,
            cuts_images=as_before,
        )
        warn_of_context(options, config)
        with _together(device):
            self.encoder = Encoder(
                tokenizer,
                vocab_size,
                now,
                response_template=options.response_template,
                train_on_prompt=options.train_on_prompt,
                columns=options.columns,
                skip_bad_rows=options.skip_bad_rows,
                data_encoding=options.data_encoding,
                alpaca_prompt=options.alpaca_prompt,
                images=images,
                text_unit=options.text_unit,
                leaves_out_media=not options.images.use_images,
                as_before=as_before,
                split_turns=options.split_turns,
            )

    def read_data_path(self, is_wrapped: bool) -> _Read:
        paths, lengths = self.options.data_path or [str(SAMPLE)], None if is_wrapped else self.lengths
        return self._read("Data", paths, TRAINING_SPLITS, lengths, self.options.data_weights)

    def read_eval_data_path(self) -> tuple[dict[str, Examples], str]:
        """Return the evaluation sets by name, and their digest."""
        read = self._read("Evaluation data", self.options.eval_data_path or (), EVALUATION_SPLITS, self.lengths)
        return _as_sets(read, self.lengths), read.tokenized.digest

    def read_evaluation(self) -> tuple[dict[str, Examples], HeldOut | None]:
        """Return the sets that a run with these options evaluates on, or all of its data if it has none."""
        if self.options.eval_data_path:
            return self.read_eval_data_path()[0], None
        main = self.read_data_path(is_wrapped=False).tokenized
        held_out = _held_out(main, self.options, self.lengths) if self.options.eval_fraction else None
        return {"": self.lengths.fit(held_out.examples if held_out else main.examples)}, held_out

    def _read(
        self,
        title: str,
        paths: Sequence[str],
        splits: Sequence[str],
        lengths: Lengths | None,
        weights: Sequence[float] | None = None,
    ) -> _Read:
        device = self.device
        is_first = device is None or dist.get_rank() == 0
        with _together(device):
            found = [(name, find_sources([name], splits)) for name in separate(paths)] if is_first else []
            if is_first and weights and len(weights) != len(found):
                raise UsageError(
                    f"--data_weights has {len(weights)} numbers, and --data_path names {len(found)} sources: "
                    f"{some(name for name, _ in found)}. Give one weight for each source. A quoted glob counts as one "
                    "source."
                )
        sources = [source for _, of_name in found for source in of_name]
        if device:
            own = sources_of_this_node(f"the {title.lower()}", paths, splits, sources)
            tokenized = tokenize_together(own, self.encoder, device)
        else:
            tokenized = tokenize_alone(sources, self.encoder, usable_cores())
        report_data(title, some(paths), [source.name for source in sources], tokenized, lengths)

        counts = (tokenized.report.examples[number] for number in itertools.count())
        ends = itertools.accumulate((sum(itertools.islice(counts, len(of_name))) for _, of_name in found), initial=0)
        named = [(name, range(*edges)) for (name, _), edges in zip(found, itertools.pairwise(ends), strict=True)]
        return _Read(tokenized, gather_objects(named)[0] if device else named)


def warn_of_context(options: DataOptions, config: PretrainedConfig) -> None:
    if options.max_seq_length and options.max_seq_length > (context := context_length(config) or math.inf):
        warn(
            f"--max_seq_length {options.max_seq_length} exceeds the model's context of {context:,} tokens, so a longer "
            "example is trained at positions that a server refuses. Lower it, or add --rope_scaling yarn."
        )


def read_data(
    options: DataOptions,
    spec: ModelSpec,
    now: datetime,
    device: torch.device | None = None,
    evaluates: bool = True,
    as_before: bool = False,
) -> Data:
    """Read and tokenize the training and evaluation data.

    All ranks call it, with their device. With no device it runs in a single process.
    """
    if options.is_demonstration:
        logger.info("This run is a demonstration on the bundled sample. Give --data_path to train on your own data.")
    with _together(device):
        config = spec.read_config()
        tokenizer, new_tokens = configured_tokenizer(options.tokenizer, tokenizer_source(spec), spec.trusts_code)
        images = images_of(options.images, spec.configs, config, tokenizer)
    if new_tokens:
        size = vocabulary_size(config, list(new_tokens))
        rows = f"grows to {size:,} rows" if size > vocabulary_size(config) else "already has unused rows for them"
        logger.info(f"New tokens: {some(new_tokens.values(), 8)}. The embedding {rows}.")
    if options.tokenizer.chat_template and tokenizer is not None:
        _warn_of_plain_markers(tokenizer)
    vocab_size = vocabulary_size(config, (*new_tokens, *spec.new_tokens))
    reader = DataReader(options, vocab_size, tokenizer, now, device, images, config, as_before)
    lengths, is_wrapped = reader.lengths, options.packs == "wrapped"
    read = reader.read_data_path(is_wrapped)
    main, evaluation, evaluation_digest = read.tokenized, dict[str, Examples](), ""
    held_out = None
    is_trained = np.ones(len(main.examples), bool) if is_wrapped else lengths.keeps(main.examples)
    if options.eval_data_path and evaluates:
        evaluation, evaluation_digest = reader.read_eval_data_path()
        if evaluation_digest == main.digest:
            warn("The evaluation data is the training data.")
    elif options.eval_fraction:
        held_out = _held_out(main, options, lengths)
        is_trained &= ~held_out.mask
        if evaluates:
            held = held_out.examples
            if is_wrapped:  # and so not yet checked
                lengths.refuse_broken(held)
            evaluation = {"": lengths.fit(held)}
            evaluation_digest = f"{main.digest} {options.eval_fraction} {options.seed}"
    training, rounds = _training_examples(read, is_trained, options)
    training = training if is_wrapped else lengths.fit(training)
    sets = [training, *evaluation.values()]
    with _together(device):
        check_images(options, [main.examples, *(evaluation.values() if options.eval_data_path else ())])
    if eos_token := options.tokenizer.eos_token:
        _warn_of_end_token(eos_token, tokenizer, training)
    return Data(
        options=options,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        whole=main.examples,
        lengths=lengths,
        training=training,
        evaluation=evaluation,
        evaluation_digest=f"{evaluation_digest} {lengths.limit}{_rule_in_digest(options)}",
        held_out=held_out,
        rounds=rounds,
        digest=main.digest,
        inputs=main.inputs,
        images=images if any(examples.has_images for examples in sets) else None,
        added_targets=sorted(main.report.added_targets.keys() - new_tokens.keys()),
    )


def _warn_of_end_token(eos_token: str, tokenizer: PreTrainedTokenizerBase | None, training: Examples) -> None:
    end_token = getattr(tokenizer, "eos_token_id", None)
    if tokenizer is not None and end_token not in find_stop_tokens(tokenizer):
        warn(
            f"--eos_token {eos_token} also occurs inside the chat template's turns, so it does not become a stop "
            "token, and a server that stops at it cuts answers short. Give a token that only ends a turn."
        )
    if not any(end_token in e.labels for e in itertools.islice(training, 1000)):
        warn(f"--eos_token {eos_token} is not trained, as the examples end with another token.")


def _rule_in_digest(options: DataOptions) -> str:
    """Return the part of the evaluation digest that records how long examples are handled.

    It is empty for truncation: release 0.2.0 always truncated, and its checkpoints' digests do not record that.
    """
    return "" if options.long_examples == "truncate" else f" {options.long_examples} {options.max_seq_length}"


def _training_examples(read: _Read, is_trained: np.ndarray, options: DataOptions) -> tuple[Examples, int]:
    """Return an epoch's examples, and how often the most frequent one occurs. No held-out example is drawn."""
    examples, weights = read.tokenized.examples, options.data_weights
    if not weights:
        return examples if is_trained.all() else examples.select(np.flatnonzero(is_trained)), 1
    sources = [own.start + np.flatnonzero(is_trained[own.start : own.stop]) for _, own in read.sources]
    names = [name for name, _ in read.sources]
    if empty := [name for name, own, weight in zip(names, sources, weights, strict=True) if weight and not len(own)]:
        raise UsageError(f"{some(empty)} has no example to train on. Leave it out, or give it 0 in --data_weights.")
    mix = draw_mix(sources, weights, options.data_stopping_strategy == "all_exhausted", options.seed)
    logger.info(f"An epoch of the mix has {len(mix.draws):,} examples:")
    targets = [
        count * examples.targets[own].mean() if count else 0 for own, count in zip(sources, mix.counts, strict=True)
    ]
    for name, own, count, own_targets in zip(names, sources, mix.counts, targets, strict=True):
        logger.info(
            f"  {name}: {count / len(mix.draws):.1%} of the examples ({count / max(len(own), 1):.2f} passes over this "
            f"source), and {own_targets / max(sum(targets), 1):.1%} of the targets"
        )
    return examples.select(mix.draws), mix.rounds


def _as_sets(read: _Read, lengths: Lengths) -> dict[str, Examples]:
    """Split the evaluation data into one set for each source, keyed by a short name for the metrics.

    A set with no target has no loss, so it is left out. `report_data` has already counted such examples.
    """
    sets: dict[str, Examples] = {}
    for source, own in read.sources:
        examples = lengths.fit(read.tokenized.examples.select(np.arange(own.start, own.stop)))
        words = (re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in Path(without_slice(source)).parts)
        stem = next(filter(None, reversed(list(words))), "set")
        name = next(name for n in itertools.count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in sets)
        if examples.targets.any():
            sets[name] = examples
        elif len(own):
            warn(f"No example of {source} has a target, so no evaluation loss is reported for that set.")
    return sets


def _warn_of_plain_markers(tokenizer: PreTrainedTokenizerBase) -> None:
    if markers := plain_markers(tokenizer):
        warn(
            f"The tokenizer has no token for the chat template's {some(markers)}, so the model learns to write that as "
            f"plain text, and stops only at the {tokenizer.eos_token} after its last turn. Pass --add_special_tokens, "
            "or set --chat_template to a template that uses the model's own tokens, or to alpaca, which needs no "
            "special tokens."
        )


def _together(device: torch.device | None) -> contextlib.AbstractContextManager[None]:
    return raise_on_all_ranks() if device else contextlib.nullcontext()


def draw_held_out(count: int, options: DataOptions) -> np.ndarray:
    """Return a mask of the share of `count` examples that --eval_fraction holds out. Only the seed decides which."""
    places = np.random.default_rng([options.seed, 2**32]).permutation(count)
    return places < max(1, round(options.eval_fraction * count))


def _held_out(tokenized: cache.Tokenized, options: DataOptions, lengths: Lengths) -> HeldOut:
    examples = tokenized.examples
    held = draw_held_out(len(examples), options)
    training, evaluation = (examples.select(np.flatnonzero(part)) for part in (~held, held))
    trained = training if options.packs == "wrapped" else lengths.fit(training)
    if not (trained.targets.any() and lengths.fit(evaluation).targets.any()):
        raise UsageError(
            f"--eval_fraction {options.eval_fraction} leaves {len(training):,} examples to train on and "
            f"{len(evaluation):,} to evaluate on, and both sets need an example with a target. Change the fraction, or "
            "give --eval_data_path."
            + (
                " Each file is read as one example. For more examples, pass --text_unit paragraph."
                if options.text_unit == "file"
                else ""
            )
        )
    logger.info(f"{len(evaluation):,} of the examples are held out for evaluation.")
    return HeldOut(tokenized, held)
