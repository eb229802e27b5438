"""The options of the optimization: the batches, AdamW and its schedule, and the routers' losses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from moe_parallel.errors import either
from moe_parallel.options.flags import NEVER, Group, Trait, flag

Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
]
_SCHEDULE_SETTINGS = {
    "cosine": ("num_cycles",),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate", "num_cycles"),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "inverse_sqrt": ("timescale",),
}


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Group):
    TITLE = "batches"

    per_device_train_batch_size: int = flag(
        1,
        "The micro-batch size in sequences, for each rank. A tensor- or context-parallel group counts as one rank. "
        "kto defaults to 4, and grpo to 8.",
        least=1,
    )
    per_device_eval_batch_size: int | None = flag(
        None,
        "The micro-batch size for evaluation. The default is --per_device_train_batch_size. In eval and generate, it "
        "is also the number of prompts that a rank answers at once, which by default depends on the free memory.",
        least=1,
    )
    gradient_accumulation_steps: int = flag(1, "The number of micro-batches in one optimizer step.", least=1)
    merge_micro_batches: bool = flag(
        True,
        "Merge a step's micro-batches into fewer, longer packed sequences, each of at most "
        "--per_device_train_batch_size times --max_seq_length tokens. The gradient is the same.",
    )
    num_epochs: float = flag(1, "The number of passes over the data.", Trait.RESULT, above=0, below=2**31)
    max_steps: int | None = flag(
        None, "Train for this many optimizer steps. It overrides --num_epochs.", Trait.RESULT, least=1, below=NEVER
    )


@dataclass(frozen=True, kw_only=True)
class OptimOptions(Group):
    TITLE = "optimizer"

    optim: Literal["adamw", "adamw_8bit"] = flag(
        "adamw",
        "The optimizer. adamw_8bit uses bitsandbytes to store AdamW's moments in 8 bits, except those of embeddings.",
        Trait.RESULT,
    )
    learning_rate: float | None = flag(
        None,
        "The peak learning rate. The default is 1e-5, or 1e-4 with LoRA. In dpo, kto, grpo and distill it is 1e-6, "
        "or 1e-5 with LoRA.",
        Trait.FOLLOWED,
        least=0,
    )
    learning_rates: dict[str, float] | None = flag(
        None,
        "Separate learning rates for some parameters, as PATTERN=RATE pairs, such as experts=2e-5,norm=0. A pattern "
        "is a regular expression or a glob. A parameter gets the rate of the first pattern that is found in its name.",
        Trait.FOLLOWED,
        least=0,
    )
    lr_scheduler_type: Schedule = flag(
        "linear", "The learning-rate schedule, as transformers names it.", Trait.FOLLOWED
    )
    lr_scheduler_kwargs: dict[str, float] | None = flag(
        None,
        "Extra settings of the schedule, as transformers names them, such as min_lr_rate=0.1.",
        Trait.FOLLOWED,
        least=0,
    )
    num_warmup_steps: int | float | Literal["auto"] = flag(
        0,
        "The number of warm-up steps, over which the learning rate rises from 0. A value below 1 is a fraction of "
        "all steps. auto is 3% of all steps, rounded down, and at most 100.",
        Trait.FOLLOWED,
        least=0,
    )
    warmup_ratio: float = flag(
        0, "The warm-up as a fraction of all steps, rounded up to whole steps.", Trait.FOLLOWED, least=0, most=1
    )
    max_grad_norm: float = flag(
        1.0, "Clip the global gradient norm to this value. 0 turns clipping off.", Trait.FOLLOWED, least=0
    )
    weight_decay: float = flag(
        0.01, "AdamW's weight decay. It is not applied to norms and biases.", Trait.FOLLOWED, least=0
    )
    betas: tuple[float, float] = flag(
        (0.9, 0.999), "AdamW's beta1 and beta2, separated by a comma.", Trait.FOLLOWED, least=0, below=1
    )
    adam_epsilon: float = flag(1e-8, "AdamW's epsilon.", Trait.FOLLOWED, above=0)

    trains_adapters: bool = False  # from the run's LoRA options

    def __post_init__(self) -> None:
        self._set_whole_numbers("num_warmup_steps")

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate if self.learning_rate is not None else 1e-4 if self.trains_adapters else 1e-5

    def problems(self) -> Iterator[str]:
        yield from self._fractional_counts("num_warmup_steps")
        if self.num_warmup_steps and self.warmup_ratio:
            yield "--warmup_ratio conflicts with --num_warmup_steps. Give one of them."
        kind, settings = self.lr_scheduler_type, self.lr_scheduler_kwargs or {}
        if kind == "constant" and (self.num_warmup_steps or self.warmup_ratio):
            yield "--lr_scheduler_type constant has no warm-up. Use constant_with_warmup."
        known = _SCHEDULE_SETTINGS.get(kind, ())
        if unknown := sorted(settings.keys() - known):
            fix = f"Use {either(known)}" if known else "Leave it out"
            yield f"--lr_scheduler_kwargs has {unknown[0]}, which --lr_scheduler_type {kind} does not take. {fix}."
        elif kind == "cosine_with_min_lr" and len(settings.keys() & {"min_lr", "min_lr_rate"}) != 1:
            yield (
                "--lr_scheduler_type cosine_with_min_lr needs its floor, the final learning rate. Give "
                "--lr_scheduler_kwargs either min_lr=RATE, or min_lr_rate=FRACTION of the peak rate."
            )
        if kind == "polynomial" and self.peak_learning_rate <= (end := settings.get("lr_end", 1e-7)):
            yield f"--lr_scheduler_type polynomial decays to {end:g}. Give a --learning_rate above that."
        if "min_lr" in settings and self.peak_learning_rate <= settings["min_lr"]:
            yield f"--lr_scheduler_kwargs has min_lr={settings['min_lr']:g}. Give a --learning_rate above that."
        if settings.get("timescale") == 0:
            yield "--lr_scheduler_kwargs has timescale=0. Give a number of steps above 0."


@dataclass(frozen=True, kw_only=True)
class FreezeOptions(Group):
    TITLE = "frozen weights"

    freeze: tuple[str, ...] | None = flag(
        None,
        "Freeze the parameters whose names contain a match for one of these patterns, each a regular expression or a "
        "glob. Frozen parameters get no gradient and no optimizer state. It cannot be combined with LoRA.",
        Trait.FOLLOWED,
    )
    train_only: tuple[str, ...] | None = flag(
        None,
        "Train only the parameters that match one of these patterns, and freeze the rest. The patterns work as in "
        "--freeze, which wins if both match. It cannot be combined with LoRA.",
        Trait.FOLLOWED,
    )


@dataclass(frozen=True, kw_only=True)
class RouterOptions(Group):
    TITLE = "routers"

    router_aux_loss_coef: float = flag(
        0, "The weight of the routers' auxiliary load-balancing loss.", Trait.FOLLOWED, least=0
    )
    router_z_loss_coef: float = flag(
        0, "The weight of the router z-loss, which keeps the routers' logits small.", Trait.FOLLOWED, least=0
    )
    router_bias_update_rate: float = flag(
        0,
        "The rate of auxiliary-loss-free load balancing: how much each step changes an expert's routing bias. "
        "DeepSeek-V3 used 0.001.",
        Trait.FOLLOWED,
        least=0,
    )
    freeze_router: bool = flag(False, "Do not train the routers.", Trait.FOLLOWED)
