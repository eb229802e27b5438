"""TRL's supervised trainer."""

from trl import SFTTrainer

from moe_parallel.integrations.fused_head import use_token_logprobs
from moe_parallel.integrations.trainer import MoETrainerMixin


class MoESFTTrainer(MoETrainerMixin, SFTTrainer):
    """`trl.SFTTrainer` for a sharded model.

    It takes the arguments of `SFTTrainer` and those of `MoETrainerMixin`, such as `layout`.
    """

    _uses_token_logprobs = True

    def _finish_setup(self) -> None:
        use_token_logprobs(self, is_its_own_reference=False)
