import pytest
import torch

from moe_parallel import UsageError, causal_lm_loss
from moe_parallel.data.batching.loader import collate
from moe_parallel.loss import linear_head
from moe_parallel.planner import memory
from tests import tiny_models
from tests.loss.heads import EXAMPLES, adapted_head, biased_head
from tests.reference import mean_loss


@pytest.mark.parametrize("chunk_rows", [4, 1000])
@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny_models.build("dense"),
        lambda: tiny_models.build("granite", experts_implementation="eager"),
        lambda: tiny_models.build("capped"),
        adapted_head,
        biased_head,
    ],
    ids=["plain", "scaled and tied", "capped", "adapted head", "biased head"],
)
def test_the_chunked_loss_is_the_models_own(build, chunk_rows, monkeypatch):
    monkeypatch.setattr(memory, "CPU_LOGITS", chunk_rows * tiny_models.VOCAB)
    monkeypatch.setattr(linear_head, "CPU_BLOCK_COLUMNS", 100)
    model = build()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = mean_loss(model, EXAMPLES)
    for _ in range(2):
        loss, count = causal_lm_loss(model, collate(EXAMPLES))
        assert count == sum(example.num_targets for example in EXAMPLES)
        torch.testing.assert_close(loss / count, expected)
    torch.testing.assert_close(torch.autograd.grad(loss / count, trainable), torch.autograd.grad(expected, trainable))
    with torch.no_grad():
        torch.testing.assert_close(causal_lm_loss(model, collate(EXAMPLES))[0], loss)


def test_only_target_positions_meet_the_vocabulary_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(memory, "CPU_LOGITS", 4 * tiny_models.VOCAB)
    with torch.profiler.profile(record_shapes=True) as profile:
        _, count = causal_lm_loss(tiny_models.build("dense"), collate(EXAMPLES))
    products = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
    rows = [shapes[0][0] for shapes in products if shapes[1][1] == tiny_models.VOCAB]
    assert (sum(rows), max(rows)) == (count, 4)


@pytest.mark.parametrize("build", [lambda: tiny_models.build("dense"), biased_head])
def test_no_targets_give_zero_and_zero_gradients(build):
    model = build()
    loss, count = causal_lm_loss(model, collate([]))
    loss.backward()
    assert loss == count == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("change", [lambda logits: logits.clamp(min=-2), lambda logits: logits[..., :-1]])
def test_a_logit_transform_of_another_form_is_refused(change):
    model = tiny_models.build("dense")
    model.lm_head.register_forward_hook(lambda module, args, logits: change(logits))
    with pytest.raises(UsageError, match="more than a scale and a soft cap"):
        causal_lm_loss(model, collate(EXAMPLES))
