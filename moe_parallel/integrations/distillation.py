"""TRL's on-policy distillation, from a teacher that is sharded like the student."""

from typing import Any

from trl import DistillationTrainer

from moe_parallel.errors import UsageError
from moe_parallel.integrations.models import build_named, shard_frozen
from moe_parallel.integrations.settings import hiding_settings
from moe_parallel.integrations.trainer import MoETrainerMixin


class MoEDistillationTrainer(MoETrainerMixin, DistillationTrainer):
    """`trl.DistillationTrainer`, with its arguments and a `layout`.

    A teacher that is given by name is never loaded whole on any rank.

    Args:
        quantize_teacher: `quantize_experts` for the teacher.
        offload_teacher: stream the teacher's experts from host memory.
    """

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: Any = None,
        *others: Any,
        quantize_teacher: str = "auto",
        offload_teacher: bool = False,
        **kwargs: Any,
    ) -> None:
        if args is None or teacher_model is None:
            raise UsageError("This trainer needs its args, and a teacher_model or its name.")
        if isinstance(teacher_model, dict):
            raise UsageError("With several teachers, a rank may skip one whose shards the others need. Give one.")
        self._teacher = teacher_model
        if is_named := isinstance(teacher_model, str):
            revision = args.teacher_model_revision
            self._teacher = build_named(
                teacher_model, args, True, settings="teacher_model_init_kwargs", revision=revision
            )
        self._of_teacher = quantize_teacher, offload_teacher
        # TRL refuses them beside a teacher that it has not loaded.
        with hiding_settings(self, args, {"teacher_model_init_kwargs": None} if is_named else {}):
            super().__init__(model, self._teacher, args, *others, **kwargs)

    def _shard_frozen_models(self) -> None:
        shard_frozen(self._teacher, self.model, self.args, *self._of_teacher)
