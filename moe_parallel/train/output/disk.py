"""Checking that the output folder's disk has room for a run's export and for its checkpoints."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from moe_parallel.errors import UsageError, warn
from moe_parallel.models.wrappers import Model


@dataclass(frozen=True)
class DiskNeeds:
    """The bytes that a run's export and each of its checkpoints need. Rank 0 calls the methods."""

    folder: Path
    export: int
    checkpoint: int

    def check(self, freed: int, writes_checkpoints: bool) -> None:
        """Refuse a run whose export will not fit. `freed` is what the run deletes before its first step."""
        free = free_bytes(self.folder) + freed
        if free < self.export:
            raise UsageError(
                f"The export needs {as_size(self.export)}, and the disk of {self.folder} has {as_size(free)} free. "
                "Free some space, or choose another --output_dir."
            )
        # The earlier checkpoint stays until the next one is whole.
        if writes_checkpoints and free < (needed := self.checkpoint + max(self.checkpoint, self.export)):
            warn(
                f"The disk of {self.folder} has {as_size(free)} free, and the checkpoints and the export need "
                f"{as_size(needed)}. If a checkpoint does not fit, a crash loses the steps since the last one. "
                "Free some space."
            )

    def lack_of_room(self, replaced: int) -> str | None:
        """Return why there is no room for a checkpoint now, or None if there is.

        `replaced` is the size of the earlier checkpoints that are deleted once the new one is written.
        """
        free, needed = free_bytes(self.folder), self.checkpoint + max(self.export - replaced, 0)
        if free >= needed:
            return None
        return (
            f"The disk of {self.folder} has {as_size(free)} free, and the checkpoint and the export need "
            f"{as_size(needed)}."
        )


def checkpoint_bytes(model: Model, optim: str) -> int:
    """Return the size of the weights that train and of AdamW's two moments."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return sum(p.numel() * (p.itemsize + 2 * (1 if optim == "adamw_8bit" else p.itemsize)) for p in trained)


def free_bytes(folder: Path) -> float:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else math.inf  # a mounted bucket may report no size at all


def bytes_in(folders: list[Path]) -> int:
    return sum(file.lstat().st_size for folder in folders if not folder.is_symlink() for file in folder.rglob("*"))


def as_size(count: float) -> str:
    unit, size = next((pair for pair in (("GiB", 2**30), ("MiB", 2**20)) if count >= pair[1]), ("KiB", 2**10))
    return f"{count / size:,.1f} {unit}"
