"""The simulated card keeps CUDA's rules, counts rightly, and catches the faults that it is there for."""

import math
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from moe_kernels import blocks, grouped_mm
from moe_parallel import load_model
from moe_parallel.train import step
from tests.ranks import on_simulated_gpus, require_simulated_gpu
from tests.simulated_gpu import build
from tests.simulated_gpu.card import MODELS, Card
from tests.simulated_gpu.commands import run_on_cards
from tests.simulated_gpu.order import Entry, append_entry, assert_same_order
from tests.steps import our_steps


def on_a_card(function, *args, **card):
    return on_simulated_gpus(Card(**card), 1, function, *args)[0]


def mix_devices():
    ours, host = torch.ones(3, device="cuda"), torch.ones(3)
    assert (ours * torch.tensor(2.0))[torch.tensor([1])].item() == 2
    for call, message in [
        (lambda: ours + host, "same device"),
        (lambda: torch.tensor(1.0).add_(ours[0]), "same device"),
        (lambda: torch.stack([ours[0], host[0]]), "same device"),
        (lambda: host[ours.long()], "same device"),
        (lambda: ours.index_select(0, torch.tensor([1])), "same device"),
        (lambda: ours[None] @ host[:, None], "same device"),
        (lambda: ours[None].long() @ ours[:, None].long(), "no matmul for torch.int64"),
        (lambda: torch.ones(1, device="cuda:1"), "Local rank 0 uses cuda:1"),
        (lambda: torch.rand(1, device="cuda", generator=torch.Generator()), "'cuda' device type for generator"),
        (lambda: torch.rand(1, generator=torch.Generator("cuda")), "same device"),
        (ours.numpy, "Use Tensor.cpu"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            call()
    assert (ours.device, ours.untyped_storage().device, ours.tolist()) == (*[torch.device("cuda:0")] * 2, [1, 1, 1])


def test_devices_do_not_mix():
    on_a_card(mix_devices, count=2)


def draw():
    torch.manual_seed(0)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = F.dropout(torch.rand(99, device="cuda"))
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(F.dropout(torch.rand(99, device="cuda")), first)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(torch.rand(99, device="cuda")), first)
    torch.manual_seed(0)
    assert torch.equal(F.dropout(torch.rand(99, device="cuda")), first)


def test_the_device_has_a_generator_of_its_own():
    on_a_card(draw)


def allocate():
    fresh = torch.empty(1000, device="cuda")
    assert fresh.isnan().all()
    doubled = torch.cat([fresh, fresh])[:5]
    assert torch.cuda.memory_allocated() == 4096 + 8192
    del doubled
    fresh.untyped_storage().resize_(0)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 4096 + 8192)
    fresh.untyped_storage().resize_(4000)
    assert (torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]) == (4096, 2**22 - 4096 - 8192)
    assert fresh.isnan().all()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 4096
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**20, device="cuda")
    assert torch.cuda.memory_allocated() == 4096


def test_fresh_memory_is_nan_and_every_byte_is_counted():
    on_a_card(allocate, memory=2**22)


def count_syncs():
    from tests.simulated_gpu.native import state

    ours, host, counts = torch.ones(4, device="cuda"), torch.ones(4), []
    index, mask = ours.long(), ours.bool()
    syncing = [ours.tolist, ours.cpu, ours[0].item, ours.nonzero, index.bincount, index.unique, host.cuda]
    syncing += [lambda: ours[mask], lambda: ours[[0, 1]], lambda: ours.repeat_interleave(index), torch.cuda.synchronize]
    others = [ours.sum, ours.sort, lambda: ours[index], lambda: host.pin_memory().cuda(non_blocking=True)]
    others += [lambda: ours.repeat_interleave(index, output_size=4), lambda: ours.masked_fill(mask, 0)]
    for call in (*syncing, *others):
        before = state.host_syncs
        call()
        counts.append(state.host_syncs - before)
    assert counts == [1] * len(syncing) + [0] * len(others)
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        ours.cpu()
    torch.cuda.set_sync_debug_mode("default")


def test_host_syncs_are_counted():
    on_a_card(count_syncs)


