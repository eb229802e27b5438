"""What the fork server imports, so that no rank has to."""

import atexit
import gc
import importlib.util

import torch

from tests.interpreter import speed_up_interpreter

speed_up_interpreter()
for name in (
    "torch._dynamo",
    "peft",
    "moe_parallel.train.run",
    "moe_kernels.grouped_mm",
    "tests.tiny_models",
    *(f"transformers.models.{f}.modeling_{f}" for f in ("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "llama")),
):
    importlib.import_module(name)
# PEFT imports it for the first adapter. With a GPU that starts CUDA, which a forked rank could then not use.
if importlib.util.find_spec("bitsandbytes") and not torch.cuda.device_count():
    importlib.import_module("bitsandbytes")
# A collection in a forked rank would visit, and so copy, every page of these modules.
gc.freeze()
atexit.register(gc.unfreeze)
