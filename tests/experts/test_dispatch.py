import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from moe_kernels import Experts, LoRA, Projection, reference_mlp
from moe_parallel.distributed.layout import experts_per_rank
from moe_parallel.experts.dispatch import Schedule, parallel_expert_mlp
from moe_parallel.experts.plan import make_plan
from tests.ranks import on_ranks

SHAPES = [(6, 5), (2, 5), (6, 2), (5, 3), (2, 3), (5, 2)]  # the weight, A and B of each projection


def experts_of(tensors, lora):
    parts = (tensors[:3], tensors[3:])
    return Experts(*(Projection(weight, None, LoRA(a, b, 0.5) if lora else None) for weight, a, b in parts))


def random_cases(backend="grouped_mm", count=40):
    """Every rank can work out every rank's tokens, so it knows the right result."""
    rank, ranks, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    schedules = itertools.cycle(Schedule(*flags) for flags in itertools.product([True, False], repeat=2))
    for seed, schedule in zip(range(count), schedules, strict=False):
        shared = random.Random(seed)
        torch.manual_seed(seed)
        total, lora = shared.randint(1, 12), seed % 3 == 1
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
        plan = make_plan(index, share, group, schedule.overlap)
        wanted = [int((index // share == owner).any(1).sum()) for owner in range(ranks)]
        assert plan.input_splits == [
            0 if schedule.overlap and owner == rank else rows for owner, rows in enumerate(wanted)
        ]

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


@pytest.mark.parametrize("backend", ["triton", pytest.param("megablocks", marks=pytest.mark.slow)])
def test_other_backends_take_the_passes_apart_too(backend):
    if torch.cuda.is_available():
        pytest.skip("runs in Triton's interpreter")
    on_ranks(2, random_cases, backend, 2)


class Order(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if name == "expert_mlp_backward":
            inputs, weights = any(args[2][:2]), any(args[2][2:-1])
            name = "both gradients" if inputs and weights else "input gradients" if inputs else "weight gradients"
        names = {"all_to_all_single": "launch", "expert_mlp": "experts", "read_sizes": "sync", "wait": "wait"}
        self.seen += [names.get(name, name)] * (name in names or "gradients" in name)
        return func(*args, **(kwargs or {}))


def order_of_work():
    x, tensors = torch.randn(9, 5, requires_grad=True), [torch.randn(2, *s, requires_grad=True) for s in SHAPES]
    weight, index = torch.rand(9, 4).topk(2)
    with Order() as order:
        experts, schedule = experts_of(tensors, lora=False), Schedule(overlap=True, recompute=False)
        parallel_expert_mlp(x, index, weight, experts, 2, dist.group.WORLD, "grouped_mm", schedule).sum().backward()
    return ", ".join(order.seen)


def test_work_runs_between_each_launch_and_its_wait():
    forward = "launch, wait, sync, launch, experts, wait, experts, launch, wait"
    backward = "launch, both gradients, wait, both gradients, launch, weight gradients, wait"
    assert on_ranks(2, order_of_work) == [f"{forward}, {backward}"] * 2
