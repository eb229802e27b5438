"""A batch whose shared prefixes are computed once has the loss and the gradients of its separate examples."""

from unittest import mock

import numpy as np
import pytest
import torch

from moe_parallel import (
    Layout,
    causal_lm_loss,
    load_model,
    record_routing,
    replay_routing,
    token_logprobs,
)
from moe_parallel.data.batching.loader import collate, flatten
from moe_parallel.data.examples import Example
from moe_parallel.data.prefixes import Forest
from moe_parallel.models.packing.sharing import why_not_shared
from tests import tiny_models
from tests.building import build_model
from tests.forests import check_forests, counting_tokens, random_forest
from tests.marks import slow
from tests.parallel.layouts import LOSS, SEQUENCE, WIDTH, table_id
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain, mean_loss

EVERY_BLOCK = "mixtral capped gpt_oss llama4 deepseek gemma4 qwen3_5 nemotron kimi_linear jamba minimax zaya"
SHARDABLE = "mixtral gpt_oss llama4 gemma4 qwen3_5 nemotron"


@pytest.mark.parametrize(
    ("ranks", "layout", "names", "options"),
    [
        (1, Layout(), EVERY_BLOCK, {}),
        (2, Layout(context=2), "gpt_oss llama4 qwen3_5", {}),
        (2, Layout(tensor=2, **LOSS), "mixtral", {}),
        slow(1, Layout(), "mixtral llama4 qwen3_5", {"attn_implementation": "eager", "seeds": range(2, 6)}),
        slow(2, Layout(), EVERY_BLOCK, {"activation_checkpointing": "full"}),
        slow(4, Layout(expert=2), EVERY_BLOCK.replace(" capped", ""), {"activation_checkpointing": "none"}),
        slow(4, Layout(tensor=2, context=2, **SEQUENCE), SHARDABLE, {}),
        slow(2, Layout(tensor=2, **SEQUENCE, **WIDTH), "mixtral jamba minimax", {}),
    ],
    ids=table_id,
)
def test_a_random_forest_has_the_gradients_of_its_examples(saved, ranks, layout, names, options):
    check_forests(saved, names, ranks, layout, **options)


@pytest.mark.parametrize("names", ["mixtral", slow("gpt_oss llama4 qwen3_5")])
def test_compiled_layers_take_a_forest(saved, names):
    check_forests(saved, names, 1, Layout(), tolerance=2e-5, torch_compile=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "layout", "names"),
    [(1, Layout(), "mixtral gpt_oss"), slow(2, Layout(context=2), SHARDABLE)],
    ids=table_id,
)
def test_a_forest_in_fp32_on_cuda(saved, ranks, layout, names):
    check_forests(saved, names, ranks, layout, on_gpus, experts_backend="grouped_mm")


def logprobs_both_ways(folder, make_batch):
    model, found = load_model(folder, dtype=torch.float32), []
    for share_prefixes in (True, False):
        with counting_tokens(model) as counts:
            logprobs = token_logprobs(model, make_batch(random_forest(0)), share_prefixes=share_prefixes)
        (logprobs * torch.linspace(-1, 1, logprobs.numel()).view_as(logprobs)).sum().backward()
        found.append(
            (counts[0], logprobs.detach(), {name: p.grad.full_tensor() for name, p in model.named_parameters()})
        )
        model.zero_grad()
    return found


def padded_on_the_left(examples):
    flipped = collate([Example(example.input_ids[::-1], np.r_[example.labels[:0:-1], -100]) for example in examples])
    return {name: tensor.flip(1) for name, tensor in flipped.items()}


@pytest.mark.parametrize("make_batch", [flatten, padded_on_the_left])
def test_token_logprobs_shares_too(saved, make_batch):
    (fewer, *shared), (count, *apart) = on_ranks(2, logprobs_both_ways, saved("granite"), make_batch)[0]
    assert fewer < count / 2
    torch.testing.assert_close(shared, apart, rtol=1e-4, atol=1e-5)


def test_a_rope_that_follows_the_length_shares_only_among_equal_scales(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    tiny_models.build("mixtral", head_dim=8, rope_parameters=rope, max_position_embeddings=26).save_pretrained(
        folder := tmp_path
    )
    (fewer, *shared), (count, *apart) = on_ranks(1, logprobs_both_ways, folder, flatten)[0]
    examples = [example.input_ids for example in random_forest(0)]
    assert Forest.of(examples).size < fewer < count
    torch.testing.assert_close(shared, apart, rtol=1e-4, atol=1e-5)


def replayed_both_ways(folder):
    model, examples = load_model(folder, dtype=torch.float32), random_forest(1)
    recordings = []
    for share_prefixes in (True, False):
        with record_routing(model) as recording, torch.no_grad():
            token_logprobs(model, flatten(examples), share_prefixes=share_prefixes)
        recordings.append((recording.input_ids, recording.choices))
    torch.testing.assert_close(*recordings)
    choices, found = recordings[0][1], []
    longest = max(range(len(examples)), key=lambda number: len(examples[number]))
    choices[longest][3] = (choices[longest][3] + 1) % 4
    for share_prefixes in (True, False):
        with replay_routing(model, choices), counting_tokens(model) as counts:
            found.append((token_logprobs(model, flatten(examples), share_prefixes=share_prefixes).detach(), counts[0]))
    return found


def test_tokens_with_other_replayed_experts_are_not_shared(saved):
    (shared, fewer), (apart, count) = on_ranks(1, replayed_both_ways, saved("mixtral"))[0]
    assert Forest.of([example.input_ids for example in random_forest(1)]).size < fewer < count
    torch.testing.assert_close(shared, apart)


def run_apart(folder, batch):
    model = load_model(folder, dtype=torch.float32)
    with mock.patch("moe_parallel.models.packing.sharing.logger") as logger, counting_tokens(model) as counts:
        losses = [float(causal_lm_loss(model, batch)[0].detach()) for _ in range(2)]
    return losses[0], counts[0], [call.args[0] for call in logger.info.call_args_list]


def test_a_model_that_cannot_share_says_so_once(saved):
    batch, folder = collate(examples := random_forest(0)), saved("unpackable")
    [(loss, count, notices)] = on_ranks(1, run_apart, folder, batch)
    assert count == batch["input_ids"].numel()
    assert len(notices) == 1
    assert "has dropout in its sparse attention, so a prefix" in notices[0]
    targets = sum(example.num_targets for example in examples)
    assert loss / targets == pytest.approx(float(mean_loss(load_plain(folder), examples).detach()), rel=1e-5)


def test_the_probe_finds_a_convolution_that_reaches_past_the_halo(saved):
    assert why_not_shared(build_model(saved("qwen3_5"), torch.float32)) is None
    assert (
        why_not_shared(build_model(saved("qwen3_5", linear_conv_kernel_dim=10), torch.float32))
        == "gives other results on a prefix tree"
    )
