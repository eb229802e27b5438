"""How a model transforms its logits after the head. This is inferred from the model, not listed by family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_parallel.errors import UsageError

# The first is in every soft cap's linear range, and the second saturates it.
_POINTS = (2.0**-20, 2.0**40, -9.0, -1.0, 0.0, 0.5, 3.0, 40.0)


@dataclass(frozen=True)
class LogitTransform:
    """`cap * tanh(scale * logits / cap)`, or `scale * logits` with no cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * self.scale if self.cap is None else self.cap * torch.tanh(logits * (self.scale / self.cap))

    def at_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, None if self.cap is None else self.cap / temperature)


def probe_logits(vocab_size: int, device: torch.device) -> Tensor:
    """Return the probe logits that the model is given in place of its head's output."""
    return torch.tensor(_POINTS, dtype=torch.float64, device=device)[None, :, None].repeat(1, 1, vocab_size)


def fit_transform(returned: Tensor, vocab_size: int) -> LogitTransform:
    """Infer the scale and soft cap from what the model returned for the probe, and refuse any other transform."""
    probe = probe_logits(vocab_size, returned.device)
    if returned.shape == probe.shape:
        small, huge = returned[0, :2, 0].tolist()
        scale = small / _POINTS[0]
        transform = LogitTransform(scale, huge if huge < 0.5 * scale * _POINTS[1] else None)
        if torch.allclose(returned.double(), transform(probe), rtol=1e-5, atol=0):
            return transform
    raise UsageError(
        "This model changes its logits by more than a scale and a soft cap, so the chunked loss would be wrong. "
        "Train it in your own loop, with the loss that the model returns for `labels`."
    )
