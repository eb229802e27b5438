"""FlashAttention-3 is used where it is installed and right. Stand-ins take its place, as it needs a real card."""

import importlib.machinery
import importlib.util
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import attention

from moe_parallel import load_model
from moe_parallel.models import varlen
from tests.ranks import on_simulated_gpus
from tests.simulated_gpu.card import Card

pytestmark = pytest.mark.skipif(
    not hasattr(attention, "restore_flash_attention_impl"), reason="this torch cannot swap its flash kernel back"
)


def install(factor):
    def register():
        right = varlen.attend
        patch = mock.patch.object(varlen, "attend", lambda *args: factor * right(*args))
        patch.start()
        return SimpleNamespace(remove=patch.stop)

    attention.register_flash_attention_impl("FA3", register_fn=register)


def outcome(folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_model(folder, dtype=torch.bfloat16)
    return attention.current_flash_attention_impl(), [str(w.message) for w in caught if "Flash" in str(w.message)]


def outcomes(folder):
    found = {"absent": outcome(folder)}
    name = "flash_attn_interface"
    sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    found["empty"] = outcome(folder)
    for case, factor in (("wrong", 1.5), ("right", 1.0)):
        install(factor)
        found[case] = outcome(folder)
    return found


def test_it_runs_only_where_it_matches_torchs_own(saved):
    [found] = on_simulated_gpus(Card(triton=False), 1, outcomes, saved("mixtral", hidden_size=32))
    assert (found["absent"], found["right"]) == ((None, []), ("FA3", []))
    for case, reason in (("empty", "installed but cannot run"), ("wrong", "off torch's own by 5.0e-01")):
        active, [warning] = found[case]
        assert active is None
        assert reason in warning


def test_another_card_does_not_try_it(saved):
    [found] = on_simulated_gpus(Card("sm80", triton=False), 1, outcomes, saved("mixtral", hidden_size=32))
    assert list(found.values()) == [(None, [])] * 4
