"""The end of a run: its export, the record that it has finished, and what a later attempt does with that record."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.checkpoint.state import WEIGHTS, changed_tensors, restore
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.shards import local_pieces
from moe_parallel.errors import UsageError, logger, warn
from moe_parallel.export.serving.deliver import deliver
from moe_parallel.export.serving.description import Export
from moe_parallel.export.serving.upload import Repository
from moe_parallel.models.wrappers import Model, base_tensors, unwrap
from moe_parallel.options.export import ExportOptions
from moe_parallel.pretrained.load import read_box
from moe_parallel.pretrained.spec import provenance_of
from moe_parallel.train.best import BestTracker
from moe_parallel.train.checkpointer import Checkpointer, Reason
from moe_parallel.train.output.export import export_run
from moe_parallel.train.output.folder import OutputFolder
from moe_parallel.train.output.record import Finish, update_record


def export_or_keep(
    checkpointer: Checkpointer,
    last: int,
    tracker: BestTracker | None,
    save: Callable[[Reason], None],
    options: ExportOptions,
    facts: dict[str, object],
    seed: int,
) -> Export:
    """Export the trained model. If that fails, `save` the `last` step, and say how to finish from there."""
    wants_best = tracker is not None and tracker.options.load_best_model_at_end

    def keep_last_step() -> None:
        if checkpointer.newest_step != last:
            with contextlib.suppress(UsageError):  # weights that are not finite, which the export reports
                save("export")
            checkpointer.finish()

    best = tracker.best if tracker and wants_best else None
    step = best.step if best and best.checkpoint else last
    if best and best.checkpoint and step != last:
        keep_last_step()  # now, since the best model is about to take its place
        _load_best(checkpointer.model, CheckpointReader(Path(best.checkpoint)))
    if tracker and best and best.checkpoint:
        logger.info(f"The best {tracker.metric} is {best.value:.4f}, after step {step:,}. That model is exported.")
    elif wants_best:
        warn("No evaluation has counted as the best, so the last step's model is exported.")

    facts = {"steps": f"{step:,}", **facts}
    try:
        return export_run(options, checkpointer.model, checkpointer.tokenizer, checkpointer.folder, facts, seed)
    except UsageError as error:
        if step == last:
            keep_last_step()
        if (kept := checkpointer.newest_step) == last:
            state = "The last step is in a checkpoint, so nothing has to be trained again."
        else:
            state = (
                f"There is no checkpoint of the last step, so a resumed run repeats the steps after step {kept or 0:,}."
            )
        raise UsageError(f"{error} {state} {checkpointer.how_to_resume()}") from error


def record_finish(held: OutputFolder | None, finish: Finish) -> None:
    """Mark the run as finished, and then remove the checkpoints that only guarded against a crash."""
    with raise_on_all_ranks():
        if held:
            update_record(held.path, finished=finish)
            held.remove_temporary()


def hand_over(
    held: OutputFolder | None, folder: Path, finish: Finish, repository: Repository | None, uploads: bool
) -> None:
    """Upload the export if that is asked for, and say how to serve it. All ranks call it."""
    if finish.export is None:
        return
    with raise_on_all_ranks():
        if held and repository and uploads:  # first, since an upload that fails may have left some files there
            update_record(folder, uploaded_to=repository.name)
    deliver(finish.export, folder, repository, uploads)
    with raise_on_all_ranks():
        if held and uploads:
            update_record(folder, finished=dataclasses.replace(finish, is_uploaded=True))


def _load_best(model: Model, stored: CheckpointReader) -> None:
    """Load the best checkpoint's weights into the model.

    A balancing bias that the checkpoint lacks only began to change later, so it is reset to its pretrained value.
    """
    origin = provenance_of(model).origin
    changed = changed_tensors(model).updated | changed_tensors(model).restored
    restore(model, stored, None, hyperparameters=False)
    tensors = base_tensors(model)
    for name in sorted(name for name in changed if WEIGHTS + name not in stored.tensors and name in tensors):
        assert origin is not None
        for box, piece in local_pieces(tensors[name]).items():
            read_box(unwrap(model), origin, name, box, piece)
