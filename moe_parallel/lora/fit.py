"""Converting an adapter of any format, as it is read, to PEFT's layout and the names of the class that we train."""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from moe_parallel.errors import some, warn
from moe_parallel.lora.factors import Factors, join_rows
from moe_parallel.lora.formats import to_peft
from moe_parallel.lora.per_expert import EXPERT, module_of, projection_rows
from moe_parallel.lora.servers import DELTA_NET_PARTS, delta_net_rows
from moe_parallel.lora.targets import Size, explicit_config, find_targets, require_supported, size_of
from moe_parallel.models.build import build_empty
from moe_parallel.models.classes import TwoClasses, find_two_classes
from moe_parallel.models.moe.find import count_experts, find_experts, has_interface
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.models.vocabulary import vocabulary_size
from moe_parallel.pretrained.adapter import PREFIX, Adapter, View, misfit
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.keys import Conversion, default_keys, key_renamer
from moe_parallel.pretrained.other_layouts import USUAL_NAMES
from moe_parallel.pretrained.own_code import uses_own_code
from moe_parallel.pretrained.spec import ModelSpec

_FACTOR = re.compile(r"(.*)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_WHOLE_TOKEN_LAYER = re.compile(r"\.(embed_tokens|embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")

Read = Callable[[], Factors]


def fit_adapter(spec: ModelSpec, shards_experts: bool) -> ModelSpec:
    """Return the spec with its adapter in our form, and with the class and the tokens that the adapter needs.

    Of the base model, only the config is read.
    """
    adapter = spec.adapter
    assert adapter is not None
    require_supported(adapter.config)
    matches = (_FACTOR.fullmatch(key.removeprefix(PREFIX)) for key in adapter.tensors)
    modules = frozenset(match[1].replace(".base_layer", "") for match in matches if match)
    needs_our_experts = shards_experts or any(".experts." in key for key in adapter.tensors)
    own_code = uses_own_code(spec.configs, spec.may_use_own_code, needs_our_experts, modules)
    config = read_config(spec.configs, own_code)
    fitted, needs_towers = _for_its_class(adapter, config)
    new_tokens = _new_tokens(adapter, vocabulary_size(config))
    return dataclasses.replace(
        spec, adapter=fitted, uses_own_code=own_code, new_tokens=new_tokens, with_towers=needs_towers
    )


def _for_its_class(adapter: Adapter, config: PretrainedConfig) -> tuple[Adapter, bool]:
    """Return the adapter fitted to the model class that it needs, and whether it adapts a vision tower.

    An adapter that adapts no tower gets the names of the text-only class.
    """
    classes = find_two_classes(config)
    names = [key.removeprefix(PREFIX) for key in adapter.tensors]
    if classes and any(map(classes.is_in_whole_decoder, names)):
        adapter = _without_text_only_copies(adapter, classes)
        names = [key.removeprefix(PREFIX) for key in adapter.tensors]
        needs_towers = any(classes.to_text_only(name) is None for name in names)
        fitted = _in_pefts_layout(adapter, classes.whole)
        return fitted if needs_towers else _renamed(fitted, classes.whole, classes.to_text_only), needs_towers
    return _in_pefts_layout(adapter, classes.text_only if classes else build_empty(config, torch.float32)), False


def _without_text_only_copies(adapter: Adapter, classes: TwoClasses) -> Adapter:
    """Undo `for_both_classes`."""

    def originals(names: Collection[str], prefix: str = "") -> list[str]:
        in_whole = [name.removeprefix(prefix) for name in names]
        copies = {prefix + str(classes.to_text_only(name)) for name in in_whole if classes.is_in_whole_decoder(name)}
        return [name for name in names if name not in copies]

    tensors = {key: adapter.tensors[key] for key in originals(adapter.tensors, PREFIX)}
    if len(tensors) == len(adapter.tensors):
        return adapter
    config = dataclasses.replace(
        adapter.config,
        target_modules=originals(adapter.config.target_modules),
        target_parameters=originals(adapter.config.target_parameters or ()) or None,
        modules_to_save=originals(adapter.config.modules_to_save or ()) or None,
    )
    return dataclasses.replace(adapter, config=config, tensors=tensors)


def _new_tokens(adapter: Adapter, size: int) -> tuple[int, ...]:
    """Return the token ids that the adapter adds to a vocabulary of `size` tokens.

    An adapter adds tokens through trainable token rows, or through an embedding or a head that is stored whole.
    """
    ends = [size, *(token + 1 for token in adapter.trained_tokens)]
    ends += [view.shape[0] for key, view in adapter.tensors.items() if _WHOLE_TOKEN_LAYER.search(key)]
    return tuple(range(size, max(ends)))


def with_towers(spec: ModelSpec) -> ModelSpec:
    """Return a resolved spec for a run that needs the vision tower, whether or not its adapter does."""
    adapter = spec.adapter
    if adapter and not spec.with_towers and (classes := find_two_classes(spec.read_config())):
        adapter = _renamed(adapter, classes.text_only, classes.to_whole)
    return dataclasses.replace(spec, adapter=adapter, with_towers=True)


def _renamed(adapter: Adapter, model: PreTrainedModel, rename: Callable[[str], str | None]) -> Adapter:
    """Rename an adapter that fits `model` so that it fits the release's other class (multimodal or text-only)."""

    def renamed(sizes: dict[str, Size]) -> dict[str, Size]:
        return {other: size for name, size in sizes.items() if (other := rename(name))}

    targets = find_targets(model, adapter.config, as_stock=True)
    config = explicit_config(adapter.config, renamed(targets.modules), renamed(targets.parameters | targets.experts))
    if config.modules_to_save:
        config.modules_to_save = [rename(name) or name for name in config.modules_to_save]
    tensors = {f"{PREFIX}{rename(key.removeprefix(PREFIX))}": view for key, view in adapter.tensors.items()}
    return dataclasses.replace(adapter, config=config, tensors=tensors, is_converted=True)


def _in_pefts_layout(adapter: Adapter, model: PreTrainedModel) -> Adapter:
    """Convert an adapter that uses a checkpoint's names to PEFT's layout. Return a stock PEFT adapter unchanged."""
    factors: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for key in adapter.tensors:
        if match := _FACTOR.fullmatch(key.removeprefix(PREFIX)):
            factors[match[1]][match[2] or match[3]] = key
    modules, experts = dict(model.named_modules()), find_experts(model)
    # A server's form fills its gaps with zeros, from which nothing could be learned.
    gaps = [name for name, pair in factors.items() if not EXPERT.fullmatch(name) and _is_zero(adapter, pair)]
    if not experts.keys().isdisjoint(factors):
        if gaps:
            warn(f"Both LoRA factors of {some(gaps)} are only zeros in this adapter, so training cannot change them.")
        return adapter
    if not gaps and all(name.removesuffix(".base_layer") in modules for name in factors):
        return adapter
    if lone := [key for pair in factors.values() if len(pair) < 2 for key in pair.values()]:
        raise misfit(adapter, f"{some(lone)} is stored without its other factor")

    stored: dict[str, Read] = {
        name: functools.partial(_read_factors, adapter, name, pair) for name, pair in factors.items()
    }
    weights = _by_weight(adapter, model, stored)
    sizes, tensors = _as_views(adapter.config, model, weights)
    rename, used = key_renamer(model), {key for pair in factors.values() for key in pair.values()}
    tensors |= {
        PREFIX + rename(key.removeprefix(PREFIX)): view for key, view in adapter.tensors.items() if key not in used
    }
    is_layer = {name: isinstance(modules[name.rpartition(".")[0]], nn.Linear | nn.Embedding) for name in sizes}
    config = explicit_config(
        adapter.config,
        {module_of(name): size for name, size in sizes.items() if is_layer[name]},
        {name: size for name, size in sizes.items() if not is_layer[name]},
    )
    if config.modules_to_save:
        config.modules_to_save = [module_of(rename(f"{name}.weight")) for name in config.modules_to_save]
    adapter.weights.close()
    return dataclasses.replace(adapter, config=config, tensors=tensors, is_converted=True)


def _is_zero(adapter: Adapter, keys: dict[str, str]) -> bool:
    return not any(adapter.tensors[key].read().any() for key in keys.values())


def _read_factors(adapter: Adapter, module: str, keys: dict[str, str]) -> Factors:
    a, b = (adapter.tensors[keys[name]].read() for name in "AB")
    rank, alpha = size_of(adapter.config, module)
    if a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] == rank:
        raise misfit(
            adapter, f"{module} has factors of {list(a.shape)} and {list(b.shape)}, and rank {rank} in its config"
        )
    return Factors(a, b, alpha / _divisor(adapter.config, rank)).without_padding()


def _divisor(config: LoraConfig, rank: int) -> float:
    return math.sqrt(rank) if config.use_rslora else rank


def _by_weight(adapter: Adapter, model: PreTrainedModel, stored: dict[str, Read]) -> dict[str, Read]:
    """Regroup the readers of the stored factors from the checkpoint's module names to the model's weight names."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters(remove_duplicate=False)}
    rename, experts = key_renamer(model), find_experts(model)
    # For each weight: the parts of it that are stored, by expert. A dense weight counts as one expert.
    parts: defaultdict[str, defaultdict[int, list[tuple[slice, Read]]]] = defaultdict(lambda: defaultdict(list))
    unknown = {}

    @functools.cache
    def experts_in(block: str) -> str | None:
        layer = re.match(r".*?\.\d+\.", rename(f"{block}.0.weight"))
        return next(
            (name for name in experts if layer and name.startswith(layer[0]) and has_interface(experts[name])), None
        )

    def rows_of_expert(owner: str, leaf: str) -> tuple[str, slice] | None:
        spec = ExpertsSpec.of(experts[owner])
        for projection in spec.projections:
            outputs = spec.shape(experts[owner].get_parameter(projection))[1]
            if rows := ({projection: slice(None)} | projection_rows(spec, projection, outputs)).get(
                USUAL_NAMES.get(leaf, leaf)
            ):
                return f"{owner}.{projection}", rows
        return None

    for module, read in stored.items():
        block, _, leaf = module.rpartition(".")
        names = (rename(f"{module}.weight"), rename(module), f"{module}.weight")
        if (match := EXPERT.fullmatch(module)) and (owner := experts_in(match[1])):
            if (found := rows_of_expert(owner, leaf)) and int(match[2]) < count_experts({owner: experts[owner]}):
                parts[found[0]][int(match[2])].append((found[1], read))
                continue
        elif weight := next((name for name in names if len(shapes.get(name, ())) == 2), None):
            parts[weight][0].append((slice(None), read))
            continue
        elif leaf in DELTA_NET_PARTS and (joined := rename(f"{block}.in_proj_qkv.weight")) in shapes:
            parts[joined][0].append((delta_net_rows(model.config.get_text_config())[leaf], read))
            continue
        unknown[module] = read

    weights: dict[str, Read] = {
        name: functools.partial(_assemble, adapter, model, name, found) for name, found in parts.items()
    }
    for conversion in default_keys(model, shapes).conversions if unknown else ():
        if len(conversion.shapes) == 1 and (convert := unknown.pop(module_of(min(conversion.shapes)), None)):
            weights |= {
                name: functools.partial(_converted, model, conversion, name, convert) for name in conversion.targets
            }
    if unknown:
        raise misfit(adapter, f"the model has no place for {some(sorted(unknown))}")
    return weights


def _converted(model: PreTrainedModel, conversion: Conversion, weight: str, read: Read) -> Factors:
    factors = read()
    if conversion.only_transposes:
        return factors.transposed()
    return Factors(factors.a, conversion.run(model, lambda key: factors.b)[weight], factors.scale)


def _assemble(
    adapter: Adapter, model: PreTrainedModel, weight: str, parts: dict[int, list[tuple[slice, Read]]]
) -> Factors:
    """Assemble one weight's adapter from its stored parts. An expert with no stored part gets zeros."""
    owner, parameter = model.get_submodule(weight.rpartition(".")[0]), model.get_parameter(weight)
    if parameter.ndim == 3:
        count, outputs, inputs = ExpertsSpec.of(owner).shape(parameter)
    else:
        count, (outputs, inputs) = 1, parameter.shape[::-1] if isinstance(owner, nn.Embedding) else parameter.shape
    joined = {}
    for expert, listed in parts.items():
        read = [(rows, read()) for rows, read in listed]
        for rows, factors in read:
            if (shape := [len(factors.b), factors.a.shape[1]]) != (needed := [len(range(outputs)[rows]), inputs]):
                raise misfit(adapter, f"a part of {weight} is adapted as {shape}, and the model's is {needed}")
        joined[expert] = join_rows(read, outputs)
    first, rank = next(iter(joined.values())), max(factors.rank for factors in joined.values())
    if parameter.ndim == 2:
        return first
    absent = Factors.zeros(first, outputs, inputs)
    experts = [joined.get(expert, absent).with_scale(first.scale).with_rank(rank) for expert in range(count)]
    stacked = Factors(torch.stack([each.a for each in experts]), torch.stack([each.b for each in experts]), first.scale)
    return stacked.transposed() if ExpertsSpec.of(owner).reverses_adapters else stacked


def _as_views(
    config: LoraConfig, model: PreTrainedModel, weights: dict[str, Read]
) -> tuple[dict[str, Size], dict[str, View]]:
    """Return each weight's rank and alpha, and lazy views of the adapter's tensors in PEFT's layout.

    No tensor is kept in memory: each is read again when it is loaded.
    """
    sizes, shapes, idle = {}, {}, []
    for weight, read in weights.items():
        if (factors := read()).rank:  # a server's form fills its gaps with zeros
            alpha = factors.scale * _divisor(config, factors.rank)
            sizes[weight] = factors.rank, round(alpha) if math.isclose(alpha, round(alpha)) else alpha
            shapes[weight] = {"A": factors.a.shape, "B": factors.b.shape}
            if factors.a.ndim == 3 and not (factors.a.flatten(1).any(1) | factors.b.flatten(1).any(1)).all():
                idle.append(weight)
    if idle:
        warn(
            f"The adapter has nothing for some of the experts of {some(idle)}. Training will not change those experts "
            "either."
        )

    @functools.lru_cache(maxsize=1)
    def read_weight(weight: str) -> Factors:
        return weights[weight]()

    def read_factor(key: str, weight: str, factor: str) -> Tensor:
        return to_peft(key, getattr(read_weight(weight), factor.lower())).contiguous()

    views = {}
    for weight in sizes:
        owner, _, leaf = weight.rpartition(".")
        is_inner = leaf.endswith("up_proj") and f"{owner}.down_proj" in sizes
        form = "lora_embedding_{}" if isinstance(model.get_submodule(owner), nn.Embedding) else "lora_{}.weight"
        for factor, shape in shapes[weight].items():
            key = f"{PREFIX}{owner}{'.base_layer' if is_inner else ''}.{form.format(factor)}"
            stored = tuple(to_peft(key, torch.empty(shape, device="meta")).shape)
            views[key] = View(stored, functools.partial(read_factor, key, weight, factor))
    return sizes, views
