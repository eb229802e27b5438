"""DPO with `MoEDPOTrainer` and with TRL's own trainer in turn, on the same pairs. It prints their speed and memory.

    python benchmarks/dpo.py --data_path gsm8k.jsonl [--help]

The data has questions and answers, as GSM8K's. A pair's rejected answer is that of the next question, without its
calculations in `<<...>>`, which a model learns to disfavor within a few steps. TRL runs under DDP, with the
reference's log-probabilities precomputed, which is its fastest and leanest way. Each side runs in fp32, where the
losses are the same, and in bf16, where TRL learns more slowly because torch's AdamW rounds most of DPO's small updates
to zero. Each run has fresh processes, and rounds interleave them.
"""

import dataclasses
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from datasets import Dataset
from harness import memory
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

from moe_parallel.cli import args
from moe_parallel.cli.help import help_text
from moe_parallel.distributed.allocator import with_allocator_settings
from moe_parallel.errors import UsageError, logger
from moe_parallel.integrations import MoEDPOTrainer
from moe_parallel.models.build import truncate
from moe_parallel.options.flags import Group, flag
from moe_parallel.options.model import DEFAULT_MODEL
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.repo import Repo

OURS = "moe_parallel"
_PRECOMPUTED = {"precompute_ref_log_probs": True}
_FASTEST = _PRECOMPUTED | {"gradient_checkpointing": False}
CONTENDERS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "TRL, fp32": (torch.float32, _PRECOMPUTED),
    "TRL, fp32, no checkpointing": (torch.float32, _FASTEST),
    "TRL, bf16, no checkpointing": (torch.bfloat16, _FASTEST),
    f"{OURS}, fp32": (torch.float32, {}),
    f"{OURS}, bf16": (torch.bfloat16, {}),
}


@dataclass(frozen=True, kw_only=True)
class Settings(Group):
    """Compare the speed and memory of MoEDPOTrainer with those of TRL's DPOTrainer."""

    TITLE = "benchmark"

    data_path: str | None = flag(None, "JSON lines with a question and an answer.")
    model_name_or_path: str = flag(DEFAULT_MODEL, "A model on the hub, or its folder.")
    layers: int = flag(3, "Keep the model's first layers.", least=1)
    ranks: int = flag(2, "Processes.", least=1)
    pairs: int = flag(4, "In a rank's batch.", least=1)
    warmup_steps: int = flag(1, "Steps that are not timed.", least=1)
    steps: int = flag(5, "Timed steps in each round.", least=1)
    rounds: int = flag(3, "How often each contender runs.", least=1)


class Clock(TrainerCallback):
    """A callback that times the steps after the warm-up, and resets the peak memory when the warm-up ends."""

    def __init__(self, warmup_steps: int) -> None:
        self.warmup_steps, self.start, self.seconds = warmup_steps, 0.0, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        torch.get_device_module(args.device.type).synchronize()
        dist.barrier()
        if state.global_step == self.warmup_steps:
            memory.reset_peak(args.device)
            self.start = time.perf_counter()
        self.seconds = time.perf_counter() - self.start


def make_pairs(settings: Settings) -> Dataset:
    count = (settings.warmup_steps + settings.steps) * settings.ranks * settings.pairs
    rows = [json.loads(line) for line in Path(str(settings.data_path)).read_text().splitlines()[: count + 1]]
    if len(rows) <= count:
        raise UsageError(f"These steps need {count + 1} rows, and {settings.data_path} has {len(rows)}.")
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "chosen": [{"role": "assistant", "content": row["answer"]}],
                "rejected": [{"role": "assistant", "content": re.sub("<<.*?>>", "", following["answer"])}],
            }
            for row, following in itertools.pairwise(rows)
        ]
    )


def work(name: str, folder: Path) -> None:
    """Train as one rank of one contender. Rank 0 writes the result to `folder`."""
    settings = Settings(**json.loads((folder / "settings.json").read_text()))
    device, steps = (
        torch.accelerator.current_accelerator() or torch.device("cpu"),
        settings.warmup_steps + settings.steps,
    )
    is_ours, (dtype, arguments) = name.startswith(OURS), CONTENDERS[name]
    config = DPOConfig(
        str(folder / "out"),
        model_init_kwargs={"dtype": dtype} | ({} if is_ours else {"experts_implementation": "grouped_mm"}),
        per_device_train_batch_size=settings.pairs,
        max_steps=steps,
        learning_rate=1e-6,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **arguments,
    )
    clock, precompute, precompute_seconds = Clock(settings.warmup_steps), DPOTrainer._precompute_ref_logps, []

    def timed_precompute(*given: Any) -> Any:
        start, result = time.perf_counter(), precompute(*given)
        precompute_seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(DPOTrainer, "_precompute_ref_logps", timed_precompute):
        trainer = (MoEDPOTrainer if is_ours else DPOTrainer)(
            str(folder / "model"),
            args=config,
            train_dataset=Dataset.load_from_disk(folder / "pairs"),
            callbacks=[clock],
        )
    trainer.train()
    peak = torch.tensor(memory.peak(config.device), device=config.device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        result = {
            "seconds": clock.seconds / settings.steps + sum(precompute_seconds) / steps,
            "peak_bytes": int(peak),
            "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        }
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    os._exit(0)  # DDP's destructor can deadlock on a gloo thread that waits for the GIL


def measure(name: str, settings: Settings, folder: Path) -> dict[str, Any]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={settings.ranks}", __file__, name, str(folder)]
    # TRL caches the reference's log-probabilities beside the data, so each run gets a new copy.
    shutil.rmtree(folder / "pairs", ignore_errors=True)
    make_pairs(settings).save_to_disk(folder / "pairs")
    environment = with_allocator_settings(os.environ)  # for TRL too
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nerror: {name} failed.")
    return json.loads((folder / "result.json").read_text())


def compare(settings: Settings, folder: Path) -> None:
    if not settings.data_path:
        raise UsageError("Give --data_path, a file of JSON lines with a question and an answer, such as GSM8K's.")
    make_pairs(settings)
    config = read_config(Repo(settings.model_name_or_path))
    truncate(config, settings.layers)
    AutoModelForCausalLM.from_pretrained(settings.model_name_or_path, config=config).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(settings.model_name_or_path).save_pretrained(folder / "model")
    (folder / "settings.json").write_text(json.dumps(dataclasses.asdict(settings)))
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in CONTENDERS}
    for number in range(settings.rounds):
        for name, runs in results.items():
            runs.append(measure(name, settings, folder))
            logger.info(f"Round {number + 1} of {settings.rounds}: {name} takes {runs[-1]['seconds']:.1f} s a step.")
    print("| | seconds a step | peak GiB a rank | each step's loss |\n|---|---|---|---|")
    for name, runs in results.items():
        seconds, peak = statistics.median(run["seconds"] for run in runs), max(run["peak_bytes"] for run in runs)
        losses = ", ".join(f"{loss:.3f}" for loss in runs[0]["losses"])
        print(f"| {name} | {seconds:.2f} | {peak / 2**30:.2f} | {losses} |")


def main() -> None:
    if "LOCAL_RANK" in os.environ:
        work(sys.argv[1], Path(sys.argv[2]))
    elif "--help" in sys.argv:
        print(help_text(Settings, "python benchmarks/dpo.py"))
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(args.parse(Settings, sys.argv[1:]), Path(folder))


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.exit(f"error: {error}")
