"""The rules for keys whose meaning depends on their value, on other keys or on the model."""

import contextlib
import math
import re
from dataclasses import replace
from typing import Any

from moe_parallel.errors import UsageError
from moe_parallel.options.foreign.named_model import model_config, model_repo, repo_named, token_of
from moe_parallel.options.foreign.rules import (
    NO_EQUIVALENT,
    Rule,
    as_mapping,
    in_environment,
    rule,
    switch,
    unsupported,
)
from moe_parallel.options.foreign.translation import (
    Translation,
    as_bool,
    as_number,
    as_text,
    as_texts,
    has_value,
    parts_of,
)
from moe_parallel.options.optim import OptimOptions
from moe_parallel.options.run import Options
from moe_parallel.options.values import Given, as_pairs
from moe_parallel.redaction import is_secret

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_OPTIMIZERS = {
    **dict.fromkeys(["adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit"], "adamw"),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"], "adamw_8bit"),
    "adamw_torch_4bit": "adamw_8bit",
}
_EXACT_KERNELS = re.compile(r"flash_attention_\d|flex_attention|xformers|kernels-community/.*flash-attn.*")
_PROJECTION = re.compile(r"(_proj|\bw[123])$")
# Axolotl's names for the templates that these model types come with.
_OWN_TEMPLATES = {
    "deepseek_v2": "deepseek_v2",
    "deepseek_v3": "deepseek_v3",
    "gemma4": "gemma4(_text)?",
    "jamba": "jamba",
    "llama4": "llama4(_text)?",
    "nemotron_h": "nemotron_h",
    "qwen3": "qwen3(_moe|_next)?",
    "qwen3_5": "qwen3_5.*",
}
_SPEED_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin", "ExpertParallelPlugin")


@rule("`load_model_dtype`. With `auto`, the weights are loaded in bfloat16.")
def dtype(key: Given, found: Translation) -> None:
    name = as_text(key).removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if has_value(found.given.get("fp16"), True):
        if name == "bfloat16":
            raise UsageError(f"{key.label} bfloat16 conflicts with fp16. Leave one out.")
    elif name == "auto":
        found.otherwise.append(f"{key.name} auto, since the weights are loaded in bfloat16 whatever their dtype")
    else:
        found.set(key, "load_model_dtype", name)


@rule(
    "`mixed_precision`: true becomes `bf16`, `auto` stays `auto`, and false becomes `no`. False also selects float32 "
    "weights, unless a dtype is given."
)
def bf16(key: Given, found: Translation) -> None:
    if has_value(key, "auto") or as_bool(key):
        found.set(key, "mixed_precision", "auto" if has_value(key, "auto") else "bf16")
    else:
        found.set(key, "mixed_precision", "no")
        found.imply(key, "load_model_dtype", "float32")


fp16 = replace(
    switch("load_model_dtype", "float16"),
    meaning="`load_model_dtype float16`, which scales the loss and keeps the trained weights in float32",
)


@rule("`activation_checkpointing full`, or `none` if false. The value `offload` also sets `offload activations`.")
def checkpointing(key: Given, found: Translation) -> None:
    if key.name == "activation_checkpointing" and not has_value(key, True, False):
        return found.keep(key)
    if offloads := has_value(key, "offload"):
        found.add(key, "offload", ["activations"])
    if offloads or as_bool(key):
        return found.set(key, "activation_checkpointing", "full")
    if "fsdp_config" in found.given:  # which may have checkpointing of its own
        return found.imply(key, "activation_checkpointing", "none")
    return found.set(key, "activation_checkpointing", "none")


@rule("`offload experts` with LoRA, or `offload optimizer` without LoRA")
def offload_parameters(key: Given, found: Translation) -> None:
    if as_bool(key):
        found.add(key, "offload", ["experts" if uses_lora(found) else "optimizer"])
    else:
        found.ignore(key)


def uses_lora(found: Translation) -> bool:
    given = found.given
    return (
        has_value(given.get("use_peft"), True)
        or has_value(given.get("adapter"), "lora", "qlora")
        or not given.keys().isdisjoint({"adapter_name_or_path", "lora_model_dir"})
        or ("use_lora" in given and not has_value(given["use_lora"], "none", False))
    )


