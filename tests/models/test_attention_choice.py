"""The fastest attention kernel that is right runs. Stand-ins take the place of FlashAttention-3 and -4."""

import importlib.machinery
import importlib.util
import logging
import os
import socket
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel import _compat, load_model
from moe_parallel.errors import logger
from moe_parallel.models.attention import choice
from moe_parallel.models.attention.choice import time_kernels
from moe_parallel.models.attention.varlen import flash, op
from moe_parallel.models.attention.varlen.flash import _download_flash_3 as download_flash_3
from tests.models.plain_attention import assert_is_plain_attention
from tests.ranks import on_simulated_gpus
from tests.simulated_gpu.card import Card

FLASH_2, FLASH_3, FLASH_4 = (f"FlashAttention-{number}" for number in (2, 3, 4))
CUDNN = ["cuDNN"] * (torch.__version__ >= "2.16") + ["cuDNN for long examples"]


def new_module(name, **functions):
    sys.modules[name] = module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(functions)
    return module


def install_flash_3(name="flash_attn_interface", key_factor=1.0):
    """With the signatures of the package, as far as we use them."""

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, *, softmax_scale, causal, window_size, return_attn_probs):
        window = None if window_size == (-1, -1) else window_size[0] + 1
        return _compat.flash_attention([q, k, v], (cu_q, cu_k, max_q, max_k), window, softmax_scale)

    def backward(*tensors, cu_seqlens_q, max_seqlen_q, dq, dk, dv, softmax_scale, window_size_left=-1, **others):
        assert others.keys() <= {"cu_seqlens_k", "max_seqlen_k", "is_causal", "window_size_right"}
        window = window_size_left + 1 or None
        sizes = cu_seqlens_q, others["cu_seqlens_k"], max_seqlen_q, others["max_seqlen_k"]
        grads = _compat.flash_attention_backward(tensors, sizes, window, softmax_scale)
        for target, grad, factor in zip((dq, dk, dv), grads, (1, key_factor, 1), strict=True):
            target.copy_(factor * grad)

    new_module(name, flash_attn_varlen_func=forward, _flash_attn_backward=backward)


def install_flash_4():
    def forward(q, k, v, *, cu_seqlens_q, max_seqlen_q, softmax_scale, window_size, **others):
        assert others.keys() == {"cu_seqlens_k", "max_seqlen_k", "causal", "return_lse"}
        window = None if window_size == (None, None) else window_size[0] + 1
        sizes = cu_seqlens_q, others["cu_seqlens_k"], max_seqlen_q, others["max_seqlen_k"]
        return _compat.flash_attention([q, k, v], sizes, window, softmax_scale)

    def backward(q, k, v, out, dout, lse, *, cu_seqlens_q, max_seqlen_q, softmax_scale, window_size_left=-1, **others):
        window = window_size_left + 1 or None
        sizes = cu_seqlens_q, others["cu_seqlens_k"], max_seqlen_q, others["max_seqlen_k"]
        return _compat.flash_attention_backward([dout, q, k, v, out, lse], sizes, window, softmax_scale)

    new_module("flash_attn.cute.interface", flash_attn_varlen_func=forward, _flash_attn_bwd=backward)
    mock.patch.object(choice, "installed_version", {"flash-attn-4": "4.0.0"}.get).start()


def ranking(folder):
    """The kernels' titles from the fastest on, and the warnings about them, as in a new process."""
    op.RANKED.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_model(folder, dtype=torch.float16)
    titles = [kernel.title for kernel in op.RANKED[torch.float16, 16]]
    return titles, [str(warning.message) for warning in caught if "attention" in str(warning.message)]


def time_as(seconds):
    def times(kernels, *problem):
        return {kernel.title: seconds.get(kernel.title, 5.0) for kernel in kernels}

    return mock.patch.object(choice, "time_kernels", side_effect=times).start()


@pytest.fixture
def folder(saved):
    return saved("mixtral", head_dim=16, num_hidden_layers=1)


def rankings_with_both_packages(folder, cache):
    os.environ["MOE_PARALLEL_CACHE"] = str(cache)
    install_flash_3()
    install_flash_4()
    timing = time_as({FLASH_3: 2.0, FLASH_4: 1.0})
    found = [ranking(folder), ranking(folder)]
    for kernel in op.RANKED[torch.float16, 16][:2]:
        with mock.patch.dict(op.RANKED, {(torch.float16, 16): [kernel]}):
            assert_is_plain_attention([40, 3, 11], window=7, has_sinks=True)
    return found, timing.call_count


def test_the_fastest_runs_on_every_rank_and_is_timed_once(folder, tmp_path):
    first, second = on_simulated_gpus(Card(triton=False), 2, rankings_with_both_packages, folder, tmp_path)
    assert first[0] == second[0] == [([FLASH_4, FLASH_3, FLASH_2, *CUDNN], [])] * 2
    assert (first[1], second[1]) == (1, 0)


