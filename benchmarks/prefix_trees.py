"""What computing each shared prefix once gains, beside --share_prefixes False and beside TRL.

    python benchmarks/prefix_trees.py --cases chats system grpo [--help]

Each run is a fresh process that prints a JSON line after each step, and the time between those lines is measured.
Rounds interleave the contenders. All train LoRA of rank 16 on the attention and the experts.
"""

import dataclasses
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_parallel.cli import args
from moe_parallel.cli.help import help_text
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.data.prefixes import Sharing
from moe_parallel.errors import UsageError, either, logger
from moe_parallel.models.build import truncate
from moe_parallel.options.data import DataOptions
from moe_parallel.options.flags import Group, flag
from moe_parallel.options.model import DEFAULT_MODEL
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.resolve import resolve
from moe_parallel.train.data.reader import read_data

CASES = ("chats", "system", "grpo", "text", "file", "memory")
SHARED, APART, BASELINE, TRL = "moe_parallel", "--share_prefixes False", "the baseline", "TRL"
QWEN3_TEMPLATE = Path(trl.__file__).parent / "chat_templates/qwen3.jinja"
WORKER = Path(__file__).with_name("prefix_trees_worker.py")
# The experts' implementation, and how many of a step's paths are padded into one batch.
TRL_SETTINGS = (("grouped_mm", 1), ("grouped_mm", 2), ("grouped_mm", 5), ("eager", 2))


@dataclass(frozen=True, kw_only=True)
class Settings(Group):
    """Compare the speed of training with shared prefixes with that of training each path alone."""

    TITLE = "benchmark"

    cases: tuple[str, ...] = flag(("chats", "system", "grpo"), f"What to time: {either(CASES)}.")
    model_name_or_path: str = flag(DEFAULT_MODEL, "A model on the hub, or its folder.")
    layers: int = flag(6, "Keep the model's first layers.", least=1)
    data_path: str | None = flag(None, "The data of the case `file`.")
    in_qwen3_template: bool = flag(False, "Render that data with Qwen3's chat template, and not with the model's.")
    rows: int = flag(8, "In a step of that data.", least=1)
    baseline: str | None = flag(None, "A checkout of another commit, to run in the place of --share_prefixes False.")
    steps: int = flag(2, "Timed steps in each round, after one that is not timed.", least=1)
    rounds: int = flag(3, "How often each contender runs.", least=1)


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    rows: int  # in a step
    template: Path | None = None
    length: int = 4096


def save_model(settings: Settings, folder: Path) -> None:
    """Save the model's first layers, with the control tokens of Qwen3's template."""
    truncate(config := read_config(Repo(settings.model_name_or_path)), settings.layers)
    model = AutoModelForCausalLM.from_pretrained(settings.model_name_or_path, config=config, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(settings.model_name_or_path)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], special_tokens=True)
    model.resize_token_embeddings(max(len(tokenizer), config.vocab_size), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def make_case(name: str, settings: Settings, folder: Path, turns: int = 10) -> Case:
    """Write the case's rows. Their texts are random words of one token each."""
    tokenizer, draw, steps = (
        AutoTokenizer.from_pretrained(folder / "model"),
        np.random.default_rng(0),
        settings.steps + 1,
    )
    words = [word for word in map(tokenizer.decode, range(1000, 20000)) if word[0] == " " and word[1:].isalpha()]

    def text(tokens: int) -> str:
        return "".join(draw.choice(words, tokens)).strip()

    def chat(system: str, count: int, tokens: int, thinks: bool) -> dict[str, Any]:
        messages = [{"role": "system", "content": system}]
        for _ in range(count):
            thought = {"reasoning_content": text(tokens)} if thinks else {}
            messages += [
                {"role": "user", "content": text(tokens)},
                {"role": "assistant", "content": text(tokens), **thought},
            ]
        return {"messages": messages}

    def sampled(prompt: list[int]) -> dict[str, Any]:
        completion = draw.integers(1000, 20000, 100).tolist()
        return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}

    path, system = folder / f"{name}.jsonl", text(1000)
    if name in ("chats", "memory"):
        case, rows = (
            Case(name, path, 1, QWEN3_TEMPLATE, 2**15),
            [chat(text(500), turns, 60, True) for _ in range(steps)],
        )
    elif name == "system":
        case, rows = Case(name, path, 16), [chat(system, 1, 20, False) for _ in range(16 * steps)]
    elif name == "grpo":
        prompts = draw.integers(1000, 20000, (steps, 1000)).tolist()
        case, rows = Case(name, path, 8), [sampled(prompt) for prompt in prompts for _ in range(8)]
    elif name == "text":
        case, rows = Case(name, path, 2), [{"text": text(1023)} for _ in range(2 * steps)]
    elif name == "file" and settings.data_path:
        return Case(
            name,
            Path(settings.data_path).resolve(),
            settings.rows,
            QWEN3_TEMPLATE if settings.in_qwen3_template else None,
        )
    else:
        raise UsageError(f"--cases takes {either(CASES)}, and `file` needs a --data_path.")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return case


