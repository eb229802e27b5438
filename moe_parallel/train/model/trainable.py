"""From a run's options to its model: sharded and checked, with its weights still unread."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from moe_parallel.adapters import add_adapters, set_adapter_dtype
from moe_parallel.apply import parallelize_model, plan_model
from moe_parallel.errors import UsageError, either, logger, some, warn
from moe_parallel.lora.fit import fit_adapter
from moe_parallel.lora.kinds import targets_of
from moe_parallel.lora.servers import SERVERS, unservable
from moe_parallel.lora.targets import is_named
from moe_parallel.lora.token_rows import indices_for
from moe_parallel.models.moe.structure import find_routers
from moe_parallel.models.packing.apply import findings_of, packing_unsupported_reason
from moe_parallel.models.vocabulary import token_layers
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import DEFAULT_MODEL, Options
from moe_parallel.planner.memory_plan import GIB, MemoryPlan
from moe_parallel.pretrained.adapter import Adapter, open_adapter
from moe_parallel.pretrained.build import build_model
from moe_parallel.pretrained.files import read_stated_format
from moe_parallel.pretrained.own_code import may_shard_experts, uses_own_code
from moe_parallel.state import get_state
from moe_parallel.train.data.tokenizer import configured_tokenizer, tokenizer_source
from moe_parallel.train.model.towers import check_adapters_tower, freeze_towers, with_vision_targets
from moe_parallel.train.router_bias import find_balancing_biases

_NAMING_FIELDS = ("target_modules", "target_parameters", "modules_to_save")


def name_model(options: Options) -> tuple[str, Adapter | None]:
    path = options.adapter_name_or_path
    adapter = open_adapter(path, options.allow_other_base) if path else None
    name = options.model_name_or_path or (adapter.base_model() if adapter else DEFAULT_MODEL)
    return name, adapter and fit_adapter(
        adapter, name, options.trust_remote_code, may_shard_experts(options.expert_degree)
    )


def build_trainable(
    options: Options, name: str, adapter: Adapter | None, vision: str | None = None, tokens: Sequence[int] = ()
) -> Model:
    """Return the model with its adapters, and with no weights.

    `vision` says what trains of the tower, in a run that has images. The rows of `tokens` train beside the adapters.
    """
    dtype = getattr(torch, options.load_model_dtype)
    # Only the release's own class has a module of that name.
    names_whole = any("language_model" in name for name in options.lora_target_modules or ())
    whole = vision is not None or (adapter.needs_towers if adapter else names_whole)
    own_code = builds_own_code(options, name, adapter)
    new_tokens = _new_tokens(options, name, adapter)
    model = build_model(name, dtype, options.attn_implementation, options.num_layers, own_code, whole, new_tokens)
    get_state(model).has_default_dtype = options.load_model_dtype == Options.load_model_dtype
    get_state(model).max_image_pixels = options.max_image_pixels if vision else None
    _check_router_flags(options, model)
    if options.trains_adapters:
        torch.manual_seed(options.seed)
        model = _adapt(model, options, adapter, vision or "none", tokens)
        if options.lora_dtype != "float32":
            set_adapter_dtype(model, getattr(torch, options.lora_dtype))
    if options.freeze_router:
        for router in find_routers(model).values():
            router.requires_grad_(False)
    freeze_towers(model, vision or "none", options.trains_adapters)
    if adapter:
        check_adapters_tower(model, vision or "none")
    return model


def _new_tokens(options: Options, name: str, adapter: Adapter | None) -> Sequence[int]:
    added = configured_tokenizer(options, tokenizer_source(options, name))[1] if options.adds_tokens else {}
    if adapter and added:
        raise UsageError(
            f"The adapter has no rows for {some(added.values())}, and its own config sets what trains. Merge it with "
            "moe-parallel export, and add the tokens to the merged model."
        )
    return adapter.new_tokens if adapter else list(added)


def builds_own_code(options: Options, name: str, adapter: Adapter | None = None) -> bool:
    """Whether the run's model is of the class that its release brings."""
    if adapter:
        return adapter.uses_own_code
    adapts_experts = options.lora_scope in ("all", "mlp-only") and not options.lora_target_modules
    changes_experts = adapts_experts or bool(options.lora_target_parameters) or options.router_bias_update_rate > 0
    return uses_own_code(name, options.trust_remote_code, changes_experts or may_shard_experts(options.expert_degree))


