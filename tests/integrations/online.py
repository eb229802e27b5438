"""The trainers that generate, on tiny models."""

import torch
import torch.distributed as dist

from moe_parallel import integrations
from tests import tiny_models
from tests.integrations.trainers import GLOBAL_BATCH, datasets, trl

ROWS = datasets.Dataset.from_list([{"prompt": f"{n**3} is"} for n in range(32)])


def reward(completion_ids, **others):
    return [float(sum(ids) % 7) for ids in completion_ids]


def fixed_completions(cls):
    """They depend on the prompt and on a completion's place in its group alone."""

    class Fixed(cls):
        def _generate_single_turn(self, prompt_ids, *others, **options):
            is_grpo = isinstance(self, trl.GRPOTrainer)
            seeds = [sum(ids) + is_grpo * (place % 2) for place, ids in enumerate(prompt_ids)]
            completions = [[4 + seed * (n + 3) % 250 for n in range(2 + seed % 4)] + [1] for seed in seeds]
            return (completions, None, None) if is_grpo else completions

    return Fixed


def make(kind, model, out, teacher=None, stock=False, fixed=True, trainer=None, **changes):
    settings = {"use_cpu": not torch.accelerator.is_available(), "bf16": False, "max_steps": 4, "logging_steps": 1}
    settings |= {"save_steps": 2, "report_to": [], "learning_rate": 1e-2, "adam_epsilon": 1e-3, "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": GLOBAL_BATCH // dist.get_world_size(), "max_completion_length": 6}
    settings |= {"pad_to_multiple_of": None, "temperature": 0.8} | changes
    parts = {"train_dataset": ROWS, "processing_class": tiny_models.tokenizer()} | (trainer or {})
    if kind == "grpo":
        cls, args = (
            trl.GRPOTrainer if stock else integrations.MoEGRPOTrainer,
            trl.GRPOConfig(str(out), num_generations=2, **settings),
        )
    else:
        cls, args = (
            trl.DistillationTrainer if stock else integrations.MoEDistillationTrainer,
            trl.DistillationConfig(str(out), **settings),
        )
    return (fixed_completions(cls) if fixed else cls)(model, reward if kind == "grpo" else teacher, args, **parts)
