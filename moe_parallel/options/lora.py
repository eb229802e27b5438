"""The options of LoRA: what is adapted, at which rank, and any existing adapter to continue training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from moe_parallel.options.flags import Group, Trait, flag


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Group):
    TITLE = "LoRA"

    use_lora: Literal["none", "attn-only", "mlp-only", "all"] | bool | None = flag(
        None,
        "Train LoRA adapters instead of all weights. all (or True) adapts attention and the MLPs, attn-only adapts "
        "attention, and mlp-only adapts the routed experts, shared experts and dense MLPs. The default is none, "
        "which is full fine-tuning. The demonstration run, with neither data nor a model given, uses all.",
        Trait.RESULT,
    )
    lora_target_modules: tuple[str, ...] | None = flag(
        None,
        "The modules to adapt, like PEFT's target_modules: names separated by spaces or commas, one regular "
        "expression, or all-linear. It replaces the targets that --use_lora would choose.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    lora_target_parameters: tuple[str, ...] | None = flag(
        None,
        "The weights to adapt, like PEFT's target_parameters, such as experts.gate_up_proj. It replaces the targets "
        "that --use_lora would choose.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    lora_modules_to_save: tuple[str, ...] | None = flag(
        None,
        "Modules to train in full and save with the adapter, like PEFT's modules_to_save.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    lora_trainable_tokens: tuple[str, ...] | None = flag(
        None,
        "Tokens or token ids whose rows in the embedding and the LM head are trained along with the adapters. The "
        "default is the added tokens that occur in the training targets and that the base model never learned. none "
        "turns this off.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    lora_r: int = flag(
        16,
        "The LoRA rank. An expert's fused gate and up projection counts as one layer, with one adapter.",
        Trait.NEEDS_LORA,
        least=1,
    )
    lora_alpha: float = flag(
        16, "The LoRA alpha. An adapter's output is scaled by alpha / rank.", Trait.NEEDS_LORA, above=0
    )
    lora_dropout: float | None = flag(
        None,
        "The dropout probability on the adapters' input. The default is 0, or the value saved with "
        "--adapter_name_or_path.",
        Trait.FOLLOWED,
        Trait.NEEDS_LORA,
        least=0,
        below=1,
    )
    use_rslora: bool = flag(
        False, "Use rank-stabilized LoRA, which scales an adapter's output by alpha / sqrt(rank).", Trait.NEEDS_LORA
    )
    lora_dtype: Literal["float32", "bfloat16"] = flag(
        "float32",
        "The dtype of the adapters and their optimizer state. With bfloat16, updates use stochastic rounding.",
        Trait.FOLLOWED,
        Trait.NEEDS_LORA,
    )
    adapter_name_or_path: str | None = flag(
        None,
        "An existing adapter to load, for example to continue training it. It may be in any --adapter_format. The "
        "targets and ranks come from its config.",
        Trait.PATH,
        Trait.RESULT,
    )
    allow_other_base: bool = flag(False, "Apply the adapter even if it was trained on different base weights.")

    is_demonstration: bool = False  # the run names neither data nor a model

    def __post_init__(self) -> None:
        if isinstance(self.use_lora, bool):
            self._set("use_lora", "all" if self.use_lora else "none")
        if self.lora_dropout == 0 and not self.adapter_name_or_path:
            self._set("lora_dropout", None)

    @property
    def scope(self) -> str:
        """The value of use_lora, with its default filled in."""
        return str(self.use_lora or ("all" if self.is_demonstration else "none"))

    @property
    def trains_adapters(self) -> bool:
        return self.scope != "none" or self.adapter_name_or_path is not None

    @property
    def names_targets(self) -> bool:
        return bool(self.lora_target_modules or self.lora_target_parameters)

    @property
    def adapts_experts(self) -> bool:
        return bool(self.lora_target_parameters) or (self.scope in ("all", "mlp-only") and not self.lora_target_modules)

    def problems(self) -> Iterator[str]:
        if self.adapter_name_or_path and self.use_lora == "none":
            yield (
                "--adapter_name_or_path conflicts with --use_lora none. To train all weights, first merge the "
                "adapter with moe-parallel export."
            )
        if self.names_targets and self.use_lora in ("attn-only", "mlp-only"):
            name = "lora_target_modules" if self.lora_target_modules else "lora_target_parameters"
            yield f"--{name} and --use_lora {self.use_lora} both say what to adapt. Write --use_lora True instead."
