"""What the fork server imports, so that no rank has to."""

import atexit
import gc
import importlib.util

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tests.interpreter import speed_up_interpreter

speed_up_interpreter()
for name in (
    "torch._dynamo",
    "peft",
    "pydantic.type_adapter",
    "moe_parallel.cli.args",
    "moe_parallel.train.run",
    "moe_kernels.grouped_mm",
    "tests.tiny_models",
    *(f"transformers.models.{f}.modeling_{f}" for f in ("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "llama")),
):
    importlib.import_module(name)
# Its first call compiles the patterns of every family, which takes longer than many tests do.
get_checkpoint_conversion_mapping("mixtral")
# Arrow imports it, if it is installed, for its first conversion to numpy.
if importlib.util.find_spec("pandas"):
    importlib.import_module("pandas")
# PEFT imports it for the first adapter. With a GPU that starts CUDA, which a forked rank could then not use.
if importlib.util.find_spec("bitsandbytes") and not torch.cuda.device_count():
    importlib.import_module("bitsandbytes")
# A collection in a forked rank would visit, and so copy, every page of these modules.
gc.freeze()
atexit.register(gc.unfreeze)
