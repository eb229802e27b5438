"""A checkpoint's folder: safetensors files, and a JSON manifest with their checksums and every shard's place.

torch.distributed.checkpoint decides which rank writes which shard, and which shards a rank reads.
"""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import save_file
from torch import Tensor

from moe_parallel.checkpoint.ownership import MANIFEST, is_ours, move_foreign_files
from moe_parallel.checkpoint.storage import ShardReader, ShardWriter, copy_block, piece_key
from moe_parallel.checkpoint.upgrade import upgrade
from moe_parallel.distributed.agreement import require_same
from moe_parallel.distributed.devices import free_memory
from moe_parallel.distributed.process_group import barrier, gather_objects, get_rank
from moe_parallel.distributed.shards import Box, local_pieces
from moe_parallel.errors import UsageError, first_line
from moe_parallel.files.partial import claimed, flush, partial_path
from moe_parallel.progress import working_on

FORMAT = 1


class DamagedCheckpoint(UsageError):
    pass


class CheckpointWriter:
    """A checkpoint that is being written. All ranks create it and call `finish`, and only then is it visible."""

    def __init__(
        self, path: Path, tensors: dict[str, Tensor], state: Any, add_files: Callable[[Path], None], background: bool
    ) -> None:
        """Start writing the checkpoint. Only rank 0's `state` and `add_files` are used.

        With `background` and enough host memory for a copy of the shards, this returns without waiting for the write.
        """
        self.path, self.state = path, state
        self.staging = path.with_name(gather_objects(partial_path(path).name)[0])
        self.claim = contextlib.ExitStack()  # rank 0's, on that folder
        self.writer = ShardWriter(get_rank())
        tensors, scattered = _apart(tensors)
        tensors |= {piece_key(key, shape, box): piece for key, shape, box, piece in scattered if piece.numel()}
        with _plain_errors():
            dcp.save(tensors, storage_writer=self.writer, no_dist=not dist.is_initialized())
        size = sum(tensor.nbytes for shards in self.writer.files.values() for tensor in shards.values())
        # The copies of a node's ranks may take a third of what is free, for the next step needs memory too.
        room = free_memory(torch.device("cpu")) / 3 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.files: dict[str, dict[str, Any]] = {}
        self.failure: Exception | None = None
        self._attempt(self._start, add_files)
        self.thread = None
        if background and size < room:
            self._attempt(self._copy_to_host)
            pool = ThreadPoolExecutor(1)
            self.thread = pool.submit(self._attempt, self._write)
            pool.shutdown(wait=False)
        else:
            self._attempt(self._write)

    @property
    def busy(self) -> bool:
        return self.thread is not None and not self.thread.done()

    @working_on("Waiting for the checkpoint to be written")
    def finish(self) -> None:
        if self.thread:
            self.thread.result()
        reports = gather_objects((self.files, self.failure and first_line(self.failure)))
        failure = next((failure for _, failure in reports if failure), None)
        if get_rank() == 0 and not failure:
            self._attempt(self._publish, {name: file for files, _ in reports for name, file in files.items()})
        self.claim.close()
        if failure := failure or gather_objects(self.failure and first_line(self.failure))[0]:
            shutil.rmtree(self.staging, ignore_errors=True)
            barrier()
            is_full = "No space left" in failure or "quota" in failure
            cause, fix = (", because the disk is full", "Free some space") if is_full else ("", "Check the folder")
            raise UsageError(
                f"The checkpoint {self.path} cannot be written{cause} ({failure}). Earlier checkpoints are intact. "
                f"{fix}."
            )

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        """Run `action` unless an earlier one has failed, and keep any exception for `finish` to report.

        A rank that raised here would leave the other ranks waiting.
        """
        try:
            if not self.failure:
                action(*args)
        except Exception as error:
            self.failure = error

    def _start(self, add_files: Callable[[Path], None]) -> None:
        if get_rank() == 0 and self.path.exists() and not is_ours(self.path):
            raise FileExistsError("the folder holds something else")
        self.staging.mkdir(parents=True, exist_ok=True)
        if get_rank() == 0:
            self.claim.enter_context(claimed(self.staging))
            (added := self.staging / "run").mkdir()
            add_files(added)
            for file in (file for file in added.rglob("*") if file.is_file()):
                self._record(file)
            flush(added)

    def _copy_to_host(self) -> None:
        self.writer.files = {name: _on_cpu(shards, copy=True) for name, shards in self.writer.files.items()}

    def _write(self) -> None:
        while self.writer.files:
            name, shards = self.writer.files.popitem()
            save_file(_on_cpu(shards, copy=False), self.staging / name)
            (self.staging / name).chmod(self.staging.stat().st_mode & 0o666)
            self._record(self.staging / name)

    def _record(self, file: Path) -> None:
        flush(file)
        self.files[file.relative_to(self.staging).as_posix()] = {"bytes": file.stat().st_size, "xxh3": _checksum(file)}

    def _publish(self, files: dict[str, dict[str, Any]]) -> None:
        content = {"files": files, "tensors": self.writer.tensors, "state": self.state}
        manifest = {"format": FORMAT, "xxh3": _content_checksum(content), **content}
        (self.staging / MANIFEST).write_text(json.dumps(manifest))
        if not all((self.staging / name).exists() for name in files):
            raise FileNotFoundError("rank 0 cannot see other ranks' files, so the nodes do not share this folder")
        flush(self.staging / MANIFEST)
        flush(self.staging)
        # No rename replaces a folder. If the process dies between these two, a reader finds the earlier checkpoint.
        if self.path.exists():
            shutil.rmtree(_replaced(self.path), ignore_errors=True)
            self.path.rename(_replaced(self.path))
        self.staging.rename(self.path)
        flush(self.path.parent)
        if _replaced(self.path).is_symlink():
            _replaced(self.path).unlink()
        move_foreign_files(_replaced(self.path), self.path)
        shutil.rmtree(_replaced(self.path), ignore_errors=True)