@rule("The word `offload` is treated like `fsdp_config.offload_params`. The sharding settings are ignored.")
def fsdp(key: Given, found: Translation) -> None:
    if key.value is not True and "offload" in " ".join(as_texts(key)).split():
        offload_parameters.apply(replace(key, value="true"), found)
    else:
        found.ignore(key)


@rule(
    "Its offload settings become `offload`, and its gradient clipping becomes `max_grad_norm`. The sharding settings "
    "are ignored."
)
def deepspeed(key: Given, found: Translation) -> None:
    parts = {part.name.rpartition(".")[2]: part for part in parts_of(replace(key, value=as_mapping(key)))}
    for name in ("optimizer", "scheduler"):
        if name in parts and not _is_left_to_the_trainer(name, parts[name].value):
            raise unsupported(parts[name], f"Remove it from the DeepSpeed config, and set the {name} with flags.")
    if "gradient_clipping" in parts and not has_value(parts["gradient_clipping"], "auto"):
        found.imply(key, "max_grad_norm", parts["gradient_clipping"].value)
    for part in parts_of(parts["zero_optimization"]) if "zero_optimization" in parts else []:
        is_offloaded = isinstance(part.value, dict) and part.value.get("device", "none") != "none"
        if is_offloaded and part.name.endswith("offload_optimizer"):
            found.add(key, "offload", ["optimizer"])
        elif is_offloaded:
            offload_parameters.apply(replace(key, value="true"), found)
    found.idle.append(f"{key.name}'s sharding")


def _is_left_to_the_trainer(name: str, section: Any) -> bool:
    if not isinstance(section, dict) or not isinstance(settings := section.get("params", {}), dict):
        return False
    return name == "optimizer" and section.get("type") == "AdamW" and all(each == "auto" for each in settings.values())


@rule(
    "`quantize_experts fp8`, with a notice. The experts are stored in FP8, not INT8, and the other weights in 16 bits."
)
def load_in_8bit(key: Given, found: Translation) -> None:
    if not as_bool(key):
        return found.ignore(key)
    found.otherwise.append(f"{key.name}, since the experts are stored in FP8 and not in INT8, and the rest in 16 bits")
    return found.imply(key, "quantize_experts", "fp8")


@rule(
    "`train_only`. As in Axolotl, a pattern must match from the start of a parameter's name, and a period is "
    "literal. A slice of a weight is refused."
)
def unfrozen_parameters(key: Given, found: Translation) -> None:
    if sliced := next((text for text in as_texts(key) if re.search(r"\[\d*:\d*\]\$?$", text)), None):
        raise UsageError(f"{key.label} has {sliced}, and a part of a weight cannot be frozen. Name the whole weight.")
    patterns = [re.sub(r"(?<!\\)\.(?![*+])", r"\\.", text.removeprefix("^")) for text in as_texts(key)]
    found.set(key, "train_only", [f"^{pattern}" for pattern in patterns])


@rule(
    "`optim`. The 32-bit AdamW variants become `adamw`, and the 8-bit ones `adamw_8bit`. `adamw_torch_4bit` also "
    "becomes `adamw_8bit`, with a notice. Other optimizers are refused."
)
def optimizer(key: Given, found: Translation) -> None:
    if has_value(key, "adamw_torch_4bit"):
        found.otherwise.append(f"{key.name}, since AdamW's moments are kept in 8 bits and not in 4")
    if (ours := _OPTIMIZERS.get(as_text(key).lower())) is None:
        raise unsupported(
            key, "Use adamw or adamw_8bit. To keep the optimizer state out of GPU memory, add --offload optimizer."
        )
    found.set(key, "optim", ours)


@rule("`betas`")
def beta(key: Given, found: Translation) -> None:
    given = [found.given.get(name) for name in ("adam_beta1", "adam_beta2")]
    pair = [as_text(each) if each else str(default) for each, default in zip(given, OptimOptions.betas, strict=True)]
    found.set(key, "betas", pair)


