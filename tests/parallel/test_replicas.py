"""The gradients of experts' whole replicas are reduced once a step, behind the backward of the layer before."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from examples import own_loop
from moe_parallel import Layout, _compat, causal_lm_loss, load_model, no_sync
from moe_parallel.data.batching.loader import flatten
from moe_parallel.distributed import replicas
from moe_parallel.models.layers import find_layers
from moe_parallel.verify.reference import summed_loss
from tests.ranks import on_gpus, on_ranks
from tests.reference import STEPS, assert_same_steps, load_plain, make_examples, reference_steps, whole
from tests.steps import EXAMPLES, ROWS_PER_STEP, our_steps


def load(folder, **options):
    warnings.simplefilter("ignore")
    mock.patch.object(_compat, "FSDP_TAKES_A_MESH_PER_PARAMETER", False).start()
    return load_model(folder, Layout(expert=2), dtype=torch.float32, experts_backend="grouped_mm", **options)


def logged_steps(folder, mode):
    """With each start of a down projection's all-reduce, each wait for one, and each end of an attention's backward."""
    model, log = load(folder, activation_checkpointing=mode), []
    numbers = {id(layer.mlp.experts.down_proj): number for number, layer in enumerate(find_layers(model))}

    def logging(name, method):
        def logged(reduction, *args):
            if not reduction.is_held and id(reduction.parameter) in numbers:
                log.append(f"{name} {numbers[id(reduction.parameter)]}")
            return method(reduction, *args)

        return logged

    for name, method in (("start", "start"), ("wait", "finish")):
        mock.patch.object(replicas._Reduction, method, logging(name, getattr(replicas._Reduction, method))).start()

    def after_attention(number):
        def hook(module, args, out):
            if not _compat.is_in_backward():
                out.register_hook(lambda grad: log.append(f"attention {number}") if "start 2" in log[-8:] else None)

        return hook

    for number, layer in enumerate(find_layers(model)):
        layer.input_layernorm.register_forward_hook(after_attention(number))
    return our_steps(model), log


@pytest.mark.parametrize(
    ("on", "mode"), [(on_ranks, "full"), pytest.param(on_gpus, "none", marks=[pytest.mark.gpu, pytest.mark.slow])]
)
def test_a_backward_lies_between_each_all_reduce_and_its_wait(saved, on, mode):
    folder = saved("mixtral", num_hidden_layers=3)
    steps, log = on(4, logged_steps, folder, mode)[0]
    assert_same_steps(steps, reference_steps(load_plain(folder), EXAMPLES, ROWS_PER_STEP), 1e-4)
    assert log.count("start 0") == log.count("wait 0") == STEPS  # each has up to three micro-batches
    first = log[: log.index("wait 0")]
    for number in (1, 2):
        assert first.index(f"start {number}") < first.index(f"attention {number - 1}")
    assert first.index("attention 1") < first.index("wait 2")


def accumulated(folder, own_fsdp):
    """Held, reduced, held and reduced again, into one gradient."""
    model = own_loop.build(folder, 2) if own_fsdp else load(folder)
    for number, example in enumerate(make_examples(18)[2:][dist.get_rank() :: 4]):
        with contextlib.nullcontext() if number % 2 else no_sync(model):
            causal_lm_loss(model, flatten([example]))[0].backward()
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("own_fsdp", [False, True])
def test_held_and_reduced_micro_batches_add_up(saved, own_fsdp):
    plain = load_plain(saved("mixtral"))
    (sum(summed_loss(plain, example) for example in make_examples(18)[2:]) / 4).backward()
    for found in on_ranks(4, accumulated, saved("mixtral"), own_fsdp):
        torch.testing.assert_close(found, {name: p.grad for name, p in plain.named_parameters()}, rtol=1e-4, atol=1e-4)
