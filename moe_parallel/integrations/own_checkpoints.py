"""Running a trainer under one of our commands, whose checkpoints replace the trainer's own."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PrinterCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.checkpoint.state import restore, restore_random_state
from moe_parallel.integrations.metrics_file import MetricsFile
from moe_parallel.models.patching import wrap_method
from moe_parallel.models.wrappers import base_tensors
from moe_parallel.parallel.fsdp import reshard

_OF_ADAPTIVE_ENTROPY = ("entropy_coef", "_last_world_entropy")  # GRPO's


def take_over(trainer: Any, after_step: Callable[[], None], warmup_steps: Callable[[int], int]) -> None:
    """Make the trainer call `after_step` instead of saving, and get its warmup from `warmup_steps(total_steps)`."""

    def create_scheduler(own: Callable[..., Any], num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        trainer.args.warmup_steps = warmup_steps(num_training_steps)
        return own(num_training_steps, *args, **kwargs)

    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(MetricsFile)
    wrap_method(trainer, "_save_checkpoint", lambda *args, **kwargs: after_step())
    wrap_method(trainer, "create_scheduler", create_scheduler)


def method_state(trainer: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the values and the tensors that a checkpoint needs beside the model and the optimizer."""
    values = {
        name: getattr(trainer, name) for name in _OF_ADAPTIVE_ENTROPY if getattr(trainer, "use_adaptive_entropy", False)
    }
    if not getattr(trainer.args, "sync_ref_model", False):
        return values, {}
    reshard(trainer.ref_model)
    return values, {f"reference.{name}": tensor.detach() for name, tensor in base_tensors(trainer.ref_model).items()}


def train_from(trainer: Any, stored: CheckpointReader, step: int, values: dict[str, Any], skipped: set[str]) -> None:
    """Resume from one of our checkpoints, without its `skipped` weights. This run's learning rate is used."""

    def load(*args: Any) -> None:
        restore(trainer.model, stored, optimizer, hyperparameters=False, skipped=skipped)
        stored.load({key: tensor for key, tensor in method_state(trainer)[1].items() if key in stored.tensors})
        vars(trainer).update(values if getattr(trainer, "use_adaptive_entropy", False) else {})
        trainer.lr_scheduler.last_epoch = step - 1
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has taken no step yet
            trainer.lr_scheduler.step()

    optimizer, args = trainer.optimizer, trainer.args
    wrap_method(trainer, "_load_from_checkpoint", lambda *args: None)
    wrap_method(trainer, "_load_optimizer_and_scheduler", load)
    wrap_method(trainer, "_load_rng_state", lambda *args: restore_random_state(trainer.model, stored))
    with tempfile.TemporaryDirectory() as folder:
        intervals = {name: getattr(args, name) for name in ("logging_steps", "eval_steps", "save_steps")}
        state = TrainerState(global_step=step, train_batch_size=args.train_batch_size, **intervals)
        state.save_to_json(str(Path(folder, TRAINER_STATE_NAME)))
        trainer.train(folder)
