"""TRL's trainers on preferences: DPO and KTO."""

from trl import DPOTrainer, KTOTrainer

from moe_parallel.integrations.fused_head import use_token_logprobs
from moe_parallel.integrations.trainer import MoETrainerMixin


class _OnTokenLogprobs(MoETrainerMixin):
    _uses_token_logprobs = True

    def _finish_setup(self) -> None:
        use_token_logprobs(self)


class MoEDPOTrainer(_OnTokenLogprobs, DPOTrainer):
    """`trl.DPOTrainer` for a sharded model.

    It takes the arguments of `DPOTrainer` and those of `MoETrainerMixin`, such as `layout`. The reference model is
    sharded too, and may be passed by name.
    """


class MoEKTOTrainer(_OnTokenLogprobs, KTOTrainer):
    """`trl.KTOTrainer` for a sharded model.

    It takes the arguments of `KTOTrainer` and those of `MoETrainerMixin`, such as `layout`. The reference model is
    sharded too, and may be passed by name.
    """
