"""Finding the checkpoint to resume from, and telling whether the run is still the same run."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.checkpoint.folder import CheckpointReader, DamagedCheckpoint
from moe_parallel.checkpoint.state import misfits, stored_quantization
from moe_parallel.checkpoint.upgrade import is_of_a_run
from moe_parallel.checkpoint.values import decode
from moe_parallel.config import ParallelConfig
from moe_parallel.data.batching.loader import Loader
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger, some, warn
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.moe.frozen import method_of
from moe_parallel.models.wrappers import ADAPTER, Model, unwrap
from moe_parallel.options.flags import Trait
from moe_parallel.options.optim import BatchOptions
from moe_parallel.options.run import Options
from moe_parallel.pretrained.load import plan_load
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.state import get_state
from moe_parallel.train.data.reader import Data

_OF_A_MIX = ("data_weights", "data_stopping_strategy")
_GLOBAL_BATCH = (
    "The global batch size is --per_device_train_batch_size times --gradient_accumulation_steps times the number of "
    "ranks, divided by the tensor and context degrees."
)
_DIGESTS = {
    "images": "its images, or the size to which they are scaled, differ",
    "tokens": "its tokens differ",
    "weights": "the pretrained weights differ",
    "evaluation": "the evaluation data differs",
}

Identity = dict[str, dict[str, Any]]  # settings by topic


@dataclass
class Progress:
    step: int = 0  # how many are done
    epoch: int = 0
    row: int = 0  # the next sequence, in that epoch's order
    updates: int = 0  # steps that were not skipped


@dataclass(frozen=True)
class Resume:
    stored: CheckpointReader | None = None
    damaged: list[Path] = field(default_factory=list)  # newer ones, which were passed over

    @property
    def path(self) -> Path | None:
        return self.stored.path if self.stored else None

    @property
    def saved(self) -> dict[str, Any]:
        """The state that the run saved in the checkpoint besides the model and the optimizer."""
        return decode(self.stored.state["extra"]) if self.stored else {}

    @property
    def flags(self) -> dict[str, Any]:
        """The option values in the checkpoint. An option that its release lacked has today's default."""
        return Options.defaults() | self.saved.get("options", {})


def find_checkpoint(candidates: list[Path], named: Path | None) -> Resume:
    """Open the first of `candidates` that is intact, or else the `named` one. All ranks call this."""
    problems: dict[Path, DamagedCheckpoint] = {}
    for path in [*candidates, *filter(None, [named])]:
        try:
            resume = Resume(CheckpointReader(path), list(problems))
        except DamagedCheckpoint as error:
            if path == named:
                raise
            problems[path] = error
            continue
        if not is_of_a_run(resume.saved):
            raise UsageError(
                f"{path} was saved by a loop of your own, so this command cannot resume it. Convert it to a model with "
                "moe-parallel export."
            )
        for problem in problems.values():
            warn(f"{problem.cause} The run falls back to {path.name}.")
        return resume
    if problems:
        raise UsageError(f"No checkpoint is intact. {problems[candidates[0]].cause} Move the damaged checkpoints away.")
    return Resume()


def identity(model: Model, data: Data, global_batch: int) -> Identity:
    order = data.options.flat(Trait.DATA_ORDER)
    order |= {name: data.options.flat()[name] for name in _OF_A_MIX if data.options.data_weights}
    digests = {"images": data.whole.images and data.whole.images.digest(), "tokens": data.digest}
    return identity_of(model, digests | {f"--{name}": value for name, value in order.items()}, global_batch)


def identity_of(model: Model, data: dict[str, Any], global_batch: int) -> Identity:
    """Return the settings that must match on resume, by topic. The topics' names are part of the stored format."""
    base = unwrap(model)
    config = json.loads(base.config.to_json_string())
    shape = {k: v for k, v in config.items() if k not in ("transformers_version", "architectures") and k[0] != "_"}
    lora = base.peft_config[ADAPTER] if is_adapted(model) else None
    return {
        "model": {"--load_model_dtype": str(spec_of(model).dtype).removeprefix("torch."), **shape},
        "LoRA shape": {
            "--use_lora": lora is not None,
            **{flag: getattr(lora, name, None) for flag, name in (("--lora_r", "r"), ("--lora_alpha", "lora_alpha"))},
            "--use_rslora": getattr(lora, "use_rslora", None),
        },
        "data": data,
        "global batch": {"rows": global_batch},
    }


def check_same_run(
    resume: Resume, now: Identity, model: Model, data: Data, loader: Loader, optim: str, despite_changes: bool
) -> tuple[Progress, set[str]]:
    """Return the position from which the run continues, and the weights that cannot be taken from the checkpoint."""
    if resume.stored is None:
        return Progress(), set()
    saved, changes = resume.saved, changes_since(resume, now, model, optim)
    if (weights := resume.flags["data_weights"]) != data.options.data_weights:
        changes.setdefault("data", _change("--data_weights", weights, data.options.data_weights))
    progress = Progress(**saved["progress"])
    same_order = loader.fingerprint(progress.epoch, progress.row) == saved["order"]
    # An earlier release recorded no digest of the images alone, so with images, other tokens may mean other images.
    only_tokens_differ = {"images": None} | saved["identity"]["data"] | {"tokens": data.digest} == now["data"]
    if "data" in changes and only_tokens_differ and (reason := _retokenized(resume, data, same_order, despite_changes)):
        del changes["data"]
        warn(f"{reason} The run continues from its position in the data, with the corrected masks.")
        if progress.row >= len(loader.sequences):  # corrected examples may pack into fewer sequences
            progress = dataclasses.replace(progress, epoch=progress.epoch + 1, row=0)
    elif "data" not in changes and not same_order:
        changes["data"] = "its examples come in another order"
    unfit = accept_changes(resume, changes, model, despite_changes)
    return dataclasses.replace(progress, row=0) if "data" in changes else progress, unfit


