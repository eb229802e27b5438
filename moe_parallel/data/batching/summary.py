"""Telling the user what was read: the files, their formats, and everything that is left out."""

import numpy as np

from moe_parallel.data.batching.cache import Tokenized
from moe_parallel.data.batching.lengths import Lengths, describe_lost
from moe_parallel.data.report import Report
from moe_parallel.data.stored import Examples
from moe_parallel.errors import UsageError, counted, logger, some, warn

_MOST_FILES_LISTED = 50


def report_data(title: str, name: str, files: list[str], tokenized: Tokenized, lengths: Lengths | None) -> None:
    """Log what was read and what is left out, and refuse data that has no target to train on.

    `files` names the sources, on the rank that has read them. If `lengths` is None, no length limit is applied.
    """
    whole, report = tokenized.examples, tokenized.report
    skipped = report.skipped.total()
    if not len(whole):
        if skipped:
            raise UsageError(f"All {skipped:,} rows of {name} are broken. The first: {report.first_skipped}")
        advice = (
            "Check that the slice is within the number of rows"
            if name.endswith("]")
            else "Check that the file is complete"
        )
        raise UsageError(f"{name} has no rows. {advice}.")
    if lengths:
        lengths.refuse_broken(whole)
    examples = lengths.fit(whole) if lengths else whole
    if not examples.targets.any():
        has_lost = lengths and whole.targets.any()
        fix = (
            f"Raise --max_seq_length above {lengths.limit}" if lengths and has_lost else "Check its labels and weights"
        )
        raise UsageError(f"No example of {name} has a token to train on. {fix}.")
    shapes = " and ".join(
        f"{counted(count, 'example')} in the {shape} format" for shape, count in report.shapes.items()
    )
    unused = f" (unused columns: {some(sorted(report.unused_columns), 100)})" if report.unused_columns else ""
    untrained = np.count_nonzero(examples.targets == 0)
    logger.info(
        f"{title}: {shapes}{unused}, from {name}. They have {examples.tokens.sum():,} tokens, of which "
        f"{examples.targets.sum():,} are targets (they count in the loss)."
        + (f" Examples with no target: {untrained:,}." if untrained else "")
    )
    if (is_tree := examples.is_tree).any():
        logger.info(
            f"  The chat template rewrites the history of {np.count_nonzero(is_tree):,} conversations, so they are "
            f"trained turn by turn, as {examples.num_paths[is_tree].sum():,} paths. Of their "
            f"{examples.tokens[is_tree].sum():,} tokens, {examples.sizes[is_tree].sum():,} are distinct."
        )
    if lengths:
        _report_long_examples(whole, examples, lengths)
    if images := examples.images:
        if place := report.first_stray_image_token:
            raise UsageError(
                f"{place}: the text has an image's token or placeholder, but the row has no image. Add the image, or "
                "remove the placeholder."
            )
        with_images = counted(np.count_nonzero(images.counts), "example has", "examples have")
        logger.info(f"  {with_images} images, {images.counts.sum():,} in all.")
    if files:
        _list_files(files, report)
    for note, count in report.notes.items():
        warn(f"{counted(count, 'example has', 'examples have')} {note}.")
    if skipped:
        warn(f"{counted(skipped, 'broken row is', 'broken rows are')} skipped. The first: {report.first_skipped}")


def _report_long_examples(whole: Examples, fitted: Examples, lengths: Lengths) -> None:
    limit, is_kept = lengths.limit, lengths.keeps(whole)
    if split := np.count_nonzero(lengths.splits(whole) & is_kept):
        pieces = len(fitted) - np.count_nonzero(is_kept) + split
        logger.info(
            f"  {counted(split, 'example is', 'examples are')} split into {pieces:,} pieces of up to {limit:,} tokens. "
            "No target is lost."
        )
    if longer := np.count_nonzero(fitted.lengths > limit):
        logger.info(
            f"  {counted(longer, 'example has', 'examples have')} more than {limit:,} tokens, up to "
            f"{fitted.lengths.max():,}. Each is kept whole, in a sequence of its own."
        )
    if cut := np.count_nonzero(fitted.lengths < fitted.whole_lengths):
        lost = describe_lost(int((fitted.whole_targets - fitted.targets).sum()), int(whole.targets.sum()))
        what = (
            f"{counted(cut, 'example loses its', 'examples lose their')} turns past {limit:,} tokens, with"
            if fitted.drops_paths
            else f"{counted(cut, 'example is', 'examples are')} truncated to {limit:,} tokens, which loses"
        )
        warn(f"{what} {lost}.")
    if lengths.rule == "drop" and not is_kept.all():
        lost = describe_lost(int(whole.targets[~is_kept].sum()), int(whole.targets.sum()))
        dropped = counted(np.count_nonzero(~is_kept), "example is", "examples are")
        warn(f"{dropped} dropped for having over {limit:,} tokens, with {lost}.")


def _list_files(files: list[str], report: Report) -> None:
    for number, file in enumerate(files[:_MOST_FILES_LISTED]):
        skipped = f", and {counted(report.skipped[number], 'row')} skipped" if report.skipped[number] else ""
        logger.info(f"  {file}: {counted(report.examples[number], 'example')}{skipped}")
    if others := range(_MOST_FILES_LISTED, len(files)):
        logger.info(f"  {len(others):,} more files: {sum(report.examples[number] for number in others):,} examples")
    if empty := [file for number, file in enumerate(files) if not report.examples[number]]:
        warn(f"There is no example in {some(empty, _MOST_FILES_LISTED)}.")
    for number, remark in report.remarks:
        warn(f"{files[number]} {remark}")
