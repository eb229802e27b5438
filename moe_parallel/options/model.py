"""The options that say which model is loaded, and how."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from moe_parallel.options.flags import Group, Trait, flag
from moe_parallel.options.values import json_value

if TYPE_CHECKING:
    from moe_parallel.pretrained.spec import ModelSpec

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Group):
    TITLE = "model"

    model_name_or_path: str | None = flag(
        None,
        "A model on the hub, or its folder. By default the base of the adapter or the checkpoint. With neither, "
        f"train, data, verify and plan take {DEFAULT_MODEL}.",
        Trait.PATH,
    )
    model_revision: str | None = flag(
        None,
        "A branch, tag or commit of a model on the hub. By default the commit that the checkpoint or the adapter was "
        "trained on, or else main.",
    )
    load_model_dtype: Literal["bfloat16", "float16", "float32"] = flag(
        "bfloat16",
        "Dtype of the weights and the optimizer state. bfloat16 uses stochastic rounding. float16 uses loss scaling, "
        "and keeps the trained weights in float32.",
    )
    attn_implementation: str | None = flag(
        None, "Attention implementation, by transformers' name. By default sdpa, or what the model needs."
    )
    rope_scaling: Literal["yarn", "linear"] | None = flag(
        None, "Scale the model's RoPE so that its context is max_seq_length. Exports and adapters record the scaling."
    )
    config_overrides: tuple[str, ...] | None = flag(
        None,
        "Change settings of the model's config.json, each as KEY=VALUE, such as rope_parameters.rope_theta=5e6. "
        "Exports and adapters record the changes.",
        Trait.PAIRS,
    )
    trust_remote_code: bool = flag(False, "Run the code that the model or its tokenizer brings.")
    truncate_model_for_debug: bool | int = flag(False, "Keep only the first layers: 2 with True, or N.", least=0)

    scaled_length: int | None = None  # the run's max_seq_length

    def problems(self) -> Iterator[str]:
        if self.rope_scaling and not self.scaled_length:
            yield "--rope_scaling needs the length to scale the context to. Add --max_seq_length."
        if not all(re.match(r"[\w.]+=.", pair) for pair in self.config_overrides or ()):
            yield "--config_overrides takes KEY=VALUE pairs with spaces between them, as in num_experts_per_tok=4."

    @property
    def num_layers(self) -> int | None:
        return 2 if self.truncate_model_for_debug is True else self.truncate_model_for_debug or None

    def as_spec(self) -> "ModelSpec":
        """Return the spec with these settings. `resolve` adds its source, and all that depends on that."""
        import torch  # which --help does without

        from moe_parallel.pretrained.overrides import RopeScaling
        from moe_parallel.pretrained.spec import ModelSpec

        pairs = (pair.split("=", 1) for pair in self.config_overrides or ())
        return ModelSpec(
            config_overrides={key: json_value(text) for key, text in pairs},
            rope_scaling=RopeScaling(self.rope_scaling, self.scaled_length or 0) if self.rope_scaling else None,
            dtype=getattr(torch, self.load_model_dtype),
            has_default_dtype=self.load_model_dtype == ModelOptions.load_model_dtype,
            attn_implementation=self.attn_implementation,
            num_layers=self.num_layers,
            trusts_code=self.trust_remote_code,
        )
