"""An export's config.json and generation_config.json: the source's own, with only what has changed written into them.

transformers would write today's spelling of every setting. An older release, or a server, then misses `rope_theta` or
`num_experts` and silently takes a default.
"""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_parallel.data.chat.stop_tokens import find_stop_tokens
from moe_parallel.errors import some, warn
from moe_parallel.files.model_folder import MODELOPT_CONFIG, write_json
from moe_parallel.models.classes import class_name, is_text_part
from moe_parallel.pretrained.files import drop_quantization, write_configs
from moe_parallel.pretrained.source import Source

Settings = dict[str, Any]
Place = tuple[str, ...]  # of a setting: the keys of the sub-configs around it, and its own

_DTYPES = ("dtype", "torch_dtype")
# What a trainer sets for the training, and what is dealt with apart.
_NOT_COMPARED = {
    *("use_cache", "output_router_logits", "output_attentions", "output_hidden_states", "router_aux_loss_coef"),
    *("architectures", "transformers_version", "quantization_config", "eos_token_id", *_DTYPES),
}
_TOKEN_IDS = ("bos_token_id", "pad_token_id")


def not_compared(model: PreTrainedModel, source: Source | None, tokenizer: PreTrainedTokenizerBase | None) -> set[str]:
    """Return the names of the settings that keep the source's values in an export.

    They include the token ids that Trainer has only copied from the tokenizer into the configs, which is not a change.
    """
    configs = (model.config, source.config if source else model.config)
    is_resized = len({getattr(config.get_text_config(), "vocab_size", None) for config in configs}) > 1
    if tokenizer is None or is_resized or not model.can_generate():
        return _NOT_COMPARED
    holders = (model.config, model.config.get_text_config(), model.generation_config)
    originals = (source.config, source.config.get_text_config(), source.generation_config) if source else holders
    copied = {
        name
        for name in _TOKEN_IDS
        if all(
            getattr(now, name, None) in (getattr(before, name, None), getattr(tokenizer, name))
            for now, before in zip(holders, originals, strict=True)
        )
    }
    return _NOT_COMPARED | copied


def stop_tokens_of(config: PretrainedConfig | GenerationConfig | None) -> list[int]:
    tokens = getattr(config, "eos_token_id", None)
    if tokens is None and isinstance(config, PretrainedConfig):
        tokens = getattr(config.get_text_config(), "eos_token_id", None)
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def write_generation_config(
    model: PreTrainedModel,
    source: Source | None,
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
    only_if_changed: bool = False,
) -> list[int] | None:
    """Write generation_config.json, including the stop tokens that the tokenizer's chat template trains.

    Return all stop tokens if they differ from the source's, and otherwise None.
    """
    if not (generation := getattr(model, "generation_config", None)):
        return None
    path = source.repo.file(GENERATION_CONFIG_NAME) if source else None
    before = source.generation_config if source else generation
    old, new = (json.loads(each.to_json_string(use_diff=False)) for each in (before, generation))
    changes = {key: new[key] for (key,) in _differences(old, new, not_compared(model, source, tokenizer))}
    if stops := _new_stop_tokens(model, source, tokenizer):
        changes["eos_token_id"] = stops
    if changes or (source is None and not only_if_changed):
        # Not through its save_pretrained, which refuses settings that many released models have.
        settings = json.loads(Path(path).read_bytes() if path else before.to_json_string())
        settings.pop("_from_model_config", None)  # transformers would take config.json's values over these
        write_json(settings | changes, folder / GENERATION_CONFIG_NAME)
    elif path and not only_if_changed:
        shutil.copyfile(path, folder / GENERATION_CONFIG_NAME)
    return stops


