"""Telling the user what was read: the files, the shapes, and all that is left out."""

import numpy as np

from moe_parallel.data.cache import Tokenized
from moe_parallel.data.report import Report
from moe_parallel.errors import UsageError, logger, some

_MOST_FILES_LISTED = 50


def report_data(title: str, name: str, files: list[str], tokenized: Tokenized) -> None:
    """Refuse data with nothing to learn. `files` names the sources, on the rank that has read them."""
    examples, report = tokenized.examples, tokenized.report
    skipped = report.skipped.total()
    if not len(examples):
        if skipped:
            raise UsageError(f"All {skipped:,} rows of {name} are broken. The first: {report.first_skipped}")
        advice = "Check that the slice lies within its rows" if name.endswith("]") else "Check that the file is whole"
        raise UsageError(f"{name} has no rows. {advice}.")
    cut = np.count_nonzero(examples.lengths < examples.whole_lengths)
    if not examples.targets.any():
        fix = f"Raise --max_seq_length above {examples.max_length}" if cut else "Check its labels and weights"
        raise UsageError(f"No example of {name} has a token to train on. {fix}.")
    shapes = " and ".join(f"{count:,} examples of {shape}" for shape, count in report.shapes.items())
    unused = f" (without {some(sorted(report.unused_columns), 100)})" if report.unused_columns else ""
    truncated = f"{cut:,} examples are truncated to {examples.max_length:,} tokens, and " if examples.max_length else ""
    without_target = np.count_nonzero(examples.targets == 0)
    logger.info(
        f"{title}: {shapes}{unused} in {name}, with {examples.lengths.sum():,} tokens, of which "
        f"{examples.targets.sum():,} are targets. {truncated}{without_target:,} have no target."
    )
    if images := examples.images:
        if place := report.first_stray_image_token:
            raise UsageError(
                f"{place}: the text has an image's token or placeholder, and the row has no image. Give it one, or "
                "remove that."
            )
        logger.info(f"  {np.count_nonzero(images.counts):,} of them have images, {images.counts.sum():,} in all.")
        shortened = np.flatnonzero((examples.lengths < examples.whole_lengths) & (images.counts > 0))
        if lost := sum(images.counts[index] - len(examples[int(index)].images) for index in shortened):
            logger.warning(
                f"truncation leaves out {lost:,} images. Raise --max_seq_length, or lower --max_image_pixels."
            )
    if files:
        _list_files(files, report)
    for note, count in report.notes.items():
        logger.warning(f"{count:,} examples {note}.")
    if skipped:
        logger.warning(f"{skipped:,} broken rows are skipped. The first: {report.first_skipped}")


def _list_files(files: list[str], report: Report) -> None:
    for number, file in enumerate(files[:_MOST_FILES_LISTED]):
        skipped = f", and {report.skipped[number]:,} rows skipped" if report.skipped[number] else ""
        logger.info(f"  {file}: {report.examples[number]:,} examples{skipped}")
    if others := range(_MOST_FILES_LISTED, len(files)):
        logger.info(f"  {len(others):,} more files: {sum(report.examples[number] for number in others):,} examples")
    if empty := [file for number, file in enumerate(files) if not report.examples[number]]:
        logger.warning(f"there is no example in {some(empty, _MOST_FILES_LISTED)}.")
    for number, remark in report.remarks:
        logger.warning(f"{files[number]} {remark}")
