"""Compile every kernel for a GPU that is not here: `python -m tests.kernels.compile_for_gpus 90 [all]`.

The backends run on meta tensors of real sizes, and each launch is compiled in place of being run. Prints a JSON line
for each, in the default config or in `all`.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_kernels import Experts, LoRA, Projection, blocks, triton_backend
from moe_kernels.interface import Pairs, Saved
from moe_kernels.triton_kernels import adamw, launch, rowwise

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def compile_launch(kernel, capability, arguments):
    options = {name: arguments.pop(name) for name in ("num_warps", "num_stages") if name in arguments}
    signature, constants, hints = {}, {}, {}
    for position, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, TensorDescriptor):
            signature[parameter.name] = f"tensordesc<{TYPES[value.base.dtype]}{list(value.block_shape)}>"
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], hints[position,] = f"*{TYPES[value.dtype]}", [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i64" if value >= 2**31 else "i32"
    source = ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "kernel": kernel.__name__,
        "fp32": "*fp32" in (signature.get("source"), signature.get("left")),
        "sizes": {name: constants.get(name) for name in ("K", "M", "N", "R", "BM", "BN", "BK")},
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma", compiled.asm["ptx"])),
        "atomics": bool(re.search(r"\b(atom|red)\.global", compiled.asm["ptx"])),
        "descriptors": "cp.async.bulk.tensor" in compiled.asm["ptx"],
    }


def run_backend(count, hidden, width, rank, dtype=torch.bfloat16):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def projection(outputs, inputs):
        lora = LoRA(empty(count, rank, inputs), empty(count, outputs, rank)) if rank else None
        return Projection(empty(count, outputs, inputs), lora=lora)

    experts, x = Experts(projection(2 * width, hidden), projection(hidden, width)), empty(1024, hidden)
    slot, weight = empty(8192, dtype=torch.int64), empty(8192, dtype=torch.float32)
    pairs = Pairs(slot, slot, weight, empty(count, dtype=torch.int32), 8, 0)
    saved = Saved(empty(8192, 2 * width), empty(8192, rank), empty(8192, rank))
    triton_backend.forward(x, pairs, experts, saved)
    trained = [name for name in experts.tensors() if name.endswith("weight") != bool(rank)]
    triton_backend.backward(x, x, pairs, experts, saved, ["x", "routing", *trained])
    rowwise.activate(saved.pre, weight, "swiglu")
    rowwise.activate_backward(saved.pre, empty(8192, width), weight, "swiglu")
    adamw.adamw_step(
        [empty(4096, dtype=torch.bfloat16)] * 4, 1, 1e-5, (0.9, 0.999), 1e-8, 0.0, empty(dtype=torch.float32), 0
    )


def main(capability, everything):
    mock.patch.object(blocks, "CPU_BLOCK_ELEMENTS", 2**27).start()
    mock.patch.object(blocks, "GPU_BLOCK_ELEMENTS", 2**27).start()
    mock.patch.object(
        launch, "describe_card", lambda device: launch.Card(100, has_descriptors=capability >= 90)
    ).start()
    for number in range(3 if everything else 1):
        mock.patch.object(launch, "_choose", lambda name, *rest, number=number: launch.CONFIGS[name][number]).start()
        mock.patch.object(
            launch,
            "launch",
            lambda kernel, grid, number=number, **arguments: print(
                json.dumps(compile_launch(kernel, capability, arguments) | {"default": number == 0}), flush=True
            ),
        ).start()
        # Qwen3-30B-A3B's sizes with LoRA, and GPT-OSS's, which no tile divides, without.
        run_backend(16, 2048, 768, 16)
        if everything:
            run_backend(4, 2880, 2880, 0)
        if everything and number == 0:
            run_backend(1, 4096, 14336, 0, torch.float16)  # Mixtral on 8 GPUs, in several blocks
            run_backend(16, 2048, 768, 0, torch.float32)


if __name__ == "__main__":
    main(int(sys.argv[1]), "all" in sys.argv)
