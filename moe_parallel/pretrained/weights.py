"""Reading a pretrained model's safetensors files, in a local folder or on the hub."""

import functools
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, first_line, require_bitsandbytes
from moe_parallel.pretrained.files import read_json, read_quantization
from moe_parallel.pretrained.quantized.config import Block, joint_head_sizes, stated_blocks, unsupported_quantization
from moe_parallel.pretrained.quantized.tensors import (
    FLOATS,
    OTHER_SCALES,
    QuantizedTensor,
    UnknownLayout,
    describe,
    describe_joint,
    find_quantized,
    find_unknown_part,
)
from moe_parallel.pretrained.repo import Repo

_CPU = torch.device("cpu")
_MOST_BYTES_MAPPED = 2**26
_FINGERPRINT_BYTES = 2**28


class HFWeights:
    """The safetensors files of a model. A file on the hub is fetched when one of its tensors is first asked for.

    A quantized tensor and its scales show as one tensor of floats.
    """

    def __init__(self, repo: Repo, single_file: str = SAFE_WEIGHTS_NAME) -> None:
        self.repo = repo.absolute()
        self.name = self.repo.name
        self._single_file = single_file
        self._paths: dict[str, str] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        self._open_files: dict[str, Any] = {}
        self._bytes_mapped = 0
        self.files: dict[str, str]
        if self.repo.file(single_file):
            with self._open(single_file) as opened:
                self.files = dict.fromkeys(opened.keys(), single_file)
        elif index := self.repo.file(SAFE_WEIGHTS_INDEX_NAME):
            try:
                self.files = dict(json.loads(Path(index).read_bytes())["weight_map"])
            except (ValueError, KeyError, TypeError) as error:
                raise UsageError(f"{index} is damaged ({first_line(error)}). Fetch it again.") from error
        else:
            raise UsageError(
                f"{repo} has no {single_file} and no index of such files. If its weights have another format, "
                "load them with transformers or PEFT and call save_pretrained."
            )
        self._stored = dict(self.files)
        self._described: dict[str, QuantizedTensor] = {}
        self.quantized = find_quantized(self._stored)
        # Of the activations and the KV cache. Only an export in the source's format needs them.
        self.activation_scales = [key for key in self.files if self.quantized and key.endswith(OTHER_SCALES)]
        if self.quantized:
            hidden = {*self.activation_scales, *(part for keys in self.quantized.values() for part in keys.all)}
            self.files = {key: file for key, file in self.files.items() if key not in hidden}
            self.files |= {key: self._stored[keys.codes] for key, keys in self.quantized.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the open files, so that a model that remembers its source can still be copied."""
        return self.__dict__ | {"_open_files": {}}

    def close(self) -> None:
        """Close the open files.

        The pages that were read count as this process's memory until their file is closed. A later read reopens the
        file.
        """
        self._open_files.clear()
        self._bytes_mapped = 0

    @contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        """Map a file into memory. It stays open, since reading a header of thousands of tensors takes long."""
        if file not in self._paths:
            if not (path := self.repo.file(file)):
                raise UsageError(f"{self.name} lacks {file}, which its index lists. Fetch it again.")
            self._paths[file] = path
        if self._bytes_mapped > _MOST_BYTES_MAPPED:
            self.close()
        try:
            if file not in self._open_files:
                self._open_files[file] = safe_open(self._paths[file], framework="pt")
            yield self._open_files[file]
        except SafetensorError as error:
            raise UsageError(f"{self._paths[file]} is damaged ({first_line(error)}). Fetch it again.") from error

    def shape(self, key: str) -> tuple[int, ...]:
        return self.describe(key).shape if key in self.quantized else self.header(key)[0]

    def describe(self, key: str) -> QuantizedTensor:
        """Return the shape and the format of a key in `quantized`. Refuse a layout that we cannot read."""
        if key not in self._described:
            self.require_known_parts()
            try:
                self._described[key] = self._describe_joint(key) or describe(self, self.quantized[key], self._blocks)
            except UnknownLayout as error:
                raise unsupported_quantization(self.name, f"{key} {error}") from error
        return self._described[key]

    def _describe_joint(self, key: str) -> QuantizedTensor | None:
        pair = [re.sub(r"\b[kv]_proj\.weight$", f"{letter}_proj.weight", key) for letter in "kv"]
        if len(self.quantized.keys() & pair) < 2:
            return None
        for sizes, block in itertools.product(self._joint_head_sizes, self._blocks):
            if found := describe_joint(self, self.quantized[pair[0]], self.quantized[pair[1]], sizes, block):
                return found[pair.index(key)]
        return None

    @functools.cached_property
    def main_dtype(self) -> torch.dtype:
        return self.dtype_of_largest(self.files)

    def dtype_of_largest(self, keys: Collection[str]) -> torch.dtype:
        """Return the dtype of the largest of these tensors that is stored as plain floats."""
        headers = [self.header(key) for key in keys if key in self.files and key not in self.quantized]
        floats = [header for header in headers if header[1] in FLOATS]
        return FLOATS[max(floats, key=lambda header: math.prod(header[0]), default=((), "BF16"))[1]]

    @property
    def metadata(self) -> dict[str, str]:
        """The safetensors metadata of the first file."""
        with self._open(min(self._stored.values(), default=self._single_file)) as opened:
            return opened.metadata() or {}

    def require_known_parts(self) -> None:
        """Refuse a checkpoint whose index has a part of a quantized tensor that we cannot apply."""
        if self._unknown_part:
            raise unsupported_quantization(self.name, f"it has {self._unknown_part}")

    def require_floats(self, key: str) -> None:
        """Refuse a tensor that is neither stored as floats nor in a form that we can turn into them."""
        if key in self.quantized:
            if self.describe(key).needs_bitsandbytes:
                require_bitsandbytes(f"The release {self.name}")
        elif (dtype := self.header(key)[1]) not in FLOATS:
            raise unsupported_quantization(self.name, f"{key} is stored as {dtype}, with no scales that fit it")

    def read(self, key: str, box: Box | None = None, device: torch.device = _CPU) -> Tensor:
        """Read a block of a tensor, or the whole tensor.

        A quantized tensor is moved to `device` in its stored form and dequantized there, one matrix at a time. Any
        other tensor stays on the CPU.
        """
        box = box or Box.whole(self.shape(key))
        if key not in self.quantized:
            return self.read_stored(key, box.index())
        self.require_floats(key)
        tensor = self.describe(key)
        rows, columns = box.index()[:-3:-1] if tensor.transposed else box.index()[-2:]
        out = torch.empty(box.shape, dtype=tensor.format.dtype, device=device)
        for number, matrix in enumerate(out if tensor.stack else [out], box.start[0] if tensor.stack else 0):
            values = tensor.read(self, number, rows).to(device).dequantize(out.dtype, plainly=True)[0, :, columns]
            matrix.copy_(values.T if tensor.transposed else values)
        return out

    def read_whole(self, key: str, device: torch.device) -> Tensor:
        """Return a whole tensor on the CPU.

        `device` dequantizes one expert at a time, since it may not have room for all of them.
        """
        shape = self.shape(key)
        if key not in self.quantized or len(shape) < 3:
            return self.read(key, device=device).cpu()
        first = Box.whole((1, *shape[1:]))
        return torch.cat([self.read(key, first.moved(0, n), device).cpu() for n in range(shape[0])])

    def fingerprint(self, without: Collection[str] = ()) -> str:
        """Return a hash of each tensor's name, shape, dtype and values.

        For a large model, only the start, the middle and the end of each tensor are hashed. The tensors in `without`
        are skipped, and their files need not be present.
        """
        skipped = {
            stored for key in without for stored in (self.quantized[key].all if key in self.quantized else [key])
        }
        headers = {key: self.header(key) for key in sorted(self._stored.keys() - skipped)}
        total = sum(Path(self._paths[file]).stat().st_size for file in {self._stored[key] for key in headers})
        digest = xxhash.xxh3_64()
        for key, header in headers.items():
            digest.update(f"{key} {header}".encode())
            with self._open(self._stored[key]) as opened:
                stored = opened.get_tensor(key).flatten().view(torch.uint8).numpy()
            window = max(math.ceil(len(stored) / 3 * _FINGERPRINT_BYTES / total), 2**12)
            if len(stored) > 3 * window:
                starts = 0, (len(stored) - window) // 2, len(stored) - window
                stored = np.concatenate([stored[start : start + window] for start in starts])
            digest.update(stored)
            self._bytes_mapped += len(stored)
        self.close()
        return digest.hexdigest()

    def read_stored(self, key: str, index: Any = ()) -> Tensor:
        with self._open(self._stored[key]) as opened:
            block = opened.get_slice(key)[index] if index else opened.get_tensor(key)
        # A block of columns touches the pages of whole rows.
        self._bytes_mapped += math.prod([*block.shape[:1], *self.header(key)[0][1:]]) * block.itemsize
        return block

    def first_rows(self, key: str, count: int) -> Tensor:
        shape = self.shape(key)
        return self.read(key, Box.whole((min(count, shape[0]), *shape[1:]) if shape else ()))

    @functools.cached_property
    def _unknown_part(self) -> str | None:
        return find_unknown_part(self.files)

    @functools.cached_property
    def _blocks(self) -> set[Block]:
        return stated_blocks(read_quantization(self.repo))

    @functools.cached_property
    def _joint_head_sizes(self) -> set[tuple[int, int]]:
        return joint_head_sizes(read_json(self.repo, "config.json"))

    def header(self, key: str) -> tuple[tuple[int, ...], str]:
        if key not in self._headers:
            with self._open(self._stored[key]) as opened:
                for name in {key, *opened.keys()}:
                    part = opened.get_slice(name)
                    self._headers[name] = tuple(part.get_shape()), part.get_dtype()
        return self._headers[key]
