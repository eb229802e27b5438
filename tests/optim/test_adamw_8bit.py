"""AdamW in 8 bits is bitsandbytes', rounds bf16 stochastically, and resumes at any layout."""

import copy

import pytest
import torch

from moe_parallel import AdamW, AdamW8bit, Layout, UsageError, load_checkpoint, load_model, save_checkpoint
from moe_parallel.distributed.shards import fill_from, local
from moe_parallel.optim import adamw
from moe_parallel.optim.adamw import MOMENTS
from moe_parallel.optim.adamw_8bit import SCALES, dequantize_moment
from tests.marks import slow
from tests.parallel.layouts import WIDTH, table_id
from tests.quantized_releases import WIDE
from tests.ranks import on_ranks
from tests.reference import whole

bitsandbytes = pytest.importorskip("bitsandbytes")
SETTINGS = {"lr": 1e-2, "betas": (0.8, 0.95), "weight_decay": 0.1}


def after_steps(make_optimizer, shape, scale=1.0, **options):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator).requires_grad_()
    optimizer = make_optimizer([weight], **SETTINGS)
    for _ in range(5):
        weight.grad = scale * torch.randn(shape, generator=generator)
        optimizer.step(**options)
    return weight.detach(), optimizer


@pytest.mark.parametrize("shape", [(4, 16, 128), (70, 99)], ids=str)
def test_it_takes_the_librarys_steps_in_chunks_and_with_a_factor(shape, monkeypatch):
    monkeypatch.setattr(adamw, "CPU_CHUNK", 1024)
    ours, optimizer = after_steps(AdamW8bit, shape, 4.0, gradient_factor=torch.tensor(0.25))
    torch.testing.assert_close(ours, after_steps(bitsandbytes.optim.AdamW8bit, shape)[0], rtol=0, atol=1e-6)
    assert optimizer.state_bytes(optimizer.param_groups[0]["params"][0]) < 2.04 * ours.numel()


def test_experts_that_no_block_divides_stay_near_plain_adamw():
    start = torch.randn(5, 30, 33, generator=torch.Generator().manual_seed(0))
    ours, plain = (after_steps(make, start.shape)[0] - start for make in (AdamW8bit, torch.optim.AdamW))
    assert 0 < (ours - plain).norm() < 0.03 * plain.norm()


def test_small_updates_to_bf16_add_up_and_a_skipped_step_changes_nothing():
    weight = torch.ones(128, 128, dtype=torch.bfloat16, requires_grad=True)
    optimizer = AdamW8bit([weight], lr=1e-4, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    for _ in range(50):
        optimizer.step()
    assert 1 - weight.float().mean().item() == pytest.approx(50e-4, rel=0.05)
    before = copy.deepcopy([weight, optimizer.state[weight]])
    optimizer.step(gradient_factor=torch.tensor(torch.nan))
    optimizer.uncount_step()
    torch.testing.assert_close([weight, optimizer.state[weight]], before, rtol=0, atol=0)


def test_an_idle_expert_does_not_jump_where_a_kernel_rounds_its_second_moment_to_zero(monkeypatch):
    """bitsandbytes' CUDA kernel takes the nearest code, which its CPU kernel does not."""
    update, generator = bitsandbytes.functional.optimizer_update_8bit_blockwise, torch.Generator().manual_seed(0)

    def as_on_a_gpu(name, **given):
        update(name, **given)
        if given["step"] == 1:
            squares = (0.001 * given["g"].square()).view(-1, 256) / given["absmax2"][:, None]
            given["state2"].copy_((squares.reshape(-1, 1) - given["qmap2"]).abs().argmin(1))

    monkeypatch.setattr(bitsandbytes.functional, "optimizer_update_8bit_blockwise", as_on_a_gpu)
    weight = torch.zeros(64, 256, requires_grad=True)
    optimizer = AdamW8bit([weight], lr=1.0, weight_decay=0)
    for scale in (1e-2, 0.0):
        before, weight.grad = weight.detach().clone(), scale * torch.randn(weight.shape, generator=generator)
        optimizer.step()
    assert (weight - before).abs().max() < 2


def test_its_state_dict_keeps_its_bytes_and_fits_no_other_adamw():
    weight, optimizer = after_steps(AdamW8bit, (70, 99))
    other = AdamW8bit([weight := weight.requires_grad_()])
    other.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(other.state[weight], next(iter(optimizer.state.values())), rtol=0, atol=0)
    with pytest.raises(UsageError, match="not that of an AdamW8bit"):
        other.load_state_dict(after_steps(AdamW, (70, 99))[1].state_dict())


def moments_of(model, optimizer):
    found = {}
    for name, parameter in model.named_parameters():
        for key in MOMENTS:
            state, values = optimizer.state[parameter], torch.empty_like(parameter)
            is_quantized = key + SCALES in state
            moment = dequantize_moment(key, local(state[key]), state[key + SCALES]) if is_quantized else state[key]
            local(values).copy_(local(moment))
            found[name, key, is_quantized] = whole(values)
    return found


def save_and_load(folder, path, first, second):
    model = load_model(folder, first, dtype=torch.float32)
    optimizer, generator = AdamW8bit(model.parameters()), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
        # Each row has a size of its own, so a scale in the wrong place shows.
        rows = torch.rand(*parameter.shape[:-1], 1, generator=generator) + 0.2
        fill_from(parameter.grad, rows * torch.randn(parameter.shape, generator=generator))
    optimizer.step()
    save_checkpoint(model, path, optimizer=optimizer)
    results = [moments_of(model, optimizer)]
    for layout in (first, second):
        model = load_model(folder, layout, dtype=torch.float32)
        load_checkpoint(model, path, optimizer=(optimizer := AdamW8bit(model.parameters())))
        results.append(moments_of(model, optimizer))
    return results


@pytest.mark.parametrize(
    ("ranks", "first", "second"),
    [
        (2, Layout(**WIDTH), Layout()),
        slow(3, Layout(), Layout(expert=1)),
        slow(4, Layout(expert=2, replicate=2), Layout(expert=2, tensor=2, **WIDTH)),
    ],
    ids=table_id,
)
def test_a_checkpoint_is_exact_at_its_layout_and_within_8_bits_at_another(saved, tmp_path, ranks, first, second):
    before, same, other = on_ranks(ranks, save_and_load, saved("mixtral", **WIDE), tmp_path / "c", first, second)[0]
    torch.testing.assert_close(same, before, rtol=0, atol=0)
    assert {is_quantized for *_, is_quantized in before} == {True, False}
    for key, moment in before.items():
        assert (other[key] - moment).norm() <= 0.025 * key[2] * moment.norm(), key