def count_work(case: Case, steps: int, folder: Path) -> tuple[float, float, float]:
    """Write the paths of the case's steps for the other trainers, and return the work of a timed step.

    That is its tokens apart, its tokens as trees, and the ratio of their FLOPs.
    """
    spec = resolve(ModelSpec(source=Repo(str(folder / "model"))))
    options = DataOptions.of(
        data_path=(str(case.path),), chat_template=case.template and str(case.template), max_seq_length=case.length
    )
    examples = read_data(options, spec, datetime.now()).training
    taken = list(
        itertools.islice(Loader(Unpacked(examples), case.rows, 1, 0, 1, False, 0, sharing=Sharing()), steps + 1)
    )
    paths = [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for step in taken for e in step.examples]
    (folder / "paths.json").write_text(json.dumps(paths))
    counter, timed = FlopCounter.of(build(spec).requires_grad_(False)), taken[1:]
    apart = sum(counter.count(step.lengths, step.num_targets) for step in timed)
    shared = sum(counter.count(step.lengths, step.num_targets - step.shared_targets, step.shared) for step in timed)
    tokens, saved = (sum(sum(getattr(step, name)) for step in timed) / steps for name in ("lengths", "shared"))
    return tokens, tokens - saved, apart / shared


def command_of(contender: str, case: Case, steps: int, folder: Path, trl_setting: Any = None) -> list[str]:
    if contender == TRL or case.name == "grpo":
        job = {"job": "sft" if contender == TRL else "grpo", "steps": steps + 1, "shares": contender == SHARED}
        return [sys.executable, str(WORKER), str(folder), json.dumps(job | {"setting": trl_setting})]
    flags: dict[str, Any] = {
        "model_name_or_path": folder / "model",
        "data_path": case.path,
        "chat_template": case.template,
        "per_device_train_batch_size": case.rows,
        "max_seq_length": case.length,
        "max_steps": steps + 1,
        "output_dir": folder / "out",
        "share_prefixes": False if contender == APART else None,
    }
    fixed = (
        "--use_lora all --lora_r 16 --lora_trainable_tokens none --shuffle False --logging_steps 1 --save_model False"
    )
    given = args.unparse({name: value for name, value in flags.items() if value is not None})
    return [sys.executable, "-m", "moe_parallel", "train", *given, *fixed.split(), "--overwrite_output_dir"]


def measure(command: list[str], working_folder: str | None = None) -> tuple[float, dict[str, Any]]:
    """Return the seconds of a step after the first, and the last step's metrics."""
    times, last = [], {}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=working_folder) as process,
    ):
        for line in process.stdout or ():
            if line.startswith('{"step"'):
                times.append(time.perf_counter())
                last = json.loads(line)
        if process.wait():
            errors.seek(0)
            sys.exit(f"{errors.read()}\nerror: {' '.join(command)} failed.")
    return (times[-1] - times[0]) / max(len(times) - 1, 1), last


def compare(case: Case, settings: Settings, folder: Path) -> None:
    tokens, computed, flops = count_work(case, settings.steps, folder)
    contenders = [SHARED, BASELINE if settings.baseline else APART]
    commands = {each: command_of(each, case, settings.steps, folder) for each in contenders}
    if case.name == "chats":
        tried = {each: command_of(TRL, case, settings.steps, folder, each) for each in TRL_SETTINGS}
        speeds = {each: measure(command)[0] for each, command in tried.items()}
        print(
            "Settings of TRL, in seconds a step: " + ", ".join(f"{each}: {time:.1f}" for each, time in speeds.items())
        )
        commands[TRL] = tried[min(speeds, key=speeds.__getitem__)]
    results: dict[str, list[Any]] = {each: [] for each in commands}
    for number, (contender, command) in itertools.product(range(settings.rounds), commands.items()):
        logger.info(f"Round {number + 1} of {settings.rounds}: {contender}")
        results[contender].append(measure(command, settings.baseline if contender == BASELINE else None))
    print(f"\n{case.name}: {tokens:,.0f} tokens a step, {computed:,.0f} as trees, {flops:.2f} times the FLOPs.\n")
    print("| | examples/s | our speed over its | seconds a step, by round | last loss |\n|---|---|---|---|---|")
    medians = {contender: statistics.median(seconds for seconds, _ in runs) for contender, runs in results.items()}
    for contender, runs in results.items():
        loss = runs[0][1]["loss"]
        rounds, seconds = ", ".join(f"{seconds:.2f}" for seconds, _ in runs), medians[contender]
        print(
            f"| {contender} | {case.rows / seconds:.3f} | {seconds / medians[SHARED]:.2f} | {rounds} | {loss:.4f} |",
            flush=True,
        )


def show_memory(settings: Settings, folder: Path) -> None:
    print("\n| turns | tokens apart | tokens as a tree | peak GiB |\n|---|---|---|---|")
    for turns in (10, 40, 100):
        case = make_case("memory", dataclasses.replace(settings, steps=1), folder, turns)
        tokens, computed, _ = count_work(case, 1, folder)
        _, metrics = measure([*command_of(SHARED, case, 0, folder), "--activation_checkpointing", "selective"])
        print(f"| {turns} | {tokens:,.0f} | {computed:,.0f} | {metrics['gpu_mem_used_peak'] / 2**30:.2f} |", flush=True)


def main() -> None:
    if "--help" in sys.argv:
        print(help_text(Settings, "python benchmarks/prefix_trees.py"))
        return
    settings = args.parse(Settings, sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        save_model(settings, (folder := Path(name)) / "model")
        for case in settings.cases:
            if case == "memory":
                show_memory(settings, folder)
            else:
                compare(make_case(case, settings, folder), settings, folder)


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.exit(f"error: {error}")
