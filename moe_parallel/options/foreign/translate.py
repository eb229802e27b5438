"""Translating the given flags and config keys, ours or another tool's, into our options."""

from collections.abc import Collection, Sequence

from moe_parallel.errors import UsageError
from moe_parallel.options.flags import Trait
from moe_parallel.options.foreign.defaults import take_their_defaults
from moe_parallel.options.foreign.methods import flattened, pass_on
from moe_parallel.options.foreign.rules import noting_problems
from moe_parallel.options.foreign.special import uses_lora
from moe_parallel.options.foreign.table import RULES
from moe_parallel.options.foreign.translation import Translation, has_value
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.method import BATCH_SIZES
from moe_parallel.options.run import Options
from moe_parallel.options.values import Given

_OF_TRAIN = Options.flags()
_ONLY_THEIR_VALUES = ("attn_implementation",)  # whose values are ours too, and so are read alike without other names


def translate(given: Sequence[Given], known: Collection[str], method: str = "sft") -> Translation:
    """Translate the given flags and keys, ours or another tool's, into our options.

    `known` names the command's own options.
    """
    given = given if method == "sft" else flattened(given)
    last = {each.name: each for each in given if each.value != "" or each.is_flag}
    found = Translation(given={name: each for name, each in last.items() if not each.is_unset}, method=method)

    def is_theirs(key: Given) -> bool:
        is_of_axolotl = key.name == "adapter" and found.is_axolotl and not key.is_flag
        return key.name in RULES and (key.name not in known or is_of_axolotl)

    has_their_names = any(map(is_theirs, given))
    to_translate = []
    for key in given:
        is_shared = key.name in RULES and key.name in _OF_TRAIN and not key.is_unset
        if is_theirs(key) or (is_shared and (has_their_names or key.name not in _ONLY_THEIR_VALUES)):
            to_translate += [key] if last.get(key.name) is key else []
        elif key.name in known:
            found.keep(key)
        elif not (found.is_axolotl and key.is_unset) and (method == "sft" or not pass_on(key, found, key.name)):
            found.unknown.append(key)
    for key in to_translate:
        if not key.is_unset or key.name == "max_length":
            with noting_problems(found):
                RULES[key.name].apply(key, found)
    if has_their_names:
        with noting_problems(found):
            _drop_what_they_ignore(found)
        marks = [key for name in ("base_model", "dataset_name") for key in given if key.name == name]
        if mark := next((key for key in marks if not (key.is_flag or key.is_unset)), None):
            take_their_defaults(mark, found)
        if found.otherwise:
            found.notices.append(f"These keys are not honoured: {'; '.join(dict.fromkeys(found.otherwise))}.")
        if found.idle:
            found.notices.append(f"These keys change nothing here: {', '.join(dict.fromkeys(found.idle))}.")
        if differences := _other_defaults(found):
            tool = "Axolotl" if found.is_axolotl else "TRL"
            found.notices.append(
                f"Some unset options keep moe-parallel's default, not {tool}'s: {'; '.join(differences)}."
            )
    return found


