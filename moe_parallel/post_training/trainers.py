"""From a run's options to TRL's config, and to the trainer of the run's method."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from transformers import PreTrainedTokenizerBase, TrainingArguments

from moe_parallel import integrations
from moe_parallel.config import FrozenModels
from moe_parallel.distributed.layout import Layout
from moe_parallel.errors import UsageError, either, first_line
from moe_parallel.files.functions import load_function
from moe_parallel.models.wrappers import Model
from moe_parallel.options.method import TRL_NAMES, MethodOptions, fields_of_trl, trl_config_class
from moe_parallel.options.run import Options
from moe_parallel.options.values import json_value
from moe_parallel.planner.memory import estimate
from moe_parallel.planner.profile import ModelProfile, Storage, Workload
from moe_parallel.post_training.rows import Item, Rows
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.progress import working_on
from moe_parallel.resolve import resolve
from moe_parallel.state import get_state

# TRL's makers of rewards. The first has the arguments that TRL's own command gives it.
_MAKERS: dict[str, Callable[[MethodOptions], dict[str, int]]] = {
    "get_soft_overlong_punishment": lambda loss: {"max_completion_len": 1280, "soft_punish_cache": 256},
    "get_repetition_penalty_reward": lambda loss: {},
    "get_cosine_scaled_reward": lambda loss: {"max_len": loss.generated_tokens},
}
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the second is its name in transformers 5.17


@working_on("Importing TRL")
def trl_config(options: Options, loss: MethodOptions, folder: Path, device: torch.device) -> Any:
    """Return TRL's config for the run. It neither logs, evaluates nor saves by itself, since the run says when."""
    batches, optimizer, fields = options.batches, options.optimizer, fields_of_trl(loss.method)
    settings: dict[str, Any] = {
        "per_device_train_batch_size": batches.per_device_train_batch_size,
        "per_device_eval_batch_size": batches.per_device_eval_batch_size or batches.per_device_train_batch_size,
        "gradient_accumulation_steps": batches.gradient_accumulation_steps,
        "num_train_epochs": batches.num_epochs,
        "max_steps": batches.max_steps or -1,
        "lr_scheduler_type": optimizer.lr_scheduler_type,
        "lr_scheduler_kwargs": optimizer.lr_scheduler_kwargs,
        "max_grad_norm": optimizer.max_grad_norm,
        "seed": options.data.seed,
        "use_cpu": device.type == "cpu",
        "bf16": False,  # the model casts its own weights, and has its own activation checkpointing
        next(name for name in _CHECKPOINTING if hasattr(TrainingArguments, name)): False,
        **dict.fromkeys(("logging_strategy", "eval_strategy", "save_strategy"), "no"),
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    if not options.data.shuffle and not loss.generates:
        settings["train_sampling_strategy"] = "sequential"
    ours = {
        "max_length": options.data.max_seq_length,
        "shuffle_dataset": options.data.shuffle,
        "router_aux_loss_coef": options.routers.router_aux_loss_coef,
        "trust_remote_code": options.model.trust_remote_code,
        "teacher_model_init_kwargs": {"dtype": options.model.load_model_dtype},
        "pad_to_multiple_of": None,  # padding is not computed anyway
    }
    given = loss.given() | ({"loss_type": loss.loss_type[0]} if loss.loss_type and loss.method != "dpo" else {})
    own = {name: value for name, value in (ours | given).items() if name in fields}
    own |= {key: json_value(text) for key, text in (pair.split("=", 1) for pair in loss.trl_options or ())}
    with refusing_for_trl():
        typed = {name: _as_type(name, value, fields, loss.method) for name, value in own.items()}
        return trl_config_class(loss.method)(str(folder), **settings, **typed)


def _as_type(name: str, value: Any, fields: dict[str, Any], method: str) -> Any:
    if name not in fields:
        raise UsageError(f"--trl_options has {name}, which TRL's config of {method} lacks. Check its spelling.")
    adapter = pydantic.TypeAdapter(fields[name], config=pydantic.ConfigDict(coerce_numbers_to_str=True))
    # A list of one stands alone on a command line, and a text may look like a boolean.
    for spelling in (value, [value], str(value).lower() if isinstance(value, bool) else value):
        with contextlib.suppress(pydantic.ValidationError):
            return adapter.validate_python(spelling)
    raise UsageError(f"--{name} takes {getattr(fields[name], '__name__', fields[name])}, not {value!r}.")


@contextlib.contextmanager
def refusing_for_trl() -> Iterator[None]:
    """Turn TRL's own refusal of a setting into a message with no traceback."""
    try:
        yield
    except (ValueError, NotImplementedError, ImportError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, UsageError) or not frame.f_globals["__name__"].startswith("trl."):
            raise
        raise UsageError(f"TRL refuses this run: {first_line(error)}") from error


def load_rewards(loss: MethodOptions) -> list[Any]:
    from trl import rewards

    found: list[Any] = [loss.reward_model_name_or_path] if loss.reward_model_name_or_path else []
    built_in = [name for name in dir(rewards) if name.endswith("_reward") or name in _MAKERS]
    for name in loss.reward_funcs or ():
        if name in built_in:
            function = getattr(rewards, name)
            found.append(function(**_MAKERS[name](loss)) if name in _MAKERS else function)
        elif "." in name:
            found.append(_checked_reward(load_function(name, "--reward_funcs"), name))
        else:
            raise UsageError(f"--reward_funcs {name} is not known. Write file.py:function, or use {either(built_in)}.")
    return found


def _checked_reward(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Refuse a reward that TRL cannot call, and wrap one so that a result of the wrong form gets a message."""
    if not any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values()):
        raise UsageError(
            f"--reward_funcs {name} has to take **kwargs, because TRL passes every column of the data and more. Write "
            "it as in def reward(completions, **kwargs)."
        )
    if inspect.iscoroutinefunction(function) or not inspect.isfunction(function):
        return function

    @functools.wraps(function)
    def checked(**columns: Any) -> Any:
        rewards = function(**columns)
        if np.shape(rewards) != (len(columns["completions"]),):
            raise UsageError(
                f"--reward_funcs {name} returns {rewards!r:.60}. Return a list with a number for each completion."
            )
        return rewards

    return checked


def frozen_models_of(loss: MethodOptions, dtype: torch.dtype) -> FrozenModels:
    """Return what the memory plan has to know of the reference and the teacher. No weight is read."""
    if not (name := loss.teacher_model_name_or_path):
        return FrozenModels(loss.has_reference)
    teacher = build(resolve(ModelSpec(source=Repo(name), dtype=dtype), needs_our_experts=True)).requires_grad_(False)
    storage = Storage(loss.quantize_teacher, ("experts",) * loss.offload_teacher)
    run = Workload(layout=Layout(expert=1), world_size=1, tokens=0, compute_dtype=dtype, device_type="cuda")
    return FrozenModels(
        teacher_bytes=estimate(ModelProfile(teacher), dataclasses.replace(run, storage=storage)).weights
    )


@working_on("Preparing the trainer")
def new_trainer(
    model: Model,
    optimizer: torch.optim.Optimizer,
    config: Any,
    loss: MethodOptions,
    rewards: list[Any],
    rows: Rows,
    tokenizer: PreTrainedTokenizerBase,
    share_prefixes: bool,
) -> Any:
    """Return the method's trainer around a model that is sharded and loaded."""
    own: dict[str, Any] = {}
    if loss.method == "grpo":
        own = {"reward_funcs": rewards, "replay_routing": loss.replay_routing}
    elif loss.method == "distill":
        own = {"teacher_model": loss.teacher_model_name_or_path}
        own |= {"quantize_teacher": loss.quantize_teacher, "offload_teacher": loss.offload_teacher}
    return getattr(integrations, f"MoE{TRL_NAMES[loss.method]}Trainer")(
        model=model,
        args=config,
        train_dataset=_as_dataset(rows.training, loss.generates),
        eval_dataset=_as_dataset(rows.evaluation, loss.generates) if rows.evaluation else None,
        processing_class=copy.deepcopy(tokenizer),  # TRL changes its padding, and the export has the original
        optimizers=(optimizer, None),
        offload=[kind for kind in get_state(model).config.offload if kind == "optimizer"],
        share_prefixes=share_prefixes,
        **own,
    )


def _as_dataset(items: list[Item], is_only_read: bool) -> Any:
    """Return the rows as a data set, with each value unchanged. Arrow would convert values of mixed types.

    The trainers that generate only read their rows, which can then stay in Python. The others map them to tokens.
    """
    from datasets import Dataset, Features, Json, List, Value

    names = dict.fromkeys(name for item in items for name in item.row)

    def columns_of(indices: Iterable[int]) -> dict[str, list[Any]]:
        return {name: [copy.deepcopy(items[index].row.get(name)) for index in indices] for name in names}

    if is_only_read:
        return Dataset.from_dict({"index": range(len(items))}).with_transform(lambda batch: columns_of(batch["index"]))
    kinds = {list: List(Json()), dict: Json(), str: Value("string"), bool: Value("bool")}
    features = Features({name: kinds[type(value)] for name, value in items[0].row.items()})
    return Dataset.from_dict(columns_of(range(len(items))), features)
