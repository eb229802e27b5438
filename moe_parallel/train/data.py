"""From a run's options to its batches. One rank tokenizes, and nodes that lack the cache get it from that rank."""

import contextlib
import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from transformers import PreTrainedTokenizerBase

from moe_parallel.checkpoint.hf.files import has_tokenizer, read_config, read_tokenizer
from moe_parallel.data import cache
from moe_parallel.data.encoding import Encoder
from moe_parallel.data.examples import Examples
from moe_parallel.data.loader import Loader
from moe_parallel.data.packing import BestFit, Sequences, Unpacked, Wrapped
from moe_parallel.data.sources import EVALUATION_SPLITS, SAMPLE, TRAINING_SPLITS, Source, find_sources
from moe_parallel.data.stop_tokens import find_stop_tokens, plain_markers
from moe_parallel.data.summary import report_data
from moe_parallel.data.tokenizer import set_chat_template, set_eos_token
from moe_parallel.distributed.agreement import raise_on_all_ranks, require_same_content
from moe_parallel.distributed.devices import usable_cores
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger, some
from moe_parallel.train.options import Options
from moe_parallel.train.parallel_config import layout_of

_BYTES_AT_A_TIME = 2**26


@dataclass(frozen=True)
class Data:
    tokenizer: PreTrainedTokenizerBase | None
    examples: Examples  # all of --data_path, in its order
    training: Examples
    evaluation: Examples | None
    digest: str  # of the examples
    inputs: str  # a digest of their sources and settings
    corrected: Counter[str]  # how many examples release 0.1.0 may have masked otherwise


class DataReader:
    """All ranks call every method, and give their device. With no device it runs in a lone process."""

    def __init__(
        self,
        options: Options,
        name: str,
        tokenizer: PreTrainedTokenizerBase | None,
        now: datetime,
        device: torch.device | None,
    ) -> None:
        """`name` is the model's, and `now` the date that a chat template may insert."""
        self.options, self.device = options, device
        with _together(device):
            vocab_size = getattr(read_config(name, options.trust_remote_code).get_text_config(), "vocab_size", 0)
            self.encoder = Encoder(
                tokenizer,
                vocab_size,
                now,
                response_template=options.response_template,
                train_on_prompt=options.train_on_prompt,
                columns=options.columns,
                skip_bad_rows=options.skip_bad_rows,
                data_encoding=options.data_encoding,
            )

    def read_data_path(self) -> cache.Tokenized:
        length = None if self.options.packs == "wrapped" else self.options.max_seq_length
        return self._read("Data", self.options.data_path or [str(SAMPLE)], TRAINING_SPLITS, length)

    def read_eval_data_path(self) -> cache.Tokenized:
        paths = self.options.eval_data_path or ()
        return self._read("Evaluation data", paths, EVALUATION_SPLITS, self.options.max_seq_length)

    def read_evaluation(self) -> Examples:
        """What a run with these options evaluates on. If that is nothing, all of its data."""
        if self.options.eval_data_path:
            return self.read_eval_data_path().examples
        examples = self.read_data_path().examples
        if self.options.eval_fraction:
            return _hold_out(examples, self.options)[1]
        return examples.cut_to(self.options.max_seq_length)

    def _read(self, title: str, paths: Sequence[str], splits: Sequence[str], length: int | None) -> cache.Tokenized:
        device = self.device
        key, tokenizes = "", device is None or dist.get_rank() == 0
        with _together(device):
            sources = find_sources(paths, splits) if tokenizes else []
        if device:
            _require_same_data(f"the {title.lower()}", paths, splits, sources)
        with _together(device):
            if tokenizes:
                key = cache.ensure_cached(sources, self.encoder, usable_cores())
        tokenized = cache.open_cache(_broadcast_cache(key, device) if device else key)
        tokenized = dataclasses.replace(tokenized, examples=tokenized.examples.cut_to(length))
        report_data(title, some(paths), [source.name for source in sources], tokenized)
        return tokenized


