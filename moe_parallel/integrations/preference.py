"""TRL's trainers on preferences: DPO and KTO."""

from trl import DPOTrainer, KTOTrainer

from moe_parallel.integrations.fused_head import use_token_logprobs
from moe_parallel.integrations.trainer import MoETrainerMixin


class _OnTokenLogprobs(MoETrainerMixin):
    _uses_token_logprobs = True

    def _finish_setup(self) -> None:
        use_token_logprobs(self)


class MoEDPOTrainer(_OnTokenLogprobs, DPOTrainer):
    """`trl.DPOTrainer`, with its arguments and a `layout`. The reference is sharded too, and may be given by name."""


class MoEKTOTrainer(_OnTokenLogprobs, KTOTrainer):
    """`trl.KTOTrainer`, with its arguments and a `layout`. The reference is sharded too, and may be given by name."""
