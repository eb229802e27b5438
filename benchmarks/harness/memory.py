"""A rank's memory: allocated on a GPU, and resident on a CPU under Linux."""

import ctypes
from pathlib import Path

import torch

_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """Have glibc map each tensor apart, so that resident memory is what tensors hold. That is slow."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**14)


def reset_peak(device: torch.device) -> int:
    """Reset the peak memory statistic, and return the bytes in use."""
    if device.type != "cpu":
        torch.get_device_module(device).reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return in_use(device)


def in_use(device: torch.device) -> int:
    return _status("VmRSS") if device.type == "cpu" else torch.get_device_module(device).memory_allocated()


def peak(device: torch.device) -> int:
    return _status("VmHWM") if device.type == "cpu" else torch.get_device_module(device).max_memory_allocated()


def _status(name: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024
