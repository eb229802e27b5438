"""What the benchmark can be asked for."""

from dataclasses import dataclass
from typing import Literal

from moe_parallel.flags import flag
from moe_parallel.train.options import DEFAULT_MODEL

CONTENDERS = ("moe_parallel", "peer, gradient checkpointing", "peer, no checkpointing")


@dataclass(frozen=True)
class Settings:
    """Compare the speed and memory of moe_parallel with those of its peer."""

    model_name_or_path: str = flag(DEFAULT_MODEL, "A model on the hub, or its folder.", group="benchmark")
    layers: int = flag(6, "Keep the model's first layers.", least=1)
    dtype: Literal["auto", "bfloat16", "float32"] = flag(
        "auto", "Of every contender. auto is bfloat16 where the device has instructions for it, and else float32."
    )
    lora: bool = flag(False, "Train adapters of rank 16 on the attention and the experts, beside PEFT under FSDP2.")
    data_path: str | None = flag(None, "Any file that training reads. By default the bundled sample.")
    response_template: str = flag("### Response", "As in training. Here every token is a target.")
    ranks: int = flag(2, "Processes, which is also the expert degree.", least=1)
    tokens: int = flag(1024, "In each rank's row.", least=2)
    warmup_steps: int = flag(2, "Steps that are not timed.", least=0)
    steps: int = flag(4, "Timed steps in each round.", least=1)
    rounds: int = flag(2, "How often each contender runs.", least=1)
