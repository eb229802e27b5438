"""Loads the simulated device and then torch. Import it before torch."""

import ctypes
import sys

from tests.simulated_gpu.build import TORCH, build_library

if "torch" in sys.modules:
    raise RuntimeError("The simulated GPU must be installed before torch is imported. Use a process of its own.")

# In this order, so that a CUDA build of torch registers its own device first, and ours replaces it.
ctypes.CDLL(TORCH / "lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
ctypes.CDLL(TORCH / "lib/libtorch.so")
_library = ctypes.CDLL(build_library())
_library.simulated_register()
_library.simulated_resize_storage.restype = ctypes.c_bool

import torch  # noqa: E402

_FIELDS = """device_count capacity outside_cache allocated peak_allocated reserved peak_reserved host_syncs
sync_debug_mode marks_unwritten"""
_STAND_INS = torch.library.Library("simulated_gpu", "DEF")


class State(ctypes.Structure):
    """device.cpp's `State`. A process has one count of bytes, since a rank uses one card."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS.split())


state = State.in_dll(_library, "simulated_state")


def stand_in(operator, kernel):
    """Make `kernel` the operator's CUDA kernel. It gets the tensors as CPU ones, and its results are the device's."""
    schema = operator._schema
    name = f"{schema.name}_{schema.overload_name}".replace("::", "_")
    _STAND_INS.define(name + "(" + str(schema).partition("(")[2])
    _STAND_INS.impl(name, kernel, "CPU")
    _library.simulated_stand_in(schema.name.encode(), schema.overload_name.encode(), f"simulated_gpu::{name}".encode())


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def set_default_generator(index, generator):
    _library.simulated_set_default_generator(ctypes.c_int64(index), ctypes.c_void_p(generator._cdata))


def resize_storage(storage, size):
    if not _library.simulated_resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size)):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes beside {state.allocated}.")


def fill_cache():
    """Have torch's allocator hold all that is free, as the steps of a run may leave it."""
    state.reserved = state.capacity - state.outside_cache
