"""An adapter's tensors and config as they are written, in each `adapter_format`."""

import copy
import dataclasses
import math
import re
from collections import Counter
from dataclasses import dataclass

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel

from moe_parallel.errors import UsageError, either, setting, some
from moe_parallel.export.merge import find_deltas
from moe_parallel.lora import servers
from moe_parallel.lora.factors import Factors
from moe_parallel.lora.formats import adapter_config, exported_names, to_peft
from moe_parallel.lora.per_expert import by_stored_name, module_of, target_modules
from moe_parallel.lora.targets import explicit_config
from moe_parallel.lora.token_rows import TOKEN_ROWS
from moe_parallel.models.classes import TwoClasses, class_name
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.models.wrappers import Model, base_name, base_tensors, unwrap
from moe_parallel.pretrained.adapter import PREFIX
from moe_parallel.pretrained.keys import KeyMap
from moe_parallel.pretrained.load import is_draft_layer
from moe_parallel.pretrained.source import Source, find_origin, release_keys

ADAPTER_FORMATS = ("peft", "per-expert", "vllm", "sglang")


@dataclass(frozen=True)
class AdapterFiles:
    config: LoraConfig
    tensors: dict[str, Tensor]


def require_format(adapter_format: str, text_only: bool) -> None:
    if adapter_format not in ADAPTER_FORMATS:
        raise UsageError(f"There is no {setting('adapter_format', adapter_format)}. Use {either(ADAPTER_FORMATS)}.")
    if text_only and adapter_format != "peft":
        raise UsageError(
            f"{setting('text_only_adapter')} is for PEFT, and conflicts with "
            f"{setting('adapter_format', adapter_format)}. Leave one out."
        )


