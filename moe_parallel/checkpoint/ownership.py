"""Finding the files in a checkpoint's folder that moe_parallel wrote. Only those files are ever deleted."""

import contextlib
import json
import re
import shutil
from pathlib import Path

from moe_parallel.files.partial import partial_path

MANIFEST = "checkpoint.json"

_SHARD = re.compile(r"rank\d+-\d+\.safetensors")


def is_ours(path: Path) -> bool:
    """Whether this is a checkpoint of ours, whole or damaged, or an empty folder."""
    if not path.is_dir():
        return False
    names = [file.name for file in path.iterdir()]
    return not names or any(map(_SHARD.fullmatch, names)) or _listed_files(path) is not None


def foreign_files(path: Path) -> list[Path]:
    """Return the files that someone else has put into one of our checkpoints, such as evaluation results."""
    listed = _listed_files(path)

    def is_own(name: str) -> bool:
        in_run = name.startswith("run/") if listed is None else name in listed
        return in_run or name == MANIFEST or bool(_SHARD.fullmatch(name))

    return [file for file in _files(path) if not is_own(file.relative_to(path).as_posix())]


def remove(path: Path) -> None:
    """Delete a checkpoint's own files, so that a half-deleted checkpoint is never mistaken for a whole one."""
    if path.is_symlink():
        path.unlink()
    elif foreign := foreign_files(path):
        (path / MANIFEST).unlink(missing_ok=True)
        for file in set(_files(path)) - set(foreign):
            file.unlink()
        for folder in sorted(filter(Path.is_dir, [path / "run", *(path / "run").rglob("*")]), reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
    else:
        shutil.rmtree(path.rename(partial_path(path)), ignore_errors=True)


def move_foreign_files(earlier: Path, later: Path) -> None:
    """Move the files that we did not write from a checkpoint to the checkpoint that has replaced it."""
    for file in foreign_files(earlier):
        (destination := later / file.relative_to(earlier)).parent.mkdir(parents=True, exist_ok=True)
        if not destination.exists():
            file.rename(destination)


def _files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_symlink() or not file.is_dir()]


def _listed_files(path: Path) -> set[str] | None:
    """Return the files that the manifest lists, or None if the folder has no readable manifest of ours."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads((path / MANIFEST).read_bytes())
        return set(manifest["files"]) if manifest["xxh3"] else None
    return None
