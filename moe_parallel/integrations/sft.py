"""TRL's supervised trainer."""

import trl.trainer.utils
from trl import SFTTrainer

from moe_parallel.integrations.fused_head import use_token_logprobs
from moe_parallel.integrations.trainer import MoETrainerMixin


class MoESFTTrainer(MoETrainerMixin, SFTTrainer):
    """`trl.SFTTrainer`, with its arguments and a `layout`."""

    # An older TRL has no place for them, and computes its own loss.
    _uses_token_logprobs = hasattr(trl.trainer.utils, "FusedCausalLMOutput")

    def _finish_setup(self) -> None:
        if self._uses_token_logprobs:
            use_token_logprobs(self, is_its_own_reference=False)
