"""Activation offloading: the tensors that a layer saves for its backward are kept in pinned host memory.

    forward     while layer n + 1 runs, layer n's tensors go to the host. Then the device lets go of them.
    backward    while layer n + 1 runs, layer n's come back.

So the device holds those of two layers. Whole storages move, each once, however many views of it are kept.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel.distributed.devices import free_memory
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError, setting
from moe_parallel.models.layers import LayerStack
from moe_parallel.models.patching import wrap_forward

LEAST_BYTES = 2**16  # of a storage that is worth a copy
BLOCK_BYTES = 2**26  # torch rounds a pinned block up to a power of two, so a larger storage takes several of these
_SPARE_HOST_BYTES = 2**29


class _Storage:
    def __init__(self, storage: torch.UntypedStorage, layer: "_Layer") -> None:
        self.layer, self.size = layer, storage.nbytes()
        self.on_device: Tensor | None = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.on_host: list[Tensor] = []


class _Layer:
    """The storages that one layer's forward has saved. Each one lives for as long as the backward needs it."""

    def __init__(self, stream: torch.cuda.Stream, earlier: "_Layer | None") -> None:
        self.stream, self.earlier = stream, earlier
        self.storages: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        self.in_flight: list[Tensor] = []  # the device's memory that a copy may still use
        self.copied: torch.cuda.Event | None = None

    def send(self) -> None:
        _require_room(sum(storage.size for storage in self.storages.values()))
        copies: list[tuple[Tensor, Tensor]] = []
        for storage in self.storages.values():
            # One that FSDP2 has freed since is a weight, and will be filled again.
            if storage.on_device is not None and storage.on_device.untyped_storage().nbytes() == storage.size:
                blocks = storage.on_device.split(BLOCK_BYTES)
                storage.on_host = [torch.empty_like(block, device="cpu", pin_memory=True) for block in blocks]
                copies += zip(storage.on_host, blocks, strict=True)
                self.in_flight.append(storage.on_device)
                storage.on_device = None
        self._copy(copies)

    def bring_back(self) -> None:
        copies: list[tuple[Tensor, Tensor]] = []
        for storage in self.storages.values():
            if storage.on_host:
                storage.on_device = torch.empty(storage.size, dtype=torch.uint8, device=self.stream.device)
                copies += zip(storage.on_device.split(BLOCK_BYTES), storage.on_host, strict=True)
                self.in_flight.append(storage.on_device)
                storage.on_host = []
        self._copy(copies)

    def wait(self) -> None:
        """Make the current stream, which owns all the device memory, wait for the copies. The host does not wait."""
        if self.copied is not None:
            self.copied.wait(torch.cuda.current_stream(self.stream.device))
        self.in_flight, self.copied = [], None

    def __del__(self) -> None:
        """Wait for pending copies, since a backward may end before it reaches a layer that it has prefetched."""
        self.wait()

    def _copy(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        if copies:
            self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
            with torch.cuda.stream(self.stream):
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
            self.copied = self.stream.record_event()


class Offloaded:
    """A placeholder for a tensor that is saved for the backward, and whose storage may be in host memory."""

    def __init__(self, tensor: Tensor, storage: _Storage) -> None:
        self.storage, self.dtype = storage, tensor.dtype
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def get(self) -> Tensor:
        layer = self.storage.layer
        layer.bring_back()
        layer.wait()
        if layer.earlier:
            layer.earlier.bring_back()
        memory = self.storage.on_device
        assert memory is not None
        return memory.new_empty(0, dtype=self.dtype).set_(memory.untyped_storage(), *self.view)


class _Forward:
    """The offloading state of one forward pass of the decoder."""

    running: "_Forward | None" = None

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.layer, self.weights = _Layer(stream, None), set[int]()

    def keep(self, tensor: Tensor) -> Tensor | Offloaded:
        if type(tensor) is not Tensor or tensor.device != self.layer.stream.device:
            return tensor.detach()
        storage = tensor.untyped_storage()
        # Not by its address, which goes to another tensor when FSDP2 frees a weight.
        if storage.nbytes() < LEAST_BYTES or id(storage) in self.weights:
            return tensor.detach()
        held = self.layer.storages.get(id(storage)) or _Storage(storage, self.layer)
        self.layer.storages[id(storage)] = held
        return Offloaded(tensor, held)

    def begin_layer(self, module: nn.Module) -> None:
        self.finish()
        self.layer.send()
        self.layer = _Layer(self.layer.stream, self.layer)
        # As they are now, which under FSDP2 is gathered.
        weights = (
            getattr(owner, name) for owner in module.modules() for name, _ in owner.named_parameters(recurse=False)
        )
        self.weights = {id(local(weight).untyped_storage()) for weight in weights}

    def finish(self) -> None:
        if self.layer.earlier:
            self.layer.earlier.wait()


def _require_room(size: int) -> None:
    """Refuse to offload `size` more bytes if the host has too little free memory.

    If a run's token counts were not known at its start, the system would otherwise kill it with no message.
    """
    if size and (free := free_memory(torch.device("cpu"))) < size + _SPARE_HOST_BYTES:
        raise UsageError(
            f"{setting('offload', 'activations')} has left only {free / 2**30:.1f} GiB of host memory free. Use fewer "
            f"tokens in a micro-batch, or {setting('activation_checkpointing', 'full')}."
        )


def apply_activation_offload(model: nn.Module, device: torch.device) -> None:
    stack = LayerStack.of(model, setting("offload", "activations"), allows_towers=True)
    wrap_forward(stack.decoder, _with_offload, torch.cuda.Stream(device))
    for layer in stack.layers:
        layer.register_forward_pre_hook(_begin_layer)


def keep(value: Any) -> Any:
    """Offload a tensor that is kept outside autograd, if activation offloading is on. `restore` brings it back."""
    return _Forward.running.keep(value) if _Forward.running and isinstance(value, Tensor) else value


def restore(value: Any) -> Any:
    return value.get() if isinstance(value, Offloaded) else value


@torch.compiler.disable(recursive=False)
def _with_offload(forward: Callable[..., Any], stream: torch.cuda.Stream, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    _Forward.running = running = _Forward(stream)
    try:
        with torch.autograd.graph.saved_tensors_hooks(keep, restore):
            return forward(*args, **kwargs)
    finally:
        _Forward.running = None
        running.finish()


@torch.compiler.disable
def _begin_layer(layer: nn.Module, args: Any) -> None:
    if _Forward.running:
        _Forward.running.begin_layer(layer)
