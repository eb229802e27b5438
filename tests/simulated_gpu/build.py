"""Compiling device.cpp, once for each release of torch. Nothing here imports torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path(__file__).parents[2] / "build" / "simulated_gpu"
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def unavailable_reason():
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if not (library_path().exists() or compiler()):
        return "the simulated GPU needs a C++ compiler: install g++, or set CXX"
    return None


def library_path():
    key = hashlib.sha256(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    return CACHE / f"device-{key}.so"


def build_library():
    """Return the library's path. Of several processes, one compiles and the others wait."""
    path = library_path()
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not path.exists():
            partial = path.with_suffix(".partial")
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-isystem{TORCH / 'include'}", f"-L{TORCH / 'lib'}"]
            subprocess.run([compiler(), *flags, SOURCE, "-o", partial, "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(path)
    return path
