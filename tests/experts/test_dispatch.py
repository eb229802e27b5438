import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_kernels import Experts, LoRA, Projection, passes, reference_mlp
from moe_parallel.distributed.layout import experts_per_rank
from moe_parallel.distributed.meshes import activation_group
from moe_parallel.experts import all_to_all
from moe_parallel.experts.dispatch import Schedule, parallel_expert_mlp
from moe_parallel.experts.plan import Route, make_plan
from tests.ranks import on_ranks

SHAPES = [(6, 5), (2, 5), (6, 2), (5, 3), (2, 3), (5, 2)]  # the weight, A and B of each projection


def experts_of(tensors, lora):
    parts = (tensors[:3], tensors[3:])
    return Experts(*(Projection(weight, None, LoRA(a, b, 0.5) if lora else None) for weight, a, b in parts))


def hops_of(per_node):
    return activation_group("across", dist.get_world_size() // per_node, per_node), activation_group("within", per_node)


def random_cases(backend="grouped_mm", count=45, per_node=None, first=0):
    """Every rank can work out every rank's tokens, so it knows the right result."""
    rank, ranks, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    hops, keeps = hops_of(per_node) if per_node else (), [(False, False), (True, False), (False, True)]
    schedules = itertools.cycle(Schedule(chunks, *flags, hops) for flags in keeps for chunks in (4, 1, 2))
    for seed, schedule in zip(range(first, first + count), schedules, strict=False):
        shared = random.Random(seed)
        torch.manual_seed(seed)
        total, lora = shared.randint(1, 12), seed % 4 == 1
        top_k, share = shared.randint(1, total), experts_per_rank(total, ranks)
        mine = slice(rank * share, (rank + 1) * share)
        trains = [seed < 4 or shared.random() < 0.7 for _ in range(7)] + [True]
        whole = [torch.randn(total, *shape, requires_grad=flag) for shape, flag in zip(SHAPES, trains[2:], strict=True)]
        whole[0].requires_grad_(whole[0].requires_grad or not lora)
        cases = []
        for tokens in (shared.randrange(6) ** 2 for _ in range(ranks)):
            weight, index = (torch.rand(tokens, total) + seed % 5 * torch.linspace(0.5, 0, total)).topk(top_k)
            x = torch.randn(tokens, 5, requires_grad=trains[0])
            cases.append((x, index, weight.requires_grad_(trains[1]), torch.randn(tokens, 5)))
        outputs = [reference_mlp(*case[:3], experts_of(whole, lora)) for case in cases]
        loss = sum((out * case[3]).sum() for out, case in zip(outputs, cases, strict=True))
        (loss + 0 * sum(tensor.sum() for tensor in [*whole, cases[rank][0], cases[rank][2]])).backward()

        x, index, weight, grad = cases[rank]
        route = Route(",".join(each.group_name for each in (group, *hops)), share)
        sent = [chunk.first.sent for chunk in make_plan(index, route, schedule.chunks).chunks(route)]
        owners = index // (share * (per_node or 1))
        assert list(map(sum, zip(*sent, strict=True))) == [int((owners == n).any(1).sum()) for n in range(len(sent[0]))]

        ours = [t.detach().requires_grad_(t.requires_grad) for t in (x, weight)]
        ours += [t[mine].detach().requires_grad_(t.requires_grad) for t in whole]
        out = parallel_expert_mlp(ours[0], index, ours[1], experts_of(ours[2:], lora), share, group, backend, schedule)
        out.backward(grad)
        expected = [x.grad, weight.grad, *(None if t.grad is None else t.grad[mine] / ranks for t in whole)]
        used = range(8) if lora else (0, 1, 2, 5)
        close = {"rtol": 1e-4, "atol": 1e-3, "msg": lambda text, case=(seed, schedule): f"{case}: {text}"}
        torch.testing.assert_close(
            [out, *(ours[n].grad for n in used)], [outputs[rank], *(expected[n] for n in used)], **close
        )


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_token_goes_once_to_each_rank_that_needs_it_and_every_schedule_is_exact(ranks):
    on_ranks(ranks, random_cases)


@pytest.mark.parametrize(("ranks", "per_node"), [(4, 2), pytest.param(6, 3, marks=pytest.mark.slow)])
def test_a_token_goes_once_to_each_node_that_needs_it_and_every_schedule_is_exact(ranks, per_node):
    on_ranks(ranks, random_cases, per_node=per_node)


@pytest.mark.parametrize("backend", ["triton", pytest.param("megablocks", marks=pytest.mark.slow)])
def test_other_backends_take_the_passes_apart_too(backend):
    if torch.cuda.is_available():
        pytest.skip("runs in Triton's interpreter")
    on_ranks(2, random_cases, backend, 2)


def order_of_work(chunks):
    x, tensors = torch.randn(90, 5, requires_grad=True), [torch.randn(2, *s, requires_grad=True) for s in SHAPES]
    (weight, index), seen = torch.rand(90, 4).topk(2), []

    def note(owner, name, word):
        real = getattr(owner, name)
        mock.patch.object(owner, name, lambda *args, **options: seen.append(word) or real(*args, **options)).start()

    note(dist, "all_to_all_single", "start")
    note(all_to_all.InFlight, "wait", "wait")
    for name, word in (("forward", "COMPUTE"), ("backward", "COMPUTE"), ("weight_gradients", "WEIGHTS")):
        note(passes, name, word)
    experts, group = experts_of(tensors, lora=False), dist.group.WORLD
    parallel_expert_mlp(x, index, weight, experts, 2, group, "grouped_mm", Schedule(chunks)).sum().backward()
    return " ".join(seen)


@pytest.mark.parametrize(
    ("chunks", "trip"),
    [
        (1, "start wait COMPUTE start"),
        (3, "start start wait COMPUTE start start wait COMPUTE wait start wait COMPUTE wait start"),
    ],
)
def test_a_chunk_is_computed_while_others_travel_and_the_weight_gradients_are_formed_once(chunks, trip):
    assert on_ranks(2, order_of_work, chunks) == [f"start wait {trip} wait {trip} WEIGHTS wait"] * 2


def rows_between_nodes():
    """Return how many rows leave this rank's node in a forward and a backward, directly and with a relay."""
    torch.manual_seed(dist.get_rank())
    x, tensors = torch.randn(512, 5, requires_grad=True), [torch.randn(16, *shape) for shape in SHAPES]
    (weight, index), found, real = torch.rand(512, 128).topk(8), [], dist.all_to_all_single

    def counting(room, rows, received, sent, group, **options):
        peers = dist.get_process_group_ranks(group)
        found[-1] += sum(count for peer, count in zip(peers, sent, strict=True) if peer // 4 != dist.get_rank() // 4)
        return real(room, rows, received, sent, group, **options)

    mock.patch.object(dist, "all_to_all_single", counting).start()
    for hops in ((), hops_of(4)):
        found.append(0)
        experts, schedule = experts_of(tensors, lora=False), Schedule(2, hops=hops)
        parallel_expert_mlp(x, index, weight, experts, 16, dist.group.WORLD, "grouped_mm", schedule).sum().backward()
    return found


def test_with_top_8_on_two_nodes_of_four_a_relay_cuts_the_rows_between_nodes():
    direct, relayed = map(sum, zip(*on_ranks(8, rows_between_nodes), strict=True))
    assert direct > 2.5 * relayed
