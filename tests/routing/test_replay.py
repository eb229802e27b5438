"""Recorded choices are the routers', and replayed ones give the gradients of a model that is made to choose them."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import GenerationConfig

from moe_parallel import Layout, UsageError, load_model, record_routing, replay_routing, shard_moe, token_logprobs
from moe_parallel.models.moe.find import find_experts
from moe_parallel.parallel import compile as compilation
from tests.loss.heads import EXAMPLES
from tests.loss.scores import TEMPERATURE, batch_of, of_targets, plain_scores, uneven
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain, whole
from tests.routing.choices import as_from_vllm, plain_choices


def forced_scores(plain, example, choices):
    """With `topk` itself replaced, in plain autograd."""
    layers, experts, real = (
        iter(choices.long().unbind(1)),
        next(iter(find_experts(plain).values())).down_proj.shape[0],
        torch.topk,
    )

    def topk(scores, k, dim=-1, **options):
        if scores.shape != (len(choices), experts):
            return real(scores, k, dim, **options)
        index = next(layers)
        return scores.gather(1, index), index

    with mock.patch.object(torch, "topk", topk), mock.patch.object(torch.Tensor, "topk", topk):
        return plain_scores(plain, [example])[0]


def record_and_replay(cases):
    warnings.simplefilter("ignore")
    mock.patch.object(compilation, "DEFAULT_BACKEND", "aot_eager").start()
    for folder, layout, options in cases:
        plain, model = load_plain(folder), load_model(folder, layout, dtype=torch.float32, **options)
        share, shares = layout.batch_share(dist.get_rank(), dist.get_world_size())
        mine, batch = EXAMPLES[share::shares], batch_of("left", EXAMPLES[share::shares])
        with record_routing(model) as recording:
            live = token_logprobs(model, batch, temperature=TEMPERATURE)
        live.sum().backward()
        model.zero_grad()
        assert recording.input_ids == [example.input_ids.tolist() for example in mine]
        for found, example in zip(recording.choices, mine, strict=True):
            assert torch.equal(found.sort().values, plain_choices(plain, example.input_ids).sort().values)
        with replay_routing(model, recording.choices) as replay, torch.no_grad():
            torch.testing.assert_close(token_logprobs(model, batch, temperature=TEMPERATURE), live)
        assert (replay.differed, replay.counts[1] > 0) == (0, True)

        # Those of other tokens. The backward comes after the context.
        others = [plain_choices(plain, example.input_ids[::-1].copy()) for example in EXAMPLES]
        with replay_routing(model, others[share::shares]) as replay:
            ours = of_targets(token_logprobs(model, batch, temperature=TEMPERATURE), batch)
        uneven(ours).backward()
        assert 0.1 < replay.differed < 0.9
        for each in range(shares):
            pairs = zip(EXAMPLES[each::shares], others[each::shares], strict=True)
            (uneven(torch.cat([forced_scores(plain, *pair) for pair in pairs])) / shares).backward()
        for name, parameter in plain.named_parameters():
            error = (whole(model.get_parameter(name).grad) - parameter.grad).norm()
            assert error < 5e-5 * parameter.grad.norm() + 1e-5, (folder, name, error)


FULL, COMPILED = {"activation_checkpointing": "full"}, {"torch_compile": True}


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [("qwen3", Layout(), {}), ("deepseek", Layout(context=2), FULL), ("granite", Layout(tensor=2), {})]),
        slow(2, [("gpt_oss", Layout(tensor=2, sequence_parallel=True), FULL), ("gemma4", Layout(), {})]),
        slow(2, [("mixtral", Layout(), COMPILED)]),
        slow(
            4,
            [
                ("qwen3_5", Layout(expert=2, context=2), {}),
                ("nemotron", Layout(), {"activation_checkpointing": "none"}),
            ],
        ),
    ],
)
def test_at_every_layout(saved, ranks, cases):
    on_ranks(ranks, record_and_replay, [(saved(name), *rest) for name, *rest in cases])


def replay_in_graph_mode(folder):
    choices = [plain_choices(load_plain(folder), EXAMPLES[0].input_ids)]
    with pytest.raises(UsageError, match="eagerly"), replay_routing(load_model(folder, fsdp_mode="graph"), choices):
        pass


def test_graph_mode_is_refused(saved):
    on_ranks(2, replay_in_graph_mode, saved("mixtral"))


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu(saved):
    on_gpus(2, record_and_replay, [(saved("qwen3"), Layout(), {})])


def generate_and_refuse(folder):
    plain, model = load_plain(folder), load_model(folder, dtype=torch.float32)
    prompts = {
        key: value for key, value in batch_of("left", EXAMPLES[dist.get_rank() :][:3]).items() if key != "labels"
    }
    count = 3 + 2 * dist.get_rank()
    with record_routing(model) as recording:
        out = model.generate(**prompts, max_new_tokens=count, min_new_tokens=count, do_sample=True, pad_token_id=1)
        for beams in ({"num_beams": 2}, {"generation_config": GenerationConfig(num_beams=2)}):
            with pytest.raises(UsageError, match="beam search"):
                model.generate(**prompts, max_new_tokens=count, **beams)
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, count), value=1)
    expected = [plain_choices(plain, ids[real.bool()]) for ids, real in zip(out, mask, strict=True)]
    for found, own in zip(recording.choices, expected, strict=True):
        assert torch.equal(found[: len(own) - 1].sort().values, own[:-1].sort().values)

    batch = {"input_ids": out, "attention_mask": mask, "labels": out.masked_fill(mask == 0, -100)}
    with torch.no_grad(), replay_routing(model, [as_from_vllm(each, 2) for each in expected]) as replay:
        token_logprobs(model, batch)
        model(input_ids=out, attention_mask=mask)
    assert replay.counts.tolist() == [0, 2 * sum(each[:-1].numel() for each in expected)]

    for choices, message in [
        ([each[:, :1] for each in expected], r"whole numbers of \[tokens, 3, 2\]"),
        ([each * (1 - dist.get_rank()) for each in expected], "On rank 1: .* lacks 2 different experts"),
        (["not base64"], "cannot be read"),
        (expected[:2], "has 3 examples, and the choices of 2"),
    ]:
        with pytest.raises(UsageError, match=message), replay_routing(model, choices), torch.no_grad():
            token_logprobs(model, batch)
    shard_moe(own := load_plain(folder))
    own.gradient_checkpointing_enable()
    with pytest.raises(UsageError, match="would choose the experts anew"), replay_routing(own, expected):
        pass


def test_a_generation_vllms_form_and_bad_choices(saved):
    on_ranks(2, generate_and_refuse, saved("qwen3"))
