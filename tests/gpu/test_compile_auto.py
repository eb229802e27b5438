"""`torch_compile="auto"` checks what it has compiled. After a failure on one rank, all ranks go on eagerly."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel import causal_lm_loss, clip_grad_norm_, load_model
from moe_parallel.data.batching.loader import flatten
from moe_parallel.parallel import compile as compiling
from moe_parallel.parallel.compile import compiler_of, count_compilations
from tests.compiling import without_code_generation
from tests.marks import slow
from tests.ranks import on_ranks, on_simulated_gpus
from tests.reference import assert_same_steps, finish_step, make_examples
from tests.simulated_gpu.card import Card


def right(graph, inputs, options):
    return without_code_generation(graph, inputs, options)


def broken(graph, inputs, options):
    raise OSError("no C compiler")


def with_a_fault(graph, inputs, fault):
    def run(*args):
        first, *rest = graph(*args)
        return fault(first), *rest

    return run


def wrong_output(graph, inputs, options):
    return with_a_fault(graph, inputs, lambda out: 2 * out)


def wrong_gradient(graph, inputs, options):
    return with_a_fault(graph, inputs, lambda out: out + (out - out.detach()))


def steps_and_warnings(folder, backends):
    """The two models draw the same random numbers, so the check must not use any up."""
    mock.patch.object(compiling, "DEFAULT_BACKEND", backends[dist.get_rank()]).start()
    steps, batch = [], flatten(make_examples(4, seed=dist.get_rank()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for setting in (False, "auto"):
            model = load_model(folder, torch_compile=setting, activation_checkpointing="selective")
            torch.manual_seed(0)
            (loss := causal_lm_loss(model, batch)[0]).backward()
            steps.append([finish_step(model, loss, clip_grad_norm_)])
    said = [str(warning.message) for warning in caught if "compile" in str(warning.message)]
    return steps, said, count_compilations(model), compiler_of(model).failure


@pytest.fixture
def folder(saved):
    return saved("mixtral", hidden_size=32, num_experts_per_tok=4, router_jitter_noise=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_right_layer_is_compiled_once_and_nothing_is_said(folder, ranks):
    for steps, *rest in on_simulated_gpus(Card(), ranks, steps_and_warnings, folder, [right] * ranks):
        assert_same_steps(*steps, 0.1)
        assert rest == [[], 1, None]


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        # The fault reaches the other rank's experts too.
        (wrong_gradient, "failed, so all ranks go on eagerly: the compiled gradient of mlp.experts"),
        slow(wrong_output, "differs from eager"),
        slow(broken, "failed on rank 1, so all ranks go on eagerly: backend='broken' raised: OSError: no C compiler"),
    ],
)
def test_one_ranks_failure_makes_all_go_on_eagerly(folder, backend, reason):
    results = on_simulated_gpus(Card(), 2, steps_and_warnings, folder, [right, backend])
    for steps, _, _, failure in results:
        assert_same_steps(*steps, 1e-6)
        assert failure
    [warning], silent = (said for _, said, *_ in results)
    assert reason in warning
    assert not silent


def compiler_on_loading(folder):
    return compiler_of(load_model(folder, dtype=torch.bfloat16, torch_compile="auto"))


def test_a_cpu_and_a_card_without_triton_stay_eager(folder):
    assert (
        on_ranks(1, compiler_on_loading, folder)
        == on_simulated_gpus(Card(triton=False), 1, compiler_on_loading, folder)
        == [None]
    )
