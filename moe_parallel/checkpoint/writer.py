"""The output folder: checking it, and filling it with sharded safetensors, one shard in memory at a time."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moe_parallel.messages import UsageError


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, max_shard_bytes: int) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(shards)}.partial", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for key, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > max_shard_bytes:
            flush()
            pending_bytes = 0
        pending[key] = tensor.contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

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


def publish(staging: Path, folder: Path) -> None:
    """Move a finished export into place, and remove the weights of an earlier one, which loaders might prefer."""
    earlier = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_model\.safetensors|adapter_config\.json"
    for file in folder.iterdir():
        if re.fullmatch(earlier, file.name):
            file.unlink()
    for file in sorted(staging.rglob("*"), key=lambda file: file.name.endswith("config.json")):
        if file.is_file():
            destination = folder / file.relative_to(staging)
            destination.parent.mkdir(exist_ok=True)
            # safetensors makes files that only their owner can read.
            file.chmod(folder.stat().st_mode & 0o666)
            file.replace(destination)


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
