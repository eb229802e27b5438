"""Loss scaling for fp16, and what to do about a gradient that is not finite."""

from dataclasses import dataclass
from typing import Any

from moe_parallel.errors import UsageError, logger

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
PATIENCE = 5


@dataclass
class LossScaler:
    """Adjusts the fp16 loss scale, and stops a run whose gradient stays non-finite.

    Every rank sees the same gradient norm, so all ranks take the same decisions.
    """

    scales_loss: bool
    scale: float = 1.0
    good_steps: int = 0
    bad_steps: int = 0

    def __post_init__(self) -> None:
        if self.scales_loss:
            self.scale = INITIAL_SCALE

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["scales_loss"] == self.scales_loss:
            self.scale, self.good_steps, self.bad_steps = saved["scale"], saved["good_steps"], saved["bad_steps"]

    def record(self, step: int, finite: bool) -> None:
        if finite:
            self.good_steps, self.bad_steps = self.good_steps + 1, 0
            if self.scales_loss and self.good_steps % GROWTH_INTERVAL == 0:
                self.scale *= 2
            return
        self.good_steps = 0
        if self.scale > 1:
            self.scale /= 2
            logger.info(f"Step {step} is skipped: its gradient overflowed. The loss scale is now {self.scale:g}.")
            return
        self.bad_steps += 1
        logger.info(f"Step {step} is skipped: its gradient is not finite.")
        if self.bad_steps >= PATIENCE:
            raise UsageError(
                f"The gradient has not been finite for {PATIENCE} steps in a row, so the run stops. "
                "Lower --learning_rate, use --load_model_dtype bfloat16 or float32, or check the model's weights."
            )
