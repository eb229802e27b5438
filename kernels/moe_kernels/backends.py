"""Which backends exist, and how one is loaded."""

import importlib
import sys
import types
from typing import cast

from moe_kernels.interface import Backend

# Each backend's module, and how to get what it needs beside torch.
BACKENDS = {
    "grouped_mm": ("grouped_mm", ""),
    "triton": ("triton_backend", "pip install triton"),
    "scattermoe": ("scattermoe_backend", "pip install git+https://github.com/shawntan/scattermoe"),
    "megablocks": ("megablocks_backend", "pip install stanford-stk"),
}


def load_backend(name: str) -> Backend:
    if name == "scattermoe":
        # Its import would put code for an older transformers in the place of that library's own experts.
        sys.modules.setdefault("scattermoe.utils.replace_moe", types.ModuleType("replace_moe"))
    return cast(Backend, importlib.import_module(f"moe_kernels.{BACKENDS[name][0]}"))
