"""Streaming frozen weights from pinned host memory to the GPU, one layer ahead of their use.

The passes of the expert MLP take the host's tensors as their weights, and get the device's copies from this module. So
neither autograd nor a compiler keeps a weight on the device, and a layer that is called out of order only has to wait
for its own copy.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

FORWARD, BACKWARD = 1, -1

_STREAMS: "weakref.WeakSet[WeightStream]" = weakref.WeakSet()


class _Copies(NamedTuple):
    tensors: dict[int, Tensor]  # by the address of the host's tensor
    done: torch.cuda.Event


class WeightStream:
    """The device's copies of two layers: the one in use, and the next. Streaming lasts while this object is alive."""

    def __init__(self, layers: list[list[Tensor]], device: torch.device) -> None:
        """Create the stream. `layers` has each layer's contiguous tensors, in the order of the forward pass."""
        self.layers, self.device, self.stream = layers, device, torch.cuda.Stream(device)
        self.layer_at = {tensor.data_ptr(): number for number, tensors in enumerate(layers) for tensor in tensors}
        self.copies: dict[int, _Copies] = {}
        _STREAMS.add(self)

    def fetch(self, layer: int, direction: int) -> dict[int, Tensor]:
        """Return the layer's copies, ready for the current stream, and start copying the next layer in `direction`."""
        wanted = [number for number in (layer, layer + direction) if 0 <= number < len(self.layers)]
        if len(wanted) > 1 or layer not in self.copies:  # at a turn, the layer before is the next one too
            for number in self.copies.keys() - set(wanted):
                self._drop(number)
        for number in wanted:
            if number not in self.copies:
                self.copies[number] = self._start(number)
        self.copies[layer].done.wait(torch.cuda.current_stream(self.device))
        return self.copies[layer].tensors

    def forget(self) -> None:
        """Discard the device's copies. Call this before the host's tensors change."""
        self.stream.synchronize()
        self.copies.clear()

    def _start(self, layer: int) -> _Copies:
        # The memory is the current stream's, so the copy waits for whatever used it last.
        with torch.inference_mode(False):
            tensors = {host.data_ptr(): torch.empty_like(host, device=self.device) for host in self.layers[layer]}
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            for host in self.layers[layer]:
                tensors[host.data_ptr()].copy_(host, non_blocking=True)
        return _Copies(tensors, self.stream.record_event())

    def _drop(self, layer: int) -> None:
        """Release a layer's copies after waiting for them, since a copy that was never used may still be in flight."""
        self.copies.pop(layer).done.wait(torch.cuda.current_stream(self.device))


def on_device(tensors: list[Tensor], device: torch.device, direction: int) -> list[Tensor]:
    """Return one layer's tensors, with each streamed tensor replaced by its copy on the device."""
    hosted = [tensor.data_ptr() for tensor in tensors if tensor.device != device]
    if not hosted:
        return tensors
    for stream in _STREAMS:
        if hosted[0] in stream.layer_at:
            copies = stream.fetch(stream.layer_at[hosted[0]], direction)
            return [t if t.device == device else copies[t.data_ptr()].as_strided(t.shape, t.stride()) for t in tensors]
    return tensors
