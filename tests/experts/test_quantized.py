"""Over quantized experts, LoRA has the loss and gradients of plain PEFT on the dequantized model."""

import sys
import warnings
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftConfig
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import Concatenate, Transpose, WeightConverter

from moe_parallel import (
    Layout,
    MoeParallelWarning,
    UsageError,
    iter_hf_weights,
    load_model,
    parallelize,
    prepare_peft,
    shard_moe,
)
from moe_parallel.distributed.shards import local
from moe_parallel.lora.formats import load_adapter
from moe_parallel.models.moe.frozen import frozen_weights
from moe_parallel.models.wrappers import base_frozen_weights
from moe_parallel.parallel import compile as compiling
from moe_parallel.parallel.compile import compiler_of
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.pretrained import keys
from moe_parallel.pretrained.adapter import open_adapter
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from tests.compiling import without_code_generation
from tests.lora.stock import in_stock_layout
from tests.marks import slow
from tests.own_loop import stock_steps
from tests.parallel.layouts import SEQUENCE, WIDTH, table_id
from tests.quantized_releases import FP8_BLOCK, KINDS, WIDE, fp8, make_release, round_trip
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, load_plain
from tests.steps import our_steps

CPU = torch.device("cpu")
FEW = ("gpt-oss", "compressed nvfp4", "to nf4")


def train(jobs, layout, **options):
    """Also the bits that a rank holds for each weight of the experts."""
    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "DEFAULT_BACKEND", without_code_generation)
        for job in jobs:
            model = job.load(layout, **options)
            frozen = frozen_weights(model).values()
            held = sum(local(part).nbytes for weight in frozen for part in weight.parts().values())
            results.append((in_stock_layout(our_steps(model)), 8 * held / sum(w.logical.numel() for w in frozen)))
            assert not (compiler_of(model) and compiler_of(model).failure)
    return results


def check(quantized_case, kinds, ranks, layout, **options):
    jobs, expected = zip(
        *(quantized_case(*kind) if isinstance(kind, tuple) else quantized_case(kind) for kind in kinds), strict=True
    )
    for results in on_ranks(ranks, train, jobs, layout, **options):
        for kind, (steps, bits), right in zip(kinds, results, expected, strict=True):
            assert_same_steps(steps, right)
            assert bits < 12, kind


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.slow
def test_every_format_has_the_gradients_of_peft_on_its_twin(quantized_case, ranks):
    check(quantized_case, KINDS, ranks, Layout())


@pytest.mark.parametrize(
    ("ranks", "layout", "kinds", "options"),
    [
        (2, Layout(), ("gpt-oss", "compressed int4"), {}),
        (2, Layout(**WIDTH), (*FEW[1:], "fp8"), {"activation_checkpointing": "full"}),
        slow(4, Layout(**WIDTH), KINDS, {}),
        (2, Layout(expert=1), FEW[2:], {"activation_checkpointing": "none"}),
        slow(4, Layout(expert=2), KINDS, {}),
        slow(4, Layout(expert=2, **WIDTH), FEW, {}),
        slow(4, Layout(expert=2, replicate=2), FEW, {}),
        slow(3, Layout(), FEW, {}),
        slow(4, Layout(expert=2, tensor=2, context=2, **SEQUENCE), FEW, {}),
        slow(2, Layout(), FEW, {"torch_compile": True}),
        slow(1, Layout(), FEW, {"torch_compile": True, "activation_checkpointing": "full"}),
        slow(2, Layout(expert=1), FEW, {"fsdp_mode": "graph"}),
        slow(4, Layout(expert=2), FEW, {"fsdp_mode": "graph", "enable_overlap": True}),
    ],
    ids=table_id,
)
def test_at_every_layout(quantized_case, ranks, layout, kinds, options):
    check(quantized_case, kinds, ranks, layout, **options)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(), Layout(**WIDTH)], ids=table_id)