def changes_since(resume: Resume, now: Identity, model: Model, optim: str) -> dict[str, str]:
    """Say what has changed since the checkpoint, by topic. Another optimizer is refused."""
    assert resume.stored is not None
    if (before := resume.flags["optim"]) != optim:
        raise UsageError(f"{resume.stored.path} has the state of another optimizer. Resume with --optim {before}.")
    was, is_now = method_of(stored_quantization(resume.stored)), method_of(get_state(model).quantization)
    changes = {} if was == is_now else {"frozen base": _change("--quantize_experts", was, is_now)}
    changes |= describe_changes(resume.saved["identity"], now)
    source = source_digest(model) if "model" not in changes else None
    if len({source, resume.stored.state["source_digest"]} - {None}) > 1:
        changes["model"] = "its weights differ"
    return changes


def accept_changes(resume: Resume, changes: dict[str, str], model: Model, despite_changes: bool) -> set[str]:
    """Refuse a changed run, or warn of it. Return the weights that cannot be taken from the checkpoint."""
    assert resume.stored is not None
    if (unfit := misfits(model, resume.stored)) and not changes.keys() & {"model", "LoRA shape"}:
        changes = changes | {"LoRA shape" if is_adapted(model) else "set of trained weights": some(unfit.values(), 1)}
    if changes:
        listed = "; ".join(f"the {topic} has changed ({how})" for topic, how in changes.items())
        message = f"Since {resume.stored.path} was saved, {listed}."
        if not despite_changes:
            message += " Undo the change, or pass --resume_despite_changes."
            raise UsageError(f"{message} {_GLOBAL_BATCH}" if "global batch" in changes else message)
        warn(f"{message} These weights are not restored from the checkpoint: {some(unfit)}." if unfit else message)
    return set(unfit)


def source_digest(model: Model) -> str:
    """Return the digest of the pretrained weights of a model that has not been loaded yet."""
    return plan_load(model, HFWeights(spec_of(model).configs)).origin.digest


def announce_followed(resume: Resume, followed: Mapping[str, Any]) -> None:
    """Log each option whose new value the resumed run adopts in place of the checkpoint's."""
    earlier = resume.flags
    for name, value in followed.items() if resume.stored else ():
        if earlier[name] != value and (earlier[name] or value):
            logger.info(f"--{name} was {earlier[name]}, and is {value} from here on.")


def as_resumed(
    config: ParallelConfig, resume: Resume, data: Data, batches: BatchOptions, device: torch.device
) -> ParallelConfig:
    """Return the config with the choices that the run has made before, so that it continues bit for bit."""
    if not resume.stored:
        return config
    # Timing the backends anew might pick another, whose rounding differs.
    if (backend := resume.saved["automatic_backend"]) and config.experts_backend == "auto":
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        if all(gather_objects(card == backend["card"])):
            config = dataclasses.replace(config, experts_backend=backend["name"], backend_may_fall_back=True)
    # On a CPU the number of chunks follows a timing of the links, and it too changes the rounding and the dropout.
    chunks, degree, ranks = resume.saved["dispatch_chunks"]
    if config.dispatch_chunks == "auto" and ranks == dist.get_world_size() and config.layout.expert in (None, degree):
        config = dataclasses.replace(config, dispatch_chunks=chunks)
    # With more free memory the micro-batches would be merged differently, which changes the rounding and the dropout.
    sizes = {
        "per_device_train_batch_size": batches.per_device_train_batch_size,
        "gradient_accumulation_steps": batches.gradient_accumulation_steps,
        "max_seq_length": data.options.max_seq_length,
    }
    if (merged := resume.saved["merge_up_to"]) and config.merged_tokens and sizes.items() <= resume.flags.items():
        config = dataclasses.replace(config, merged_tokens=merged)
    return config


def describe_changes(earlier: Identity, now: Identity) -> dict[str, str]:
    """Say what has changed in each topic. A setting that only one release of transformers knows is no change."""
    changes = {}
    for topic, before in earlier.items():
        if changed := [key for key in before if now[topic].get(key, before[key]) != before[key]]:
            changes[topic] = some((_change(key, before[key], now[topic][key]) for key in changed), 3)
    return changes


def _retokenized(resume: Resume, data: Data, same_order: bool, despite_changes: bool) -> str | None:
    """Say why the same data gives other tokens or labels than the checkpoint knows, or None if the data differs."""
    if (inputs := resume.saved["data_inputs"]) is None:
        # The count of the sequences and the next few of them are all there is to go by.
        reason = "The checkpoint is from a release that masked some examples differently, and it cannot show whether "
        return f"{reason}the data has also changed." if same_order or despite_changes else None
    reason = "The data is unchanged, but an earlier release tokenized or masked it differently."
    if resume.flags["skip_bad_rows"] and not same_order:
        reason += " If it skipped rows that are now read, the order and the held-out examples change."
    return reason if inputs == data.inputs else None


def _change(name: str, before: Any, now: Any) -> str:
    if name in _DIGESTS:
        return _DIGESTS[name]
    return f"{'its size' if name == 'rows' else name} was {before} and is {now}"
