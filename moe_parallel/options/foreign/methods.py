"""Other tools' keys for DPO, KTO, GRPO and distillation."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from moe_parallel.errors import UsageError, either
from moe_parallel.options.foreign.rules import Rule, as_mapping, rule, unsupported
from moe_parallel.options.foreign.translation import Translation, parts_of
from moe_parallel.options.method import FLAGS_OF, GENERATION_FLAGS, TRL_NAMES, MethodOptions, fields_of_trl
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


def method_of(given: Sequence[Given], of_the_command: str | None) -> str:
    """Return the command's own method, or else the one that `method` or Axolotl's `rl` names, or else "sft"."""
    keys = [key for key in given if key.name in ("method", "rl") and not key.is_unset]
    if not keys:
        return of_the_command or "sft"
    key, text = keys[-1], str(keys[-1].value).lower()
    if (named := _OF_AXOLOTL.get(text, text)) not in FLAGS_OF:
        raise unsupported(key, f"Use {either(FLAGS_OF)}.")
    if of_the_command not in (None, named):
        command = named.replace("sft", "train")
        raise unsupported(key, f"This command is for {of_the_command} alone. To train, run moe-parallel {command}.")
    return named


def keys_of_methods(given: Sequence[Given], known: Collection[str]) -> list[Given]:
    """Return the keys of config files that only DPO, KTO, GRPO or distillation use.

    A file is such a run's config if it names the method, or has a key that means nothing in SFT or in `generate`. TRL
    is imported only if the file has a key that is not `known`.
    """
    names = {*MethodOptions.flags(), *" ".join(SETTING_OF).split(), "trl"} - {"method"}
    telling = names - {"loss_type", *GENERATION_FLAGS.split()}
    of_files = [key for key in given if not key.is_flag]
    layers = {
        key.layer for key in of_files if method_of([key], None) != "sft" or (key.name in telling and not key.is_unset)
    }
    if any(key.layer in layers and key.name not in {*known, *names, "method"} for key in of_files):
        names |= {name for method in TRL_NAMES for name in fields_of_trl(method) if name not in known}
    return [key for key in of_files if key.name in ("method", "rl") or (key.layer in layers and key.name in names)]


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
            raise unsupported(key, "It is not for supervised training. Run moe-parallel dpo, kto, grpo or distill.")
        if not pass_on(key, found, name):
            raise UsageError(f"{key.label} is not a setting of {found.method}. Leave it out.")

    return Rule(f"TRL's `{name}`, in the commands whose method has that setting. `train` refuses it.", apply)


@rule(
    "Must match the command that you run: `dpo`, `kto` or `grpo`. For `ipo`, run `dpo`, which then uses `loss_type "
    "ipo`."
)
def rl(key: Given, found: Translation) -> None:
    if found.method == "sft":
        method_of([key], "sft")
    if key.value == "ipo":
        found.imply(key, "loss_type", "ipo")