def test_experts_of_every_form_are_quantized(quantized_case, layout):
    forms = [("to nf4", "gpt_oss"), ("to fp8", "gpt_oss"), ("to nf4", "granite"), ("to fp8", "llama4")]
    check(quantized_case, forms, 2, layout)


def read_stacks(folder, method):
    model = load_model(
        folder, dtype=torch.float32, peft_config=LoraConfig(target_modules=["q_proj"]), quantize_experts=method
    )
    return {
        name: w.to_floats({part: local(t) for part, t in w.parts().items()})
        for name, w in base_frozen_weights(model).items()
    }


@pytest.mark.parametrize("stored_as", ["joined", "transposed"])
def test_stacks_that_transformers_joins_or_transposes_are_read_by_expert_and_kept(saved, tmp_path, stored_as):
    """As Step's and Qwen3-VL's are."""
    pytest.importorskip("bitsandbytes")
    plain, stored, expected = load_plain(saved("mixtral", **WIDE)), {}, {}
    for name, tensor in plain.state_dict().items():
        if not name.endswith("experts.gate_up_proj"):
            stored[name] = tensor
            continue
        parts = (
            {"both": tensor.mT}
            if stored_as == "transposed"
            else dict(zip(("gates", "ups"), tensor.chunk(2, 1), strict=True))
        )
        floats = []
        for part, stack in parts.items():
            key = name.replace("gate_up_proj", part)
            codes, decoded = zip(*(fp8(key, matrix) for matrix in stack), strict=True)
            stored |= {each: torch.stack([one[each] for one in codes]) for each in codes[0]}
            floats.append(torch.stack(decoded))
        expected[name] = floats[0].mT if stored_as == "transposed" else torch.cat(floats, 1)
    plain.config.quantization_config = {"quant_method": "fp8", "weight_block_size": FP8_BLOCK}
    plain.config.save_pretrained(tmp_path)
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, tmp_path / "model.safetensors")
    kept, requantized = on_ranks(1, with_conversion, stored_as, tmp_path)[0]
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)
    for name, stack in expected.items():
        assert torch.equal(requantized[name], torch.stack([round_trip(matrix, "nf4") for matrix in stack]))


def with_conversion(stored_as, folder):
    sources, operation = (
        (["both"], Transpose(1, 2)) if stored_as == "transposed" else (["gates", "ups"], Concatenate(1))
    )
    converter = WeightConverter([f"experts.{name}" for name in sources], "experts.gate_up_proj", [operation])
    with (
        mock.patch.object(keys, "get_model_conversion_mapping", return_value=[converter]),
        mock.patch.object(HFWeights, "read_whole", side_effect=AssertionError("a whole stack is read")),
    ):
        return read_stacks(folder, "auto"), read_stacks(folder, "nf4")


def in_own_loop(job, order):
    config = PeftConfig.from_pretrained(job.adapter)
    config.inference_mode = False
    if "meta" in order:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.twin))
    else:
        model = load_plain(job.release)
    model = model.requires_grad_(False) if "after" in order else prepare_peft(model, config)
    source = job.release if "meta" in order else None
    if "parallelize" in order:
        parallelize(model, checkpoint_name_or_path=source, quantize_experts=job.method)
    else:
        mesh = shard_moe(model, checkpoint_name_or_path=source, quantize_experts=job.method)
        model = prepare_peft(model, config) if "after" in order else model
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=mesh)
    load_adapter(model, open_adapter(job.adapter), CPU)
    assert len(frozen_weights(model)) == 4
    return in_stock_layout((our_steps if "parallelize" in order else stock_steps)(model.train()))


def in_own_loops(cases):
    return [in_own_loop(*case) for case in cases]


def test_shard_moe_and_parallelize_take_weights_from_files_or_from_memory(quantized_case):
    orders = {"meta": "compressed int4", "meta, after": "to nf4", "loaded": "to nf4", "loaded, parallelize": "to fp8"}
    jobs, expected = zip(*map(quantized_case, orders.values()), strict=True)
    for results in on_ranks(2, in_own_loops, list(zip(jobs, orders, strict=True))):
        for steps, right in zip(results, expected, strict=True):
            assert_same_steps(steps, right)