@rule("`lr_scheduler_type cosine_with_min_lr`, with this as its `min_lr_rate`")
def cosine_floor(key: Given, found: Translation) -> None:
    """Set the schedule's `min_lr_rate`. `translate` later changes the schedule to `cosine_with_min_lr`."""
    found.add(key, "lr_scheduler_kwargs", {"min_lr_rate": as_text(key)})


@rule("`max_steps`. -1 leaves it unset.")
def max_steps(key: Given, found: Translation) -> None:
    found.set(key, "max_steps", "null" if has_value(key, -1) else key.value)


@rule("`max_seq_length`. `null`, which means no limit, leaves it unset.")
def max_length(key: Given, found: Translation) -> None:
    found.set(key, "max_seq_length", "null" if key.is_unset else key.value)


@rule("`packing_strategy`. `bfd_split` becomes `bfd` with `long_examples split`.")
def packing_strategy(key: Given, found: Translation) -> None:
    found.set(key, key.name, "bfd" if has_value(key, "bfd_split") else key.value)
    if has_value(key, "bfd_split") and has_value(found.given.get("packing"), True):
        found.imply(key, "long_examples", "split")


@rule("`long_examples`, for the values `drop` and `truncate`. A dataset of type `completion` is always split.")
def excess_length(key: Given, found: Translation) -> None:
    if not has_value(key, "drop", "truncate"):
        raise unsupported(key, "Use drop or truncate. To keep long conversations whole, do not set sequence_len.")
    entries = getattr(found.given.get("datasets"), "value", ())
    if not any(isinstance(entry, dict) and entry.get("type") == "completion" for entry in entries):
        found.set(key, "long_examples", key.value)


@rule("`lora_trainable_tokens`")
def trainable_tokens(key: Given, found: Translation) -> None:
    if isinstance(key.value, dict):
        raise unsupported(
            key, "Give one list of token ids. Their rows are trained in both the embedding and the LM head."
        )
    found.set(key, "lora_trainable_tokens", as_texts(key))


@rule(
    "`assistant_only_loss: false` becomes `train_on_prompt conversations`, and `completion_only_loss: false` becomes "
    "`train_on_prompt completions`. If both are false, every token is trained."
)
def trained_tokens(key: Given, found: Translation) -> None:
    as_bool(key)
    kinds = {"assistant_only_loss": "conversations", "completion_only_loss": "completions"}
    whole = [kind for name, kind in kinds.items() if has_value(found.given.get(name), False)]
    if has_value(found.given.get("assistant_only_loss"), True):  # whose mask holds in any case
        whole = []
    found.set(key, "train_on_prompt", whole[0] if len(whole) == 1 else str(bool(whole)))


def per_epoch(kind: str) -> Rule:
    def apply(key: Given, found: Translation) -> None:
        epochs = found.given.get("num_epochs") or found.given.get("num_train_epochs")
        count = as_number(key) * (as_number(epochs) if epochs else 1)
        if not 0 <= count < math.inf:
            raise UsageError(f"{key.label} must be at least 0, not {key.value}.")
        if count == 0:
            found.ignore(key)
        elif has_value(key, 1) or count <= 1:
            found.set(key, f"{kind}_strategy", "epoch")
        else:
            found.set(key, f"{kind}_steps", repr(1 / count))

    return Rule(
        f"`{kind}_strategy epoch` if the value is 1. Otherwise `{kind}_steps`, as a fraction of all steps.", apply
    )


@rule("`eval_fraction`. A number of examples is refused: give a fraction.")
def held_out(key: Given, found: Translation) -> None:
    if as_number(key) >= 1:
        raise unsupported(key, "Give a fraction below 1, or use slices such as train[:-100] and train[-100:].")
    found.set(key, "eval_fraction", key.value)


@rule("`lora` becomes `use_lora all`. `qlora` also sets `quantize_experts nf4`.")
def adapter(key: Given, found: Translation) -> None:
    if not has_value(key, "lora", "qlora"):
        raise unsupported(key, "Use lora or qlora. To continue training an adapter, give --adapter_name_or_path.")
    found.set(key, "use_lora", "all")
    if has_value(key, "qlora"):
        found.imply(key, "quantize_experts", "nf4")


