"""The last stage of an export: uploading it, and printing the commands that serve it."""

from pathlib import Path

from moe_parallel.errors import logger
from moe_parallel.export.serving.commands import as_text, recipes
from moe_parallel.export.serving.description import Export, describe_rounding
from moe_parallel.export.serving.upload import Repository, upload


def deliver(export: Export, folder: Path, repository: Repository | None, uploads: bool) -> None:
    """Upload the export if `uploads` is set, and log the commands that serve it.

    All ranks call it. Only rank 0 has the `repository`, and only if the export is uploaded.
    """
    logger.info(f"Saved to {folder}.")
    for sentence in describe_rounding(export):
        logger.info(sentence)
    if uploads:
        upload(repository, folder, export.files)
    logger.info(as_text(recipes(export, str(folder), export.base or "BASE")))