def read_data(options: Options, name: str, now: datetime, device: torch.device | None = None) -> Data:
    """All ranks call this, with their device. Without one it runs in a lone process."""
    if options.is_demonstration:
        logger.info("This run is a demonstration on the bundled sample. Give --data_path to train on your own data.")
    with _together(device):
        read_config(name, options.trust_remote_code)  # which says best what is wrong with a name
        adapter = options.adapter_name_or_path
        tokenizer = configured_tokenizer(options, adapter if adapter and has_tokenizer(adapter) else name)
    if options.chat_template and tokenizer is not None:
        _warn_of_plain_markers(tokenizer)
    reader = DataReader(options, name, tokenizer, now, device)
    main = reader.read_data_path()
    training, evaluation = main.examples, None
    if options.eval_data_path:
        other = reader.read_eval_data_path()
        evaluation = other.examples
        if other.digest == main.digest:
            logger.warning("the evaluation data is the training data.")
    elif options.eval_fraction:
        training, evaluation = _hold_out(main.examples, options)
    end_token = getattr(tokenizer, "eos_token_id", None)
    if options.eos_token and tokenizer is not None and end_token not in find_stop_tokens(tokenizer):
        logger.warning(
            f"--eos_token {options.eos_token} also stands inside the chat template's turns, so it does not become a "
            "stop token, and a server that stops at it cuts answers short. Give a token that only ends a turn."
        )
    if options.eos_token and not any(end_token in e.labels for e in itertools.islice(training, 1000)):
        logger.warning(f"--eos_token {options.eos_token} is not trained, as the examples end with another token.")
    return Data(tokenizer, main.examples, training, evaluation, main.digest, main.inputs, main.report.corrected)


def most_tokens(options: Options, data: Data) -> int:
    """In one rank's micro-batch, padded or not."""
    lengths = data.training.lengths
    return (
        min(options.max_seq_length, int(lengths.sum() if options.packing else lengths.max()))
        * options.per_device_train_batch_size
    )


def max_seqlen_of(options: Options, data: Data) -> int:
    """The most tokens that attend to each other."""
    return options.max_seq_length if options.packs == "wrapped" else int(data.training.lengths.max())


def check_packing(options: Options, unpackable: str | None) -> None:
    if unpackable and options.packs == "bfd":
        raise UsageError(
            f"The model {unpackable}, so it cannot isolate the examples of a packed sequence. "
            "Leave --packing out, or use --packing_strategy wrapped, which does not isolate them."
        )


def make_loaders(options: Options, data: Data, unpackable: str | None) -> tuple[Loader, Loader | None]:
    """Those of the training and of the evaluation. `unpackable` says why the model cannot isolate examples."""
    check_packing(options, unpackable)
    if unpackable and options.per_device_train_batch_size > 1 and not options.packing:
        logger.info(f"The model {unpackable}, so a micro-batch is padded and not flattened into one sequence.")

    sequences = _training_sequences(data.training, options)
    if options.packing:
        share = data.training.lengths.sum() / (len(sequences) * options.max_seq_length)
        logger.info(
            f"Packing with {options.packs}: {len(sequences):,} sequences of {options.max_seq_length:,} tokens, "
            f"{share:.1%} full."
        )
    training = _loader(options, sequences, options.gradient_accumulation_steps, options.shuffle, unpackable)
    return training, None if data.evaluation is None else evaluation_loader(options, data.evaluation, unpackable)


def evaluation_loader(options: Options, examples: Examples, unpackable: str | None) -> Loader:
    capacity = options.max_seq_length if options.packing and not unpackable else None
    return _loader(options, _whole_sequences(examples, capacity), 1, False, unpackable)


def _loader(options: Options, sequences: Sequences, accumulation: int, shuffle: bool, unpackable: str | None) -> Loader:
    dp_rank, dp_size = layout_of(options).batch_share(dist.get_rank(), dist.get_world_size())
    batch_size = options.per_device_train_batch_size
    return Loader(sequences, batch_size, accumulation, dp_rank, dp_size, shuffle, options.seed, flat=not unpackable)


def _training_sequences(examples: Examples, options: Options) -> Sequences:
    if options.packs != "wrapped":
        return _whole_sequences(examples, options.max_seq_length if options.packs else None)
    if options.shuffle:
        examples = examples.select(np.random.default_rng(options.seed).permutation(len(examples)))
    return Wrapped(examples, examples.lengths, options.max_seq_length)


def _whole_sequences(examples: Examples, capacity: int | None) -> Sequences:
    return BestFit(examples, examples.lengths, capacity) if capacity else Unpacked(examples)