@rule("`lora_target_modules all-linear`")
def target_linear(key: Given, found: Translation) -> None:
    if not as_bool(key):
        return found.ignore(key)
    named = found.given.get("lora_target_modules")
    if others := [name for name in as_texts(named) if not _PROJECTION.search(name)] if named else []:
        raise UsageError(f"{key.label} cannot be joined with {others[0]}. List all targets in lora_target_modules.")
    if named and named.layer <= key.layer:
        found.drop("lora_target_modules")
    return found.set(key, "lora_target_modules", "all-linear")


@rule(
    "`attn_implementation`. When it comes with other keys of TRL or Axolotl, a flash or flex attention kernel is "
    "ignored, because attention runs on a flash kernel anyway."
)
def attention(key: Given, found: Translation) -> None:
    if _EXACT_KERNELS.fullmatch(str(key.value)):
        found.ignore(key)
    else:
        found.set(key, "attn_implementation", key.value)


@rule(
    "`chat_template`. In an Axolotl config, `tokenizer_default` selects the model's own template. The name of the "
    "model's family, such as `qwen3`, also selects it, with a notice, because Axolotl's template of that name may "
    "differ."
)
def chat_template(key: Given, found: Translation) -> None:
    name = str(key.value)
    if not found.is_axolotl or key.is_flag or not re.fullmatch(r"\w+", name) or name in ("alpaca", "chatml"):
        return found.keep(key)
    if name == "jinja" and "chat_template_jinja" in found.given:
        return None
    is_own = name in _OWN_TEMPLATES and re.fullmatch(_OWN_TEMPLATES[name], model_config(found).model_type)
    if name.startswith("tokenizer_default"):  # a model that has none is refused later
        return found.ignore(key)
    if is_own:
        return found.otherwise.append(
            f"{key.name}, since the model's own template is used, from which Axolotl's {name} may differ in its "
            "system turn, reasoning and tool calls (to use Axolotl's, give its Jinja file)"
        )
    raise unsupported(key, "Name a model that has this template, or a Jinja file.")


@rule("`router_aux_loss_coef`: the coefficient in the model's config if true, or 0 if false")
def router_logits(key: Given, found: Translation) -> None:
    """Turn the auxiliary loss on, with the model's own coefficient, if the key is true.

    If it is false, `translate` later turns the loss off, whatever its coefficient.
    """
    found.router_switch = key
    if not as_bool(key):
        return None
    weight = getattr(model_config(found).get_text_config(), "router_aux_loss_coef", 0)
    return found.imply(key, "router_aux_loss_coef", repr(weight))


@rule("Accepted only if it equals the tokenizer's own token.")
def own_token(key: Given, found: Translation) -> None:
    if as_text(key) != token_of(model_repo(found).pinned(), key.name.rpartition(".")[2]):
        raise unsupported(key, "Only eos_token can be replaced.")
    found.ignore(key)


@rule("Ignored, because the model's config decides its class. A different class gets a notice.")
def model_class(key: Given, found: Translation) -> None:
    is_own = as_text(key).startswith("Auto")
    with contextlib.suppress(UsageError):  # the run says what is wrong with the model
        is_own = is_own or key.value in (model_config(found).architectures or ())
    if is_own:
        found.ignore(key)
    else:
        found.otherwise.append(f"{key.name}, since the model's config decides its class")


@rule(
    "`shuffle` in `dpo`, `kto`, `grpo` and `distill`. `train` ignores it and shuffles each epoch, with a notice if "
    "it is false and the packing strategy is `wrapped`."
)
def shuffle_dataset(key: Given, found: Translation) -> None:
    if found.method != "sft":
        found.set(key, "shuffle", key.value)
    elif not as_bool(key) and has_value(found.given.get("packing_strategy"), "wrapped"):
        found.otherwise.append(f"{key.name}, since the examples are shuffled before they are wrapped")
    else:
        found.ignore(key)


@rule("`add_tokens`")
def plain_tokens(key: Given, found: Translation) -> None:
    found.add(key, "add_tokens", as_texts(key))


