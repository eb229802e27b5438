"""The kernels around the matmuls, in Triton's interpreter and in plain torch, against naive code at odd sizes."""

import random

import pytest
import torch
import torch.nn.functional as F

from moe_kernels import fused, rows, sorting
from tests.kernels.backends import require
from tests.kernels.cases import unwritten_memory_is_nan  # noqa: F401


@pytest.fixture(params=["triton", "torch"])
def path(request, monkeypatch):
    if request.param == "triton":
        require("triton")
        monkeypatch.setattr(fused, "runs_triton", lambda device: True)
        # Several blocks in a chunk, and several chunks.
        monkeypatch.setattr("moe_kernels.triton_kernels.counting_sort._ELEMENTS", 128)
        monkeypatch.setattr("moe_kernels.triton_kernels.counting_sort._PROGRAMS", 8)


def routing(seed):
    draw = random.Random(seed).randint
    torch.manual_seed(seed)
    experts = draw(1, 12)
    return *torch.rand(draw(1, 40), experts).topk(draw(1, experts)), experts, draw


@pytest.mark.parametrize("seed", range(6))
def test_pairs_are_sorted_by_expert_and_then_by_token(path, seed):
    weight, index, experts, draw = routing(seed)
    index, here = index - draw(0, 2), draw(1, min(experts, 4))
    expected = sorted((int(index[t, k]), t, k) for t, k in torch.nonzero((index >= 0) & (index < here)).tolist())
    pairs = sorting.sort_pairs(index, weight, here, len(expected))
    position = torch.full_like(index, -1)
    for row, (_, token, choice) in enumerate(expected):
        position[token, choice] = row
    assert pairs.position.tolist() == position.tolist()
    assert pairs.token.tolist() == [token for _, token, _ in expected]
    assert pairs.weight.tolist() == [weight[token, choice].item() for _, token, choice in expected]
    assert pairs.ends.tolist() == [sum(expert <= last for expert, *_ in expected) for last in range(here)]


