"""Our storage for torch.distributed.checkpoint: shards in safetensors files, and an index that JSON can hold.

torch's own storage keeps its index in a pickle, which runs code when it is opened.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from moe_parallel.distributed.shards import Box

MAX_FILE_BYTES = 2**29
_PIECE = "@"


def piece_key(key: str, shape: tuple[int, ...], box: Box) -> str:
    """Return the key under which one block of a tensor is saved as a separate tensor.

    torch.distributed.checkpoint takes only one block of a tensor from each rank, and a rank may hold several.
    """
    return key + _PIECE + json.dumps([list(shape), box.start], separators=(",", ":"))


class _Planless:
    """No-op implementations of the steps of torch's storage protocol that our storage does not need."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class ShardWriter(_Planless, dcp.StorageWriter):
    """A storage writer that assigns this rank's shards to files, so that writing them needs no collective."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.files: dict[str, dict[str, Tensor]] = {}
        self.tensors: dict[str, Any] = {}  # the manifest's index, on rank 0

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        results, size, name = [], MAX_FILE_BYTES, ""
        for item in plan.items:
            if not (tensor := planner.resolve_data(item).detach()).numel():
                continue
            if (size := size + tensor.nbytes) > MAX_FILE_BYTES:
                name, size = f"rank{self.rank:05d}-{len(self.files):03d}.safetensors", tensor.nbytes
            self.files.setdefault(name, {})[item.index.fqn] = tensor
            shard = {"file": name, "start": list(item.tensor_data.chunk.offsets), "shape": list(tensor.shape)}
            results.append(dcp.storage.WriteResult(item.index, tensor.nbytes, shard))
        return _resolved(results)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        for key, entry in metadata.state_dict_metadata.items():
            name, _, place = key.partition(_PIECE)
            shape = json.loads(place)[0] if place else list(entry.size)
            self.tensors[name] = {
                "shape": shape,
                "dtype": str(entry.properties.dtype).removeprefix("torch."),
                "shards": [],
            }
        for result in (result for rank in results for result in rank):
            name, _, place = result.index.fqn.partition(_PIECE)
            piece = {"key": result.index.fqn, "start": json.loads(place)[1]} if place else {}
            self.tensors[name]["shards"].append(result.storage_data | piece)


class ShardReader(_Planless, dcp.StorageReader):
    def __init__(self, path: Path, tensors: dict[str, Any]) -> None:
        self.path, self.tensors = path, tensors

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def describe(entry: dict[str, Any]) -> Any:
            shards = [dcp.ChunkStorageMetadata(torch.Size(s["start"]), torch.Size(s["shape"])) for s in entry["shards"]]
            properties = TensorProperties(getattr(torch, entry["dtype"]))
            return dcp.TensorStorageMetadata(properties, torch.Size(entry["shape"]), shards)

        return dcp.Metadata({key: describe(entry) for key, entry in self.tensors.items()})

    def read_data(self, plan: Any, planner: Any) -> Future[None]:
        for item in (item for item in plan.items if all(item.lengths)):
            key = item.storage_index.fqn
            shard = self.tensors[key]["shards"][item.storage_index.index]
            index = tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths, strict=True))
            copy_block(
                self.path / shard["file"], shard.get("key", key), index, target := planner.resolve_tensor(item).detach()
            )
            planner.commit_tensor(item, target)
        return _resolved(None)


def copy_block(file: Path, key: str, index: tuple[slice, ...], target: Tensor) -> None:
    """Copy a block of the tensor `key` in a safetensors file into `target`.

    Each call maps the file again, because the pages that were read count as this process's memory until it is closed.
    """
    with safe_open(file, framework="pt") as opened:
        target.copy_(opened.get_slice(key)[index] if index else opened.get_tensor(key))


def _resolved(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
