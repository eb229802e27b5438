"""What the memory that is left is spent on."""

import contextlib
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import loopback
from peft import LoraConfig

from examples import own_loop
from moe_parallel import Layout, _compat, apply, causal_lm_loss, load_model, no_sync, parallelize, prepare_peft
from moe_parallel.config import ParallelConfig
from moe_parallel.data.batching.loader import flatten
from moe_parallel.distributed import gloo
from moe_parallel.planner import defaults
from moe_parallel.planner.memory_plan import memory_plan_of
from moe_parallel.train.step import accumulate_gradients
from moe_parallel.verify.reference import summed_loss
from tests.building import build_model
from tests.lora.stock import in_stock_layout
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import STEPS, assert_same_steps, load_plain, make_examples, reference_steps, whole
from tests.steps import EXAMPLES, ROWS_PER_STEP, our_steps

REDUCE_SCATTER = gloo.ReduceScatter.__call__


def choices(folder):
    chosen = []
    for spare in (2**30, *(int(2**24 * 0.93**power) for power in range(40))):
        mock.patch.object(defaults, "usable_bytes", lambda *args, spare=spare: spare).start()
        model = build_model(folder, torch.float32)
        apply.parallelize_model(model, ParallelConfig(max_tokens=512), torch.device("cpu"))
        plan = memory_plan_of(model)
        chosen.append((plan.describe(), not plan.reshard_after_forward))
    return chosen


@pytest.mark.slow
def test_auto_takes_the_fastest_mode_that_fits(saved):
    [chosen] = on_ranks(1, choices, saved("granite", num_hidden_layers=8))
    first_layers = [description.split()[0] for description, _ in chosen]
    assert list(dict.fromkeys(first_layers)) == ["none", "projections", "selective", "attention", "full"]
    assert any(" layers and none in " in description for description, _ in chosen)
    assert (chosen[0][1], chosen[-1][1]) == (True, False)


def accumulate(folder, max_tokens, **options):
    """The steps, and FSDP2's collectives in them: ours over gloo, and torch's for a unit with several meshes."""
    counts = Counter()

    def counting(*args):
        with contextlib.ExitStack() as stack:
            ours = {
                kind: stack.enter_context(mock.patch.object(cls, "__call__", autospec=True, side_effect=cls.__call__))
                for kind, cls in (("gather", gloo.AllGather), ("reduce", gloo.ReduceScatter))
            }
            profile = stack.enter_context(torch.profiler.profile())
            losses = accumulate_gradients(*args)
        names = Counter(event.name for event in profile.events())
        counts["gather"] += ours["gather"].call_count + names["c10d::_allgather_base_"]
        counts["reduce"] += ours["reduce"].call_count + names["c10d::_reduce_scatter_base_"]
        return losses

    mock.patch("tests.steps.accumulate_gradients", counting).start()
    model = load_model(folder, Layout(expert=2), dtype=torch.float32, max_tokens=max_tokens, **options)
    return our_steps(model, sizes=(1, ROWS_PER_STEP // dist.get_world_size())), counts


@pytest.mark.parametrize("ranks", [2, slow(4)])
def test_with_room_a_step_gathers_and_reduces_each_layer_once(saved, ranks):
    steps, counts = on_ranks(ranks, accumulate, saved("mixtral"), 64)[0]
    assert_same_steps(steps, reference_steps(load_plain(saved("mixtral")), EXAMPLES, ROWS_PER_STEP))
    # The embedding, two layers and the root. On four ranks a layer's experts have replicas, on a mesh of their own.
    units = 6 if ranks == 4 and _compat.FSDP_TAKES_A_MESH_PER_PARAMETER else 4
    assert counts == {"gather": STEPS * units, "reduce": STEPS * units}


@pytest.mark.slow
def test_with_room_frozen_weights_are_never_gathered(case):
    (folder, adapter, _), expected = case("mixtral+")
    steps, counts = on_ranks(2, accumulate, folder, 64, adapter_name_or_path=adapter)[0]
    assert_same_steps(in_stock_layout(steps), expected)
    assert counts == {"gather": STEPS * 2, "reduce": STEPS * 2}


def adapt_with_room(folder):
    """Return this rank's copy of the head and its frozen weights, after each rank has disturbed its own."""
    lora = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    loaded = load_model(folder, Layout(expert=2), dtype=torch.float32, max_tokens=64, peft_config=lora)
    [head] = [whole(p) for name, p in loaded.named_parameters() if "modules_to_save" in name]

    model = load_plain(folder)
    model.model.embed_tokens.weight.data += dist.get_rank()
    model = parallelize(prepare_peft(model, lora), Layout(expert=2), max_tokens=64)
    return head, whole(model.get_input_embeddings().weight)


def test_frozen_weights_that_stay_whole_are_copied_and_agree(saved):
    plain = load_plain(saved("mixtral"))
    for head, embedding in on_ranks(2, adapt_with_room, saved("mixtral")):
        assert torch.equal(head, plain.lm_head.weight)
        assert torch.equal(embedding, plain.model.embed_tokens.weight)


def accumulate_in_own_loop(folder, own_fsdp):
    """The gradients of three micro-batches, and the reductions so far after each, with no_sync and without."""
    model = own_loop.build(folder, 2) if own_fsdp else load_model(folder, Layout(expert=2), dtype=torch.float32)
    batches = [flatten([example]) for example in make_examples(8)[2:][dist.get_rank() :: 2]]
    results = []
    for context in (no_sync, contextlib.nullcontext):
        reductions = []
        for batch in batches:
            with (
                contextlib.nullcontext() if batch is batches[-1] else context(model),
                mock.patch.object(gloo.ReduceScatter, "__call__", autospec=True, side_effect=REDUCE_SCATTER) as ours,
                torch.profiler.profile() as profile,
            ):
                causal_lm_loss(model, batch)[0].backward()
            reductions.append(ours.call_count + sum(e.name == "c10d::_reduce_scatter_base_" for e in profile.events()))
        results.append(({name: whole(parameter.grad) for name, parameter in model.named_parameters()}, reductions))
        model.zero_grad()
    return results


@pytest.mark.parametrize("own_fsdp", [False, True])
def test_no_sync_reduces_once_and_gives_the_gradients_of_one_process(saved, own_fsdp):
    (grads, once), (synced_grads, always) = on_ranks(2, accumulate_in_own_loop, saved("mixtral"), own_fsdp)[0]
    assert once == [0, 0, always[-1]]
    assert min(always) > 0
    plain = load_plain(saved("mixtral"))
    (sum(summed_loss(plain, example) for example in make_examples(8)[2:]) / 2).backward()
    for found in (grads, synced_grads):
        torch.testing.assert_close(found, {name: p.grad for name, p in plain.named_parameters()}, rtol=1e-4, atol=1e-4)


def host_syncs(folder):
    """In a forward and in its backward. On one GPU, the rank stands for one of two."""
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
        loopback.join_as_rank_zero(2)
    model, batch = load_model(folder, Layout(expert=2)), flatten(make_examples(4))
    causal_lm_loss(model, batch)[0].backward()
    batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as forward:
        loss = causal_lm_loss(model, batch)[0]
    with warnings.catch_warnings(record=True, action="always") as backward:
        loss.backward()
    torch.cuda.set_sync_debug_mode("default")
    return [sum("synchronizing" in str(warning.message) for warning in caught) for caught in (forward, backward)]


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_layer_has_one_host_sync_and_the_backward_none(saved, ranks):
    assert on_gpus(ranks, host_syncs, saved("mixtral", hidden_size=32), end=False) == [[2, 0]] * ranks
