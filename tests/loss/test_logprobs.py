"""`token_logprobs` gives the log-softmax of full logits, and its gradients, with any head and at any layout."""

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from moe_parallel import Layout, load_model, token_logprobs
from moe_parallel.loss import linear_head
from moe_parallel.loss.logprobs import score_tokens
from moe_parallel.planner import memory
from tests import tiny_models
from tests.loss.heads import EXAMPLES, adapted_head, biased_head
from tests.loss.scores import TEMPERATURE, batch_of, of_targets, plain_scores, uneven
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain, whole


def assert_same_statistics(statistics, batch, logprobs, logits):
    probabilities = logits.softmax(1)
    expected = [logprobs >= logits.log_softmax(1).amax(1), -torch.xlogy(probabilities, probabilities).sum(1)]
    expected += [probabilities.square().sum(1).log(), logits.mean(1)]
    torch.testing.assert_close([of_targets(each, batch).cpu() for each in statistics], expected, rtol=1e-4, atol=2e-5)


def frozen_head():
    return get_peft_model(tiny_models.build("capped"), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.parametrize("form", ["packed", "right", "left"])
@pytest.mark.parametrize(
    "build",
    [lambda: tiny_models.build("granite", experts_implementation="eager"), frozen_head, adapted_head, biased_head],
    ids=["scaled and tied", "frozen and capped", "adapted", "biased"],
)
def test_with_any_head_and_padding(build, form, monkeypatch):
    monkeypatch.setattr(memory, "CPU_LOGITS", 4 * tiny_models.VOCAB)
    monkeypatch.setattr(linear_head, "CPU_BLOCK_COLUMNS", 100)
    model, batch = build(), batch_of(form)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected, logits = plain_scores(model)
    ours = of_targets(token_logprobs(model, batch, temperature=TEMPERATURE), batch)
    torch.testing.assert_close(ours, expected)
    grads = [torch.autograd.grad(uneven(each), trainable) for each in (ours, expected)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=2e-4)
    with torch.no_grad():
        statistics = score_tokens(model, batch, TEMPERATURE, wants_statistics=True).statistics
    assert_same_statistics(statistics, batch, expected, logits)


def test_neither_padding_nor_full_logits_are_computed(monkeypatch):
    monkeypatch.setattr(memory, "CPU_LOGITS", 4 * tiny_models.VOCAB)
    model, seen = tiny_models.build("dense"), []
    model.model.layers[0].register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[:2]))
    with torch.profiler.profile(record_shapes=True) as profile:
        token_logprobs(model, batch_of("left")).sum().backward()
    assert seen == [(1, sum(map(len, EXAMPLES)))]
    products = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
    assert max(shapes[0][0] for shapes in products if shapes[1][1] == tiny_models.VOCAB) == 4


def at_layouts(folder, layouts):
    plain = load_plain(folder)
    for layout in layouts:
        model = load_model(folder, layout, dtype=torch.float32)
        share, shares = layout.batch_share(dist.get_rank(), dist.get_world_size())
        plain.zero_grad()
        for each in range(shares):
            (uneven(plain_scores(plain, EXAMPLES[each::shares])[0]) / shares).backward()
        batch = batch_of("packed" if layout.context > 1 else "left", EXAMPLES[share::shares])
        scores = score_tokens(model, batch, TEMPERATURE, wants_statistics=True)
        uneven(ours := of_targets(scores.logprobs, batch)).backward()
        expected, logits = plain_scores(plain, EXAMPLES[share::shares])
        torch.testing.assert_close(ours.cpu(), expected)
        assert_same_statistics(scores.statistics, batch, expected, logits)
        for name, parameter in plain.named_parameters():
            assert (whole(model.get_parameter(name).grad) - parameter.grad).norm() < 3e-5 * parameter.grad.norm(), name


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [Layout(expert=2), Layout(tensor=2, loss_parallel=True, sequence_parallel=True), Layout(context=2)]),
        slow(4, [Layout(tensor=2), Layout(tensor=2, context=2), Layout(tensor=2, context=2, loss_parallel=True)]),
    ],
)
def test_at_every_layout(saved, ranks, layouts):
    on_ranks(ranks, at_layouts, saved("granite"), layouts)


@pytest.mark.gpu
def test_through_the_kernels_of_a_gpu(saved):
    on_gpus(1, at_layouts, saved("capped"), [Layout()])
