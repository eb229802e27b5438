"""NCCL's groups."""

from datetime import timedelta

import torch.distributed as dist

from moe_parallel import Layout, _compat, load_model, shard_moe
from moe_parallel.experts.module import sharded_experts
from moe_parallel.state import get_state
from tests.ranks import on_ranks, on_simulated_gpus
from tests.reference import load_plain
from tests.simulated_gpu.card import Card


def timeouts(folder):
    dist.group.WORLD.set_timeout(timedelta(minutes=77))
    meshes = get_state(load_model(folder, Layout(expert=2, tensor=2))).meshes
    mesh = shard_moe(model := load_plain(folder), ep_size=2, moe_kwargs={"bf16": True})
    groups = [*meshes.groups.values(), sharded_experts(model)[0].group]
    groups += [group for each in (mesh, meshes.expert.whole, meshes.tensor.whole) for group in each.get_all_groups()]
    return [_compat.group_timeout(group) for group in groups], _compat.group_timeout(dist.new_group())


def test_our_groups_wait_as_long_as_the_default_group_does(saved):
    ours, torchs = on_simulated_gpus(Card(triton=False), 4, timeouts, saved("mixtral"))[0]
    assert (ours, torchs) == ([timedelta(minutes=77)] * 9, timedelta(minutes=10))


def timeout_in_debug_mode(folder):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.group.WORLD.set_timeout(timedelta(minutes=77))
    return [_compat.group_timeout(group) for group in get_state(load_model(folder)).meshes.groups.values()]


def test_torchs_debug_wrapper_hides_no_timeout(saved):
    assert on_ranks(2, timeout_in_debug_mode, saved("mixtral"))[0] == [timedelta(minutes=77)]
