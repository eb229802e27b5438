"""Compile every kernel for a GPU that is not here: `python -m tests.kernels.compile_for_gpus 90 [all]`.

The backends run on meta tensors of real sizes, and each launch is compiled in place of being run. Prints a JSON line
for each: in the default config and an H100's fastest, or in `all` configs and for more forms of experts.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_kernels import Experts, LoRA, Projection, QuantizedWeight, WeightFormat, blocks, rows, triton_backend
from moe_kernels.interface import Pairs, Saved
from moe_kernels.triton_kernels import adamw, counting_sort, cross_entropy, dequantize, launch, norm, rowwise, tuning
from moe_parallel.pretrained.quantized.config import FP8, MXFP4, NVFP4

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.uint8: "u8",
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
    # A pipelined operand has one allocation in shared memory, whose first dimension counts its buffers.
    buffers = re.findall(r"local_alloc[^\n]*memdesc<(\d+)(?:x\d+){2,}x(?:bf16|f16|f32), #shared", compiled.asm["ttgir"])
    return {
        "kernel": kernel.__name__,
        "fp32": "fp32" in signature.get("source", signature.get("left", "")),
        "sizes": {
            name: constants.get(name) for name in ("K", "M", "N", "R", "BM", "BN", "BK", "WIDTH", "ALIGNED", "FORMAT")
        },
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma", compiled.asm["ptx"])),
        "buffers": min(map(int, buffers), default=1),
        "wgmma_columns": max(map(int, re.findall(r"wgmma\.mma_async\S*m64n(\d+)k", compiled.asm["ptx"])), default=0),
        "atomics": bool(re.search(r"\b(atom|red)\.global", compiled.asm["ptx"])),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v[48]", compiled.asm["ptx"])),
        "descriptors": "cp.async.bulk.tensor" in compiled.asm["ptx"],
    }


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_backend(count, hidden, width, rank, dtype=torch.bfloat16, like_gpt_oss=False, form=None):
    def projection(outputs, inputs):
        lora = LoRA(empty(count, rank, inputs, dtype=dtype), empty(count, outputs, rank, dtype=dtype)) if rank else None
        if form:
            parts = [empty(count, *shape, dtype=torch.uint8) for shape in form.byte_shapes(outputs, inputs).values()]
            weight = QuantizedWeight(form, *parts)
            dequantize.dequantize(weight, dtype)
            return Projection(weight, empty(count, outputs) if like_gpt_oss else None, lora)
        if like_gpt_oss:
            return Projection(empty(count, inputs, outputs).mT, empty(count, outputs), lora)
        return Projection(empty(count, outputs, inputs, dtype=dtype), lora=lora)

    activation = "swiglu_oai_interleaved" if like_gpt_oss else "swiglu"
    experts = Experts(projection(2 * width, hidden), projection(hidden, width), activation)
    # The tokens lie in an all-to-all's buffer, beside their routing.
    x, weight = empty(1024, hidden + 32, dtype=dtype)[:, :hidden], empty(8192, dtype=torch.float32)
    integers = [empty(*shape, dtype=torch.int32) for shape in ([8192], [1024, 8], [count])]
    pairs = Pairs(integers[0], weight, *integers[1:])
    saved = Saved(*(empty(8192, size, dtype=dtype) for size in (2 * width, rank, rank)))
    triton_backend.forward(x, pairs, experts, saved, blocks.TokenSums(x.new_empty(x.shape)))
    trained = {name: t for name, t in experts.tensors().items() if name.endswith((".a", ".b")) == bool(rank)}
    grads = {name: torch.empty_like(tensor) for name, tensor in {"routing": weight, **trained}.items()}
    triton_backend.backward(x, x, pairs, experts, saved, grads, blocks.TokenSums(x))
    if not rank:
        of_three_chunks = pairs._replace(ends=empty(3 * count, dtype=torch.int32))
        terms = {"pre": saved.pre, "hidden": empty(8192, width, dtype=dtype)}
        triton_backend.weight_gradients(x, x, of_three_chunks, experts, terms, grads)
    rowwise.activate(saved.pre, weight, activation)
    rowwise.activate_backward(saved.pre, empty(8192, width, dtype=dtype), weight, activation)


def run_small_kernels():
    """At Qwen3-30B-A3B's sizes."""
    index, weight = empty(4096, 8, dtype=torch.int64), empty(4096, 8, dtype=torch.float32)
    position, _ = counting_sort.place_tokens(index, 16, 8)
    sent = [empty(4096, 2048), weight, position]
    for source, field in zip(sent, rows.fields(rows.empty_buffer(20_000, sent), sent), strict=True):
        rowwise.spread(field, source, position)
        if source.is_floating_point():
            rowwise.combine(torch.empty_like(source), field, position, 0, 1.0, None)
            rowwise.combine(torch.empty_like(source), field, position, 128, 8.0, source.float())
    pairs = Pairs(empty(9, dtype=torch.int32), weight[0], position, empty(16, dtype=torch.int32))
    counting_sort.sort_pairs(pairs, position, weight)
    for cap in (None, 30.0):
        logits, targets = empty(64, 151936), index[:64, 0]
        logsumexp, *_ = cross_entropy.logit_statistics(logits, targets, 1.0, cap)
        cross_entropy.logit_moments(logits, logsumexp, 1.0, cap)
        cross_entropy.overwrite_with_gradient(logits, targets, logsumexp, 1.0, cap)
    for size in (4096, 4095):
        norm.sum_of_squares([empty(size)])
        adamw.adamw_step([([empty(size)] * 4, 0)], 1, 1e-5, (0.9, 0.999), 1e-8, 0.0, empty(dtype=torch.float32))


def main(capability, everything):
    mock.patch.object(blocks, "CPU_BLOCK_ELEMENTS", 2**27).start()
    mock.patch.object(blocks, "GPU_BLOCK_ELEMENTS", 2**27).start()
    properties = SimpleNamespace(major=capability // 10, multi_processor_count=100)
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
        mock.patch.object(launch, "describe_card", return_value=launch.describe_card(torch.device("cuda"))).start()
    for number in range(3) if everything else (0, 2):
        mock.patch.object(tuning, "run_fastest", lambda key, runs, *rest, n=number: list(runs.values())[n]()).start()
        mock.patch.object(
            launch,
            "launch",
            lambda kernel, grid, number=number, **arguments: print(
                json.dumps(compile_launch(kernel, capability, arguments) | {"config": number}), flush=True
            ),
        ).start()
        # Qwen3-30B-A3B's sizes, and GPT-OSS's, which no tile divides, with its biases and its gate.
        run_backend(16, 2048, 768, 0)
        if number == 0:
            run_backend(16, 2048, 768, 16)
            run_small_kernels()
        if everything:
            run_backend(4, 2880, 2880, 0, like_gpt_oss=True)
        if everything and number == 0:
            run_backend(4, 2880, 2880, 16, like_gpt_oss=True)
            run_backend(4, 2880, 2880, 16, like_gpt_oss=True, form=MXFP4)
            for form in (FP8, NVFP4, WeightFormat("int4", (1, 32), torch.bfloat16)):
                run_backend(16, 2048, 768, 16, form=form)
            run_backend(1, 4096, 14336, 0, torch.float16)  # Mixtral on 8 GPUs, in several blocks
            run_backend(16, 2048, 768, 0, torch.float32)


if __name__ == "__main__":
    main(int(sys.argv[1]), "all" in sys.argv)
