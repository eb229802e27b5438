"""An export's config.json and generation_config.json: the source's own, with only what has changed written into them.

transformers would write today's spelling of every setting. An older release, or a server, then misses `rope_theta` or
`num_experts` and silently takes a default.
"""

import copy
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_parallel.checkpoint.hf.files import drop_quantization, find_file
from moe_parallel.checkpoint.hf.source import Source
from moe_parallel.checkpoint.hf.writer import write_configs
from moe_parallel.errors import some, warn
from moe_parallel.models.classes import class_name

Settings = dict[str, Any]
Place = tuple[str, ...]  # of a setting: the keys of the sub-configs around it, and its own

_DTYPES = ("dtype", "torch_dtype")
# What a trainer sets for the training, and what is dealt with apart.
_NOT_COMPARED = {
    *("use_cache", "output_router_logits", "output_attentions", "output_hidden_states", "router_aux_loss_coef"),
    *("architectures", "transformers_version", "quantization_config", "eos_token_id", *_DTYPES),
}
# Trainer copies these from the tokenizer. They are a change of the model only along with its vocabulary.
_TOKEN_IDS = {"bos_token_id", "pad_token_id"}


def stop_tokens_of(config: PretrainedConfig | GenerationConfig | None) -> list[int]:
    tokens = getattr(config, "eos_token_id", None)
    if tokens is None and isinstance(config, PretrainedConfig):
        tokens = getattr(config.get_text_config(), "eos_token_id", None)
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def write_generation_config(
    model: PreTrainedModel, source: Source | None, trained: Sequence[int], folder: Path, only_if_changed: bool = False
) -> list[int] | None:
    """Make the `trained` tokens stop tokens. Return all stop tokens, if they differ from the source's."""
    if not (generation := getattr(model, "generation_config", None)):
        return None
    path = find_file(source.name, GENERATION_CONFIG_NAME) if source else None
    before = generation
    if source:
        before = (
            GenerationConfig.from_pretrained(source.name) if path else GenerationConfig.from_model_config(source.config)
        )
    earlier = stop_tokens_of(before) or stop_tokens_of(source.config if source else model.config)
    wanted = [*trained, *(stop_tokens_of(generation) or earlier)]
    stops = [token for token in dict.fromkeys(wanted) if token not in earlier]
    stops += [token for token in earlier if token in wanted]

    old, new = (json.loads(each.to_json_string(use_diff=False)) for each in (before, generation))
    changes = {key: new[key] for (key,) in _differences(old, new, _ignored(model, source))}
    if stops != earlier:
        changes["eos_token_id"] = stops
    if changes or (source is None and not only_if_changed):
        # Not through its save_pretrained, which refuses settings that many released models have.
        settings = json.loads(Path(path).read_bytes() if path else before.to_json_string())
        settings.pop("_from_model_config", None)  # transformers would take config.json's values over these
        write_json(settings | changes, folder / GENERATION_CONFIG_NAME)
    elif path and not only_if_changed:
        shutil.copyfile(path, folder / GENERATION_CONFIG_NAME)
    return stops if stops != earlier else None


def write_own_config(
    model: PreTrainedModel, folder: Path, *, dtype: torch.dtype, untied: bool, stops: list[int] | None
) -> None:
    """For a model with no source, or of another kind than its source."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [class_name(model)]
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    drop_quantization(config)
    write_configs(model, config, folder)
    if stops:
        _write_stop_tokens(type(config), stops, folder)


def write_source_config(
    model: PreTrainedModel, source: Source, folder: Path, *, dtype: torch.dtype, untied: bool, stops: list[int] | None
) -> None:
    path = Path(str(find_file(source.name, CONFIG_NAME)))
    original, before = json.loads(path.read_bytes()), _as_settings(source.config)
    wanted = _wanted(model.config, source.config, untied)
    ignored = _ignored(model, source)
    changed = list(_differences(before, wanted, ignored))

    def attempt(base: Settings, places: Sequence[Place]) -> list[Place]:
        """Write these changes, and return the settings that transformers then reads wrongly."""
        settings = copy.deepcopy(base)
        for place in places:
            _put(settings, source.config, place, _at(wanted, place))
        for part in _parts(settings):
            if part.get("quantization_config"):
                del part["quantization_config"]
            part.update({key: str(dtype).removeprefix("torch.") for key in _DTYPES if part.get(key)})
        if settings == original:
            shutil.copyfile(path, folder / CONFIG_NAME)
        else:
            write_json(settings, folder / CONFIG_NAME)
        read = _read(type(source.config), folder) if changed else source.config
        return changed if read is None else list(_differences(_as_settings(read), wanted, ignored))

    # A setting that the source does not spell out follows from the others, and is added only if it no longer does.
    spelled = [place for place in changed if _spellings(original, source.config, place)]
    if (missed := attempt(original, spelled)) and (wrong := attempt(original, [*spelled, *missed])):
        names = some(".".join(place) for place in wrong)
        if attempt(json.loads(source.config.to_json_string()), changed):
            attempt(original, [*spelled, *missed])
            warn(f"transformers will read the export's {names} otherwise than the model has it. Check its config.json.")
        else:
            warn(f"The source's config.json cannot hold the new {names}, so the export's has transformers' spelling.")
    if stops:
        _write_stop_tokens(type(source.config), stops, folder)


def write_json(settings: Settings, path: Path) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_stop_tokens(config_class: type[PretrainedConfig], stops: list[int], folder: Path) -> None:
    """Wherever config.json names one. A few families take no list, and get the first."""
    settings = json.loads((folder / CONFIG_NAME).read_bytes())
    for value in (stops, stops[0]) if len(stops) > 1 else stops:
        text = settings.get("text_config", settings)
        for part in [part for part in (settings, text) if part.get("eos_token_id") is not None] or [text]:
            part["eos_token_id"] = value
        write_json(settings, folder / CONFIG_NAME)
        if _read(config_class, folder) is not None:
            return


def _read(config_class: type[PretrainedConfig], folder: Path) -> PretrainedConfig | None:
    try:
        return config_class.from_pretrained(folder)
    except Exception:  # each family validates in its own way
        return None


def _as_settings(config: PretrainedConfig) -> Settings:
    return json.loads(config.to_json_string(use_diff=False))


def _wanted(own: PretrainedConfig, released: PretrainedConfig, untied: bool) -> Settings:
    """The model's settings, in the release's config. A text-only class has only a part of that."""
    settings = _as_settings(own)
    if type(own) is not type(released):
        key = next(key for key in released.sub_configs if getattr(released, key) is released.get_text_config())
        settings = _as_settings(released) | {key: settings}
    for part in _parts(settings):
        if untied and part.get("tie_word_embeddings"):
            part["tie_word_embeddings"] = False
    return settings


def _ignored(model: PreTrainedModel, source: Source | None) -> set[str]:
    configs = (model.config, source.config if source else model.config)
    is_resized = len({getattr(config.get_text_config(), "vocab_size", None) for config in configs}) > 1
    return _NOT_COMPARED if is_resized else _NOT_COMPARED | _TOKEN_IDS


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
    """The keys under which the source's file has this setting."""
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
