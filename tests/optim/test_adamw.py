import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import moe_parallel
from moe_kernels import fused
from moe_parallel import Layout, UsageError, load_model
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.distributed.shards import local
from moe_parallel.optim import adamw as optimizer_module
from moe_parallel.optim.adamw import MOMENTS, AdamW
from moe_parallel.optim.groups import by_mesh, parameter_groups
from moe_parallel.optim.loss_scaler import GROWTH_INTERVAL, INITIAL_SCALE, PATIENCE, LossScaler
from moe_parallel.options.run import Options
from moe_parallel.train.trainer import Trainer
from tests import tiny_models
from tests.kernels.backends import require
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import make_examples, whole


@pytest.mark.parametrize(
    ("dtype", "triton"), [(torch.float32, False), (torch.bfloat16, False), slow(torch.bfloat16, True)]
)
def test_it_follows_torchs_adamw_on_average(dtype, triton, monkeypatch):
    if triton:
        require("triton")
        monkeypatch.setattr(fused, "runs_triton", lambda device: True)
        monkeypatch.setattr("moe_kernels.triton_kernels.tensor_table.BLOCK", 2**16)
    follow_torchs_adamw(dtype, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)], ids=str)
def test_it_follows_torchs_adamw_on_a_gpu(dtype):
    on_gpus(1, follow_torchs_adamw, dtype, "cuda")


def test_the_cpus_kernel_follows_torchs_adamw_on_average(monkeypatch):
    monkeypatch.setattr(optimizer_module, "FEWEST_FOR_CPU_KERNEL", 1)
    follow_torchs_adamw(torch.bfloat16, "cpu")


def test_the_cpus_kernel_rounds_like_plain_torch_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(optimizer_module, "CPU_CHUNK", 1000)
    results = []
    for fewest, threads in ((2**30, 1), (1, 1), (1, 3)):
        monkeypatch.setattr(optimizer_module, "FEWEST_FOR_CPU_KERNEL", fewest)
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        torch.manual_seed(0)
        optimizer = AdamW([weight := nn.Parameter(torch.randn(7, 1111).bfloat16())], 1e-2, weight_decay=0.3)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            optimizer.step(gradient_factor=torch.tensor(0.7))
        results.append(torch.stack([weight.detach(), *(optimizer.state[weight][name] for name in MOMENTS)]))
    assert torch.equal(results[1], results[2])
    assert (results[0] != results[1]).float().mean() < 1e-3


def follow_torchs_adamw(dtype, device):
    """In bf16, each update is 1/800 of the gap between neighbouring values, and 0.999 * v rounds back to v."""
    ours, theirs = (
        nn.Parameter(torch.full((70_001,), 1.5, dtype=dtype, device=device)),
        nn.Parameter(torch.tensor([1.5])),
    )
    optimizer = AdamW([{"params": [ours], "weight_decay": 0.1}], 1e-5, (0.9, 0.999), seed=0)
    stock = torch.optim.AdamW([theirs], 1e-5, weight_decay=0.1)
    for step in range(200):
        theirs.grad = torch.tensor([1.0 if step < 100 else 2**-6])
        ours.grad = torch.full_like(ours, 4 * float(theirs.grad))
        optimizer.step(gradient_factor=torch.tensor(0.25, device=device))
        stock.step()
    before = ours.detach().clone()
    optimizer.step(gradient_factor=torch.tensor(torch.nan, device=device))
    assert torch.equal(ours, before)
    assert 1.5 - float(ours.detach().double().mean()) == pytest.approx(1.5 - theirs.item(), rel=0.04)
    second_moment = float(optimizer.state[ours]["exp_avg_sq"].double().mean())
    assert second_moment == pytest.approx(float(stock.state[theirs]["exp_avg_sq"]), rel=2e-3)


def test_norms_and_biases_do_not_decay():
    groups = parameter_groups(tiny_models.build("gpt_oss"), 0.1)
    leaves = {group["weight_decay"]: {".".join(n.split(".")[-2:]) for n, _ in group["params"]} for group in groups}
    assert {"experts.down_proj", "router.weight", "embed_tokens.weight"} <= leaves[0.1]
    assert {"norm.weight", "q_proj.bias", "experts.down_proj_bias"} <= leaves[0.0]


