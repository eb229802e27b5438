"""Running `dpo`, `kto`, `grpo` and `distill` on tiny models, and TRL's own commands beside them."""

import contextlib
import importlib
import json
from unittest import mock

import torch.distributed as dist
from datasets import Dataset
from transformers import Trainer

from tests.cli.commands import command
from tests.data.reading import write
from tests.integrations.trainers import map_in_twos, trl

REWARD = """
def last_digit(completion_ids, weight, **others):
    return [float(sum(ids) % 7 * own) for ids, own in zip(completion_ids, weight)]
"""
SETTINGS = "--max_steps 4 --learning_rate 1e-2 --adam_epsilon 1e-3 --weight_decay 0 --logging_steps 1"
OWN = {
    "dpo": "--beta 0.3",
    "kto": "--beta 0.3",
    "grpo": "--beta 0.1 --num_generations 2 --max_completion_length 6 --epsilon_high 0.3",
    "distill": "--beta 0.5 --max_completion_length 6",
}


def turn(role, text):
    return [{"role": role, "content": text}]


def write_data(method, folder):
    """Write the method's rows as TRL's command loads them, and a reward function. Return the file of the rows."""
    (folder / "data").mkdir(exist_ok=True)
    (folder / "digits.py").write_text(REWARD)
    rows = [{"prompt": turn("user", f"{n**3} is")} for n in range(32)]
    for n, row in enumerate(rows):
        answers = {"dpo": ("chosen", "rejected"), "kto": ("completion",)}.get(method, ())
        row |= {name: turn("assistant", f"{name[:3]}{'!' * (n % 5)}") for name in answers}
        row |= {"kto": {"label": n % 3 > 0}, "grpo": {"weight": 1 + n % 2}}.get(method, {})
    return write(folder / "data/train.jsonl", rows)


@contextlib.contextmanager
def on_the_same_batches(method):
    """KTO's pairs then do not depend on the batch size, and a completion depends on its prompt and its place alone."""

    def generate(self, prompt_ids, *others, **options):
        seeds = [sum(ids) + (method == "grpo") * (place % 2) for place, ids in enumerate(prompt_ids)]
        completions = [[4 + seed * (n + 3) % 250 for n in range(2 + seed % 4)] + [1] for seed in seeds]
        return (completions, None, None) if method == "grpo" else completions

    with (
        mock.patch.object(Dataset, "map", map_in_twos) if method == "kto" else contextlib.nullcontext(),
        mock.patch.object(trl.GRPOTrainer, "_generate_single_turn", generate),
        mock.patch.object(trl.DistillationTrainer, "_generate_single_turn", generate),
    ):
        yield


def _flags(method, model, teacher, out):
    flags = f"{SETTINGS} {OWN[method]} --output_dir {out} --per_device_train_batch_size {8 // dist.get_world_size()}"
    flags += f" --model_name_or_path {model}" if model else ""
    return flags + (f" --teacher_model_name_or_path {teacher}" if method == "distill" else "")


def ours(method, model, teacher, scratch, name, extra=""):
    """Return the lines of the run's metrics, and its notices."""
    flags = f"{_flags(method, model, teacher, scratch / name)} --data_path {scratch}/data/train.jsonl {extra}"
    flags += f" --reward_funcs {scratch}/digits.py:last_digit" if method == "grpo" else ""
    with on_the_same_batches(method):
        notices = command(method, flags.split())[1]
    dist.barrier()
    return list(map(json.loads, (scratch / name / "metrics.jsonl").read_text().splitlines())), notices


def stock(method, model, teacher, scratch):
    script = importlib.import_module(f"trl.scripts.{'distillation' if method == 'distill' else method}")
    flags = f"{_flags(method, model, teacher, scratch / 'stock')} --dataset_name {scratch}/data --dtype float32"
    flags += " --use_cpu --bf16 False --save_steps 4" + (" --reward_funcs digits.last_digit" * (method == "grpo"))
    flags += "" if method == "distill" else " --router_aux_loss_coef 0"
    # From transformers 5.18 on, the script ends by destroying the process group, which the next test needs.
    with on_the_same_batches(method), contextlib.chdir(scratch), mock.patch.object(Trainer, "end", create=True):
        script.main(*script.make_parser().parse_args_and_config(flags.split(), fail_with_unknown_args=False))
    return json.loads((scratch / "stock/checkpoint-4/trainer_state.json").read_text())["log_history"]


def figures(lines):
    return [[line[key] for key in ("loss", "grad_norm", "reward", "kl") if key in line] for line in lines]