@rule("`tf32`. `auto` counts as true.")
def tf32(key: Given, found: Translation) -> None:
    found.set(key, "tf32", "true" if has_value(key, "auto") else key.value)


@rule("`offload activations`")
def activation_offloading(key: Given, found: Translation) -> None:
    if has_value(key, "legacy") or as_bool(key):
        found.add(key, "offload", ["activations"])
    else:
        found.ignore(key)


@rule("`add_special_tokens`")
def new_tokens(key: Given, found: Translation) -> None:
    found.add(key, "add_special_tokens", as_texts(key))


@rule("`eos_token`. A new token is also added to the vocabulary.")
def eos_token(key: Given, found: Translation) -> None:
    found.set(key, "eos_token", key.value)
    new_tokens.apply(key, found)


@rule(
    "`chat_template`. If it names another model, that model's EOS token is used too, and the template's markers are "
    "added to the vocabulary."
)
def chat_template_path(key: Given, found: Translation) -> None:
    found.set(key, "chat_template", key.value)
    if not as_text(key).endswith((".jinja", ".j2")):
        found.imply(key, "add_special_tokens", "true")
        if end := token_of(repo_named(key.value), "eos_token"):
            found.imply(key, "eos_token", end)
            found.add(key, "add_special_tokens", [end])


@rule("`hub_model_id`. In an Axolotl config, it also turns on `push_to_hub`.")
def hub_model_id(key: Given, found: Translation) -> None:
    found.keep(key)
    if found.is_axolotl:
        found.imply(key, "push_to_hub", "true")


def tracker_project(tracker: str) -> Rule:
    variable = in_environment(f"{tracker.upper()}_PROJECT")

    def apply(key: Given, found: Translation) -> None:
        variable.apply(key, found)
        found.add(key, "report_to", [tracker])

    return Rule(f"`report_to {tracker}`, and {variable.meaning}", apply)


@rule("Each entry is set as an environment variable.")
def environment(key: Given, found: Translation) -> None:
    for part in parts_of(key):
        if not re.fullmatch(r"[\w.-]+", name := part.name.removeprefix(f"{key.name}.")):  # which may hold the value
            raise UsageError(
                f"{key.label} has a key that is not a valid variable name. Write each entry as `NAME: value`."
            )
        in_environment(name).apply(part, found)


@rule("Hides the GPUs, so that the run uses the CPU.")
def use_cpu(key: Given, found: Translation) -> None:
    if as_bool(key):
        found.environment["CUDA_VISIBLE_DEVICES"] = ""
    else:
        found.ignore(key)


@rule("The Liger, Cut Cross Entropy, kernels and expert-parallel plugins are ignored. Other plugins are refused.")
def plugins(key: Given, found: Translation) -> None:
    if others := [name for name in as_texts(key) if not name.endswith(_SPEED_PLUGINS)]:
        raise UsageError(f"{key.label} has {others[0]}, which is not supported. {NO_EQUIVALENT}")
    found.ignore(key)


def must_equal(option: str, *names: str) -> Rule:
    """Return a rule for a key that may only repeat the value of `option` or of one of `names`."""

    def apply(key: Given, found: Translation) -> None:
        values = [found.given[name].value for name in (option, *names) if name in found.given]
        if not has_value(key, *(values or [Options.defaults()[option]])):
            raise unsupported(key, f"It must be the same as {option}.")
        found.ignore(key)

    return Rule(f"Accepted only if it equals `{option}`.", apply)


@rule("`config_overrides`")
def config_override(key: Given, found: Translation) -> None:
    if is_secret(name := key.name.rpartition(".")[2]):
        raise UsageError(
            f"{key.label} is not a setting of a model's config. Give an access token as an environment variable."
        )
    found.add(key, "config_overrides", as_pairs({name: key.value}))


@rule("`rope_scaling`. A mapping, as Axolotl takes it, goes into `config_overrides`.")
def rope_scaling(key: Given, found: Translation) -> None:
    if isinstance(key.value, dict):
        config_override.apply(key, found)
    else:
        found.keep(key)
