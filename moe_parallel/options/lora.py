"""The options of LoRA: what is adapted, at which rank, and any adapter to go on from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from moe_parallel.options.flags import Group, Trait, flag


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Group):
    TITLE = "LoRA"

    use_lora: Literal["none", "attn-only", "mlp-only", "all"] | bool | None = flag(
        None,
        "Train adapters only: none, attn-only, mlp-only (routed and shared experts and dense MLPs) or all, which "
        "True means too. By default none, or all in a demonstration that names neither data nor a model.",
        Trait.RESULT,
    )
    lora_target_modules: tuple[str, ...] | None = flag(
        None,
        "What to adapt, as in PEFT, in place of use_lora's choice: names with spaces or commas between them, one "
        "regular expression, or all-linear.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    lora_target_parameters: tuple[str, ...] | None = flag(
        None,
        "Weights to adapt, as in PEFT, such as experts.gate_up_proj. Also in place of use_lora's choice.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    lora_modules_to_save: tuple[str, ...] | None = flag(
        None, "Modules to train whole beside the adapters, as in PEFT.", Trait.RESULT, Trait.NEEDS_LORA
    )
    lora_trainable_tokens: tuple[str, ...] | None = flag(
        None,
        "Tokens or token ids whose rows of the embedding and the head train beside the adapters, or none. By default "
        "the added tokens among the targets that the base model never trained.",
        Trait.RESULT,
        Trait.NEEDS_LORA,
    )
    lora_r: int = flag(
        16, "LoRA rank. An expert's fused gate and up projection is one layer.", Trait.NEEDS_LORA, least=1
    )
    lora_alpha: float = flag(
        16, "LoRA alpha. An adapter's output is scaled by this over the rank.", Trait.NEEDS_LORA, above=0
    )
    lora_dropout: float | None = flag(
        None,
        "Dropout on the adapters' input. By default 0, or that of adapter_name_or_path.",
        Trait.FOLLOWED,
        Trait.NEEDS_LORA,
        least=0,
        below=1,
    )
    use_rslora: bool = flag(
        False, "Rank-stabilized LoRA: scale by alpha over the square root of the rank.", Trait.NEEDS_LORA
    )
    lora_dtype: Literal["float32", "bfloat16"] = flag(
        "float32",
        "Dtype of the adapters and their optimizer state. bfloat16 uses stochastic rounding.",
        Trait.FOLLOWED,
        Trait.NEEDS_LORA,
    )
    adapter_name_or_path: str | None = flag(
        None,
        "An adapter to go on training, in any adapter_format. Its config sets targets and ranks.",
        Trait.PATH,
        Trait.RESULT,
    )
    allow_other_base: bool = flag(
        False, "Apply the adapter although it was trained on other weights than the base model's."
    )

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
            yield "--adapter_name_or_path conflicts with --use_lora none. Merge it with moe-parallel export."
        if self.names_targets and self.use_lora in ("attn-only", "mlp-only"):
            name = "lora_target_modules" if self.lora_target_modules else "lora_target_parameters"
            yield f"--{name} and --use_lora {self.use_lora} both say what to adapt. Write --use_lora True beside it."
