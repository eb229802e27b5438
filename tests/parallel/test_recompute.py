from collections import Counter

import pytest
import torch

from moe_parallel import Layout, causal_lm_loss, clip_grad_norm_, load_model
from moe_parallel.data.loader import collate
from moe_parallel.parallel import recompute
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, finish_step, make_examples

BATCH = collate(make_examples(4))


def load(folder, mode):
    return load_model(folder, Layout(expert=2), dtype=torch.float32, activation_checkpointing=mode)


def count_backward_work(folder, mode):
    loss, _ = causal_lm_loss(load(folder, mode), BATCH)
    with torch.profiler.profile() as profile:
        loss.backward()
    # What really ran: a kept operation is called too, but has no matmul, sort or transfer below it.
    names = Counter(event.name for event in profile.events())
    return names["c10d::alltoall_base_"], names["aten::nonzero_static"], names["aten::index_add_"]


def test_what_each_mode_repeats(saved):
    # Qwen2 uses the experts' output, so its recompute runs to the end of the layer.
    none, selective, full = (on_ranks(2, count_backward_work, saved("qwen2"), m)[0] for m in ("none", "auto", "full"))
    layers, local_experts = 2, 3
    assert none[:2] == selective[:2] == (3 * layers, 0)
    assert full[:2] == (6 * layers, 0)
    # Each pass over an expert ends in one scatter.
    assert full[2] - layers * local_experts == selective[2] == none[2] > 0


def kept_bytes(folder, mode):
    tapes, contexts = [], recompute._contexts
    recompute._contexts = lambda selective: tapes.append(pair := contexts(selective)) or pair
    loss, _ = causal_lm_loss(load(folder, mode), BATCH)
    outputs = [out for entry in tapes[0][0].tape for out in entry.outputs]
    wide = [out for out in outputs if not out.is_meta and out.is_floating_point() and out.shape[-1] in (24, 36)]
    loss.backward()
    assert not tapes[0][0].tape
    return [out.shape[-1] for out in wide]


def test_results_on_their_way_back_are_not_kept(saved):
    # The received rows, the pre-activation, and the combined output.
    assert on_ranks(2, kept_bytes, saved("granite"), "selective")[0] == [24, 36, 24]
    assert on_ranks(2, kept_bytes, saved("granite"), "full")[0] == []


def noisy_step(folder, mode):
    model = load(folder, mode)
    torch.manual_seed(0)
    loss, _ = causal_lm_loss(model, BATCH)
    loss.backward()
    return [finish_step(model, loss, clip_grad_norm_)]


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_router_noise_and_dropout_repeat_in_the_recompute(saved, mode):
    folder = saved("mixtral", router_jitter_noise=0.5, attention_dropout=0.3)
    assert_same_steps(on_ranks(2, noisy_step, folder, mode)[0], on_ranks(2, noisy_step, folder, "none")[0])


def test_a_recompute_keeps_the_choice_when_a_tie_breaks_the_other_way():
    scores, nudge = torch.zeros(1, 2, requires_grad=True), iter(torch.eye(2) * 1e-9)

    def choose(scores):
        values = (scores + next(nudge)).topk(1).values
        values += 1
        return values.square().sum()

    context = recompute._full_contexts
    torch.utils.checkpoint.checkpoint(choose, scores, use_reentrant=False, context_fn=context).backward()
    assert scores.grad.tolist() == [[2.0, 0.0]]
