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
        "The model: its name on the Hugging Face Hub, or a local folder. With an adapter or a checkpoint, the "
        "default is the base model that it names. Otherwise the training commands, data, verify and plan default to "
        f"{DEFAULT_MODEL}.",
        Trait.PATH,
    )
    model_revision: str | None = flag(
        None,
        "The branch, tag or commit of a model on the Hub. The default is the commit that the checkpoint or the "
        "adapter was trained on, or else main.",
    )
    load_model_dtype: Literal["bfloat16", "float16", "float32"] = flag(
        "bfloat16",
        "The dtype of the weights and the optimizer state. With bfloat16, updates use stochastic rounding. With "
        "float16, the loss is scaled and the trainable weights are kept in float32.",
    )
    attn_implementation: str | None = flag(
        None,
        "The attention implementation, as transformers names it. The default is sdpa, unless the model needs another.",
    )
    rope_scaling: Literal["yarn", "linear"] | None = flag(
        None,
        "Extend the model's context to --max_seq_length by scaling its RoPE with this method: yarn or linear. The "
        "scaling is saved with the exported model or adapter.",
    )
    config_overrides: tuple[str, ...] | None = flag(
        None,
        "Override settings of the model's config.json, each as KEY=VALUE, such as rope_parameters.rope_theta=5e6. "
        "The overrides are saved with the exported model or adapter.",
        Trait.PAIRS,
    )
    trust_remote_code: bool = flag(
        False, "Allow the custom Python code in the repository of the model or its tokenizer to run."
    )
    truncate_model_for_debug: bool | int = flag(
        False,
        "Keep only the model's first layers, for a quick test. Give the number of layers, or True for 2.",
        least=0,
    )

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
        """Return a `ModelSpec` with these settings. `resolve` later adds the source and what depends on it."""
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
