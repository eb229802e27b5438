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
        1, "Micro-batch size in sequences, for each rank, or for each TP and CP group.", least=1
    )
    per_device_eval_batch_size: int | None = flag(
        None, "Micro-batch size in evaluation. By default that of the training.", least=1
    )
    gradient_accumulation_steps: int = flag(1, "Number of micro-batches in an optimizer step.", least=1)
    merge_micro_batches: bool = flag(
        True,
        "Run a step's examples as fewer, longer packed sequences, of at most per_device_train_batch_size times "
        "max_seq_length tokens. The gradient is the same.",
    )
    num_epochs: float = flag(1, "Number of passes over the data.", Trait.RESULT, above=0, below=2**31)
    max_steps: int | None = flag(
        None, "Take this many steps, however many epochs that is.", Trait.RESULT, least=1, below=NEVER
    )


@dataclass(frozen=True, kw_only=True)
class OptimOptions(Group):
    TITLE = "optimizer"

    optim: Literal["adamw", "adamw_8bit"] = flag(
        "adamw",
        "adamw_8bit keeps the moments in 8 bits, by bitsandbytes. An embedding's stay as they are.",
        Trait.RESULT,
    )
    learning_rate: float | None = flag(
        None, "The peak learning rate of AdamW. By default 1e-5, or 1e-4 with LoRA.", Trait.FOLLOWED, least=0
    )
    learning_rates: dict[str, float] | None = flag(
        None,
        "Learning rates for some parameters, as in experts=2e-5,norm=0. A parameter gets the first whose pattern, a "
        "regular expression or a glob, is found in its name.",
        Trait.FOLLOWED,
        least=0,
    )
    lr_scheduler_type: Schedule = flag("linear", "Learning-rate schedule, by transformers' name.", Trait.FOLLOWED)
    lr_scheduler_kwargs: dict[str, float] | None = flag(
        None, "The schedule's own settings, by transformers' names, as in min_lr_rate=0.1.", Trait.FOLLOWED, least=0
    )
    num_warmup_steps: int | float | Literal["auto"] = flag(
        0,
        "Number of steps in which the learning rate rises from 0. Below 1, a share of all steps. auto is 3% of them, "
        "rounded down, and at most 100.",
        Trait.FOLLOWED,
        least=0,
    )
    warmup_ratio: float = flag(0, "The warm-up as a share of all steps, rounded up.", Trait.FOLLOWED, least=0, most=1)
    max_grad_norm: float = flag(1.0, "Clip the global gradient norm to this. 0 does not clip.", Trait.FOLLOWED, least=0)
    weight_decay: float = flag(0.01, "AdamW's weight decay. Norms and biases get none.", Trait.FOLLOWED, least=0)
    betas: tuple[float, float] = flag((0.9, 0.999), "AdamW's betas.", Trait.FOLLOWED, least=0, below=1)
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
                "--lr_scheduler_type cosine_with_min_lr needs its floor. Give --lr_scheduler_kwargs either "
                "min_lr=RATE, or min_lr_rate=SHARE of the peak."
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
        "Do not train the parameters in whose name one of these patterns is found, each a regular expression or a "
        "glob. They get no gradient and no optimizer state.",
        Trait.FOLLOWED,
    )
    train_only: tuple[str, ...] | None = flag(
        None,
        "Train only the parameters that match one of these patterns, except any that freeze names.",
        Trait.FOLLOWED,
    )


@dataclass(frozen=True, kw_only=True)
class RouterOptions(Group):
    TITLE = "routers"

    router_aux_loss_coef: float = flag(
        0, "Weight of the routers' auxiliary load-balancing loss.", Trait.FOLLOWED, least=0
    )
    router_z_loss_coef: float = flag(
        0, "Weight of the router z-loss, which keeps the routers' logits small.", Trait.FOLLOWED, least=0
    )
    router_bias_update_rate: float = flag(
        0,
        "Aux-loss-free balancing: how far a step moves each expert's bias. DeepSeek-V3 used 0.001.",
        Trait.FOLLOWED,
        least=0,
    )
    freeze_router: bool = flag(False, "Do not train the routers.", Trait.FOLLOWED)