def steps_in_bf16(folder, poisoned_rank=None, triton=False):
    mock.patch.object(optimizer_module, "fused", SimpleNamespace(runs_triton=lambda device: triton)).start()
    model = load_model(folder, Layout(expert=2, replicate=2), dtype=torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    before = [local(parameter).clone() for parameter in model.parameters()]
    if dist.get_rank() == poisoned_rank:
        model.model.norm.register_forward_hook(lambda module, args, out: out * torch.nan)
    trainer = Trainer(model, Options.of(learning_rate=1e-4, seed=0))
    loader = Loader(Unpacked(make_examples(24)), 2, 1, dist.get_rank(), 4, shuffle=False, seed=0)
    lines = [trainer.train_step(step) for _, step in zip(range(3), loader, strict=False)]
    after = [local(parameter) for parameter in model.parameters()]
    return after, all(map(torch.equal, before, after)), [line.get("skipped", False) for line in lines]


@pytest.mark.parametrize("triton", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_replicas_round_alike(saved, triton):
    results = on_ranks(4, steps_in_bf16, saved("qwen2"), triton=triton)
    assert results[0][1:] == (False, [False] * 3)
    for rank in (0, 1):
        torch.testing.assert_close(results[rank][0], results[rank + 2][0], rtol=0, atol=0)


def test_one_ranks_nan_skips_the_step_on_all(saved):
    assert [result[1:] for result in on_ranks(4, steps_in_bf16, saved("qwen2"), 3)] == [(True, [True] * 3)] * 4


def test_the_loss_scale_falls_on_overflow_grows_back_and_gives_up_at_one():
    loss_scaler = LossScaler(scales_loss=True)
    loss_scaler.record(1, finite=False)
    assert loss_scaler.scale == INITIAL_SCALE / 2
    for step in range(GROWTH_INTERVAL):
        loss_scaler.record(step, finite=True)
    assert loss_scaler.scale == INITIAL_SCALE
    for step in range(16 + PATIENCE - 1):
        loss_scaler.record(step, finite=False)
    with pytest.raises(UsageError, match="in a row"):
        loss_scaler.record(0, finite=False)


def stock_updates(folder):
    results = []
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        model = load_model(folder, Layout(expert=2, tensor=2), dtype=torch.float32)
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        torch.optim.AdamW(by_mesh([{"params": list(model.parameters())}]), **options).step()
        results.append([whole(parameter) for parameter in model.parameters()])
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_stock_foreach_and_fused_updates_take_groups_by_mesh(saved):
    on_ranks(4, stock_updates, saved("mixtral"))


def test_it_stands_in_for_torchs_with_its_defaults_its_closure_and_its_state():
    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(50))
    ours = torch.nn.Parameter(theirs.detach().clone())
    stock, optimizer = torch.optim.AdamW([theirs]), moe_parallel.AdamW([ours])

    def take_step(optimizer, parameter):
        def closure():
            optimizer.zero_grad()
            (loss := parameter.sin().sum()).backward()
            return loss

        return optimizer.step(closure)

    for number in range(4):
        torch.testing.assert_close(take_step(optimizer, ours), take_step(stock, theirs))
        if number == 1:
            optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    torch.testing.assert_close(ours, theirs)
    assert (type(optimizer.state[ours]["step"]), copy.deepcopy(optimizer).seed) == (int, 0)
    with pytest.raises(moe_parallel.UsageError, match="betas from 0 up to less than 1"):
        moe_parallel.AdamW([ours], betas=(0.9, 1))


@pytest.mark.parametrize(
    ("transposed", "group", "message"), [(True, {}, "contiguous"), (False, {"maximize": True}, "maximize")]
)
def test_what_it_cannot_do_is_refused(transposed, group, message):
    parameter = torch.nn.Parameter(torch.ones(2, 3).T if transposed else torch.ones(2, 3))
    parameter.sum().backward()
    with pytest.raises(moe_parallel.UsageError, match=message):
        moe_parallel.AdamW([{"params": [parameter], **group}]).step()
