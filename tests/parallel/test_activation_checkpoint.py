import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_parallel import Layout, MoeParallelWarning, causal_lm_loss, clip_grad_norm_, load_model
from moe_parallel.data.batching.loader import collate, flatten
from moe_parallel.parallel import activation_checkpoint
from moe_parallel.parallel import compile as compiling
from moe_parallel.planner import defaults
from moe_parallel.planner.memory_plan import MemoryPlan
from tests.compiling import without_code_generation
from tests.marks import slow
from tests.parallel.work import assert_work, count_work
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain, make_examples, reference_steps
from tests.steps import EXAMPLES, ROWS_PER_STEP, our_steps

BATCH = collate(make_examples(4))


def load(folder, mode):
    return load_model(folder, Layout(expert=2), dtype=torch.float32, activation_checkpointing=mode)


def work_of_each_mode(folder):
    return {mode: count_work(load(folder, mode)) for mode in ("none", "selective", "full")}


def test_what_each_mode_repeats(saved):
    # Qwen2's recompute runs on past the experts, to its shared expert's gate.
    for mode, work in on_ranks(2, work_of_each_mode, saved("qwen2"))[0].items():
        assert_work(work, mode, layers=2)


def kept_widths(folder, mode, uses_result=False):
    tapes, contexts = [], activation_checkpoint._contexts
    mock.patch.object(
        activation_checkpoint, "_contexts", lambda mode: tapes.append(pair := contexts(mode)) or pair
    ).start()
    model = load(folder, mode)
    if uses_result:
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: uses_result(out))
    loss, _ = causal_lm_loss(model, BATCH)
    outputs = [out for entry in tapes[0][0].tape for out in entry.outputs if isinstance(out, torch.Tensor)]
    wide = [out for out in outputs if out.is_floating_point() and out.numel() and out.shape[-1] in (24, 32, 36)]
    loss.backward()
    assert not tapes[0][0].tape
    return [out.shape[-1] for out in wide], [finish_step(model, loss, clip_grad_norm_)]


class Opaque(torch.autograd.Function):
    """tanh, by a kernel that torch does not see."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty(x.shape)
        np.tanh(np.from_dlpack(x.data), out=np.from_dlpack(out))
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.saved_tensors[0].cosh().square()


def kept_by_each_mode(folder):
    cases = [("selective", False), ("full", False), ("selective", torch.tanh), ("full", Opaque.apply)]
    return [kept_widths(folder, *case) for case in cases]


def test_the_experts_result_is_kept_only_if_the_backward_needs_its_values(saved):
    widths, steps = zip(*on_ranks(2, kept_by_each_mode, saved("mixtral", intermediate_size=18))[0], strict=True)
    # The combined result, the received tokens with their routing, and the pre-activation.
    assert widths == ([32, 36], [], [24, 32, 36], [24])
    assert_same_steps(steps[2], steps[3])


def matmuls_of_a_backward(folder):
    found = {}
    for mode in ("none", "projections", "selective"):
        mock.patch.object(defaults, "plan_memory", return_value=MemoryPlan("auto", layer_modes=(mode,) * 2)).start()
        loss = causal_lm_loss(load_model(folder, Layout(expert=2), dtype=torch.float32, max_tokens=64), BATCH)[0]
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        found[mode] = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    return found


def test_a_layer_that_keeps_its_projections_repeats_no_matmul(saved):
    flops = on_ranks(2, matmuls_of_a_backward, saved("mixtral"))[0]
    assert flops["none"] == flops["projections"] < flops["selective"]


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

    context = activation_checkpoint._full_contexts
    torch.utils.checkpoint.checkpoint(choose, scores, use_reentrant=False, context_fn=context).backward()
    assert scores.grad.tolist() == [[2.0, 0.0]]


MODES = ("full", "attention", "selective", "projections", "none")


def with_a_mode_each(folder, options):
    """Return the steps, and how often a backward repeats an attention and an up projection."""
    mock.patch.object(compiling, "DEFAULT_BACKEND", without_code_generation).start()
    mock.patch.object(defaults, "plan_memory", return_value=MemoryPlan("auto", layer_modes=MODES)).start()
    model = load_model(folder, Layout(expert=2), dtype=torch.float32, max_tokens=64, **options)
    with warnings.catch_warnings(action="error", category=MoeParallelWarning):
        steps = our_steps(model)
    loss = causal_lm_loss(model, flatten(make_examples(1)))[0]
    with torch.profiler.profile() as profile:
        loss.backward()
    # An operation that a recompute leaves out has only itself below it.
    ran = Counter(e.name for e in profile.events() if any(child.name != e.name for child in e.cpu_children))
    return steps, ran["aten::_scaled_dot_product_flash_attention_for_cpu"], count_work(model)[1]["up"]


@pytest.mark.parametrize("options", [{}, slow({"torch_compile": True}), slow({"fsdp_mode": "graph"})], ids=str)
def test_each_layer_may_have_a_mode_of_its_own(saved, options):
    folder = saved("mixtral", num_hidden_layers=len(MODES))
    for steps, attentions, up_projections in on_ranks(2, with_a_mode_each, folder, options):
        assert_same_steps(steps, reference_steps(load_plain(folder), EXAMPLES, ROWS_PER_STEP), 2e-5)
        assert (attentions, up_projections) == (1, 2)
