"""From a run's options to its rows. One rank tokenises, and nodes that lack the cache get it from that rank."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from moe_parallel.checkpoint.source import read_config, read_tokenizer
from moe_parallel.data import cache
from moe_parallel.data.encoding import Encoder
from moe_parallel.data.examples import Examples
from moe_parallel.data.loader import Loader
from moe_parallel.data.packing import BestFit, Rows, Unpacked, Wrapped
from moe_parallel.data.sources import EVALUATION_SPLITS, SAMPLE, TRAINING_SPLITS, find_sources
from moe_parallel.data.tokenizer import set_chat_template, set_eos_token
from moe_parallel.devices import gather
from moe_parallel.messages import UsageError, notice, some
from moe_parallel.train.launch import layout_of, refusing_together
from moe_parallel.train.options import DEFAULT_DATA, Options

_BYTES_AT_A_TIME = 2**26


@dataclass(frozen=True)
class Data:
    tokenizer: Any
    examples: Examples  # all of --data_path, in its order
    training: Examples
    evaluation: Examples | None
    digest: str  # of the examples


def read_data(options: Options, name: str, now: datetime, device: torch.device | None = None) -> Data:
    """All ranks call this, with their device. Without one it runs in a lone process."""
    together: Callable[[], Any] = refusing_together if device else contextlib.nullcontext
    if options.is_demonstration:
        notice("This run is a demonstration on the bundled sample. Give --data_path to train on your own data.")
    with together():
        vocab_size = getattr(read_config(name, options.trust_remote_code).get_text_config(), "vocab_size", 0)
        tokenizer = _read_tokenizer(options, name)
        settings = options.response_template, options.train_on_prompt, options.columns, options.skip_bad_rows
        encoder = Encoder(tokenizer, vocab_size, now, *settings)

    def read(title: str, paths: Sequence[str], splits: Sequence[str], length: int | None) -> cache.Tokenised:
        key = ""
        with together():
            if device is None or dist.get_rank() == 0:
                key = cache.ensure_cached(find_sources(paths, splits), encoder)
        tokenised = cache.open_cache(_spread(key, device) if device else key)
        tokenised = dataclasses.replace(tokenised, examples=tokenised.examples.cut_to(length))
        _report(title, some(paths), tokenised)
        return tokenised

    paths = [str(SAMPLE)] if options.is_demonstration else options.data_path or [DEFAULT_DATA]
    main = read("Data", paths, TRAINING_SPLITS, None if options.packs == "wrapped" else options.max_seq_length)
    training, evaluation = main.examples, None
    if options.eval_data_path:
        other = read("Evaluation data", options.eval_data_path, EVALUATION_SPLITS, options.max_seq_length)
        evaluation = other.examples
        if other.digest == main.digest:
            notice("warning: the evaluation data is the training data.")
    elif options.eval_fraction:
        training, evaluation = _hold_out(main.examples, options)
    if options.eos_token and not any(tokenizer.eos_token_id in e.labels for e in itertools.islice(training, 1000)):
        notice(f"warning: --eos_token {options.eos_token} is not trained, as the rows end with another token.")
    return Data(tokenizer, main.examples, training, evaluation, main.digest)


def most_tokens(options: Options, data: Data) -> int:
    """In one rank's micro-batch, padded or not."""
    lengths = data.training.lengths
    return (
        min(options.max_seq_length, int(lengths.sum() if options.packing else lengths.max()))
        * options.per_device_train_batch_size
    )


def longest_example(options: Options, data: Data) -> int:
    """The most tokens that attend to each other."""
    return options.max_seq_length if options.packs == "wrapped" else int(data.training.lengths.max())


def make_loaders(options: Options, data: Data, obstacle: str | None) -> tuple[Loader, Loader | None]:
    """Those of the training and of the evaluation. `obstacle` says why the model cannot isolate examples."""
    if obstacle and options.packs == "bfd":
        raise UsageError(
            f"The model {obstacle}, so it cannot isolate the examples of a packed row. "
            "Leave --packing out, or use --packing_strategy wrapped, which does not isolate them."
        )
    if obstacle and options.per_device_train_batch_size > 1 and not options.packing:
        notice(f"The model {obstacle}, so a micro-batch is padded and not flattened into one row.")

    def loader(rows: Rows, accumulation: int, shuffle: bool) -> Loader:
        share = layout_of(options).batch_share(dist.get_rank(), dist.get_world_size())
        return Loader(
            rows, options.per_device_train_batch_size, accumulation, *share, shuffle, options.seed, flat=not obstacle
        )

    rows = _training_rows(data.training, options)
    if options.packing:
        share = data.training.lengths.sum() / (len(rows) * options.max_seq_length)
        notice(
            f"Packing with {options.packs}: {len(rows):,} rows of {options.max_seq_length:,} tokens, {share:.1%} full."
        )
    training = loader(rows, options.gradient_accumulation_steps, options.shuffle)
    if data.evaluation is None:
        return training, None
    capacity = options.max_seq_length if options.packing and not obstacle else None
    return training, loader(_whole_rows(data.evaluation, capacity), 1, shuffle=False)