def _new_stop_tokens(
    model: PreTrainedModel, source: Source | None, tokenizer: PreTrainedTokenizerBase | None
) -> list[int] | None:
    """Return the export's stop tokens, or None if they equal the source's. Tokens that the source lacks come first."""
    released = source or model
    earlier = stop_tokens_of(released.generation_config) or stop_tokens_of(released.config)
    vocabulary = model.config.get_text_config().vocab_size
    wanted = [] if tokenizer is None else [token for token in find_stop_tokens(tokenizer) if token < vocabulary]
    wanted += stop_tokens_of(model.generation_config) or earlier
    wanted += [token for token in stop_tokens_of(model.config) if token not in stop_tokens_of(released.config)]
    stops = [token for token in dict.fromkeys(wanted) if token not in earlier]
    stops += [token for token in earlier if token in wanted]
    return stops if stops != earlier else None


def write_own_config(
    model: PreTrainedModel, folder: Path, *, dtype: torch.dtype, untied: bool, stops: list[int] | None
) -> None:
    """Write config.json from the model's own config, for a model with no source or of another kind than its source."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [class_name(model)]
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    drop_quantization(config)
    write_configs(model, config, folder)
    if stops:
        settings = json.loads((folder / CONFIG_NAME).read_bytes())
        write_json(_with_stop_tokens(settings, type(config), stops), folder / CONFIG_NAME)


def write_source_config(
    config: PretrainedConfig,
    source: Source,
    folder: Path,
    *,
    dtype: torch.dtype | None,
    untied: bool,
    stops: list[int] | None,
    ignored: set[str] = _NOT_COMPARED,
) -> None:
    """Write the source's config.json, updated with the changes in `config`, which is the model's config.

    Without a `dtype`, the weights have the source's own formats, and the source's quantization settings are kept.
    """
    if dtype is None and (separate := source.repo.file(MODELOPT_CONFIG)):
        shutil.copyfile(separate, folder / MODELOPT_CONFIG)
    path = Path(str(source.repo.file(CONFIG_NAME)))
    original = json.loads(path.read_bytes())
    settings = _with_changes(original, source.config, _wanted(config, source.config, untied), ignored)
    for part in _parts(settings) if dtype else ():
        if part.get("quantization_config"):
            del part["quantization_config"]
            part.pop("expert_dtype", None)  # DeepSeek-V4's, by which a server would take the experts for FP4
        part.update({key: str(dtype).removeprefix("torch.") for key in _DTYPES if part.get(key)})
    if stops:
        settings = _with_stop_tokens(settings, type(source.config), stops)
    if settings == original:
        shutil.copyfile(path, folder / CONFIG_NAME)
    else:
        write_json(settings, folder / CONFIG_NAME)


def add_quantization(quantization: Settings, folder: Path) -> None:
    """Add a `quantization_config` to the config.json in `folder`."""
    settings = json.loads((folder / CONFIG_NAME).read_bytes())
    write_json(settings | {"quantization_config": quantization}, folder / CONFIG_NAME)


def _with_changes(original: Settings, released: PretrainedConfig, wanted: Settings, ignored: set[str]) -> Settings:
    """Return the source's settings with the fewest changes that make transformers read them as `wanted`."""
    changed = list(_differences(_as_settings(released), wanted, ignored))

    def put(base: Settings, places: list[Place]) -> Settings:
        settings = copy.deepcopy(base)
        for place in places:
            _put(settings, released, place, _at(wanted, place))
        return settings

    def misread(settings: Settings) -> list[Place]:
        read = _read(type(released), settings) if changed else released
        return changed if read is None else list(_differences(_as_settings(read), wanted, ignored))

    settings = put(original, [place for place in changed if _spellings(original, released, place)])
    # A setting that the source does not spell out follows from the others, and is added only if it no longer does.
    settings = put(settings, misread(settings))
    if not (names := some(".".join(place) for place in misread(settings))):
        return settings
    respelled = put(json.loads(released.to_json_string()), changed)
    if misread(respelled):
        warn(
            f"transformers will read the export's {names} differently from the trained model's value. Check the "
            "export's config.json."
        )
        return settings
    warn(
        f"The source's config.json cannot hold the new {names}, so the export's config.json uses transformers' current "
        "key names."
    )
    return respelled


