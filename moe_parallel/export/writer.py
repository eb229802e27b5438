"""Filling a folder with sharded safetensors, one shard in memory at a time."""

import filecmp
import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moe_parallel.errors import logger
from moe_parallel.files.model_folder import (
    ADAPTER_FOLDER,
    CARD,
    ENTRY_FILES,
    SERVER_FOLDERS,
    is_users_own,
    superseded_files,
)
from moe_parallel.files.partial import flush


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, max_shard_bytes: int) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def write_pending() -> None:
        save_file(pending, path := folder / f"{len(shards)}.partial", metadata={"format": "pt"})
        flush(path)  # now, so that the other ranks never wait for more than one file
        shards.append(list(pending))
        pending.clear()

    for key, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > max_shard_bytes:
            write_pending()
            pending_bytes = 0
        pending[key] = tensor.contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_pending()

    count = len(shards)
    files = (
        [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)] if count > 1 else [SAFE_WEIGHTS_NAME]
    )
    for number, file in enumerate(files):
        (folder / f"{number}.partial").rename(folder / file)
    if count > 1:
        weight_map = {key: file for file, keys in zip(files, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")


def spare_users_files(staging: Path, folder: Path) -> None:
    """Remove from a staged export any file that would replace the user's own README.md or licence."""
    for file in list(staging.iterdir()):
        if is_users_own(folder / file.name) and not filecmp.cmp(file, folder / file.name, shallow=False):
            logger.info(
                f"{folder} has a {file.name} that is not from an export. That file is kept, and the export does not "
                "write its own."
            )
            file.unlink()


def publish(staging: Path, folder: Path) -> list[str]:
    """Move a finished export into place once it is on disk, and return its files' names.

    The model card moves first, because it marks the other files as ours. The file that loaders read first moves last.
    """
    files = sorted(
        (file for file in staging.rglob("*") if file.is_file()),
        key=lambda file: (file.name in ENTRY_FILES, file.name != CARD, -len(file.parts), file),
    )
    for file in files:
        # safetensors makes files that only their owner can read.
        file.chmod(folder.stat().st_mode & 0o666)
        flush(file)
    # An earlier export must not be loadable while its shards or configs are being replaced.
    for part in ("", ADAPTER_FOLDER):
        if (staging / part).is_dir() and (folder / part).is_dir():
            for file in superseded_files(folder / part, (staging / part / "tokenizer_config.json").exists()):
                file.unlink(missing_ok=True)
                if file.parent.name in SERVER_FOLDERS and file.parent != folder and not any(file.parent.iterdir()):
                    file.parent.rmdir()
    destinations = [folder / file.relative_to(staging) for file in files]
    for file, destination in zip(files, destinations, strict=True):
        destination.parent.mkdir(parents=True, exist_ok=True)
        if file is files[-1]:
            for parent in {each.parent for each in destinations}:
                flush(parent)
        file.replace(destination)
    flush(folder)
    return [file.relative_to(staging).as_posix() for file in files]