def _training_rows(examples: Examples, options: Options) -> Rows:
    if options.packs != "wrapped":
        return _whole_rows(examples, options.max_seq_length if options.packs else None)
    if options.shuffle:
        examples = examples.select(np.random.default_rng(options.seed).permutation(len(examples)))
    return Wrapped(examples, examples.lengths, options.max_seq_length)


def _whole_rows(examples: Examples, capacity: int | None) -> Rows:
    return BestFit(examples, examples.lengths, capacity) if capacity else Unpacked(examples)


def _read_tokenizer(options: Options, name: str) -> Any:
    trust = options.trust_remote_code
    tokenizer = read_tokenizer(options.adapter_name_or_path, trust) if options.adapter_name_or_path else None
    tokenizer = read_tokenizer(name, trust) if tokenizer is None else tokenizer
    if tokenizer is None and (options.chat_template or options.eos_token):
        raise UsageError(f"{name} has no tokenizer for --chat_template or --eos_token. Add one to its folder.")
    if options.chat_template:
        set_chat_template(tokenizer, options.chat_template, read_tokenizer)
    if options.eos_token:
        set_eos_token(tokenizer, options.eos_token)
    return tokenizer


def _report(title: str, name: str, tokenised: cache.Tokenised) -> None:
    examples, report = tokenised.examples, tokenised.report
    if not len(examples):
        if report.skipped:
            raise UsageError(f"All {report.skipped:,} rows of {name} are broken. The first: {report.first_skipped}")
        raise UsageError(f"{name} has no rows. Check that the file is whole.")
    cut = np.count_nonzero(examples.lengths < examples.whole_lengths)
    if not examples.targets.any():
        fix = f"Raise --max_seq_length above {examples.max_length}" if cut else "Check its labels and weights"
        raise UsageError(f"No row of {name} has a token to train on. {fix}.")
    shapes = " and ".join(f"{count:,} rows of {shape}" for shape, count in report.shapes.items())
    truncated = f"{cut:,} rows are truncated to {examples.max_length:,} tokens, and " if examples.max_length else ""
    notice(
        f"{title}: {shapes} in {name}, with {examples.lengths.sum():,} tokens, of which {examples.targets.sum():,} are "
        f"targets. {truncated}{np.count_nonzero(examples.targets == 0):,} have no target."
    )
    for note, count in report.notes.items():
        notice(f"warning: {count:,} rows {note}.")
    if report.skipped:
        notice(f"warning: {report.skipped:,} broken rows are skipped. The first: {report.first_skipped}")


def _hold_out(examples: Examples, options: Options) -> tuple[Examples, Examples]:
    """Which rows are held out depends on the seed alone."""
    places = np.random.default_rng([options.seed, 2**32]).permutation(len(examples))
    held = places < max(1, round(options.eval_fraction * len(examples)))
    training = examples.select(np.flatnonzero(~held))
    evaluation = examples.select(np.flatnonzero(held)).cut_to(options.max_seq_length)
    if not (training.targets.any() and evaluation.targets.any()):
        raise UsageError(
            f"--eval_fraction {options.eval_fraction} leaves {len(training):,} rows to train on and "
            f"{len(evaluation):,} to evaluate on, and both need a target. Change it, or give --eval_data_path."
        )
    notice(f"{len(evaluation):,} of the rows are held out for evaluation.")
    return training, evaluation


def _spread(key: str, device: torch.device) -> str:
    """Give rank 0's cache to the ranks that cannot see it, and return its key."""
    key, size = gather((key, cache.cache_path(key).stat().st_size if key else 0))[0]
    # First one rank of each node writes. If others still lack the file, they have folders of their own.
    for writes in (os.environ.get("LOCAL_RANK", "0") == "0", True):
        lacks = not cache.is_cached(key)
        lacking = torch.tensor(int(lacks), device=device)
        dist.all_reduce(lacking)
        if not lacking:
            break
        chunks = _broadcast_file(cache.cache_path(key), size, device)
        with refusing_together():
            try:
                if lacks and writes:
                    with cache.writing(key) as path, path.open("wb") as file:
                        file.writelines(chunk.cpu().numpy() for chunk in chunks)
            finally:
                list(map(len, chunks))  # a rank that does not write, or cannot, still joins every broadcast
    return key


def _broadcast_file(path: Path, size: int, device: torch.device) -> Any:
    for start in range(0, size, _BYTES_AT_A_TIME):
        chunk = torch.empty(min(_BYTES_AT_A_TIME, size - start), dtype=torch.uint8, device=device)
        if dist.get_rank() == 0:
            chunk.copy_(torch.from_numpy(np.fromfile(path, np.uint8, len(chunk), offset=start)))
        dist.broadcast(chunk, src=0)
        yield chunk