def base_weights(jobs, layout, dtype):
    return [dict(iter_hf_weights(job.load(layout, dtype=dtype))) for job in jobs]


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)], ids=str)
def test_the_weights_that_training_sees_are_the_twins_bit_for_bit(quantized_release, dtype):
    """In bf16, what a run quantizes itself has been rounded first, and so has another twin."""
    jobs = [quantized_release(kind) for kind in KINDS if dtype == torch.float32 or not kind.startswith("to ")]
    for job, weights in zip(jobs, on_ranks(2, base_weights, jobs, Layout(**WIDTH), dtype)[1], strict=True):
        twin = HFWeights(Repo(job.twin))
        torch.testing.assert_close(weights, {key: twin.read(key).to(dtype) for key in twin.files}, rtol=0, atol=0)


def ours_of(caught):
    return [str(each.message) for each in caught if each.category is MoeParallelWarning]


def settings_and_notices(jobs, odd, dense):
    def notices(job, **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = job.load(**options)
        return {weight.format.title for weight in frozen_weights(model).values()}, ours_of(caught)

    mxfp4, fp8, floats = jobs
    assert notices(mxfp4, quantize_experts="none") == (set(), [])
    assert notices(fp8, quantize_experts="nf4") == ({"NF4"}, [])
    formats, [notice] = notices(mxfp4, quantize_experts="nf4")
    assert formats == {"MXFP4"} and "would save nothing" in notice
    formats, [notice] = notices(floats, offload="experts, activations")
    assert formats == {"NF4"} and "changes nothing on CPU ranks" in notice
    assert not frozen_weights(load_model(mxfp4.release))  # whose experts train
    assert FlopCounter.of(floats.load()) == FlopCounter.of(floats.load(quantize_experts="none"))

    frozen = load_plain(odd).requires_grad_(False)
    for call, message in [
        (lambda: load_model(floats.release, quantize_experts="nf4"), "needs frozen experts.*peft_config"),
        (lambda: load_model(floats.release, offload="experts"), "needs frozen experts"),
        (lambda: shard_moe(load_plain(floats.release), quantize_experts="fp8"), "prepare_peft before shard_moe"),
        (lambda: load_model(dense, quantize_experts="nf4"), "this model has none"),
        (lambda: load_model(dense, quantize_experts="int8"), "auto, none, nf4 or fp8"),
        (lambda: load_model(dense, offload=True), "takes any of experts, activations, optimizer"),
        (lambda: load_model(dense, offload=["optimizer"]), r"AdamW\(offload=True\)"),
        (lambda: load_model(dense, offload="activations", fsdp_mode="graph"), "Leave one out"),
        (lambda: parallelize(frozen, quantize_experts="nf4"), "rows of 13 weights end within a byte"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "bitsandbytes", None)
        with pytest.raises(UsageError, match="pip install bitsandbytes"):
            floats.load()
        assert notices(mxfp4) == ({"MXFP4"}, [])


def test_what_each_setting_does_or_why_it_cannot(quantized_case, saved):
    jobs = [quantized_case(kind)[0] for kind in ("gpt-oss", "fp8", "to nf4")]
    on_ranks(1, settings_and_notices, jobs, saved("mixtral", intermediate_size=13), saved("dense"))


def load_in_odd_slices(release):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = load_model(release, Layout(**WIDTH), peft_config=LoraConfig(target_modules=["q_proj"]))
    return [name.rpartition(".")[2] for name in frozen_weights(model)], ours_of(caught)


def test_auto_dequantizes_what_a_layout_would_cut_within_a_byte(saved, tmp_path):
    release, _ = make_release(saved("mixtral", hidden_size=64, intermediate_size=6), tmp_path, "bitsandbytes nf4")
    kept, [notice] = on_ranks(2, load_in_odd_slices, release)[0]
    assert kept == ["gate_up_proj"] * 2 and "rows of 3 weights end within a byte. They are dequantized" in notice
