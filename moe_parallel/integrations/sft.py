"""TRL's supervised trainer, which is an optional dependency."""

from moe_parallel.integrations.trainer import MoETrainerMixin

try:
    from trl import SFTTrainer
except ModuleNotFoundError as error:
    raise ImportError("MoESFTTrainer needs TRL. Run pip install trl.") from error


class MoESFTTrainer(MoETrainerMixin, SFTTrainer):
    """`trl.SFTTrainer`, with its arguments and a `layout`."""
