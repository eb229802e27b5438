"""`moe-parallel data`: preview the tokenized examples and their trained tokens, without loading weights."""

import itertools
import json
import os
import sys
from datetime import datetime

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_parallel.cli.args import Parsed
from moe_parallel.data.batching.packing import BestFit
from moe_parallel.data.examples import IGNORE, Example
from moe_parallel.errors import UsageError, some
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.options.commands import DataCommand
from moe_parallel.options.method import MethodOptions
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import Options
from moe_parallel.post_training.rows import read_rows, tokenizer_for
from moe_parallel.pretrained.build import build
from moe_parallel.terminal import printable
from moe_parallel.train.data.batching import check_packing, describe_computed, describe_packing, wrapped
from moe_parallel.train.data.images import require_layout_for_images
from moe_parallel.train.data.reader import read_data
from moe_parallel.train.model.trainable import resolve_run

_BAR = 40
_MOST_CHARACTERS = 2000


def run(parsed: Parsed[DataCommand]) -> None:
    command = parsed.options
    if command.loss.method == "sft":
        show_data(command.run.with_default_data(), command.json, command.num_examples)
    else:
        show_rows(command.run.with_default_data(), command.loss, command.json, command.num_examples)


def show_data(run_options: Options, as_json: bool, count: int) -> None:
    options, spec = run_options.data, resolve_run(run_options).spec
    if options.packs == "bfd":
        check_packing(options, packing_unsupported_reason(build(spec)))
    data = read_data(options, spec, datetime.now(), evaluates=run_options.evaluates)
    if data.images:
        require_layout_for_images(parallel_config(run_options), spec.read_config())
    fitted = data.lengths.fit(data.whole) if options.packs != "wrapped" else data.whole
    if as_json:
        for example in (path for each in fitted for path in each.paths):
            line = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
            images = [{"path": each.path or None, "start": each.start, "stop": each.stop} for each in example.images]
            print(json.dumps(line | ({"images": images} if images else {})))
        return
    for number, example in enumerate(itertools.islice(fitted, count), 1):
        for place, path in enumerate(paths := example.paths, 1):
            name = f"Example {number}" + (f", path {place} of {len(paths)}" if len(paths) > 1 else "")
            print(f"{name}: {len(path):,} tokens, of which {path.num_targets:,} are [[trained]].")
            print(_marked(path, data.tokenizer, sys.stdout.isatty()))
            print()
    _print_lengths(data.whole.whole_lengths)
    tokens, capacity = int(fitted.tokens.sum()), options.sequence_length
    print(f"\nTargets: {fitted.targets.sum() / tokens:.1%} of {tokens:,} tokens.")
    print(describe_computed(spec, data, run_options.batches))
    if len(apart := data.lengths.fit(data.whole) if options.packs == "wrapped" else fitted):
        print(describe_packing(apart, BestFit(apart, apart.sizes, capacity), capacity))
    print(describe_packing(data.whole, wrapped(data.whole, data.lengths.limit), capacity))


def show_rows(options: Options, loss: MethodOptions, as_json: bool, count: int) -> None:
    """Show the rows as TRL's trainer for the method receives them."""
    if not options.data.data_path:
        raise UsageError(f"The bundled sample is for supervised training. Give --data_path for {loss.method}.")
    spec = resolve_run(options).spec
    items = read_rows(options.data, loss, spec, tokenizer_for(options.data, spec), options.evaluates).training
    if as_json:
        print("\n".join(json.dumps(item.row) for item in items))
        return
    for number, item in enumerate(items[:count], 1):
        prompt, *answered = item.texts
        titles = ["chosen", "rejected"] if len(answered) > 1 else ["good" if item.row.get("label") else "bad"]
        print(f"Example {number}: a prompt of {item.prompt_length:,} tokens.\n{printable(prompt)}")
        for title, text in zip(titles, answered, strict=False):
            print(f"  {title}: [[{printable(text[len(os.path.commonprefix([prompt, text])) :])}]]")  # noqa: RUF071
        if loss.method == "grpo":
            columns = printable(some((name for name in item.row if name != "prompt"), 20))
            print(f"  The reward functions get the columns {columns}.")
        print()
    _print_lengths(np.array([item.length - loss.generated_tokens for item in items]))


def _marked(example: Example, tokenizer: PreTrainedTokenizerBase | None, color: bool) -> str:
    trained = example.labels != IGNORE
    images = {image.start: image for image in example.images}
    of_images = (edge for image in example.images for edge in (image.start, image.stop))
    edges = sorted({0, *np.flatnonzero(np.diff(trained)) + 1, *of_images, len(example)})
    parts = []
    for start, stop in itertools.pairwise(edges):
        if image := images.get(start):
            parts.append(printable(f"({image.path or 'an image'}: {stop - start:,} tokens)"))
            continue
        tokens = example.input_ids[start:stop].tolist()
        text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False) if tokenizer is not None else str(tokens)
        text = printable(text)
        if (extra := len(text) - _MOST_CHARACTERS) > 0:
            text = f"{text[: _MOST_CHARACTERS // 2]} ... {extra:,} more characters ... {text[-_MOST_CHARACTERS // 2 :]}"
        parts.append(text if not trained[start] else f"\x1b[32m[[{text}]]\x1b[0m" if color else f"[[{text}]]")
    return "".join(parts)


def _print_lengths(lengths: np.ndarray) -> None:
    points = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}
    figures = (f"{name} {np.percentile(lengths, point, method='nearest'):,}" for name, point in points.items())
    print(f"Lengths of {len(lengths):,} examples before truncation or splitting, in tokens: {', '.join(figures)}.")
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    for power in range(powers.min(), powers.max() + 1):
        print(f"  up to {2**power:>9,} {'#' * -(-_BAR * counts[power] // counts.max()):{_BAR}} {counts[power]:,}")
