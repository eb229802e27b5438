"""How a trainer saves and resumes a sharded model.

A checkpoint has the usual files of a Trainer checkpoint, and the model in the form that plain transformers or PEFT
loads. Its subfolder `sharded` holds one of our own checkpoints, with the optimizer and the schedule, which can be
resumed at any layout.
"""

import contextlib
import copy
import copyreg
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from huggingface_hub import ModelCard
from transformers import TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from moe_parallel.checkpoint.state import load_checkpoint, save_checkpoint
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError
from moe_parallel.export.save import export_adapter, save_pretrained
from moe_parallel.export.server_forms import AdapterForm
from moe_parallel.export.serving.public import is_hub_name, public_name, without_local_paths
from moe_parallel.files.model_folder import CARD, SERVER_FOLDERS
from moe_parallel.files.names import SHARDED
from moe_parallel.integrations.reference import load_reference, save_reference
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.patching import wrapping_method
from moe_parallel.models.wrappers import Model, pretrained_in
from moe_parallel.redaction import is_secret, without_secrets


class Checkpoints:
    """Overrides of `transformers.Trainer` that save and resume a sharded model.

    tests/integrations fails if Trainer loses one of these private methods.
    """

    args: TrainingArguments
    model: Model
    _is_pushing = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            # The trainer's state is written last, so a folder without it was cut short.
            states = Path(self.args.output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
            steps = {int(step): str(s.parent) for s in states if (step := s.parent.name.partition("-")[2]).isdigit()}
            resume_from_checkpoint = gather_objects(steps[max(steps)] if steps else True)[0]
        return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or its adapter as plain transformers or PEFT loads it. All ranks call it."""
        folder = Path(output_dir or self.args.output_dir)
        language, uploads = pretrained_in(self.model), self.args.push_to_hub or self._is_pushing
        if is_adapted(language) and folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
            export_adapter(language, folder, self.processing_class, AdapterForm(with_server_forms=False))
        else:
            save_pretrained(language, folder, tokenizer=self.processing_class)
        if language is not self.model and not _internal_call:  # a module of the user's own has more than that
            save_checkpoint(self.model, folder / SHARDED)
        if self.args.should_save:
            torch.save(_storable(self.args, uploads), folder / TRAINING_ARGS_NAME)
            if uploads:  # transformers uploads the folder as it is
                for file in (file for part in ("", *SERVER_FOLDERS) for file in (folder / part).glob("*config.json")):
                    if text := without_local_paths(file):
                        file.write_text(text)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._is_pushing = True
        try:
            with self._keeping_our_card():
                return super().push_to_hub(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._is_pushing = False

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Create the model card, and remove the base model's local path, which PEFT puts into the card's metadata."""
        super().create_model_card(*args, **kwargs)  # type: ignore[misc]
        base, card = getattr(pretrained_in(self.model), "name_or_path", ""), Path(self.args.output_dir, CARD)
        if self.args.should_save and base and not is_hub_name(base) and card.exists():
            metadata = ModelCard.load(card)
            metadata.data.base_model = None
            metadata.data.tags = [tag for tag in metadata.data.tags or () if not tag.startswith("base_model:")]
            metadata.save(card)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _pickled_as(
            _storable(self.args, uploads=True)
        ):  # transformers saves the arguments again, and uploads them
            super()._push_from_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._keeping_our_card():
            super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]
        dist.barrier()

    def _keeping_our_card(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the parent writes no model card. `save_model` writes ours, which names the base."""
        return wrapping_method(self, "create_model_card", lambda *args, **kwargs: None)

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        extra = {"global_batch": self.get_total_train_batch_size(self.args)}
        save_checkpoint(self.model, Path(output_dir, SHARDED), **self._stepped(), extra=extra)
        if getattr(self.args, "sync_ref_model", False):
            save_reference(self.ref_model, output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Model | None = None) -> None:
        """Refuse a checkpoint that cannot be resumed. The weights are loaded later, together with the optimizer."""
        if not Path(resume_from_checkpoint, SHARDED).exists():
            raise UsageError(
                f"{resume_from_checkpoint} was saved with save_only_model or by another trainer, so it cannot be "
                "resumed. Start a new run from its model."
            )

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str) -> None:
        # transformers finds none of its files there. A subclass may have state of its own, as GRPO does.
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if getattr(self.args, "sync_ref_model", False):
            load_reference(self.ref_model, checkpoint)
        before = load_checkpoint(self.model, Path(checkpoint, SHARDED), **self._stepped())["global_batch"]
        if before != (now := self.get_total_train_batch_size(self.args)) and not self.args.ignore_data_skip:
            raise UsageError(
                f"The global batch was {before} and is {now}, so the run would resume at the wrong examples. Change "
                "the batch size or the gradient accumulation to match, or set ignore_data_skip."
            )

    def _load_best_model(self: Any) -> None:
        load_checkpoint(self.model, Path(self.state.best_model_checkpoint, SHARDED))

    def _stepped(self: Any) -> dict[str, Any]:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return {"optimizer": optimizer, "scheduler": self.lr_scheduler}


def _storable(args: TrainingArguments, uploads: bool) -> TrainingArguments:
    """Return a copy of the arguments without secrets and, if `uploads` is set, without local paths."""
    stored = copy.copy(args)
    for name, value in vars(args).items():
        is_path = isinstance(value, str) and name.endswith(("_dir", "_path", "_checkpoint", "run_name"))
        value = public_name(value) if uploads and is_path else value
        vars(stored)[name] = None if is_secret(name) else without_secrets(value)
    return stored


@contextlib.contextmanager
def _pickled_as(stored: TrainingArguments) -> Iterator[None]:
    """Make pickle write `stored` in place of any arguments of the same class within this context."""
    copyreg.pickle(type(stored), lambda args: stored.__reduce_ex__(2))
    try:
        yield
    finally:
        del copyreg.dispatch_table[type(stored)]