def ranking_with_a_wrong_gradient_on_one_rank(folder):
    install_flash_3(key_factor=1.5 if dist.get_rank() else 1.0)
    return ranking(folder)


def test_a_kernel_that_is_wrong_on_any_rank_runs_on_none(folder):
    (titles, [warning]), (others, _) = on_simulated_gpus(
        Card(triton=False), 2, ranking_with_a_wrong_gradient_on_one_rank, folder
    )
    assert titles == others == [*CUDNN, FLASH_2]
    assert warning.startswith("FlashAttention-3 cannot run here")
    assert warning.endswith("its key's gradient is off FlashAttention-2's by 5.0e-01")


def ranking_with_a_kernel_that_fails_at_full_size(folder):
    def forward(q, *others, **options):
        assert len(q) < 200, "no tile fits"
        return right(q, *others, **options)

    install_flash_3()
    module = sys.modules["flash_attn_interface"]
    right, module.flash_attn_varlen_func = module.flash_attn_varlen_func, forward
    mock.patch.object(choice, "time_kernels", time_kernels).start()
    mock.patch.object(choice, "MOST_TOKENS_TIMED", 512).start()
    mock.patch.object(choice, "check", return_value=None).start()
    return ranking(folder)


def test_a_kernel_that_fails_while_it_is_timed_costs_only_itself(folder):
    [(titles, [warning])] = on_simulated_gpus(
        Card(triton=False), 1, ranking_with_a_kernel_that_fails_at_full_size, folder
    )
    assert set(titles) == {FLASH_2, *CUDNN}
    assert warning.startswith("FlashAttention-3 fails at this model's heads")


def titles_that_are_announced(folder):
    model = load_model(folder)
    return [kernel.title for kernel in choice.chosen_kernels(model, torch.device("cuda", 0), torch.bfloat16)]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [("mixtral", {"sliding_window": 4}, [FLASH_2]), ("gpt_oss", {}, [FLASH_2, CUDNN[0]]), ("capped", {}, [])],
    ids=["windows alone", "both kinds", "soft cap"],
)
def test_a_run_names_the_kernels_that_its_layers_use(saved, name, settings, expected):
    assert on_simulated_gpus(Card(triton=False), 1, titles_that_are_announced, saved(name, **settings)) == [expected]


def ranking_with_both_packages(folder):
    install_flash_3()
    install_flash_4()
    return ranking(folder)


@pytest.mark.parametrize(
    ("arch", "expected"), [("sm80", [FLASH_2]), ("sm100", [*CUDNN, FLASH_4, FLASH_2]), ("sm120", [FLASH_2])]
)
def test_a_card_tries_only_the_kernels_that_are_written_for_it(folder, arch, expected):
    assert on_simulated_gpus(Card(arch, triton=False), 1, ranking_with_both_packages, folder) == [(expected, [])]


def rankings_through_the_hub(folder):
    """First with no hub to reach, then with one, and then with none again."""
    downloads, lines = [], []

    def install_kernel(repository, *, version, local_files_only=False, trust_remote_code=False):
        if local_files_only and not downloads:
            raise ValueError("It is not available in the local cache.")
        if not local_files_only:
            downloads.append((repository, version))
        return "its folder"

    install_flash_3("built.flash_attn_interface")
    new_module(
        "kernels", install_kernel=install_kernel, get_local_kernel=lambda folder: SimpleNamespace(__name__="built")
    )
    mock.patch.object(flash, "installed_version", {"kernels": "0.19.3"}.get).start()
    mock.patch.object(flash, "_download_flash_3", download_flash_3).start()
    logger.addHandler(mock.Mock(level=logging.INFO, handle=lambda record: lines.append(record.getMessage())))
    found = []
    for failure in (OSError("no route"), None, OSError("no route")):
        with mock.patch.object(flash.huggingface_hub, "get_session") as session:
            session.return_value.head.side_effect = failure
            titles, caught = ranking(folder)
        found.append((FLASH_3 in titles, caught, session.call_count))
    return found, downloads, [line for line in lines if "left out" in line]


def test_flash_attention_3_comes_from_the_hub_once_and_then_needs_no_network(folder):
    [(found, downloads, [notice])] = on_simulated_gpus(Card(triton=False), 1, rankings_through_the_hub, folder)
    assert found == [(False, [], 1), (True, [], 1), (True, [], 0)]
    assert downloads == [("kernels-community/flash-attn3", 2)]
    assert notice.endswith("could not be downloaded: no route")


def test_a_hub_that_never_answers_is_given_up_before_the_download_starts(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(flash.huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(flash, "HUB_SECONDS", 0.1)
        kernels = mock.Mock()
        with pytest.raises(flash.NotDownloadedError):
            download_flash_3(kernels)
    assert not kernels.install_kernel.called