def configured_tokenizer(options: Options, name: str) -> PreTrainedTokenizerBase | None:
    """The tokenizer of `name`, with the options' template and end token."""
    tokenizer = read_tokenizer(name, options.trust_remote_code)
    if tokenizer is None and (options.chat_template or options.eos_token):
        raise UsageError(f"{name} has no tokenizer for --chat_template or --eos_token. Add one to its folder.")
    if options.chat_template:
        set_chat_template(tokenizer, options.chat_template, read_tokenizer)
    if options.eos_token:
        set_eos_token(tokenizer, options.eos_token)
    return tokenizer


def _warn_of_plain_markers(tokenizer: PreTrainedTokenizerBase) -> None:
    if markers := plain_markers(tokenizer):
        logger.warning(
            f"the tokenizer has no token for the chat template's {some(markers)}, so the model learns to spell that "
            f"out, and stops only at the {tokenizer.eos_token} after its last turn. Give --chat_template one that uses "
            "the model's own tokens, or alpaca, which needs none."
        )


def _together(device: torch.device | None) -> contextlib.AbstractContextManager[None]:
    return raise_on_all_ranks() if device else contextlib.nullcontext()


def _require_same_data(name: str, paths: Sequence[str], splits: Sequence[str], of_rank_zero: list[Source]) -> None:
    """Another node need not have the data. It may have an empty folder, or take a path that it lacks for a hub name."""
    uses_hub = gather_objects(any(source.hub_name for source in of_rank_zero))[0]

    def own_sources() -> list[Source]:
        with contextlib.suppress(UsageError):
            sources = find_sources(paths, splits, local_only=True)
            return sources if uses_hub or not any(source.hub_name for source in sources) else []
        return []

    require_same_content(name, tuple(paths), lambda: _fingerprint(of_rank_zero or own_sources()))


def _fingerprint(sources: list[Source]) -> str | None:
    names = " ".join(source.hub_name or source.digest for source in sources)
    return xxhash.xxh3_64_hexdigest(names.encode(errors="replace")) if sources else None


def _hold_out(examples: Examples, options: Options) -> tuple[Examples, Examples]:
    """Which examples are held out depends on the seed alone."""
    places = np.random.default_rng([options.seed, 2**32]).permutation(len(examples))
    held = places < max(1, round(options.eval_fraction * len(examples)))
    training = examples.select(np.flatnonzero(~held))
    evaluation = examples.select(np.flatnonzero(held)).cut_to(options.max_seq_length)
    if not (training.targets.any() and evaluation.targets.any()):
        raise UsageError(
            f"--eval_fraction {options.eval_fraction} leaves {len(training):,} examples to train on and "
            f"{len(evaluation):,} to evaluate on, and both need a target. Change it, or give --eval_data_path."
        )
    logger.info(f"{len(evaluation):,} of the examples are held out for evaluation.")
    return training, evaluation


def _broadcast_cache(key: str, device: torch.device) -> str:
    """Give rank 0's cache to the ranks that cannot see it, and return its key."""
    key, size = gather_objects((key, cache.cache_path(key).stat().st_size if key else 0))[0]
    # First one rank of each node writes. If others still lack the file, they have folders of their own.
    for writes in (os.environ.get("LOCAL_RANK", "0") == "0", True):
        lacks = not cache.is_cached(key)
        lacking = torch.tensor(int(lacks), device=device)
        dist.all_reduce(lacking)
        if not lacking:
            break
        chunks = _broadcast_file(cache.cache_path(key), size, device)
        with raise_on_all_ranks():
            try:
                if lacks and writes:
                    with cache.writing(key) as path, path.open("wb") as file:
                        file.writelines(chunk.cpu().numpy().data for chunk in chunks)
            finally:
                list(map(len, chunks))  # a rank that does not write, or cannot, still joins every broadcast
    return key


def _broadcast_file(path: Path, size: int, device: torch.device) -> Iterator[torch.Tensor]:
    for start in range(0, size, _BYTES_AT_A_TIME):
        chunk = torch.empty(min(_BYTES_AT_A_TIME, size - start), dtype=torch.uint8, device=device)
        if dist.get_rank() == 0:
            chunk.copy_(torch.from_numpy(np.fromfile(path, np.uint8, len(chunk), offset=start)))
        dist.broadcast(chunk, src=0)
        yield chunk
