"""Packed attention on a GPU: each kernel gives plain attention's values, and cuDNN builds few plans."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from moe_parallel import _compat, causal_lm_loss, load_model
from moe_parallel.data.batching.loader import flatten
from moe_parallel.data.examples import Example
from moe_parallel.models.attention import choice
from moe_parallel.models.attention.varlen import cudnn, op
from tests.models.plain_attention import assert_is_plain_attention
from tests.ranks import on_gpus, on_simulated_gpus
from tests.simulated_gpu.card import Card

NO_TRITON = Card(triton=False)


def every_kernel_on_random_batches():
    random.seed(0)
    torch.manual_seed(0)
    mock.patch.object(cudnn, "SHORTEST_ALONE", 128).start()
    kernels = choice.usable_kernels(choice.Heads(4, 2, 16), torch.device("cuda", 0), torch.float16)
    assert len(kernels) > 1 or torch.cuda.get_device_capability()[0] not in (9, 10)
    for kernel, number in itertools.product(kernels, range(6)):
        op.RANKED[torch.float16, 16] = [kernel]
        lengths = random.choices([1, 9, 70, 128, 128, 128, 131, 300], k=random.randint(2, 7))
        assert_is_plain_attention(lengths, window=[None, 5, 1000][number % 3], has_sinks=number % 2)


@pytest.mark.gpu
def test_every_kernel_gives_plain_attention_with_windows_and_sinks():
    on_gpus(1, every_kernel_on_random_batches)


def with_the_logsumexp_of_rocm():
    forward, backward = _compat.flash_attention, _compat.flash_attention_backward

    def padded_forward(tensors, sizes, *settings):
        (out, logsumexp), (cu_seqlens, _, max_seqlen, _) = forward(tensors, sizes, *settings), sizes
        padded = logsumexp.new_full((len(cu_seqlens) - 1, len(logsumexp), max_seqlen), torch.nan)
        for row, (start, stop) in zip(padded, itertools.pairwise(cu_seqlens.tolist()), strict=True):
            row[:, : stop - start] = logsumexp[:, start:stop]
        return out, padded

    def padded_backward(tensors, sizes, *settings):
        cu_seqlens, _, max_seqlen, _ = sizes
        assert tensors[-1].shape == (len(cu_seqlens) - 1, 4, max_seqlen)
        rows = [row[:, :length] for row, length in zip(tensors[-1], cu_seqlens.diff().tolist(), strict=True)]
        return backward([*tensors[:-1], torch.cat(rows, dim=1)], sizes, *settings)

    mock.patch.multiple(_compat, flash_attention=padded_forward, flash_attention_backward=padded_backward).start()
    mock.patch.object(torch.version, "hip", "7.0").start()
    assert_is_plain_attention([5, 17, 2], has_sinks=True)


def test_sinks_take_the_padded_logsumexp_of_rocm():
    on_simulated_gpus(NO_TRITON, 1, with_the_logsumexp_of_rocm)


def heads_that_reach_the_kernel():
    with mock.patch.object(_compat, "flash_attention", wraps=_compat.flash_attention) as kernel:
        assert_is_plain_attention([5, 3])
    return [tensor.shape[1] for tensor in kernel.call_args.args[0]]


def test_keys_and_values_are_not_repeated_for_each_query_head():
    assert on_simulated_gpus(NO_TRITON, 1, heads_that_reach_the_kernel) == [[4, 2, 2]]


def plans_of_fifty_steps(folder):
    from tests.simulated_gpu.cudnn import plans

    mock.patch.object(cudnn, "SHORTEST_ALONE", 128).start()
    model, draw, counts = load_model(folder), np.random.default_rng(0), []
    plans.clear()
    for _ in range(50):
        rows = [draw.integers(2, 50, size=draw.integers(3, 256)) for _ in range(draw.integers(1, 7))]
        causal_lm_loss(model, flatten([Example(row, row) for row in rows]))[0].backward()
        counts.append(sum(direction == "forward" for direction, *_ in plans))
    return counts


def test_fifty_steps_of_varying_lengths_build_few_cudnn_plans(saved):
    """Packed, the tokens have at most three sizes. By example, an octave of lengths has nine."""
    folder = saved("mixtral", head_dim=8, num_hidden_layers=1)
    [counts] = on_simulated_gpus(NO_TRITON, 1, plans_of_fifty_steps, folder)
    assert 1 <= counts[-1] <= (3 if torch.__version__ >= "2.16" else 9)
    assert counts[-1] == counts[34]


def plans_of_padded_batches_and_generation(folder, is_ours):
    from tests.simulated_gpu.cudnn import plans

    stock = {"dtype": torch.bfloat16, "experts_implementation": "eager"}
    model = load_model(folder) if is_ours else AutoModelForCausalLM.from_pretrained(folder, **stock).cuda()
    plans.clear()
    for length in range(4, 8):
        ids = torch.arange(2, 2 + 2 * length, device="cuda").view(2, length)
        model(input_ids=ids, attention_mask=ids > 2, labels=ids).loss.backward()
    model.generate(input_ids=ids, attention_mask=ids > 2, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    return len(plans)


def test_padded_batches_and_generation_build_no_cudnn_plan(saved):
    folder = saved("mixtral", head_dim=8, num_hidden_layers=1)
    stock, ours = (
        on_simulated_gpus(NO_TRITON, 1, plans_of_padded_batches_and_generation, folder, is_ours)[0]
        for is_ours in (False, True)
    )
    assert (stock >= 8, ours) == (True, 0)
