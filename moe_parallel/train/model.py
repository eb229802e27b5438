"""From a run's options to its model: sharded and checked, with its weights still unread."""

import dataclasses

import torch
from peft import LoraConfig

from moe_parallel.apply import parallelize_model
from moe_parallel.checkpoint.hf.pretrained import build_model
from moe_parallel.errors import UsageError, either, logger, some, warn
from moe_parallel.lora.fit import fit_adapter
from moe_parallel.lora.formats import Adapter, open_adapter
from moe_parallel.lora.kinds import targets_of
from moe_parallel.lora.prepare import add_adapters
from moe_parallel.lora.servers import SERVERS, unservable
from moe_parallel.models.layers import tower_parameters
from moe_parallel.models.structure import find_routers
from moe_parallel.models.wrappers import Model
from moe_parallel.planner.memory_plan import GIB
from moe_parallel.state import get_state
from moe_parallel.train.options import DEFAULT_MODEL, Options
from moe_parallel.train.parallel_config import parallel_config


def name_model(options: Options) -> tuple[str, Adapter | None]:
    adapter = open_adapter(options.adapter_name_or_path) if options.adapter_name_or_path else None
    name = options.model_name_or_path or (adapter.base_model() if adapter else DEFAULT_MODEL)
    return name, adapter and fit_adapter(adapter, name, options.trust_remote_code)


def build_trainable(options: Options, name: str, adapter: Adapter | None) -> Model:
    """With its adapters, and with no weights."""
    dtype = getattr(torch, options.load_model_dtype)
    whole = adapter is not None and adapter.needs_towers
    model = build_model(name, dtype, options.attn_implementation, options.num_layers, options.trust_remote_code, whole)
    routers = find_routers(model)
    for flag in ("router_aux_loss_coef", "freeze_router"):
        if getattr(options, flag) and not routers:
            raise UsageError(f"--{flag} is set, but the model has no routers. Leave it out.")
    if options.trains_adapters:
        torch.manual_seed(options.seed)
        model = _adapt(model, options, adapter)
    if options.freeze_router:
        for router in find_routers(model).values():
            router.requires_grad_(False)
    for parameter in tower_parameters(model):  # the examples are text
        parameter.requires_grad_(False)
    return model


def shard_for_run(
    options: Options,
    name: str,
    adapter: Adapter | None,
    device: torch.device,
    max_tokens: int | None = None,
    max_seqlen: int | None = None,
) -> Model:
    """Return the parallelized model, with its weights still on the meta device."""
    model = build_trainable(options, name, adapter)
    parallelize_model(model, parallel_config(options, max_tokens, max_seqlen), device, name)
    state = get_state(model)
    if options.balance_experts and state.layout.expert == 1:
        raise UsageError("--balance_experts moves experts between ranks, and the expert degree is 1. Leave it out.")
    if (plan := state.memory_plan) and plan.least > plan.usable:
        remedies = {
            "--load_model_dtype bfloat16": options.load_model_dtype != "bfloat16",
            "--use_lora all": not options.trains_adapters,
            "--replicate_degree 1": options.replicate_degree > 1,
            "--truncate_model_for_debug": True,
            "more nodes" if device.type == "cpu" else "more GPUs": True,
        }
        helpful = [remedy for remedy, helps in remedies.items() if helps]
        raise UsageError(
            f"The weights, gradients and optimizer state need {plan.least / GIB:.1f} GiB on each rank, before any "
            f"activations, and {plan.usable / GIB:.1f} GiB are usable. Try {either(helpful)}."
        )
    return model


def _adapt(model: Model, options: Options, adapter: Adapter | None) -> Model:
    alpha = int(options.lora_alpha) if options.lora_alpha % 1 == 0 else options.lora_alpha
    settings = {"r": options.lora_r, "lora_alpha": alpha, "use_rslora": options.use_rslora}
    if adapter is None:
        targets = _servable(model, targets_of(model, options.lora_scope), options.adapter_format)
        config = LoraConfig(task_type="CAUSAL_LM", lora_dropout=options.lora_dropout, **settings, **targets)
        return add_adapters(model, config)
    for (field, value), flag in zip(settings.items(), ("lora_r", "lora_alpha", "use_rslora"), strict=True):
        if value not in (getattr(Options, flag), theirs := getattr(adapter.config, field)):
            raise UsageError(f"--{flag} is {value}, but the adapter was made with {theirs}. Leave the flag out.")
    ignored = f", not --use_lora {options.use_lora}," if options.use_lora else ""
    logger.info(f"The adapter's own config{ignored} sets what is adapted. Its rank is {adapter.config.r}.")
    config = dataclasses.replace(adapter.config, lora_dropout=options.lora_dropout or adapter.config.lora_dropout)
    return add_adapters(model, config, as_stock=True)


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