def _check_router_flags(options: Options, model: Model) -> None:
    for flag in ("router_aux_loss_coef", "router_z_loss_coef", "router_bias_update_rate", "freeze_router"):
        if getattr(options, flag) and not find_routers(model):
            raise UsageError(f"--{flag} is set, but the model has no routers. Leave it out.")
    for flag, usable in (("router_z_loss_coef", ["logits"]), ("router_aux_loss_coef", ["logits", "probabilities"])):
        # Where the probe could not tell, the first step will.
        if getattr(options, flag) and findings_of(model).router_outputs not in (*usable, None):
            raise UsageError(f"--{flag} is set, but this model does not return its router logits. Set it to 0.")
    if options.router_bias_update_rate:
        find_balancing_biases(model)
        if options.trains_adapters:
            raise UsageError(
                "--router_bias_update_rate changes the routers' biases, which an adapter cannot hold, so the served "
                "model would route otherwise. Leave it out, or train with --use_lora none."
            )


def shard_for_run(
    options: Options,
    name: str,
    adapter: Adapter | None,
    device: torch.device,
    vision: str | None = None,
    tokens: Sequence[int] = (),
    **of_the_run: Any,
) -> Model:
    """Return the parallelized model, with its weights still on the meta device. The keywords are `ParallelConfig`'s."""
    model = build_trainable(options, name, adapter, vision, tokens)
    if not may_merge(options, model):
        of_the_run["merged_tokens"] = None
    config = parallel_config(options, **of_the_run)
    if options.trains_adapters and not Path(name).is_dir() and read_stated_format(name):  # sharding would download it
        _require_room(plan_model(model, config, device, name), options, name, device, of_the_run)
    parallelize_model(model, config, device, name)
    state = get_state(model)
    if options.balance_experts is True and state.layout.expert == 1:
        raise UsageError("--balance_experts moves experts between ranks, and the expert degree is 1. Leave it out.")
    if state.memory_plan:
        _require_room(state.memory_plan, options, name, device, of_the_run)
    return model


def _require_room(
    plan: MemoryPlan, options: Options, name: str, device: torch.device, of_the_run: dict[str, Any]
) -> None:
    if plan.least > plan.usable:
        remedies = {
            "--load_model_dtype bfloat16": options.load_model_dtype != "bfloat16",
            "--use_lora all": not (options.trains_adapters or options.router_bias_update_rate),
            "--replicate_degree 1": options.replicate_degree > 1,
            "--truncate_model_for_debug": True,
            "more nodes" if device.type == "cpu" else "more GPUs": True,
        }
        helpful = [remedy for remedy, helps in remedies.items() if helps]
        ways = ways_to_fit(plan) or _ways_with_lora(options, name, device, of_the_run)
        raise UsageError(
            f"The weights, gradients and optimizer state need {plan.least / GIB:.1f} GiB on each rank, before any "
            f"activations, and {plan.usable / GIB:.1f} GiB are usable. {ways}Try {either(helpful)}."
        )


def ways_to_fit(plan: MemoryPlan, **first: str) -> str:
    """A sentence that names the cheapest flags, each set after those given here, or nothing."""
    ways = [way.describe(**first) for way in plan.savers]
    return f"It would fit with {', or with '.join(ways)}. " if ways else ""


def _ways_with_lora(options: Options, name: str, device: torch.device, of_the_run: dict[str, Any]) -> str:
    """All ranks call it."""
    if options.trains_adapters or options.router_bias_update_rate:
        return ""
    with contextlib.suppress(UsageError), warnings.catch_warnings(action="ignore"):  # if it takes no such adapters
        options = dataclasses.replace(options, use_lora="all")
        plan = plan_model(build_trainable(options, name, None), parallel_config(options, **of_the_run), device, name)
        return "It would fit with --use_lora all. " if plan.fits else ways_to_fit(plan, use_lora="all")
    return ""