def _drop_what_they_ignore(found: Translation) -> None:
    """Drop the options that have no effect in the other tool, and apply its rules for keys that interact.

    Among our own flags, one that has no effect is a mistake. In other tools' configs it is common.
    """

    def is_set(option: str, *values: object) -> bool:
        value = found.value_of(option)
        return has_value(Given(option, value, "", 0), *values) if values else value is not None

    def loser(first: str, second: str) -> str:
        """Return the option to drop: `second`, unless it is set by a later config layer than `first`."""
        return first if found.layer_of(second) > found.layer_of(first) else second

    dropped: list[str] = []
    if not uses_lora(found) and (found.is_axolotl or "use_peft" in found.given):
        dropped += LoraOptions().flat(Trait.NEEDS_LORA)
    has_eval_data = is_set("eval_data_path") or (is_set("eval_fraction") and not is_set("eval_fraction", 0))
    if not has_eval_data and (found.is_axolotl or not is_set("eval_strategy", "steps", "epoch")):
        dropped += ["eval_steps"] + (["eval_strategy"] if found.is_axolotl and not has_eval_data else [])
    for kind in ("eval", "save"):
        if is_set(f"{kind}_strategy", "epoch", "no", "best") and is_set(f"{kind}_steps"):
            dropped.append(loser(f"{kind}_strategy", f"{kind}_steps"))
    if is_set("lr_scheduler_type", "constant"):
        dropped += ["num_warmup_steps", "warmup_ratio"]
    if is_set("num_warmup_steps") and is_set("warmup_ratio"):
        pair = ("warmup_ratio", "num_warmup_steps")
        dropped.append(loser(*pair) if is_set("num_warmup_steps", 0) else loser(*reversed(pair)))
    for option in ("early_stopping_patience", "save_total_limit"):
        if is_set(option, 0):
            dropped.append(option)
    if not is_set("packing", True):
        dropped.append("packing_strategy")
    if not is_set("push_to_hub", True):
        dropped += ["hub_model_id", "hub_private_repo"]
    if not (
        is_set("load_best_model_at_end", True) or is_set("early_stopping_patience") or is_set("save_strategy", "best")
    ):
        dropped += ["metric_for_best_model", "greater_is_better"]
    if (
        (switch := found.router_switch)
        and has_value(switch, False)
        and switch.layer >= found.layer_of("router_aux_loss_coef")
    ):
        found.drop("router_aux_loss_coef", is_idle=False)
        found.set(switch, "router_aux_loss_coef", "0")
    for option in dropped:
        found.drop(option)
    if found.is_axolotl and is_set("early_stopping_patience"):
        found.imply(found.given["early_stopping_patience"], "load_best_model_at_end", "true")
    if floor := found.given.get("cosine_min_lr_ratio"):
        if is_set("lr_scheduler_type") and not is_set("lr_scheduler_type", "cosine", "cosine_with_min_lr"):
            raise UsageError(f"{floor.label} is for the cosine schedule. Use that, or leave it out.")
        found.drop("lr_scheduler_type", is_idle=False)
        found.set(floor, "lr_scheduler_type", "cosine_with_min_lr")


def _other_defaults(found: Translation) -> list[str]:
    """Describe each unset option for which the other tool's default would train differently from ours."""
    of_both = {"weight_decay": "weight_decay is 0.01, not 0"}
    if found.is_axolotl:
        differences = {
            "max_seq_length": "max_seq_length is 4096, not 512, and longer examples are not dropped",
            "lr_scheduler_type": "the schedule is linear, not cosine",
        }
        if found.value_of("warmup_ratio") is None:
            differences["num_warmup_steps"] = (
                "there is no warm-up, while Axolotl warms up for 3% of the steps, up to 100"
            )
    else:
        differences = {
            "router_aux_loss_coef": "there is no auxiliary loss, while TRL adds the model's load-balancing loss",
            "max_seq_length": "max_seq_length is 4096, not 1024, and longer examples are not truncated",
            "load_model_dtype": "the weights are in bfloat16, not float32",
            "per_device_train_batch_size": "the batch size is 1, not 8",
            "learning_rate": f"the learning rate is {'1e-4' if uses_lora(found) else '1e-5'}, not 2e-5",
        }
        if found.method != "sft":
            differences["learning_rate"] = "the learning rate is 1e-5, not 1e-6"
            differences["max_seq_length"] = "examples are not truncated to 1024 tokens"
            differences["per_device_train_batch_size"] = f"the batch size is {BATCH_SIZES.get(found.method, 1)}, not 8"
            agreeing = {"learning_rate": not uses_lora(found), "max_seq_length": found.method in ("grpo", "distill")}
            agreeing["per_device_train_batch_size"] = found.method == "grpo"
            differences = {name: text for name, text in differences.items() if not agreeing.get(name)}
        elif found.given.keys().isdisjoint({"assistant_only_loss", "train_on_prompt", "train_on_inputs"}):
            found.differences.append("in a conversation only the assistant's turns are trained, not all tokens")
        if found.layer_of("max_seq_length") >= 0:  # as null, for no limit
            differences.pop("max_seq_length", None)
        if found.value_of("max_steps") is None:
            differences["num_epochs"] = "there is 1 epoch, not 3"
        if uses_lora(found):
            differences |= {"lora_alpha": "lora_alpha is 16, not 32", "lora_dropout": "lora_dropout is 0, not 0.05"}
    if uses_lora(found) and found.value_of("lora_target_parameters") is None:
        differences["lora_target_modules"] = "LoRA adapts attention, MLPs and experts, not PEFT's default targets"
    if not any(map(found.value_of, ("save_strategy", "save_steps"))):
        differences["save_strategy"] = "a checkpoint is written every 30 minutes, and none is kept at the end"
    listed = [text for option, text in (differences | of_both).items() if found.value_of(option) is None]
    if uses_lora(found) and found.value_of("lora_target_modules") in ("all-linear", ["all-linear"]):
        listed.append("all-linear adapts the routed experts of every family")
    return [*dict.fromkeys(found.differences), *listed]