def _with_stop_tokens(settings: Settings, config_class: type[PretrainedConfig], stops: list[int]) -> Settings:
    """Return the settings with `stops` as the `eos_token_id` wherever config.json has one.

    A few model families do not accept a list, and get only the first stop token.
    """

    def put(value: int | list[int]) -> Settings:
        changed = copy.deepcopy(settings)
        text = changed.get("text_config", changed)
        naming = [part for part in (changed, text) if part.get("eos_token_id") is not None]
        for part in naming or [text]:
            part["eos_token_id"] = value
        return changed

    takes_a_list = len(stops) > 1 and _read(config_class, put(stops)) is not None
    return put(stops if takes_a_list else stops[0])


def _read(config_class: type[PretrainedConfig], settings: Settings) -> PretrainedConfig | None:
    """Return the config that transformers builds from `settings`, or None if it rejects them.

    The settings go through a file, because infinities have a special spelling there.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_json(settings, Path(folder, CONFIG_NAME))
        try:
            return config_class.from_pretrained(folder)
        except Exception:  # each family validates in its own way
            return None


def _as_settings(config: PretrainedConfig) -> Settings:
    return json.loads(config.to_json_string(use_diff=False))


def _wanted(own: PretrainedConfig, released: PretrainedConfig, untied: bool) -> Settings:
    """Return the model's settings in the structure of the release's config.

    A text-only class has only the text part of that config, so the other parts come from the release.
    """
    settings = _as_settings(own)
    if is_text_part(own, released):
        key = next(key for key in released.sub_configs if getattr(released, key) is released.get_text_config())
        settings = _as_settings(released) | {key: settings}
    for part in _parts(settings):
        if untied and part.get("tie_word_embeddings"):
            part["tie_word_embeddings"] = False
    return settings


def _is_sub_config(key: str, value: Any) -> bool:
    return (
        isinstance(value, dict) and key.endswith("_config") and key not in ("quantization_config", "per_layer_config")
    )


def _parts(settings: Settings) -> list[Settings]:
    return [
        settings,
        *(part for key, value in settings.items() if _is_sub_config(key, value) for part in _parts(value)),
    ]


def _differences(before: Settings, after: Settings, ignored: set[str]) -> Iterator[Place]:
    for key, value in after.items():
        if key in ignored or key.startswith("_"):
            continue
        if _is_sub_config(key, value) and isinstance(before.get(key), dict):
            yield from ((key, *place) for place in _differences(before[key], value, ignored))
        elif before.get(key) != value:
            yield (key,)


def _at(settings: Settings, place: Place) -> Any:
    for key in place:
        settings = settings.get(key, {})
    return settings


def _spellings(settings: Settings, config: PretrainedConfig, place: Place) -> list[str]:
    """Return the keys under which the source's config.json stores the setting at `place`."""
    *around, name = place
    for key in around:
        config = getattr(config, key)
    aliases = [pair for pair in getattr(config, "attribute_map", {}).items() if name in pair]
    names = {name, *(alias for pair in aliases for alias in pair)}
    if name == "rope_parameters":
        names |= {"rope_theta", "rope_scaling"}
    return sorted(names & (_at(settings, tuple(around)) or {}).keys())


def _put(settings: Settings, config: PretrainedConfig, place: Place, value: Any) -> None:
    *around, name = place
    keys, part = _spellings(settings, config, place) or [name], settings
    for key in around:
        part = part.setdefault(key, {})
    if name == "rope_parameters" and name not in keys and "rope_theta" in value:
        scaling = {key: item for key, item in value.items() if key != "rope_theta"}
        part["rope_theta"] = value["rope_theta"]
        if "rope_scaling" in part or scaling != {"rope_type": "default"}:
            part["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
        return
    if name == "rope_parameters":
        keys = [name]
    part.update(dict.fromkeys(keys, value))
