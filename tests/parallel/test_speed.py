"""What the memory that is left is spent on."""

import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from moe_parallel import Layout, causal_lm_loss, load_model, stages
from moe_parallel.data.loader import flatten
from moe_parallel.parallel import gloo, speed
from moe_parallel.stages import build_model, shard_unloaded
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, load_plain, make_examples, reference_steps
from tests.test_gradients import EXAMPLES, ROWS_PER_STEP, our_steps


def choices(folder):
    chosen = []
    for spare in (2**30, *(int(2**24 * 0.8**power) for power in range(14))):
        stages.usable_bytes = lambda *args, spare=spare: spare
        model, settings = build_model(folder, torch.float32, None, None), speed.Speed(max_tokens=512)
        choice = shard_unloaded(model, folder, None, torch.device("cpu"), None, "auto", settings).choice
        chosen.append((choice.recompute, choice.stays_gathered))
    return chosen


def test_auto_takes_the_fastest_mode_that_fits(saved):
    [chosen] = on_ranks(1, choices, saved("granite", num_hidden_layers=8))
    assert list(dict.fromkeys(mode for mode, _ in chosen)) == ["none", "selective", "full"]
    assert (chosen[0][1], chosen[-1][1]) == (True, False)


def accumulate(folder, degree, max_tokens):
    counts = Counter()
    for collective in (gloo.AllGather, gloo.ReduceScatter):

        def counted(self, *args, call=collective.__call__, **kwargs):
            counts[type(self).__name__] += 1
            return call(self, *args, **kwargs)

        collective.__call__ = counted
    model = load_model(folder, Layout(expert=degree), dtype=torch.float32, max_tokens=max_tokens)
    return our_steps(model, sizes=(1, ROWS_PER_STEP // dist.get_world_size())), counts


@pytest.mark.parametrize(("ranks", "degree"), [(2, 2), (4, 2)])
def test_with_room_a_step_gathers_and_reduces_each_layer_once(saved, ranks, degree):
    steps, counts = on_ranks(ranks, accumulate, saved("mixtral"), degree, 64)[0]
    assert_same_steps(steps, reference_steps(load_plain(saved("mixtral")), EXAMPLES, ROWS_PER_STEP))
    if ranks == 2:
        assert counts == {
            "AllGather": 12,
            "ReduceScatter": 12,
        }  # the embedding, two layers and the root, in three steps


def host_syncs(folder):
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    # The fake group moves nothing. With this, a rank gets back what it sends.
    from moe_parallel import private

    private.start_all_to_all = lambda tensor, *sizes: tensor.clone()
    model, batch = load_model(folder, Layout(expert=2), device_type="cuda"), flatten(make_examples(4))
    causal_lm_loss(model, batch)[0].backward()
    batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as caught:
        loss = causal_lm_loss(model, batch)[0]
    torch.cuda.set_sync_debug_mode("error")
    loss.backward()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.gpu
def test_a_layer_has_one_host_sync_and_the_backward_none(saved):
    assert on_ranks(1, host_syncs, saved("mixtral", hidden_size=32), backend="nccl", end=False) == [2]
