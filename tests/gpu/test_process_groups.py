"""NCCL's groups."""

import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel import Layout, _compat, load_model, shard_moe
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.experts.module import sharded_experts
from moe_parallel.state import get_state
from moe_parallel.train.launch import ranks as launch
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


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch is built without NCCL")
def test_the_real_nccl_backend_has_the_timeout_that_we_read_and_set():
    """From torch 2.16 on, the name is that of `ProcessGroupNCCL2`."""
    options = dist.ProcessGroupNCCL.Options()
    assert isinstance(options._timeout, timedelta)
    assert callable(dist.ProcessGroupNCCL.set_timeout)
    assert isinstance(dist.ProcessGroupNCCL.options, property)


@pytest.mark.parametrize(
    "error",
    [
        dist.DistBackendError("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)"),
        RuntimeError("Watchdog caught collective operation timeout: NCCL operation timed out"),
        RuntimeError("Operation timed out after 600000 ms"),
    ],
    ids=["before 2.16", "watchdog", "blocking wait"],
)
def test_each_backends_timeout_is_explained(error):
    assert "--ddp_timeout" in launch.explain(error)


def warnings_of_two_joins(version):
    with (
        mock.patch.object(torch, "__version__", version),
        warnings.catch_warnings(record=True, action="always") as seen,
    ):
        for _ in range(2):
            join_process_group()
    return [str(warning.message) for warning in seen]


def test_a_torch_that_is_newer_than_any_tested_is_named_once():
    assert on_ranks(2, warnings_of_two_joins, "2.16.3+cu130") == [[], []]
    [warning], of_rank_one = on_ranks(2, warnings_of_two_joins, "2.170.0.dev20270101")
    assert ("torch 2.170.0" in warning, "moe-parallel verify" in warning, of_rank_one) == (True, True, [])
