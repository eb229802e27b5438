"""The options of DPO, KTO, GRPO and distillation. An option that is not set has TRL's default."""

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
        "sft",
        "The training method. With any method other than sft, the flags of the command of that name are accepted too.",
    )
    beta: float | None = flag(
        None,
        "In DPO and KTO, how strongly the model is held to its reference model (default 0.1). In GRPO, the weight of "
        "the KL penalty (default 0). In distillation, 0 gives the forward KL and 1 the reverse KL (default 1).",
        least=0,
    )
    loss_type: tuple[str, ...] | None = flag(
        None,
        "The loss, as TRL names it. The default is sigmoid for DPO, kto for KTO and dapo for GRPO. Only DPO takes "
        "several.",
    )
    label_smoothing: float | None = flag(
        None, "The fraction of preference pairs that are assumed to be labelled wrongly.", least=0, most=1
    )
    desirable_weight: float | None = flag(
        None, "The loss weight of the answers labelled true (good). The default is 1.", least=0
    )
    undesirable_weight: float | None = flag(
        None, "The loss weight of the answers labelled false (bad). The default is 1.", least=0
    )

    reward_funcs: tuple[str, ...] | None = flag(
        None,
        "The reward functions, each as file.py:function, as a dotted import path, or as the name of one of TRL's, "
        "such as accuracy_reward. A function receives the completions and the data's columns, and returns a list of "
        "numbers.",
    )
    reward_model_name_or_path: str | None = flag(
        None, "A reward model. It is not sharded: each rank loads a full copy.", Trait.PATH
    )
    reward_weights: tuple[float, ...] | None = flag(
        None, "One weight for each reward. By default the rewards are summed with equal weights."
    )
    num_generations: int | None = flag(
        None, "The number of completions to sample for each prompt. The default is 8.", least=2
    )
    num_iterations: int | None = flag(
        None, "The number of training steps on each batch of completions. The default is 1.", least=1
    )
    replay_routing: bool = flag(
        False, "Use router replay: in training, send each token to the experts that were chosen when it was sampled."
    )

    teacher_model_name_or_path: str | None = flag(
        None, "The teacher model: its name on the Hugging Face Hub, or a local folder.", Trait.PATH
    )
    quantize_teacher: Literal["auto", "none", "nf4", "fp8"] = flag(
        "auto", "The format in which the teacher's experts are held, as in --quantize_experts."
    )
    offload_teacher: bool = flag(
        False, "Keep the teacher's experts in CPU memory, and copy them to the GPU as they are needed."
    )

    max_completion_length: int | None = flag(
        None, "The maximum length of a completion in tokens. The default is 512.", least=1
    )
    temperature: float | None = flag(None, "The sampling temperature. The default is 1.", above=0)
    top_p: float | None = flag(
        None,
        "Nucleus sampling: sample only from the most likely tokens whose probabilities add up to this value.",
        above=0,
        most=1,
    )
    top_k: int | None = flag(
        None, "Sample only from this many of the most likely tokens. By default there is no limit.", least=0
    )
    log_completions: bool = flag(False, "Print some completions with each logged step.")
    use_vllm: bool = flag(
        False, "Generate the completions with vLLM, which receives the updated weights after each step."
    )
    vllm_mode: Literal["server", "colocate"] | None = flag(
        None,
        "Where vLLM runs. server uses a vLLM server that you have started. colocate, the default, runs vLLM on the "
        "training GPUs.",
    )
    vllm_server_base_url: str | None = flag(
        None, "The URL of the vLLM server. The default is port 8000 on this machine."
    )

    trl_options: tuple[str, ...] | None = flag(
        None,
        "Any other settings of TRL's config class for this method, each as KEY=VALUE. You can also give each one as "
        "a flag of its own, such as --epsilon_high 0.28.",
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
            yield f"--{name} is not a flag of {self.method}. Leave it out."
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
    """Return the types of the settings that TRL's config for a method adds to `TrainingArguments`."""
    fields = dataclasses.fields(trl_config_class(method))
    of_any = {field.name for field in dataclasses.fields(importlib.import_module("transformers").TrainingArguments)}
    return {field.name: field.type for field in fields if field.name not in of_any}
