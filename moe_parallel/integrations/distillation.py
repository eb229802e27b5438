"""TRL's on-policy distillation, from a teacher that is sharded like the student."""

from typing import Any

from trl import DistillationTrainer

from moe_parallel.errors import UsageError
from moe_parallel.integrations.models import build_named, shard_frozen
from moe_parallel.integrations.settings import hiding_settings
from moe_parallel.integrations.trainer import MoETrainerMixin


class MoEDistillationTrainer(MoETrainerMixin, DistillationTrainer):
    """`trl.DistillationTrainer` for a sharded student and a sharded teacher.

    It takes the arguments of `DistillationTrainer` and those of `MoETrainerMixin`, such as `layout`. If you pass the
    teacher by name, no rank ever holds the whole teacher.

    Args:
        quantize_teacher: How the teacher's experts are stored. It takes the same values as `quantize_experts`.
        offload_teacher: Keep the teacher's experts in host memory, and stream them to the GPU as they are needed.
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
            raise UsageError(
                "With several teachers, one rank may skip a teacher whose shards the other ranks need. Pass a single "
                "teacher_model."
            )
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