def multiply_groups():
    from tests.simulated_gpu.native import state

    rows, weights = (torch.randn(shape, device="cuda").bfloat16() for shape in [(7, 16), (3, 16, 8)])
    ends = torch.tensor([2, 2, 5], device="cuda").int()
    before = state.host_syncs
    product, outer = F.grouped_mm(rows, weights, offs=ends), F.grouped_mm(rows.T, rows, offs=ends)
    syncs = state.host_syncs - before
    torch.testing.assert_close(product[2:5], rows[2:5] @ weights[2])
    torch.testing.assert_close(outer[2], rows[2:5].T @ rows[2:5])
    assert product[5:].isnan().all()
    with pytest.raises(RuntimeError, match="aligned to 16 bytes"):
        F.grouped_mm(rows[:, 1:9], weights[:, :8], offs=ends)
    with pytest.raises(RuntimeError, match="int32"):
        F.grouped_mm(rows, weights, offs=ends.long())
    return torch.cuda.get_device_capability(), syncs, bool(outer[1].isnan().all())


@pytest.mark.parametrize("arch", MODELS)
def test_grouped_mm_is_that_of_each_architecture(arch):
    expected = {"sm80": ((8, 0), 2, False), "sm89": ((8, 9), 2, False), "sm90": ((9, 0), 0, False)}
    expected |= {"sm100": ((10, 0), 0, True), "sm120": ((12, 0), 2, False)}
    assert on_a_card(multiply_groups, arch=arch) == expected[arch]


def attend():
    torch.manual_seed(0)
    host = [torch.randn(300, 2, 8).half().double().requires_grad_() for _ in range(3)]
    ours = [tensor.detach().to("cuda", torch.float16).requires_grad_() for tensor in host]
    ends, position = torch.tensor([0, 20, 300], device="cuda").int(), torch.arange(300)
    distance, same = position[:, None] - position, (position[:, None] < 20) == (position < 20)
    seen = same & (distance >= 0) & (distance <= 50)
    scores = (torch.einsum("qhd,khd->hqk", *host[:2]) * 0.3).masked_fill(~seen, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), host[2])
    expected_grads = torch.autograd.grad(expected.square().sum(), host)

    def assert_right(out):
        grads = torch.autograd.grad(out.square().sum(), ours)
        found = [tensor.cpu().double() for tensor in (out, *grads)]
        torch.testing.assert_close(found, [expected, *expected_grads], atol=2e-2, rtol=1e-2)

    options = {"scale": 0.3, "window_size": (50, 0), "return_aux": AuxRequest(lse=True)}
    out, logsumexp = varlen_attn(*ours, ends, ends, 280, 280, **options)
    assert_right(out)
    torch.testing.assert_close(logsumexp.cpu(), scores.logsumexp(-1).float())
    batched = [tensor.transpose(0, 1)[None] for tensor in ours]
    assert_right(F.scaled_dot_product_attention(*batched, seen.cuda(), scale=0.3)[0].transpose(0, 1))
    for allows_cudnn, kernel in ((True, "Cudnn"), (False, "Flash")):
        torch.backends.cuda.enable_cudnn_sdp(allows_cudnn)
        causal = F.scaled_dot_product_attention(*batched, is_causal=True, scale=0.3)
        assert kernel in causal.grad_fn.name()
        torch.testing.assert_close(causal[0, :, :20].transpose(0, 1), out[:20])

    with pytest.raises(RuntimeError, match="longer than max_seqlen"):
        varlen_attn(*ours, ends, ends, 279, 279)
    with pytest.raises(RuntimeError, match="fp16 and bf16"):
        varlen_attn(*(tensor.float() for tensor in ours), ends, ends, 280, 280)
    with pytest.raises(RuntimeError, match="same device"):
        varlen_attn(*ours, ends.cpu(), ends.cpu(), 280, 280)


def test_attention_and_its_logsumexp_are_right():
    on_a_card(attend)


def kernels_of_varlen_attn():
    from tests.simulated_gpu.cudnn import plans

    tokens, ends = torch.randn(300, 2, 8, device="cuda").half(), torch.tensor([0, 20, 300], device="cuda").int()
    found = []
    for window in (-1, 50):
        before = len(plans)
        options = {"window_size": (window, 0), "return_aux": AuxRequest(lse=True)}
        _, logsumexp = varlen_attn(tokens, tokens, tokens, ends, ends, 280, 280, **options)
        found.append(("cuDNN" if len(plans) > before else "flash", tuple(logsumexp.shape)))
    return found


