"""An `Accelerator` in the user's own loop, and generation."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from moe_parallel import Layout, UsageError, causal_lm_loss, load_model, shard_moe
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.integrations import prepare_model
from tests.ranks import on_ranks
from tests.reference import load_plain, whole

ROWS = list(torch.randint(2, 263, (24, 7), generator=torch.Generator().manual_seed(0)))


def sharded(folder, how):
    if isinstance(how, dict):
        return load_model(folder, dtype=torch.float32, **how)
    model = load_plain(folder)
    mesh = shard_moe(model, ep_size=2) if how else None
    for module in (*model.model.layers, model) if how == "fully_shard" else ():
        fully_shard(module, mesh=mesh)
    return model


def loop(folder, how):
    shared = isinstance(how, dict)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, step_scheduler_with_optimizer=not shared)
    model = prepare_model(accelerator, sharded(folder, how)) if how else sharded(folder, how)
    optimizer, scale = torch.optim.SGD(model.parameters(), lr=0.1), 1 if shared else accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step / scale))
    loader = DataLoader(ROWS, batch_size=4 // accelerator.num_processes)
    loader, optimizer, scheduler = accelerator.prepare(loader, optimizer, scheduler)
    norms = []
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=ids, labels=ids).loss)
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.5)))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients or not shared:
                scheduler.step()
    if how:
        with pytest.raises(UsageError, match="save_checkpoint"):
            accelerator.save_state("state")
    return norms, accelerator.gather(ids), {name: whole(parameter) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("ranks", "how"),
    [(2, "fully_shard"), pytest.param(4, {"layout": Layout(tensor=2)}, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_accelerators_calls_give_the_steps_of_one_process(saved, ranks, how):
    [expected] = on_ranks(1, loop, saved("qwen2"), None)
    assert len(expected[0]) == 3
    torch.testing.assert_close(on_ranks(ranks, loop, saved("qwen2"), how), [expected] * ranks, rtol=1e-5, atol=1e-6)


def generate(model, number):
    return (
        model.eval()
        .generate(ROWS[number][None, : 3 + 4 * number], max_new_tokens=9 - 6 * number, do_sample=False)
        .tolist()
    )


def generations(folder):
    ways = ["alone", "fully_shard", {}, {"fsdp_mode": "graph"}]
    tokens = [generate(sharded(folder, how), dist.get_rank()) for how in ways]
    for layout in (Layout(tensor=2, sequence_parallel=True, loss_parallel=True), Layout(context=2)):
        model = sharded(folder, {"layout": layout})
        tokens.append([generate(model, number) for number in range(2)][dist.get_rank()])
    torch.manual_seed(dist.get_rank())
    assert len(set(map(str, gather_objects(model.generate(ROWS[0][None], max_new_tokens=5, do_sample=True))))) == 1
    with pytest.raises(UsageError, match="got different tokens"):
        generate(model, dist.get_rank())
    with pytest.raises(UsageError, match="got different tokens"):
        causal_lm_loss(model, dict.fromkeys(["input_ids", "labels"], ROWS[dist.get_rank()][None]))
    return tokens


def test_generate_gives_the_tokens_of_one_process_when_ranks_finish_apart(saved):
    plain = load_plain(saved("qwen2"))
    assert on_ranks(2, generations, saved("qwen2")) == [[generate(plain, rank)] * 6 for rank in range(2)]