def may_merge(options: Options, model: Model) -> bool:
    """Whether a step's result is the same however its examples are split into micro-batches.

    The auxiliary loss is taken over a micro-batch.
    """
    packs = packing_unsupported_reason(unwrap(model)) is None
    return options.merge_micro_batches and packs and not options.router_aux_loss_coef


def _adapt(model: Model, options: Options, adapter: Adapter | None, train_vision: str, tokens: Sequence[int]) -> Model:
    alpha = int(options.lora_alpha) if options.lora_alpha % 1 == 0 else options.lora_alpha
    settings = {"r": options.lora_r, "lora_alpha": alpha, "use_rslora": options.use_rslora}
    if adapter is None:
        targets: dict[str, Any]
        if options.names_lora_targets:
            targets = _named_targets(options)
        else:
            targets = _servable(model, targets_of(model, options.lora_scope), options.adapter_format)
        to_save = _modules_to_save(model, options)
        targets |= {
            "modules_to_save": to_save or None,
            "trainable_token_indices": indices_for(model, {*get_state(model).new_tokens, *tokens}, to_save),
        }
        targets = with_vision_targets(model, targets, train_vision)
        config = LoraConfig(task_type="CAUSAL_LM", lora_dropout=options.lora_dropout or 0, **settings, **targets)
        return add_adapters(model, config)
    for (field, value), flag in zip(settings.items(), ("lora_r", "lora_alpha", "use_rslora"), strict=True):
        if value not in (getattr(Options, flag), theirs := getattr(adapter.config, field)):
            raise UsageError(f"--{flag} is {value}, but the adapter was made with {theirs}. Leave the flag out.")
    given = [f"--use_lora {options.use_lora}"] if options.use_lora else []
    given += [f"--lora_{name}" for name in _NAMING_FIELDS if getattr(options, f"lora_{name}")]
    ignored = f", not {either(given)}," if given else ""
    logger.info(f"The adapter's own config{ignored} sets what is adapted. Its rank is {adapter.config.r}.")
    dropout = adapter.config.lora_dropout if options.lora_dropout is None else options.lora_dropout
    config = dataclasses.replace(adapter.config, lora_dropout=dropout)
    return add_adapters(model, config, as_stock=True)


def _named_targets(options: Options) -> dict[str, Any]:
    """PEFT takes a list as names, and a text as a regular expression or as all-linear."""
    words = options.lora_target_modules or ()
    modules: str | list[str] = split_names(words)
    if len(words) == 1 and (words[0] == "all-linear" or re.search(r"[*+?|()\[\]{}^$\\]", words[0])):
        try:
            re.compile(modules := words[0])
        except re.error as error:
            raise UsageError(f"--lora_target_modules {words[0]} is no regular expression: {error}.") from error
    elif "all-linear" in modules:
        raise UsageError("--lora_target_modules has all-linear beside other names. Give it alone, or only names.")
    return {"target_modules": modules, "target_parameters": split_names(options.lora_target_parameters or ()) or None}


def _modules_to_save(model: Model, options: Options) -> list[str]:
    """PEFT passes over a name that it does not find."""
    names, modules = split_names(options.lora_modules_to_save or ()), [name for name, _ in model.named_modules()]
    if unknown := [name for name in names if not any(is_named(module, [name]) for module in modules)]:
        raise UsageError(
            f"--lora_modules_to_save names {some(unknown)}, which the model lacks. Name some of its modules, such as "
            f"{either(token_layers(model))}."
        )
    return names


def split_names(words: Sequence[str]) -> list[str]:
    return [name for word in words for name in word.replace(",", " ").split()]


def _servable(model: Model, targets: dict[str, list[str]], adapter_format: str) -> dict[str, list[str]]:
    """Without the dense layers whose adapters the server would not apply."""
    if adapter_format not in SERVERS:
        return targets
    refused = unservable(model, adapter_format, [f"{name}.weight" for name in targets["target_modules"]])
    kept = [name for name in targets["target_modules"] if f"{name}.weight" not in refused]
    if refused:
        kinds = some(dict.fromkeys(".".join(weight.split(".")[-3:-1]) for weight in refused), 10)
        warn(f"{SERVERS[adapter_format]} would not apply an adapter of {kinds}, so they get none.")
    return targets | {"target_modules": kept}
