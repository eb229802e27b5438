"""A card's memory: what NCCL needs of it, what the estimate says of it, and what is computed in it."""

import warnings
from unittest import mock

import estimates
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_parallel import load_model, loading, save_checkpoint, save_pretrained, shard_moe
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.models.attention import by_example
from moe_parallel.options.run import Options
from moe_parallel.planner import activations
from moe_parallel.planner.gpus import NCCL_BYTES
from moe_parallel.planner.memory_plan import usable_bytes
from tests.checkpoint.quantized_sources import release
from tests.marks import slow
from tests.quantized_releases import WIDE
from tests.ranks import on_gpus, on_ranks, on_simulated_gpus
from tests.reference import load_plain, whole
from tests.simulated_gpu.card import Card

NO_TRITON = Card(triton=False)


def save_with_a_full_cache(folder, out, own_loop):
    from tests.simulated_gpu.native import fill_cache

    if own_loop:
        shard_moe(model := load_plain(folder))
    else:
        model = load_model(folder)
    fill_cache()
    save_checkpoint(model, out / "checkpoint")
    save_pretrained(model, out / "export")


@pytest.mark.parametrize("own_loop", [False, slow(True)])
def test_a_save_and_an_export_need_no_memory_outside_torchs_cache(saved, tmp_path, own_loop):
    on_simulated_gpus(NO_TRITON, 3, save_with_a_full_cache, saved("qwen2"), tmp_path, own_loop)
    dtype = torch.float32 if own_loop else torch.bfloat16
    weights = (load_plain(folder, dtype=dtype).state_dict() for folder in (tmp_path / "export", saved("qwen2")))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def bytes_left_aside():
    usable = usable_bytes(torch.nn.Module(), join_process_group())
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - usable


@pytest.mark.parametrize(("ranks", "reserve"), [(1, 0), (2, NCCL_BYTES)])
def test_several_ranks_leave_room_for_nccl(ranks, reserve):
    assert on_simulated_gpus(NO_TRITON, ranks, bytes_left_aside)[0] == pytest.approx(reserve, abs=2**22)


def kept_and_peak(options):
    mock.patch.object(by_example, "_QUERY_BLOCK", 128).start()
    # The estimate allows for a real attention kernel's workspace, but a simulated kernel allocates only its results.
    mock.patch.object(activations, "_ATTENTION_TEMPORARIES", 4).start()
    device = join_process_group()
    return estimates.measure_kept(options, device) | estimates.measure(options, device, counts_sent=False)


NARROW = {"hidden_size": 64, "num_attention_heads": 8, "head_dim": 16}
HEADS = {
    **{name: {"linear_key_head_dim": 64, "linear_value_head_dim": 64} for name in ("qwen3_5", "qwen3_next")},
    "nemotron": {"mamba_head_dim": 64, "ssm_state_size": 64},
    "kimi_linear": {"linear_head_dim": 32, "num_key_value_heads": 8},
    **{name: {"sliding_window": 32} for name in ("gpt_oss", "mixtral", "capped")},
}


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        ("qwen3_5", 1, {}),
        slow("qwen3_5", 1, {"activation_checkpointing": "selective", "use_lora": "all"}),
        slow("qwen3_next", 2, {"context_degree": 2}),
        slow("nemotron", 1, {}),
        slow("nemotron", 1, {"activation_checkpointing": "full"}),
        slow("kimi_linear", 1, {}),
        slow("hybrid", 1, {"max_seq_length": 512, "per_device_train_batch_size": 2}),
        slow("gpt_oss", 1, {}),
        slow("gpt_oss", 1, {"activation_checkpointing": "selective"}),
        slow("gpt_oss", 2, {"context_degree": 2}),
        slow("gpt_oss", 2, {"tensor_degree": 2}),
        slow("capped", 1, {"attn_implementation": "eager"}),
        slow("gemma4", 1, {}),
        ("mixtral", 1, {"max_seq_length": 512, "attn_implementation": "eager"}),
        slow("mixtral", 2, {"max_seq_length": 512, "tensor_degree": 2, "attn_implementation": "eager"}),
        slow("mixtral", 1, {"attn_implementation": "eager", "activation_checkpointing": "selective"}),
    ],
    ids=str,
)
def test_the_estimate_knows_each_way_to_mix_tokens(saved, name, ranks, changes):
    settings = {"activation_checkpointing": "none", "max_seq_length": 1024} | changes
    options = Options.of(model_name_or_path=saved(name, **NARROW | HEADS.get(name, {})), **settings)
    results = on_simulated_gpus(NO_TRITON, ranks, kept_and_peak, options)[0]
    ratios = {what: estimated / found for what, (estimated, found) in results.items()}
    assert ratios == {"kept": pytest.approx(1, abs=0.15), "peak": pytest.approx(1, abs=0.15)}


def kept_by_layers(options):
    warnings.filterwarnings("error", ".*torch_compile failed")
    return estimates.measure_kept(options, join_process_group())["kept"][1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["selective", "full", "none"])
def test_compiled_layers_keep_no_more_than_eager_ones(saved, mode):
    settings = {"activation_checkpointing": mode, "max_seq_length": 512, "experts_backend": "grouped_mm"}
    settings["model_name_or_path"] = saved("mixtral", **NARROW)
    eager, compiled = (
        on_simulated_gpus(NO_TRITON, 2, kept_by_layers, Options.of(torch_compile=compiles, **settings))[0]
        for compiles in (False, True)
    )
    assert 0 < compiled < 1.05 * eager


class Decoding(TorchDispatchMode):
    """Notes where values are scaled, which loading does only to dequantize."""

    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mul, torch.ops.aten.mul_) and args[0].is_floating_point():
            self.devices.add(args[0].device.type)
        return func(*args, **kwargs or {})


def load_quantized(folder):
    def load_watched(*args):
        with decoding:
            load_weights(*args)

    decoding, load_weights = Decoding(), loading.load_weights
    with mock.patch.object(loading, "load_weights", load_watched):
        model = load_model(folder)
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}, decoding.devices


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "method"), [("mixtral", "fp8"), ("gpt_oss", "mxfp4")])
def test_a_release_is_dequantized_on_the_gpu_to_the_cpus_bits(saved, tmp_path, family, method):
    folder = release(saved(family, **WIDE), tmp_path / "release", method)
    (weights, devices), [(expected, _)] = on_gpus(1, load_quantized, folder)[0], on_ranks(1, load_quantized, folder)
    assert devices == {"cuda"}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
