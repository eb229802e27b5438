"""Resolving the targets of a `LoraConfig` in a model to one entry for each adapted weight."""

import copy
import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from peft.utils.other import get_pattern_key
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_parallel.errors import UsageError, some, warn
from moe_parallel.models.moe.find import count_experts, find_experts, projections_of
from moe_parallel.models.moe.frozen import frozen_weights
from moe_parallel.models.moe.structure import find_routers

# For each stored projection: the names of all of it, and those of each of its halves.
_NAMES = {
    "gate_up_proj": (("gate_up_proj", "input_linear"), (("w1", "gate_proj"), ("w3", "up_proj"))),
    "up_proj": (("up_proj",), ()),
    "down_proj": (("down_proj", "w2", "output_linear"), ()),
}
# Any other field must have its default, so that a feature of a newer PEFT is refused too, and never ignored.
_SUPPORTED = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *(
        "modules_to_save",
        "trainable_token_indices",
        "fan_in_fan_out",
        "task_type",
        "inference_mode",
        "peft_type",
        "peft_version",
    ),
    *("base_model_name_or_path", "revision", "auto_mapping", "runtime_config"),
}
# What other families call their layers.
_USUAL_WORDS = {
    *(word for names in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.values() for word in names),
    *("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "out_proj", "dense", "fc1", "fc2", "c_proj", "g_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "x_proj", "dt_proj", "embed_tokens", "lm_head"),
    *("in_proj", "in_proj_qkv", "in_proj_qkvz", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_ba"),
    *("dense_h_to_4h", "dense_4h_to_h", "c_fc", "W_pack", "qkv", "wqkv", "wq", "wk", "wv", "wo", "wq_a", "wq_b", "wkv"),
    *("kv_proj", "o_a_proj", "o_b_proj", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj"),
    *("linear_fc1", "linear_fc2", "fc1_latent_proj", "fc2_latent_proj"),
    *("gate", "router", "experts", "shared_expert", "shared_experts", "shared_expert_gate", "shared_mlp"),
    *("self_attn", "linear_attn", "mixer", "mlp", "feed_forward", "block_sparse_moe"),
}

Size = tuple[int, float]  # rank and alpha


@dataclass(frozen=True)
class Targets:
    modules: dict[str, Size]
    parameters: dict[str, Size]  # matrices outside a linear layer: routers
    experts: dict[str, Size]  # by the name of the projection's weight


def is_named(name: str, keys: Iterable[str]) -> bool:
    """Whether a module's or a parameter's dotted name ends in one of `keys`, which is how PEFT reads a list."""
    return any(f".{name}".endswith(f".{key}") for key in keys)


def require_supported(config: LoraConfig) -> None:
    if type(config) is not LoraConfig:
        raise UsageError(f"{type(config).__name__} is not supported on a sharded model. Use a LoraConfig.")
    default = LoraConfig()
    for field in dataclasses.fields(config):
        if field.name not in _SUPPORTED and (value := getattr(config, field.name)) != getattr(default, field.name):
            raise UsageError(f"LoraConfig({field.name}={value!r}) is not supported on a sharded model. Leave it out.")
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise UsageError(
            f"LoraConfig(init_lora_weights={config.init_lora_weights!r}) is not supported on a sharded model. "
            'Use True or "gaussian".'
        )
    if min(config.r, *config.rank_pattern.values(), 1) < 1 or not 0 <= config.lora_dropout < 1:
        raise UsageError("LoraConfig needs ranks from 1 up, and a lora_dropout from 0 up to less than 1.")


def find_targets(model: PreTrainedModel, config: LoraConfig, as_stock: bool = False) -> Targets:
    """Return the modules, parameters and expert projections that `config` targets, each with its rank and alpha.

    With `as_stock`, return exactly what PEFT would adapt, as a trained adapter requires. Otherwise every known alias of
    an expert projection counts too.
    """
    # A pattern, like all-linear, may also match what is no linear layer, such as a tower's convolution named proj.
    is_listed = not isinstance(config.target_modules, str)
    config = _spelled_out(model, config, as_stock)
    experts, routers = find_experts(model), find_routers(model)
    inside_experts = tuple(f"{name}." for name in experts)
    saved = [key for key in config.modules_to_save or () if any(f".{key}." in f".{name}" for name in inside_experts)]
    if saved:
        raise UsageError(
            f"modules_to_save names {some(saved)}, which holds sharded experts. Make the experts LoRA targets instead."
        )

    found = Targets({}, {}, {})
    for name, module in model.named_modules():
        if not name or f"{name}.".startswith(inside_experts) or not check_target_module_exists(config, name):
            continue
        if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            found.modules[name] = size_of(config, name)
        elif name in routers and hasattr(module, "weight"):
            found.parameters[f"{name}.weight"] = size_of(config, f"{name}.weight")
        elif is_listed:
            raise UsageError(f"target_modules names {name}, a {type(module).__name__}. Name the linear layers in it.")

    parameters = [*dict(model.named_parameters()), *frozen_weights(model)]
    for key in sorted(config.target_parameters or ()):
        names = [name for name in parameters if is_named(name, [key])]
        if not names:
            held = dict.fromkeys(name for module in experts.values() for name in projections_of(module))
            raise UsageError(f"target_parameters names {key}, which the model lacks. Experts have {some(held)}.")
        for name in names:
            (found.experts if name.startswith(inside_experts) else found.parameters)[name] = size_of(config, name)
    if not as_stock:
        _add_experts_named_as_modules(config, experts, found)
        _check_idle_names(model, config, experts, found)
    if not (found.modules or found.parameters or found.experts):
        raise UsageError(f"The LoRA targets {config.target_modules} match nothing in the model. Try all-linear.")
    return found


def explicit_config(config: LoraConfig, modules: dict[str, Size], parameters: dict[str, Size]) -> LoraConfig:
    """Return a config that lists its targets by full name, which PEFT reads the same way for every model family."""
    sizes = modules | parameters
    return dataclasses.replace(
        copy.deepcopy(config),
        target_modules=sorted(modules),
        target_parameters=sorted(parameters) or None,
        rank_pattern={re.escape(name): rank for name, (rank, _) in sizes.items() if rank != config.r},
        alpha_pattern={re.escape(name): alpha for name, (_, alpha) in sizes.items() if alpha != config.lora_alpha},
        exclude_modules=None,
        layers_to_transform=None,
        layers_pattern=None,
    )


def _spelled_out(model: PreTrainedModel, config: LoraConfig, as_stock: bool) -> LoraConfig:
    """Return a copy of the config with "all-linear", or unset targets, replaced by the names that they stand for."""
    config = copy.deepcopy(config)
    everything = str(config.target_modules).lower() == "all-linear"
    if not (as_stock or everything or config.target_modules is None):
        return config
    stock = copy.deepcopy(config)
    try:
        convert_peft_config_for_transformers(stock, model, None)
    except ValueError as error:
        raise UsageError(f"PEFT cannot apply this adapter's config to the model: {error}") from error
    rewritten = set(stock.target_parameters or ()) - set(config.target_parameters or ())
    config = stock if as_stock else config

    if config.target_modules is None:
        has_default = stock.target_modules is None or not config.target_parameters
        defaults = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING if has_default else {}
        config.target_modules = defaults.get(model.config.model_type, set())
    elif str(config.target_modules).lower() == "all-linear":
        head = model.get_output_embeddings()
        linear = [n for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head]
        # Where PEFT knows the family's older layout, the experts' gate and up are two layers, and the router is one.
        routers = list(find_routers(model)) if rewritten else []
        parts = ("gate_proj", "up_proj", "down_proj") if rewritten else ()
        held = {} if as_stock else find_experts(model)
        experts = [f"{name}.{part}" for name in held for part in parts or projections_of(held[name])]
        config.target_modules = {name.rpartition(".")[2] for name in linear}
        config.target_modules |= {".".join(name.split(".")[-2:]) for name in (*routers, *experts)}
    return config


def _add_experts_named_as_modules(config: LoraConfig, experts: dict[str, nn.Module], found: Targets) -> None:
    doubled, halves = {}, {}
    for name, module in experts.items():
        count = count_experts({name: module})
        exclusions = SimpleNamespace(target_modules=".*", exclude_modules=config.exclude_modules)
        if not check_target_module_exists(exclusions, name):
            continue
        for projection in projections_of(module):
            whole, parts = _NAMES[projection]
            key, size = f"{name}.{projection}", size_of(config, name)
            named = [alias for aliases in parts if (alias := _named(config, name, aliases, count))]
            if len(named) == 2:
                ranks, alphas = zip(*(size_of(config, f"{name}.{alias}", size) for alias in named), strict=True)
                found.experts[key] = doubled[" and ".join(named)] = size_of(config, key, (sum(ranks), sum(alphas)))
            elif alias := _named(config, name, whole, count) or next(iter(named), None):
                found.experts[key] = size_of(config, key, size_of(config, f"{name}.{alias}", size))
                halves.update(dict.fromkeys(set(named) & {alias}))
            elif check_target_module_exists(config, name):
                found.experts[key] = size_of(config, key, size)
    for names, (rank, alpha) in doubled.items():
        warn(
            f"The experts' {names} are one fused projection, so they share an adapter of rank {rank} and alpha {alpha}."
        )
    for alias in halves:
        warn(
            f"The experts' {alias} is half of a fused projection, so its adapter covers both the gate and the up half."
        )


def _check_idle_names(model: nn.Module, config: LoraConfig, experts: dict[str, nn.Module], found: Targets) -> None:
    """Refuse misspelt target names, and warn about other names that adapt nothing.

    The latter are allowed because a config for several model families may name layers that this family lacks.
    """
    aliases = [alias for whole, parts in _NAMES.values() for names in (whole, *parts) for alias in names]
    reached = [*found.modules, *(name.removesuffix(".weight") for name in found.parameters), *experts]
    reached += [f"{name}.{alias}" for name in experts for alias in aliases]
    of_each_expert = [f"{name}.0.{alias}" for name in experts for alias in aliases]
    pattern, modules = config.target_modules, [name for name, _ in model.named_modules()]
    linear = dict.fromkeys(n.rpartition(".")[2] for n, module in model.named_modules() if isinstance(module, nn.Linear))
    advice = f"The model's linear layers are {some(linear, 12)}."
    if isinstance(pattern, str) and not any(re.fullmatch(pattern, name) for name in (*reached, *of_each_expert)):
        raise UsageError(f"The LoRA targets {pattern} match nothing in the model. {advice}")
    listed, names = () if isinstance(pattern, str) else pattern, [*reached, *found.parameters]
    idle_targets = sorted(key for key in listed if not any(is_named(name, [key]) for name in reached))
    keys = config.rank_pattern | config.alpha_pattern
    idle_keys = [key for key in keys if not any(re.match(rf"(.*\.)?({key})$", name) for name in names)]
    known = {*aliases, *_USUAL_WORDS, "weight", *(word for name in modules for word in name.split("."))}
    misspelt_targets = [key for key in idle_targets if not known.issuperset(re.split(r"\.(?:\d+\.)?", key))]
    misspelt_keys = [
        key
        for key in idle_keys
        if not any(re.match(rf"(.*\.)?({key})$", name) for name in (*modules, *known))
        and not known.issuperset(re.findall(r"(?<![\w\\])[A-Za-z_]\w*", key))
    ]
    for title, idle, misspelt in (
        ("LoRA targets", idle_targets, misspelt_targets),
        ("keys of rank_pattern or alpha_pattern", idle_keys, misspelt_keys),
    ):
        if misspelt:
            raise UsageError(f"The {title} {some(misspelt)} match nothing in the model. Check the spelling. {advice}")
        if idle:
            warn(f"The {title} {some(idle)} adapt nothing in this model.")


def _named(config: LoraConfig, experts: str, aliases: tuple[str, ...], count: int) -> str | None:
    """Return the alias by which the config targets this projection, or None if the config does not target it.

    The config may name the projection as `experts.w1`, or as `experts.N.w1` for every N.
    """
    for alias in aliases:
        if check_target_module_exists(config, f"{experts}.{alias}"):
            return alias
        each = [bool(check_target_module_exists(config, f"{experts}.{n}.{alias}")) for n in range(min(count, 1024))]
        if all(each):
            return alias
        if any(each):
            raise UsageError(
                f"The LoRA targets name only some experts of {experts}. Name all of a layer's experts, or none."
            )
    return None


def size_of(config: LoraConfig, name: str, default: Size | None = None) -> Size:
    rank, alpha = default or (config.r, config.lora_alpha)
    return (
        config.rank_pattern.get(get_pattern_key(config.rank_pattern, name), rank),
        config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), alpha),
    )
