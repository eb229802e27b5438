"""The parts of `torch.cuda` that call CUDA's runtime directly, and not through torch's device interface."""

import contextlib
import mmap
import os
from types import SimpleNamespace
from typing import ClassVar

import torch

from tests.simulated_gpu import native
from tests.simulated_gpu.native import state

_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_ALREADY_REGISTERED = 712
_resize_on_host = torch.UntypedStorage.resize_


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, "cuda")


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "cuda", **options)


class DeviceProperties(SimpleNamespace):
    """A class of its own, which the compiler then takes for a constant, as it does torch's."""


class Runtime:
    """The calls that pin host memory. CUDA refuses a page that is pinned already."""

    pinned: ClassVar[dict[int, range]] = {}

    def cudaHostRegister(self, address, size, flags):
        pages = range(address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE))
        if any(pages.start < other.stop and other.start < pages.stop for other in self.pinned.values()):
            return _ALREADY_REGISTERED
        self.pinned[address] = pages
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0


def _exchange_device(index):
    before = torch._C._accelerator_getDeviceIndex()
    if index >= 0:
        torch._C._accelerator_setDeviceIndex(index)
    return before


def _synchronize(device=None):
    torch.accelerator.synchronize()


def _empty_cache():
    state.reserved = state.allocated


def _reset_peaks(device=None):
    state.peak_allocated, state.peak_reserved = state.allocated, state.reserved


def _set_sync_debug_mode(mode):
    state.sync_debug_mode = _SYNC_DEBUG_MODES.get(mode, mode)


def _resize_storage(storage, size):
    """FSDP2 frees and refills its gathered weights this way."""
    if storage.device.type != "cuda":
        return _resize_on_host(storage, size)
    native.resize_storage(storage, size)
    return storage


_FUNCTIONS = {
    "is_available": lambda: state.device_count > 0,
    "device_count": lambda: state.device_count,
    "_lazy_init": lambda: None,
    "_is_in_bad_fork": lambda: False,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index),
    "_CudaDeviceProperties": DeviceProperties,
    "Stream": Stream,
    "Event": Event,
    "cudart": Runtime,
    "current_stream": lambda device=None: torch.accelerator.current_stream(),
    "stream": lambda stream: stream or contextlib.nullcontext(),
    "synchronize": _synchronize,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "is_current_stream_capturing": lambda: False,
    "is_bf16_supported": lambda including_emulation=True: True,
    "mem_get_info": lambda device=None: (state.capacity - state.outside_cache - state.reserved, state.capacity),
    "memory_allocated": lambda device=None: state.allocated,
    "max_memory_allocated": lambda device=None: state.peak_allocated,
    "memory_reserved": lambda device=None: state.reserved,
    "max_memory_reserved": lambda device=None: state.peak_reserved,
    "reset_peak_memory_stats": _reset_peaks,
    "empty_cache": _empty_cache,
}


def install():
    for name, function in _FUNCTIONS.items():
        native.require(hasattr(torch.cuda, name), f"torch.cuda.{name} has moved.")
        setattr(torch.cuda, name, function)
    torch.cuda.random.device_count = torch.cuda.device_count  # which it has imported by name
    torch._C._cuda_getDevice = torch._C._accelerator_getDeviceIndex
    torch._C._cuda_setDevice = _exchange_device
    torch._C._cuda_isCurrentStreamCapturing = lambda: False
    torch.UntypedStorage.resize_ = _resize_storage
    native.stand_in(torch.ops.aten.record_stream.default, lambda tensor, stream: None)


def use(card):
    model = card.model
    state.device_count = 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else card.count
    state.capacity = card.memory or model.memory
    state.marks_unwritten = card.marks_unwritten
    properties = DeviceProperties(
        name=model.name,
        major=model.major,
        minor=model.minor,
        multi_processor_count=model.processors,
        total_memory=state.capacity,
    )
    torch.cuda._get_device_properties = lambda index: properties
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(state.device_count))
    for index, generator in enumerate(torch.cuda.default_generators):
        native.set_default_generator(index, generator)
    torch.cuda._initialized = state.device_count > 0
