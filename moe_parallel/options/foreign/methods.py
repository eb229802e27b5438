"""Other tools' keys for DPO, KTO, GRPO and distillation."""

import importlib.util
from collections.abc import Collection, Sequence
from dataclasses import replace

from moe_parallel.errors import UsageError, either
from moe_parallel.options.foreign.rules import Rule, as_mapping, refused, rule, unsupported
from moe_parallel.options.foreign.translation import Translation, has_value, parts_of
from moe_parallel.options.method import FLAGS_OF, TRL_NAMES, MethodOptions, fields_of_trl
from moe_parallel.options.values import Given, as_pairs

_OF_AXOLOTL = {"dpo": "dpo", "ipo": "dpo", "kto": "kto", "grpo": "grpo"}
# Other tools' keys, and the settings of TRL that they stand for.
SETTING_OF = {
    "beta rl_beta dpo_beta": "beta",
    "dpo_loss_type": "loss_type",
    "dpo_label_smoothing": "label_smoothing",
    "dpo_use_weighting": "use_weighting",
    "kto_desirable_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
}
SFT_LOSSES = ("nll", "chunked_nll")  # TRL's names for the cross-entropy
_NOT_FOR_SFT = refused("It is not for supervised training. Run moe-parallel dpo, kto, grpo or distill.")
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "generation_kwargs",
    "chat_template_kwargs",
)


def method_of(given: Sequence[Given], of_the_command: str | None) -> str:
    """Return the command's own method, or else the one that `method` or Axolotl's `rl` names, or else "sft"."""
    keys = [key for key in given if key.name in ("method", "rl") and not (key.is_unset or has_value(key, False))]
    if not keys:
        return of_the_command or "sft"
    key, text = keys[-1], str(keys[-1].value).lower()
    if (named := _OF_AXOLOTL.get(text, text)) not in FLAGS_OF:
        raise unsupported(key, f"Use {either(FLAGS_OF)}.")
    if of_the_command not in (None, named):
        command = named.replace("sft", "train")
        raise unsupported(
            key, f"This command is for {of_the_command} alone. To train with {named}, run moe-parallel {command}."
        )
    return named


def keys_of_methods(given: Sequence[Given], known: Collection[str]) -> list[Given]:
    """Return the keys of config files that only DPO, KTO, GRPO or distillation use.

    Sampling settings count only in a file with another such key, since a config for `generate` may have them too. TRL
    is imported only if a file has a key that is not `known`.
    """
    keys = [key for key in given if not key.is_flag]
    names = {*MethodOptions.flags(), *" ".join(SETTING_OF).split(), "rl", "trl"}
    if {key.name for key in keys} - names - set(known) and importlib.util.find_spec("trl"):
        names |= {name for method in TRL_NAMES for name in fields_of_trl(method) if name not in known}
    keys = [key for key in keys if key.name in names]
    layers = {key.layer for key in keys if key.name not in _SAMPLING and not _is_as_in_sft(key)}
    return [key for key in keys if key.layer in layers or key.name not in _SAMPLING]


def _is_as_in_sft(key: Given) -> bool:
    return key.is_unset or has_value(key, False, "sft", *SFT_LOSSES)


def flattened(given: Sequence[Given]) -> list[Given]:
    """Return the keys, with Axolotl's `trl` section expanded into top-level keys under TRL's own names."""
    found = []
    for key in given:
        is_section = key.name == "trl" and not key.is_unset
        parts = parts_of(replace(key, value=as_mapping(key))) if is_section else [key]
        found += [replace(part, name=part.name.removeprefix("trl.")) for part in parts]
    return found


def pass_on(key: Given, found: Translation, name: str) -> bool:
    """Pass a key to the method's TRL config as the setting `name`. Return whether the config has that setting."""
    if name in MethodOptions.flags():
        found.set(key, name, key.value)
    elif name not in fields_of_trl(found.method):
        return False
    elif not key.is_unset:
        found.add(key, "trl_options", as_pairs({name: "true" if key.value is True else key.value}))
    return True


def of_a_method(name: str) -> Rule:
    """Return the rule of a key that stands for TRL's setting `name`."""

    def apply(key: Given, found: Translation) -> None:
        if found.method == "sft":
            _NOT_FOR_SFT.apply(key, found)
        elif not pass_on(key, found, name):
            raise UsageError(f"{key.label} is not a setting of {found.method}. Leave it out.")

    return Rule(
        f"TRL's `{name}`, in the commands whose method has that setting. `train` refuses it, unless it is 0.", apply
    )


@rule(
    "Must match the command that you run: `dpo`, `kto` or `grpo`. For `ipo`, run `dpo`, which then uses `loss_type "
    "ipo`."
)
def rl(key: Given, found: Translation) -> None:
    if found.method == "sft":
        method_of([key], "sft")
    if key.value == "ipo":
        found.imply(key, "loss_type", "ipo")
