"""The options of the methods after SFT: DPO, KTO, GRPO and distillation. Those that are not set have TRL's defaults."""

import dataclasses
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from moe_parallel.errors import UsageError
from moe_parallel.options.flags import Group, Trait, flag

_GENERATION = "max_completion_length temperature top_p top_k log_completions use_vllm vllm_mode vllm_server_base_url"
_REWARDS = "reward_funcs reward_model_name_or_path reward_weights"
FLAGS_OF = {
    "sft": "",
    "dpo": "beta loss_type label_smoothing trl_options",
    "kto": "beta loss_type desirable_weight undesirable_weight trl_options",
    "grpo": f"{_REWARDS} num_generations num_iterations beta loss_type replay_routing {_GENERATION} trl_options",
    "distill": f"teacher_model_name_or_path quantize_teacher offload_teacher beta {_GENERATION} trl_options",
}
# KTO estimates its KL term within a batch, and a GRPO batch has to hold whole groups of completions.
BATCH_SIZES = {"kto": 4, "grpo": 8}
TRL_NAMES = {"dpo": "DPO", "kto": "KTO", "grpo": "GRPO", "distill": "Distillation"}
_COMPLETION_LENGTH = 512  # TRL's default


@dataclass(frozen=True, kw_only=True)
class MethodOptions(Group):
    TITLE = "method"

    method: Literal["sft", "dpo", "kto", "grpo", "distill"] = flag(
        "sft", "The kind of training. With any but sft, the flags of that command are taken too."
    )
    beta: float | None = flag(
        None,
        "In DPO and KTO, how close the model stays to its reference, by default 0.1. In GRPO, the weight of the KL "
        "term, by default 0. In distillation, 0 is the forward KL and the default of 1 is the reverse KL.",
        least=0,
    )
    loss_type: tuple[str, ...] | None = flag(
        None, "TRL's name of the loss. By default sigmoid for DPO, kto for KTO and dapo for GRPO."
    )
    label_smoothing: float | None = flag(None, "The share of the pairs that are assumed to be wrong.", least=0, most=1)
    desirable_weight: float | None = flag(None, "Weight of the answers that are labelled true. By default 1.", least=0)
    undesirable_weight: float | None = flag(None, "Weight of those that are labelled false. By default 1.", least=0)

    reward_funcs: tuple[str, ...] | None = flag(
        None,
        "The rewards, each as file.py:function, as a module's dotted path, or as the name of one of TRL's, such as "
        "accuracy_reward. A function takes completions and the data's columns, and returns a list of numbers.",
    )
    reward_model_name_or_path: str | None = flag(None, "A reward model, which each rank loads whole.", Trait.PATH)
    reward_weights: tuple[float, ...] | None = flag(None, "A weight for each reward. By default they are summed.")
    num_generations: int | None = flag(None, "How many completions a prompt gets. By default 8.", least=2)
    num_iterations: int | None = flag(None, "How many steps train on one batch of completions. By default 1.", least=1)
    replay_routing: bool = flag(False, "Train each token on the experts that were chosen when it was sampled.")

    teacher_model_name_or_path: str | None = flag(None, "The teacher: a model on the hub, or its folder.", Trait.PATH)
    quantize_teacher: Literal["auto", "none", "nf4", "fp8"] = flag("auto", "The teacher's quantize_experts.")
    offload_teacher: bool = flag(False, "Stream the teacher's experts from host memory.")

    max_completion_length: int | None = flag(None, "The most tokens in a completion. By default 512.", least=1)
    temperature: float | None = flag(None, "The sampling temperature. By default 1.", above=0)
    top_p: float | None = flag(None, "Sample among the likeliest tokens that have this probability.", above=0, most=1)
    top_k: int | None = flag(None, "Sample among this many of the likeliest tokens. By default among all.", least=0)
    log_completions: bool = flag(False, "Print some completions with each logged step.")
    use_vllm: bool = flag(False, "Generate with vLLM, which gets the new weights after each step.")
    vllm_mode: Literal["server", "colocate"] | None = flag(
        None, "Whether vLLM is a server that you have started, or by default runs on the ranks' own GPUs."
    )
    vllm_server_base_url: str | None = flag(None, "The server's address. By default port 8000 of this machine.")

    trl_options: tuple[str, ...] | None = flag(
        None,
        "Other settings of TRL's config for this method, each as KEY=VALUE. Each also works as a flag of its own, as "
        "in --epsilon_high 0.28.",
        Trait.PAIRS,
    )

    @property
    def generates(self) -> bool:
        return self.method in ("grpo", "distill")

    @property
    def has_reference(self) -> bool:
        return self.method in ("dpo", "kto") or (self.method == "grpo" and bool(self.beta))

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.method == "dpo" else 1

    @property
    def generated_tokens(self) -> int:
        return (self.max_completion_length or _COMPLETION_LENGTH) if self.generates else 0

    def problems(self) -> Iterator[str]:
        for name in self.given().keys() - {"method", *FLAGS_OF[self.method].split()}:
            yield f"--{name} is no flag of {self.method}. Leave it out."
        if self.method != "dpo" and len(self.loss_type or ()) > 1:
            yield f"{self.method} takes one --loss_type. Leave the others out."
        if not all("=" in pair for pair in self.trl_options or ()):
            yield "--trl_options takes KEY=VALUE pairs with spaces between them, as in epsilon_high=0.28."


def trl_config_class(method: str) -> Any:
    """Import TRL's config class for a method."""
    if importlib.util.find_spec("trl") is None:
        raise UsageError(f'moe-parallel {method} needs TRL. Install it with: pip install "trl>=1.21"')
    return getattr(importlib.import_module("trl"), f"{TRL_NAMES[method]}Config")


def fields_of_trl(method: str) -> dict[str, Any]:
    """Return the types of the settings that TRL's config for a method adds to those of any trainer."""
    fields = dataclasses.fields(trl_config_class(method))
    of_any = {field.name for field in dataclasses.fields(importlib.import_module("transformers").TrainingArguments)}
    return {field.name: field.type for field in fields if field.name not in of_any}