@pytest.mark.parametrize("arch", ["sm80", "sm90"])
def test_varlen_attn_chooses_its_kernel_by_this_torchs_rules(arch):
    with_no_window = "cuDNN" if arch == "sm90" and torch.__version__ >= "2.16" else "flash"
    assert on_a_card(kernels_of_varlen_attn, arch=arch) == [(with_no_window, (2, 300)), ("flash", (2, 300))]


def run_triton():
    from moe_kernels.triton_kernels import rowwise

    pre = torch.randn(9, 40, device="cuda").bfloat16()
    expected = (F.silu(pre[:, :20].float()) * pre[:, 20:]).bfloat16()
    assert (rowwise.activate(pre, None, "swiglu") != expected).float().mean() < 0.02
    with pytest.raises(ValueError, match="cpu tensor"):
        rowwise.activate(pre, torch.ones(9), "swiglu")


def test_triton_rounds_bf16_as_a_gpu_does_and_takes_no_cpu_tensor():
    on_a_card(run_triton)


def train_with_fault(folder, fault):
    """The faults come after the loading, whose self-check would catch two of them first."""
    model, all_reduce = load_model(folder), dist.all_reduce
    if fault == "a CPU tensor in a collective":
        mock.patch.object(step.dist, "all_reduce", lambda tensor: all_reduce(tensor.cpu())).start()
    elif fault == "a read of unwritten memory":
        mock.patch.object(blocks, "fill", lambda target, values: target.add_(values)).start()
    elif fault == "a misaligned grouped_mm":
        mock.patch.object(grouped_mm, "padded", lambda tensor, multiple, dims: tensor).start()
    elif fault == "a collective on one rank" and dist.get_rank() == 1:
        model.model.norm.register_forward_hook(lambda module, args, out: all_reduce(out.detach().sum()))
    return our_steps(model)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("a CPU tensor in a collective", "No backend type associated with device type cpu"),
        ("a misaligned grouped_mm", "strides should be multiple of 16 bytes"),
        ("a collective on one rank", "Ranks 0 and 1 differ in their collective number"),
    ],
)
def test_a_planted_fault_is_caught(saved, fault, message):
    with pytest.raises(AssertionError, match=message):
        on_simulated_gpus(Card(triton=False), 2, train_with_fault, saved("mixtral"), fault)


def test_a_planted_read_of_unwritten_memory_is_caught(saved):
    for fault, is_finite in ((None, True), ("a read of unwritten memory", False)):
        steps = on_simulated_gpus(Card(triton=False), 2, train_with_fault, saved("mixtral"), fault)[0]
        assert math.isfinite(steps[0]["norm"]) == is_finite


def wait_in_different_groups():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if dist.get_rank() else reversed(groups):
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)


def test_ranks_that_wait_for_each_other_fail_at_once():
    with pytest.raises(AssertionError, match="Ranks 0 and 1 differ in their collective number 0"):
        on_simulated_gpus(Card(), 2, wait_in_different_groups)


def test_a_rank_may_be_ahead_only_until_the_end(tmp_path):
    pair, everyone = Entry([0, 1], "1", "allreduce", "float32"), Entry([0, 1, 2], "0", "barrier", "")
    for rank, entries in enumerate([[pair, everyone], [pair, everyone], [everyone]]):
        for entry in entries:
            append_entry(tmp_path, rank, entry)
    assert_same_order(tmp_path, finished=True)
    append_entry(tmp_path, 1, pair)
    assert_same_order(tmp_path, finished=False)
    with pytest.raises(AssertionError, match="None against"):
        assert_same_order(tmp_path, finished=True)


def test_with_no_compiler_the_tests_skip_and_say_why(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "CACHE", tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(pytest.skip.Exception, match=r"needs a C\+\+ compiler|needs Linux"):
        on_a_card(draw)


def test_it_is_built_once():
    require_simulated_gpu()
    with mock.patch.object(build.subprocess, "run", side_effect=AssertionError):
        assert build.build_library().exists()


IMPORT_AND_WATCH = """
import torch
from unittest import mock
with mock.patch.object(torch.cuda, "_lazy_init") as start:
    import tests.preload
assert torch.cuda.device_count() == 3 and not start.called
"""


@pytest.mark.slow
def test_the_fork_server_starts_no_cuda_context():
    """Its ranks could then start none of their own."""
    require_simulated_gpu()
    assert run_on_cards(Card(count=3), [sys.executable, "-c", IMPORT_AND_WATCH], timeout=300).returncode == 0