def empty_adapter(model: Model) -> dict[str, Tensor]:
    """Return the adapter's tensors on the meta device, with which an export can be tried before the training."""
    tensors = model.state_dict(keep_vars=True)
    return {
        key: to_peft(key, torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta"))
        for key, name in exported_names(model).items()
    }


def convert_adapter(
    model: Model, tensors: dict[str, Tensor], source: Source | None, adapter_format: str, text_only: bool
) -> AdapterFiles:
    """Convert an adapter to the tensors and the config of `adapter_format`.

    `tensors` holds the whole adapter in PEFT's layout, under the keys of the model's own class.
    """
    base, config = unwrap(model), adapter_config(model)
    if source:
        config.base_model_name_or_path, config.revision = source.repo.name, source.repo.commit
    classes = source.classes if source else None
    if adapter_format == "peft":
        return _for_class(base, AdapterFiles(config, tensors), classes, text_only)

    adapters, others = _as_factors(model, tensors)
    if adapter_format in servers.SERVERS:
        _require_servable(base, source, adapter_format, adapters, others)
        adapters = servers.with_whole_groups(base, adapter_format, adapters)
    if adapter_format == "vllm" and class_name(classes.whole if classes else base) in servers.VLLM_FUSED:
        return _for_class(base, _fused(config, adapters), classes, text_only=False)

    origin = find_origin(base, source)
    keys = release_keys(base, base_tensors(base), source, origin)
    keys.unused = [key for key in origin.carried if not is_draft_layer(key, base)] if origin else []
    stored = by_stored_name(base, keys, adapters)
    if adapter_format in servers.SERVERS:
        stored = servers.in_servers_names(base, adapter_format, stored)
    targets = target_modules(stored, keys)
    targets = servers.sglang_targets(targets) if adapter_format == "sglang" else targets
    return _per_module(base, config, keys, stored, others, targets)


def served_forms(model: Model, source: Source | None, tensors: dict[str, Tensor]) -> tuple[str, ...]:
    """Return the formats in which a server is known to apply the whole adapter. "per-expert" stands for llama.cpp."""
    if source is None or any(".lora_" not in key for key in tensors):
        return ()
    base, weights = unwrap(model), list(find_deltas(model))
    checked = [form for form, families in servers.CHECKED.items() if source.config.model_type in families]
    return tuple(form for form in checked if not servers.unservable(base, form, weights))


def _as_factors(model: Model, tensors: dict[str, Tensor]) -> tuple[dict[str, Factors], dict[str, Tensor]]:
    """Return the low-rank factors by the name of their weight, and the tensors that are stored whole by their key."""
    own = model.state_dict(keep_vars=True)
    keys = {own[name]: key for key, name in exported_names(model).items()}
    adapters, others = {}, dict(tensors)
    for weight, delta in find_deltas(model).items():
        a, b = others.pop(keys[delta.a]), others.pop(keys[delta.b])
        if delta.a.ndim == 3:
            a, b = a.view(delta.a.shape), b.view(*delta.b.shape[1:], len(a) // delta.a.shape[1]).permute(2, 0, 1)
        adapters[weight] = Factors(a, b, delta.scale)
        if a.ndim == 3 and ExpertsSpec.of(unwrap(model).get_submodule(weight.rpartition(".")[0])).reverses_adapters:
            adapters[weight] = adapters[weight].transposed()
    return adapters, others


def _require_servable(
    model: PreTrainedModel, source: Source | None, server: str, adapters: dict[str, Factors], others: dict[str, Tensor]
) -> None:
    name = servers.SERVERS[server]
    advice = (
        f"Merge the adapter and serve the merged model: leave {setting('adapter_format')} out, and pass "
        f"{setting('merge_lora', True)}."
    )
    if source is None:
        raise UsageError(
            f"What {name} loads depends on the base model, which cannot be read. Name the base model's folder."
        )
    if others:
        whole = some(base_name(key.removeprefix(PREFIX)) for key in others)
        raise UsageError(
            f"{name} takes only low-rank factors, and the adapter stores {whole} whole, as modules_to_save, a trained "
            f"bias or new tokens do. {advice}"
        )
    if refused := servers.unservable(model, server, list(adapters)):
        kind = next(iter(refused.values()))
        weights = some(module_of(weight) for weight in refused if refused[weight] == kind)
        raise UsageError(f"{name} would not apply the adapter of {kind}: {weights}. {advice}")


def _with_one_size(config: LoraConfig, adapters: dict[str, Factors]) -> tuple[LoraConfig, dict[str, Factors]]:
    """Give all adapters one rank and one alpha without rsLoRA, which is all that servers support.

    Lower ranks are zero-padded, and differing scales are folded into B.
    """
    rank = max(factors.rank for factors in adapters.values())
    scale = Counter(factors.scale for factors in adapters.values()).most_common(1)[0][0]
    alpha = round(scale * rank) if math.isclose(scale * rank, round(scale * rank)) else scale * rank
    config = dataclasses.replace(config, r=rank, lora_alpha=alpha, use_rslora=False, rank_pattern={}, alpha_pattern={})
    return config, {name: factors.with_scale(scale).with_rank(rank) for name, factors in adapters.items()}


def _fused(config: LoraConfig, adapters: dict[str, Factors]) -> AdapterFiles:
    """Return the adapter in PEFT's own fused layout. Both projections of adapted experts must have an adapter."""
    config, adapters = _with_one_size(config, adapters)
    tensors = {}
    for weight, factors in adapters.items():
        owner, _, leaf = weight.rpartition(".")
        module = f"{owner}.base_layer" if leaf.endswith("up_proj") else owner
        for name, tensor in (("lora_A", factors.a), ("lora_B", factors.b)):
            key = f"{PREFIX}{module}.{name}.weight"
            tensors[key] = to_peft(key, tensor)
    size = config.r, config.lora_alpha
    modules = {module_of(weight): size for weight, factors in adapters.items() if factors.a.ndim == 2}
    experts = {weight: size for weight, factors in adapters.items() if factors.a.ndim == 3}
    return AdapterFiles(explicit_config(config, modules, experts), tensors)


def _per_module(
    model: PreTrainedModel,
    config: LoraConfig,
    keys: KeyMap,
    stored: dict[str, Factors],
    others: dict[str, Tensor],
    targets: list[str],
) -> AdapterFiles:
    config, stored = _with_one_size(config, stored)
    names = [name for name, module in model.named_modules() if len(getattr(module, "lora_embedding_A", ()))]
    embeddings = {module_of(keys.pieces[f"{base_name(name)}.weight"][0].key) for name in names}
    tensors: dict[str, Tensor] = {}
    for module, factors in stored.items():
        form = "lora_embedding_{}" if module in embeddings else "lora_{}.weight"
        tensors |= {
            f"{PREFIX}{module}.{form.format('A')}": factors.a,
            f"{PREFIX}{module}.{form.format('B')}": factors.b,
        }
    renamed = {}  # the checkpoint's name for each module that is stored whole
    for key, tensor in others.items():
        if key.endswith(TOKEN_ROWS):
            name = f"{key.removeprefix(PREFIX).removesuffix(TOKEN_ROWS)}.weight"
            tensors[PREFIX + module_of(keys.pieces[name][0].key if name in keys.pieces else name) + TOKEN_ROWS] = tensor
            continue
        name = base_name(key.removeprefix(PREFIX))
        owner, _, leaf = (keys.pieces[name][0].key if name in keys.pieces else name).rpartition(".")
        tensors[f"{PREFIX}{owner}{'.base_layer' if '.base_layer.' in key else ''}.{leaf}"] = tensor
        renamed[name.rpartition(".")[0]] = owner
    to_save: list[str] = []
    for module in config.modules_to_save or ():
        stored_as = sorted(new for old, new in renamed.items() if old.endswith(module))
        to_save += [module] if all(new.endswith(module) for new in stored_as) else stored_as
    config = dataclasses.replace(
        config, target_modules=targets, target_parameters=None, modules_to_save=to_save or None
    )
    return AdapterFiles(config, tensors)


def _for_class(
    model: PreTrainedModel, files: AdapterFiles, classes: TwoClasses | None, text_only: bool
) -> AdapterFiles:
    """Rename an adapter in PEFT's layout for the release's own class, or with `text_only` for the text-only class."""
    if classes is None:
        return files
    to_whole = classes.to_whole if classes.is_text_only(model) else str
    tensors = {to_whole(key.removeprefix(PREFIX)): tensor for key, tensor in files.tensors.items()}
    in_text = {name: classes.to_text_only(name) for name in tensors}
    if text_only and (towers := [name for name in tensors if in_text[name] is None]):
        raise UsageError(
            f"The text-only class has no place for {some(towers)}. Leave {setting('text_only_adapter')} out."
        )

    def in_config(own: str) -> str:
        whole = to_whole(own)
        return (classes.to_text_only(whole) or whole) if text_only else whole

    config = copy.deepcopy(files.config)
    saved = [name for name, _ in model.named_modules() if name.endswith(tuple(config.modules_to_save or ()))]
    config.modules_to_save = sorted({in_config(base_name(name)) for name in saved}) or None
    config.target_modules = sorted(map(in_config, config.target_modules))
    config.target_parameters = sorted(map(in_config, config.target_parameters or ())) or None
    for field in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, field).items()
        setattr(config, field, {re.escape(in_config(name.replace("\\", ""))): size for name, size in patterns})
    return AdapterFiles(config, {f"{PREFIX}{in_text[name] if text_only else name}": t for name, t in tensors.items()})


def for_both_classes(files: AdapterFiles, classes: TwoClasses | None) -> AdapterFiles:
    """Add the text-only class's names to a PEFT adapter that has those of the release's own class.

    AutoModelForCausalLM builds the text-only class, and servers the other. PEFT takes the names that its model has, and
    skips the rest. An adapter of a tower stays as it is, so that PEFT refuses to load only a part of it.
    """
    if classes is None or any(classes.to_text_only(key.removeprefix(PREFIX)) is None for key in files.tensors):
        return files

    def both(name: str) -> list[str]:
        return [name, classes.to_text_only(name) or name]

    config = copy.deepcopy(files.config)
    for field in ("target_modules", "target_parameters", "modules_to_save"):
        if names := getattr(config, field):
            setattr(config, field, sorted({each for name in names for each in both(name)}))
    for field in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, field).items()
        either_name = {"|".join(map(re.escape, both(name.replace("\\", "")))): size for name, size in patterns}
        setattr(config, field, either_name)
    tensors = {PREFIX + each: t for key, t in files.tensors.items() for each in both(key.removeprefix(PREFIX))}
    return AdapterFiles(config, tensors)