class CheckpointReader:
    """A checkpoint whose checksums have been verified. All ranks open it, and share the verification."""

    def __init__(self, path: Path) -> None:
        self.path = _replaced(path) if not path.exists() and _replaced(path).exists() else path
        problem = None
        try:
            self._open()
        except UsageError as error:
            problem = error
        if problem := next(filter(None, gather_objects(problem)), None):
            raise problem
        require_same({"the checkpoint": f"fingerprint {self.checksum[:16]}"}, "Give every node the same checkpoint.")
        self.state: dict[str, Any] = upgrade(self.state, self.path)

    def _open(self) -> None:
        if not self.path.is_dir():
            raise UsageError(f"The checkpoint {self.path} does not exist. Name a folder such as OUT/checkpoint-100.")
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if (version := manifest.pop("format")) != FORMAT and manifest["xxh3"] and version > FORMAT:
                raise UsageError(f"{self.path} has checkpoint format {version}. Upgrade moe_parallel to open it.")
            if version != FORMAT or (checksum := manifest.pop("xxh3")) != _content_checksum(manifest):
                raise self._damaged(MANIFEST, "is altered")
        except UsageError:
            raise
        except FileNotFoundError as error:
            raise self._damaged(MANIFEST, "is missing") from error
        except OSError as error:
            raise UsageError(
                f"{self.path} cannot be read ({error.strerror}). Check its disk and permissions."
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged(MANIFEST, "cannot be read") from error
        self.checksum: str = checksum
        self.tensors, self.state, files = manifest["tensors"], manifest["state"], manifest["files"]
        named = {*files, *(shard["file"] for entry in self.tensors.values() for shard in entry["shards"])}
        if outside := [name for name in named if name not in files or Path(name).is_absolute() or ".." in name]:
            raise self._damaged(MANIFEST, f"names {outside[0]}, which is not one of its files")
        for name in sorted(files)[get_rank() :: dist.get_world_size() if dist.is_initialized() else 1]:
            if not (file := self.path / name).is_file():
                raise self._damaged(name, "is missing")
            if file.stat().st_size < files[name]["bytes"]:
                raise self._damaged(name, "is cut short")
            try:
                if _checksum(file) != files[name]["xxh3"]:
                    raise self._damaged(name, "is altered")
            except OSError as error:
                raise UsageError(f"{file} cannot be read ({error.strerror}). Check its permissions.") from error

    def _damaged(self, name: str, problem: str) -> DamagedCheckpoint:
        return DamagedCheckpoint.of(
            f"The checkpoint {self.path} is damaged: {name} {problem}.", "Use another checkpoint."
        )

    def dtype(self, key: str) -> torch.dtype:
        return getattr(torch, self.tensors[key]["dtype"])

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Fill this rank's part of each tensor, however it was sharded when it was saved."""
        tensors, scattered = _apart(tensors)
        for key, _, box, piece in scattered:
            piece.copy_(self.read(key, box))
        with _plain_errors():
            dcp.load(tensors, storage_reader=ShardReader(self.path, self.tensors), no_dist=True)

    def read(self, key: str, box: Box | None = None) -> Tensor:
        box = box or Box.whole(tuple(self.tensors[key]["shape"]))
        out = torch.empty(box.shape, dtype=self.dtype(key))
        for shard in self.tensors[key]["shards"]:
            held = Box(tuple(shard["start"]), tuple(map(sum, zip(shard["start"], shard["shape"], strict=True))))
            if shared := held.overlap(box):
                target = out[shared.index(within=box)]
                copy_block(self.path / shard["file"], shard.get("key", key), shared.index(within=held), target)
        return out


def _apart(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[tuple[str, tuple[int, ...], Box, Tensor]]]:
    """Separate the tensors of which this rank holds a single block from those of which it holds several.

    Return the former by key, and each block of the latter as `(key, whole shape, box, block)`.
    """
    pieces = {key: found for key, tensor in tensors.items() if len(found := local_pieces(tensor)) > 1}
    scattered = [(key, tuple(tensors[key].shape), *piece) for key in pieces for piece in pieces[key].items()]
    return {key: tensor for key, tensor in tensors.items() if key not in pieces}, scattered


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Unwrap the failures of torch.distributed.checkpoint, and silence its warnings.

    torch wraps a failure in a class that is not an `Exception`, and warns when it runs in a single process.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def _on_cpu(shards: dict[str, Tensor], copy: bool) -> dict[str, Tensor]:
    """Return the shards as contiguous CPU tensors.

    Views of a larger buffer are always copied, because safetensors refuses tensors that share memory.
    """
    return {
        key: t.to("cpu", copy=copy or t.untyped_storage().nbytes() > t.nbytes).contiguous() for key, t in shards.items()
    }


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as opened:
        while block := opened.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def _content_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _replaced(path: Path) -> Path:
    return path.with_name(f".replaced-{path.name}")
