"""Finding the checkpoint to resume from, and telling whether the run is still the same run."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_parallel.checkpoint.folder import CheckpointReader, DamagedCheckpoint
from moe_parallel.checkpoint.state import misfits, stored_quantization
from moe_parallel.checkpoint.values import decode
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.corrections import Correction
from moe_parallel.errors import UsageError, logger, some, warn
from moe_parallel.models.moe.frozen import method_of
from moe_parallel.models.wrappers import ADAPTER, Model, unwrap
from moe_parallel.options.run import Options
from moe_parallel.pretrained.load import plan_load
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.state import get_state, is_adapted
from moe_parallel.train.data.reader import Data

_ORDER_OF_THE_DATA = ("max_seq_length", "packing", "packing_strategy", "shuffle", "seed", "eval_fraction")
_OF_LONG_EXAMPLES = ("long_examples", "text_unit")
_OF_A_MIX = ("data_weights", "data_stopping_strategy")
_GLOBAL_BATCH = "The global batch is batch size times accumulation times ranks, over the tensor and context degrees."
# A resumed run takes the new values of these.
FOLLOWED_OPTIONS = (
    "learning_rate",
    "learning_rates",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "num_warmup_steps",
    "warmup_ratio",
    "weight_decay",
    "betas",
    "adam_epsilon",
    "max_grad_norm",
    "projector_learning_rate",
    "lora_dropout",
    "lora_dtype",
    "router_aux_loss_coef",
    "router_z_loss_coef",
    "router_bias_update_rate",
    "freeze_router",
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
        """What the run put into the checkpoint beside the model and the optimizer."""
        return decode(self.stored.state["extra"]) if self.stored else {}


def find_checkpoint(candidates: list[Path], named: Path | None) -> Resume:
    """Open the first of `candidates` that is whole, or else the `named` one. All ranks call this."""
    problems: dict[Path, DamagedCheckpoint] = {}
    for path in [*candidates, *filter(None, [named])]:
        try:
            resume = Resume(CheckpointReader(path), list(problems))
        except DamagedCheckpoint as error:
            if path == named:
                raise
            problems[path] = error
            continue
        if not isinstance(resume.saved, dict) or "identity" not in resume.saved:
            raise UsageError(f"{path} is from a loop of your own. Make a model of it with moe-parallel export.")
        for problem in problems.values():
            warn(f"{problem.cause} The run falls back to {path.name}.")
        return resume
    if problems:
        raise UsageError(f"No checkpoint is whole. {problems[candidates[0]].cause} Move them away.")
    return Resume()


def identity(options: Options, model: Model, data: Data, global_batch: int) -> Identity:
    """What makes a run the same run, by topic. These names are part of the stored format."""
    base = unwrap(model)
    config = json.loads(base.config.to_json_string())
    shape = {k: v for k, v in config.items() if k not in ("transformers_version", "architectures") and k[0] != "_"}
    lora = base.peft_config[ADAPTER] if is_adapted(model) else None
    images = data.whole.images and data.whole.images.digest()
    order = (*_ORDER_OF_THE_DATA, *_OF_LONG_EXAMPLES, *(_OF_A_MIX if options.data_weights else ()))
    return {
        "model": {"--load_model_dtype": options.load_model_dtype, **shape},
        "LoRA shape": {
            "--use_lora": lora is not None,
            **{flag: getattr(lora, name, None) for flag, name in (("--lora_r", "r"), ("--lora_alpha", "lora_alpha"))},
            "--use_rslora": getattr(lora, "use_rslora", None),
        },
        "data": {"images": images, "tokens": data.digest, **{f"--{name}": getattr(options, name) for name in order}},
        "global batch": {"rows": global_batch},
    }


def check_same_run(
    resume: Resume,
    now: Identity,
    model: Model,
    name: str,
    data: Data,
    loader: Loader,
    options: Options,
) -> tuple[Progress, set[str]]:
    """Return where the run goes on, and the weights that cannot be taken from the checkpoint."""
    if resume.stored is None:
        return Progress(), set()
    saved, changes = resume.saved, {}
    if (optim := saved["options"].get("optim", "adamw")) != options.optim:
        raise UsageError(f"{resume.stored.path} has the state of another optimizer. Resume with --optim {optim}.")
    was, is_now = method_of(stored_quantization(resume.stored)), method_of(get_state(model).quantization)
    if was != is_now:
        changes["frozen base"] = _change("--quantize_experts", was, is_now)
    changes |= describe_changes(saved["identity"], now)
    if (weights := saved["options"].get("data_weights")) != options.data_weights:
        changes.setdefault("data", _change("--data_weights", weights, options.data_weights))
    source = plan_load(model, HFWeights(name)).origin.digest if "model" not in changes else None
    if len({source, resume.stored.state["source_digest"]} - {None}) > 1:
        changes["model"] = "its weights differ"
    progress = Progress(**saved["progress"])
    same_order = loader.fingerprint(progress.epoch, progress.row) == saved["order"]
    # An earlier release recorded no digest of the images alone, so with images, other tokens may mean other images.
    unrecorded = {"images": None, "--long_examples": "truncate", "--text_unit": "line"}
    only_tokens_differ = unrecorded | saved["identity"]["data"] | {"tokens": data.digest} == now["data"]
    if "data" in changes and only_tokens_differ and (correction := _corrected_masks(saved, data, same_order)):
        del changes["data"]
        warn(f"{correction} The run goes on at its place in the data, with the corrected masks.")
        if progress.row >= len(loader.sequences):  # corrected examples may pack into fewer sequences
            progress = dataclasses.replace(progress, epoch=progress.epoch + 1, row=0)
    elif "data" not in changes and not same_order:
        changes["data"] = "its examples come in another order"
    if (unfit := misfits(model, resume.stored)) and not changes.keys() & {"model", "LoRA shape"}:
        changes["LoRA shape" if is_adapted(model) else "set of trained weights"] = some(unfit.values(), 1)
    if changes:
        listed = "; ".join(f"the {topic} has changed ({how})" for topic, how in changes.items())
        if not options.resume_despite_changes:
            message = f"Since {resume.stored.path} was saved, {listed}. Undo that, or pass --resume_despite_changes."
            raise UsageError(f"{message} {_GLOBAL_BATCH}" if "global batch" in changes else message)
        anew = f" These weights start anew: {some(unfit)}." if unfit else ""
        warn(f"Since the checkpoint was saved, {listed}.{anew}")
        if "data" in changes:
            progress = dataclasses.replace(progress, row=0)
    for flag in FOLLOWED_OPTIONS:
        before, value = saved["options"].get(flag, getattr(Options, flag)), getattr(options, flag)
        if before != value and (before or value):
            logger.info(f"--{flag} was {before}, and is {value} from here on.")
    return progress, set(unfit)


def describe_changes(earlier: Identity, now: Identity) -> dict[str, str]:
    """Say what has changed in each topic. A setting that only one release of transformers knows is no change."""
    changes = {}
    for topic, before in earlier.items():
        if changed := [key for key in before if now[topic].get(key, before[key]) != before[key]]:
            changes[topic] = some((_change(key, before[key], now[topic][key]) for key in changed), 3)
    return changes


def _corrected_masks(saved: dict[str, Any], data: Data, same_order: bool) -> str | None:
    """Why the same data gives other tokens or labels than the checkpoint knows. None if the data itself differs."""
    if "data_inputs" in saved:
        same = saved["data_inputs"] == data.inputs
        reason = "The data is unchanged, but an earlier release tokenized or masked it otherwise."
        if saved["options"].get("skip_bad_rows") and not same_order:
            reason += " If it skipped rows that are now read, the order and the held-out examples change."
        return reason if same else None
    if not (data.corrected[Correction.TOKENS] or (data.corrected[Correction.LABELS] and same_order)):
        return None
    return (
        f"The checkpoint is from a release that masked up to {data.corrected.total():,} of these examples otherwise, "
        "and it cannot show whether the data has also changed."
    )


def _change(name: str, before: Any, now: Any) -> str:
    if name in _DIGESTS:
        return _DIGESTS[name]
    return f"{'its size' if name == 'rows' else name} was {before} and is {now}"
