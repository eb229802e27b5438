"""Choosing and checking the run's output folder."""

import os
import tempfile
from datetime import datetime
from pathlib import Path

from moe_parallel.messages import UsageError


def check_output_dir(folder: Path, overwrite: bool, sources: list[str]) -> None:
    """Refuse now, not after the training, a folder that is in use or that cannot be written."""
    if any(Path(source).exists() and Path(source).resolve() == folder.resolve() for source in sources):
        raise UsageError(f"--output_dir {folder} is the folder that the run reads from. Choose another.")
    if folder.is_dir() and any(folder.iterdir()) and not overwrite:
        raise UsageError(f"--output_dir {folder} is not empty. Choose another, or pass --overwrite_output_dir.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"--output_dir {folder} cannot be written: {error.strerror}. Choose another.") from error


def new_run_folder(now: datetime) -> Path:
    return Path("runs", f"{now:%Y%m%d-%H%M%S}-{os.getpid()}")
