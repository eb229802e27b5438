"""TRL's supervised trainer."""

from trl import SFTTrainer

from moe_parallel.integrations.fused_head import use_token_logprobs
from moe_parallel.integrations.trainer import MoETrainerMixin


class MoESFTTrainer(MoETrainerMixin, SFTTrainer):
    """`trl.SFTTrainer`, with its arguments and a `layout`."""

    _uses_token_logprobs = True

    def _finish_setup(self) -> None:
        use_token_logprobs(self, is_its_own_reference=False)