@pytest.mark.parametrize("seed", range(6))
def test_a_token_gets_one_row_in_each_group_that_it_chooses_from(path, seed):
    _, index, experts, draw = routing(seed)
    groups = draw(1, 4)
    share = -(-experts // groups)
    index = index - seed % 2 * share * draw(-1, 1)  # a relay gets choices of experts that are on other nodes too
    position, counts = sorting.place_tokens(index, share, groups)
    chosen = (index // share).tolist()
    wanted = sorted({(group, token) for token, own in enumerate(chosen) for group in own if 0 <= group < groups})
    expected = torch.full_like(index, -1)
    for row, (group, token) in enumerate(wanted):
        expected[token, chosen[token].index(group)] = row
    assert position.tolist() == expected.tolist()
    assert counts.tolist() == [
        [sum(of == group for of, _ in wanted), int((index // share == group).sum())] for group in range(groups)
    ]


@pytest.mark.parametrize("width", [3, 300])
def test_rows_are_spread_into_a_buffers_fields_and_combined_from_them(path, width):
    torch.manual_seed(0)
    position = torch.tensor([[4, -1, 0], [-1, -1, -1], [1, 3, 5], [-1, 2, -1], [-1, 6, -1]], dtype=torch.int32)
    token = torch.tensor([0, 2, 3, 2, 0, 2, 4])
    sources = [torch.randn(5, width).half(), torch.randn(5, 3), torch.randint(-9, 9, (5, 3), dtype=torch.int32)]
    fields = rows.fields(rows.empty_buffer(7, sources), sources)
    fused.spread(sources, position, fields)
    torch.testing.assert_close(fields, [source[token] for source in sources], rtol=0, atol=0)

    base, out = torch.randn(5, width), torch.empty(5, width + 5)[:, :width]
    fused.combine(fields[0][2:6], position, first=2, scale=3.0, base=base, out=out)
    torch.testing.assert_close(out, base.index_add(0, token[2:6], 3 * fields[0][2:6].float()), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (1 / 6, None), (2.0, 5.0)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_the_loss_kernel_leaves_the_gradient_in_each_shard_of_the_logits(scale, cap, dtype, tolerance, monkeypatch):
    require("triton")
    from moe_kernels.triton_kernels import cross_entropy

    monkeypatch.setattr(cross_entropy, "_BLOCK", 32)
    torch.manual_seed(0)
    logits, targets = (30 * torch.randn(5, 101)).to(dtype).float().requires_grad_(), torch.tensor([0, 100, 69, 70, 33])
    seen = scale * logits if cap is None else cap * torch.tanh(scale * logits / cap)
    (losses := F.cross_entropy(seen, targets, reduction="none")).sum().backward()

    shards = [
        (part.detach().to(dtype).contiguous(), targets - start)
        for part, start in zip(logits.split(70, 1), (0, 70), strict=True)
    ]
    logsumexps, of_targets, tops = zip(
        *(cross_entropy.logit_statistics(*shard, scale, cap) for shard in shards), strict=True
    )
    logsumexp = torch.stack(logsumexps).logsumexp(0)
    for shard in shards:
        cross_entropy.overwrite_with_gradient(*shard, logsumexp, scale, cap)
    torch.testing.assert_close(logsumexp - sum(of_targets), losses.detach())
    assert torch.equal(sum(of_targets) >= torch.stack(tops).amax(0), seen[range(len(seen)), targets] >= seen.amax(1))
    found = scale * torch.cat([part for part, _ in shards], dim=1).float()
    torch.testing.assert_close(found, logits.grad, rtol=tolerance, atol=tolerance)


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that run, with programs so small that a tensor takes several."""
    require("triton")
    from moe_kernels.triton_kernels import launch, tensor_table

    names, run = [], launch.launch
    monkeypatch.setattr(tensor_table, "BLOCK", 16)
    monkeypatch.setattr(tensor_table, "BLOCKS_A_PROGRAM", 2)
    monkeypatch.setattr(
        launch, "launch", lambda kernel, *args, **kw: names.append(kernel.__name__) or run(kernel, *args, **kw)
    )
    return names


SIZES = (8, 64, 1, 104, 33, 32)


def test_one_launch_sums_the_squares_of_all_aligned_tensors_of_a_dtype(launched):
    from moe_kernels.triton_kernels.norm import sum_of_squares

    tensors = [*map(torch.randn, SIZES), torch.randn(41)[1:], torch.randn(5, 8).half()]
    torch.testing.assert_close(
        sum_of_squares(tensors), sum(t.double().square().sum() for t in tensors), rtol=1e-6, atol=0
    )
    assert len(launched) == 3
    tensors[3][-1] = torch.nan
    assert sum_of_squares(tensors).isnan()


def test_adamw_gives_a_tensor_the_same_bits_among_others_as_alone_and_writes_nothing_past_it(launched):
    from moe_kernels.triton_kernels.adamw import adamw_step

    torch.manual_seed(0)
    before = [torch.rand(4, size + 8).bfloat16() for size in SIZES]
    together, alone = ([state.clone() for state in before] for _ in range(2))
    settings = 3, 0.01, (0.9, 0.99), 1e-8, 0.1, torch.tensor(2.0)
    adamw_step([(list(state[:, :-8]), seed) for seed, state in enumerate(together)], *settings)
    assert len(launched) == 2
    for seed, state in enumerate(alone):
        adamw_step([(list(state[:, :-8]), seed)], *settings)
    torch.testing.assert_close(together, alone, rtol=0, atol=0)

    for old, new in zip(before, together, strict=True):
        assert torch.equal(old[:, -8:], new[:, -8:])
        weight, average, square, grad = old[:, :-8].float()
        average, square = 0.9 * average + 0.1 * grad / 2, 0.99 * square + 0.01 * (grad / 2) ** 2
        weight = weight * (1 - 0.001) - 0.01 * average / (1 - 0.9**3) / ((square / (1 - 0.99**3)).sqrt() + 1e-8)
        torch.testing.assert_close(
            new[:, :-8].float(), torch.stack([weight, average, square, grad]), rtol=2**-7, atol=1e-6
        )
