"""Changing a model's config as it loads, just as if its config.json had been edited, and scaling its RoPE that way.

Overrides are a dict in the form of config.json. A key may have dots in place of nested dicts. A dict is merged into the
setting that it names, and a setting of the text model needs no `text_config` before it.
"""

import copy
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from moe_parallel.errors import UsageError, either, first_line, setting, some
from moe_parallel.models.moe.structure import TOP_K_NAMES
from moe_parallel.models.packing.adaptive_rope import context_length
from moe_parallel.pretrained.files import drop_quantization
from moe_parallel.pretrained.repo import Repo

Overrides = Mapping[str, Any]
KeyPath = tuple[str, ...]  # the keys that lead to a value through nested dicts
ROPE_SCALINGS = ("yarn", "linear")

_ROPE = "rope_parameters"
_OLDER_NAMES: dict[str, KeyPath] = {"rope_scaling": (_ROPE,), "rope_theta": (_ROPE, "rope_theta")}
_OF_ANY_ROPE = {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
_OF_A_TYPE = {*RopeParameters.__annotations__, "type", "mscale", "mscale_all_dim", "truncate"} - _OF_ANY_ROPE
# Other flags decide these, or the files of the weights do.
_FIXED = {"model_type", "architectures", "auto_map", "transformers_version"}
_FIXED |= {"dtype", "torch_dtype", "vocab_size", "router_aux_loss_coef"}


class RopeScaling(NamedTuple):
    kind: str  # one of ROPE_SCALINGS
    length: int  # the context that the model is to have


def overridden(config: PretrainedConfig, repo: Repo, overrides: Overrides, is_new: bool = False) -> PretrainedConfig:
    """Return the `config` of `repo` with these overrides, and with all that transformers derives from them.

    If the overrides are new, a key that the config lacks is refused. In recorded overrides, such a key belongs to a
    part that this class of the model does not have, and is skipped.
    """
    if not overrides:
        return config
    stored = PretrainedConfig.get_config_dict(repo.name, **repo.loading_options())[0]
    values: dict[KeyPath, Any] = {}
    # The type comes first, because it decides which of RoPE's settings stay.
    for path, value in sorted(_leaves(overrides), key=lambda leaf: leaf[0][-1] not in ("rope_type", "type")):
        if found := _locate(config, path):
            name, within, before = found
            values[name] = _with_value(values.get(name, copy.deepcopy(before)), name, within, value)
        elif is_new:
            raise _unknown(config, repo, path)
    for name, value in values.items():
        if is_new and name[-1] == _ROPE:
            _check_rope(value, functools.reduce(getattr, name, config))
        _store(stored, config, name, value)
    try:
        changed = type(config).from_dict(stored | {"model_type": config.model_type})
    except Exception as error:  # each family validates in its own way
        names = ", ".join(".".join(name) for name in values)
        cause = first_line(error.__cause__ or error)
        raise UsageError(
            f"transformers refuses the config with the new {names} ({cause}). Correct the overrides."
        ) from error
    for name, value in values.items():
        now = functools.reduce(getattr, name, changed)
        if not dict(_leaves({"": value})).items() <= dict(_leaves({"": now})).items():
            raise UsageError(
                f"transformers works out {'.'.join(name)} from other settings. Override those settings instead."
            )
    drop_quantization(changed)
    changed.name_or_path = config.name_or_path
    if not hasattr(config, "auto_map"):
        vars(changed).pop("auto_map", None)
    return changed


def resolve_overrides(
    config: PretrainedConfig, repo: Repo, earlier: Overrides, new: Overrides, scaling: RopeScaling | None
) -> dict[str, Any]:
    """Return the whole value of each setting that the `earlier` overrides, the `new` ones and the `scaling` change.

    That is what an adapter or a checkpoint records, and what a server takes.
    """
    leaves = {".".join(path): value for path, value in (*_leaves(earlier), *_leaves(new))}
    of_other_parts = {".".join(path) for path, _ in _leaves(earlier) if not _locate(config, path)}
    overridden(config, repo, {key: leaves[key] for key in leaves if key not in of_other_parts}, is_new=True)
    if scaling:
        scaled = _scaled_rope(overridden(config, repo, leaves), scaling)
        leaves |= {".".join(path): value for path, value in _leaves(scaled, ("text_config",))}
    changed = overridden(config, repo, leaves)
    text = vars(changed.get_text_config())
    rope = text.get(_ROPE) or {}
    if rope != vars(config.get_text_config()).get(_ROPE) and "yarn" in str(rope):
        leaves["text_config.max_position_embeddings"] = context_length(changed)  # at which vLLM caps a request
        if text.get("head_dim", 0) is None:  # as Mixtral's, on which transformers' YaRN fails
            leaves["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    return _changes(config, overridden(config, repo, leaves))


def merged_overrides(earlier: Overrides, later: Overrides) -> dict[str, Any]:
    """Return the `earlier` resolved overrides with the `later` ones, which may be those of the text-only class."""
    if "text_config" in earlier and "text_config" not in later:
        later = {"text_config": later}
    shared = [key for key in later if key.endswith("_config") and key in earlier]
    return {**earlier, **later} | {key: earlier[key] | later[key] for key in shared}


def has_overrides(config: PretrainedConfig, overrides: Overrides) -> bool:
    """Whether the config has the values of these resolved overrides, as far as it has their settings."""
    located = ((_locate(config, path), value) for path, value in _leaves(overrides))
    return all(functools.reduce(dict.get, found[1], found[2]) == value for found, value in located if found)


def require_possible_routing(overrides: Overrides, config: PretrainedConfig, experts: int) -> None:
    """Refuse overrides with which a router could not choose among a layer's `experts`. `config` has the overrides."""
    given, text = {path[-1]: value for path, value in _leaves(overrides)}, config.get_text_config()
    if "n_group" in given and hasattr(text, "topk_group"):
        given["topk_group"] = text.topk_group
    groups = getattr(text, "n_group", None) or 1
    # DeepSeek-V3 scores a group by its two best experts.
    allowed: dict[str, Sequence[int]] = {"n_group": [n for n in range(1, experts // 2 + 1) if experts % n == 0]}
    allowed |= dict.fromkeys(TOP_K_NAMES, range(1, experts + 1)) | {"topk_group": range(1, groups + 1)}
    for name, values in allowed.items() if experts > 1 else ():
        found = given.get(name, [])
        if any(each not in values for each in (found if isinstance(found, list | tuple) else [found])):
            choices = f"a number from 1 to {len(values)}" if isinstance(values, range) else either(map(str, values))
            raise UsageError(
                f"With the config overrides, {name} is {json.dumps(found)}, so a router could not choose among its "
                f"{experts} experts. Set {name} to {choices}."
            )


def _unknown(config: PretrainedConfig, repo: Repo, path: KeyPath) -> UsageError:
    rope = vars(config.get_text_config()).get(_ROPE) or {}
    if path[-1] in _FIXED:
        advice = "The model's files or another option decide it, so leave it out."
    elif "rope" in path[0] and rope and "rope_type" not in rope:
        advice = f"This model has several RoPEs, so name one, as in {_ROPE}.{min(rope)}.rope_theta."
    else:
        advice = "Check its spelling against the model's config.json."
    return UsageError(f"{'.'.join(path)} is no setting of the config of {repo} that can be overridden. {advice}")


def _check_rope(rope: Any, before: Any) -> None:
    """Refuse new RoPE parameters that transformers would ignore, or would fail on only as it builds the model."""
    if not isinstance(rope, dict):
        raise UsageError(f"{_ROPE} takes a mapping, not {rope!r}.")
    before = before or {}
    for key, value in ((key, value) for key, value in rope.items() if value != before.get(key)):
        if isinstance(value, dict):
            _check_rope(value, before.get(key))
        elif key == "rope_type":
            if value not in (kinds := ("default", *ROPE_INIT_FUNCTIONS)):
                raise UsageError(f"RoPE's type is {either(kinds)}, not {value!r}.")
        elif isinstance(value, str):
            raise UsageError(f"RoPE's {key} takes a number, not {value!r}. Put a space between two overrides.")
        elif key in _OF_A_TYPE and rope.get("rope_type") == "default":
            raise UsageError(f"RoPE's {key} has no effect on an unscaled model. Use {setting('rope_scaling')}.")


def _scaled_rope(config: PretrainedConfig, scaling: RopeScaling) -> dict[str, Any]:
    """Return the overrides that stretch the model's context to the scaling's length."""
    name, text = setting("rope_scaling", scaling.kind), config.get_text_config()
    if scaling.kind not in ROPE_SCALINGS:
        raise UsageError(f"{setting('rope_scaling')} takes {either(ROPE_SCALINGS)}, not {scaling.kind!r}.")
    rope, key, context = getattr(text, _ROPE, None) or {}, _ROPE, context_length(config)
    if "full_attention" in rope:  # a sliding window sees no greater distances than before
        rope, key = rope["full_attention"] or {}, f"{_ROPE}.full_attention"
    if rope and "rope_type" not in rope:
        raise UsageError(
            f"{name} is set, but this model has a RoPE for each of {some(rope)}. Change their parameters with "
            f"{setting('config_overrides')}."
        )
    if not (context and (kind := rope.get("rope_type"))):
        raise UsageError(f"{name} is set, but this model has no RoPE, or states no context. Leave it out.")
    if kind not in ("default", scaling.kind):
        raise UsageError(
            f"{name} is set, but this model's RoPE is of the type {kind} already. Change its parameters with "
            f"{setting('config_overrides')}."
        )
    if scaling.length <= context:
        if kind == scaling.kind:  # as when a run goes on from its own adapter or export
            return {}
        raise UsageError(
            f"{name} is set, but {scaling.length:,} tokens fit the model's context of {context:,}. Raise "
            f"{setting('max_seq_length')}, or leave the scaling out."
        )
    if scaling.kind == "linear":
        return {key: {"rope_type": "linear", "factor": scaling.length / text.max_position_embeddings}}
    original = rope.get("original_max_position_embeddings") or text.max_position_embeddings
    yarn = {"rope_type": "yarn", "factor": scaling.length / original, "original_max_position_embeddings": original}
    return {key: yarn, "max_position_embeddings": scaling.length}


def _leaves(overrides: Overrides, around: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in overrides.items():
        path = (*around, *str(key).split("."))
        yield from _leaves(value, path) if isinstance(value, Mapping) else [(path, value)]


def _locate(config: PretrainedConfig, path: KeyPath) -> tuple[KeyPath, KeyPath, Any] | None:
    """Return the full name of the setting that `path` leads into, the rest of the path, and the setting's value."""
    first, rest = path[0], path[1:]
    if isinstance(part := vars(config).get(first), PretrainedConfig):
        found = _locate(part, rest) if rest else None
        return found and ((first, *found[0]), *found[1:])
    if first == "text_config" and rest:  # in a checkpoint of a text-only class
        return _locate(config, rest)
    own_name: KeyPath = _OLDER_NAMES.get(first) or (config.attribute_map.get(first, first),)
    first, *within = own_name + rest
    if first not in vars(config) or first in _FIXED or first.startswith("_"):
        return _locate(config, ("text_config", *path)) if "text_config" in vars(config) else None
    within = ["rope_type" if first == _ROPE and key == "type" else key for key in within]
    holder = value = vars(config)[first]
    for key in within:
        is_of_rope = isinstance(holder, dict) and "rope_type" in holder and key in _OF_ANY_ROPE | _OF_A_TYPE
        if not (is_of_rope or (isinstance(holder, dict) and key in holder)):
            return None
        holder = holder.get(key)
    return (first,), tuple(within), value


def _with_value(whole: Any, name: KeyPath, within: KeyPath, value: Any) -> Any:
    """Return a setting's `whole` value, with `value` at the path `within` it."""
    if name[-1] == _ROPE and not within and value is None:  # as config.json says that RoPE is not scaled
        within, value = ("rope_type",), "default"
    if not within:
        return value
    holder = functools.reduce(dict.__getitem__, within[:-1], whole)
    if name[-1] == _ROPE and within[-1] == "rope_type" and holder.get("rope_type") != value:
        for key in holder.keys() & _OF_A_TYPE:
            del holder[key]
    holder[within[-1]] = value
    return whole


def _store(stored: dict[str, Any], config: PretrainedConfig, name: KeyPath, value: Any) -> None:
    """Put a value into the content of config.json, and remove the setting's other spellings."""
    for key in name[:-1]:
        config = getattr(config, key)
        stored = stored.setdefault(key, config.to_dict())
    others = [alias for alias, own in config.attribute_map.items() if own == name[-1]]
    for key in (*others, *(_OLDER_NAMES if name[-1] == _ROPE else ())):
        stored.pop(key, None)
    stored[name[-1]] = value


def _changes(before: PretrainedConfig, after: PretrainedConfig) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in vars(after).items():
        if isinstance(value, PretrainedConfig):
            found |= {key: inner} if (inner := _changes(getattr(before, key), value)) else {}
        elif not (key.startswith("_") or key in _FIXED) and value != vars(before).get(key):
            found[key] = value
    return found
