"""Marks for one case among a test's parameters."""

import functools

import pytest

from moe_parallel._compat import FSDP_TAKES_A_MESH_PER_PARAMETER

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
with_sharded_replicas = functools.partial(
    pytest.param,
    marks=pytest.mark.skipif(not FSDP_TAKES_A_MESH_PER_PARAMETER, reason="this torch cannot shard experts' replicas"),
)
