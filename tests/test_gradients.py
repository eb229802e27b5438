"""`load_model` and the training step give the loss, norm and gradients of one process, at every layout."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_kernels import passes
from moe_parallel import Layout, _compat, load_model, parallelize
from moe_parallel.data.batching.loader import collate
from moe_parallel.data.batching.shares import balance_micro_batches
from moe_parallel.errors import MoeParallelWarning
from moe_parallel.experts import module, pipeline
from tests.marks import slow, with_sharded_replicas
from tests.ranks import gpus_up_to, on_gpus, on_ranks
from tests.reference import assert_same_steps, load_plain, make_examples, reference_steps
from tests.steps import BATCH_AND_ACCUMULATION, EXAMPLES, ROWS_PER_STEP, our_steps, route_to_the_first_experts
from tests.tiny_models import FAMILIES

LAYOUTS = [
    *((ranks, Layout(expert=degree)) for ranks in (1, 2, 3, 4) for degree in (1, 2, 3, 4) if ranks % degree == 0),
    (2, Layout(expert=1, replicate=2)),
    (4, Layout(expert=1, replicate=2)),
    (4, Layout(expert=2, replicate=2)),
]


def layout_id(value):
    return f"expert{value.expert}-replicate{value.replicate}" if isinstance(value, Layout) else None


def train(folder, layout, change=None, steps=None, **options):
    model = load_model(folder, layout, dtype=torch.float32, **options)
    if change:
        change(model)
    return our_steps(model, **(steps or {}))


def check(ranks, folder, layout, change=None, on=on_ranks, **options):
    plain = load_plain(folder)
    if change:
        change(plain)
    expected = reference_steps(plain, EXAMPLES, ROWS_PER_STEP)
    for actual in on(ranks, train, folder, layout, change, **options):
        assert_same_steps(actual, expected)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        # The quick run takes each layout on one family, in turn.
        pytest.param(family, *layout, marks=[pytest.mark.slow] * bool((place - number) % len(FAMILIES)))
        for place, layout in enumerate(LAYOUTS)
        for number, family in enumerate(FAMILIES)
    ],
    ids=layout_id,
)
def test_every_layout_matches_one_process(saved, family, ranks, layout):
    check(ranks, saved(family), layout)


def train_on_nodes(per_node, *args, **options):
    os.environ["LOCAL_WORLD_SIZE"] = str(per_node)
    with mock.patch.object(pipeline, "place_for_relay", wraps=pipeline.place_for_relay) as relay:
        steps = train(*args, **options)
    assert relay.called == (per_node < dist.get_world_size())
    return steps


PIPELINES = [
    slow("qwen2", 4, 4, 2, "selective", {}, False),
    ("qwen3", 2, 2, 4, "full", {}, True),
    ("qwen3", 4, 2, 1, "none", {}, False),
    ("mixtral", 4, 2, 2, "full", {}, True),
    slow("qwen3", 4, 2, 4, "selective", {}, False),
    ("mixtral", 4, 2, 4, "none", {"split_experts": True}, False),
    slow("mixtral", 4, 2, 2, "full", {"split_experts": True}, False),
    slow("qwen2", 4, 2, 4, "selective", {"tensor": 2, "sequence_parallel": True}, False),
    slow("qwen3", 4, 2, 2, "none", {"context": 2}, True),
]


@pytest.mark.parametrize("on", [on_ranks, pytest.param(on_gpus, marks=[pytest.mark.gpu, pytest.mark.slow])])
@pytest.mark.parametrize(("family", "ranks", "per_node", "chunks", "mode", "axes", "is_skewed"), PIPELINES, ids=str)
def test_chunks_and_relays_match(saved, on, family, ranks, per_node, chunks, mode, axes, is_skewed):
    plain, change = load_plain(saved(family)), route_to_the_first_experts if is_skewed else None
    if change:
        change(plain)
    expected = reference_steps(plain, EXAMPLES, ROWS_PER_STEP)
    options = {"activation_checkpointing": mode, "dispatch_chunks": chunks}
    for actual in on(ranks, train_on_nodes, per_node, saved(family), Layout(ranks, **axes), change, **options):
        assert_same_steps(actual, expected)


@pytest.mark.parametrize("mode", ["full", "none"])
@pytest.mark.parametrize(("family", "ranks", "degree"), [("mixtral", 1, 1), slow("qwen2", 4, 4), ("qwen3", 4, 2)])
def test_every_recompute_mode_matches(saved, family, ranks, degree, mode):
    check(ranks, saved(family), Layout(expert=degree), activation_checkpointing=mode)


@pytest.mark.parametrize("name", ["dense", "capped", "deepseek"])
def test_other_models_match(saved, name):
    check(2, saved(name), Layout(), attn_implementation="eager")


def test_experts_of_another_form_train_under_plain_fsdp(saved):
    check(2, saved("jetmoe"), Layout(expert=1))


@pytest.mark.parametrize(("ranks", "degree"), [(2, 2), (4, 2), slow(4, 4)])
@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_all_tokens_may_go_to_one_rank(saved, family, ranks, degree):
    check(ranks, saved(family), Layout(expert=degree), route_to_the_first_experts)


def test_replicas_that_own_no_expert_keep_in_step(saved):
    # 2 experts on 3 ranks, twice over, with a dense layer between sparse ones.
    folder = saved("qwen3", num_experts=2)
    expected = reference_steps(load_plain(folder), EXAMPLES, ROWS_PER_STEP)
    for actual in on_ranks(6, train, folder, Layout(expert=3), steps={"sizes": (1, 2)}):
        assert_same_steps(actual, expected)


@pytest.mark.parametrize("layout", [Layout(expert=8), slow(Layout(expert=2, replicate=2))], ids=layout_id)
def test_sixty_experts_on_eight_ranks(saved, layout):
    examples = make_examples(20)
    expected = reference_steps(load_plain(saved("sixty")), examples, 8)
    for actual in on_ranks(8, train, saved("sixty"), layout, steps={"examples": examples, "sizes": (1, 1)}):
        assert_same_steps(actual, expected)


def train_with_whole_replicas(folder, old_torch):
    mock.patch.object(_compat, "FSDP_TAKES_A_MESH_PER_PARAMETER", not old_torch).start()
    if dist.get_rank():
        return train(folder, Layout(expert=2))
    with pytest.warns(MoeParallelWarning, match="Each replica holds them whole"):
        return train(folder, Layout(expert=2))


@pytest.mark.parametrize("old_torch", [with_sharded_replicas(False), True])
def test_replicas_that_cannot_be_sharded_are_reduced_and_named(saved, old_torch):
    folder = saved("qwen3", hidden_size=25, moe_intermediate_size=9)
    expected = reference_steps(load_plain(folder), EXAMPLES, ROWS_PER_STEP)
    for actual in on_ranks(4, train_with_whole_replicas, folder, old_torch):
        assert_same_steps(actual, expected)


@pytest.mark.parametrize(("family", "ranks", "degree"), [("mixtral", 1, 1), ("granite", 3, 3), ("qwen3", 4, 2)])
def test_the_auxiliary_loss_is_that_of_transformers_over_each_micro_batch(saved, family, ranks, degree):
    if not load_plain(saved(family))(torch.tensor([[1, 2]]), output_router_logits=True).router_logits:
        pytest.skip("this release of transformers has no auxiliary loss for the family")
    values = []

    def aux_loss(model, rows):
        shares = balance_micro_batches(list(map(len, rows)), BATCH_AND_ACCUMULATION[ranks][0], ranks)
        together = [shares[start : start + ranks] for start in range(0, len(shares), ranks)]
        batches = [collate([rows[row] for share in group for row in share]) for group in together]
        losses = [model(**batch, output_router_logits=True).aux_loss for batch in batches]
        values.append(torch.stack(losses).mean())
        return 0.7 * values[-1]

    expected = reference_steps(load_plain(saved(family)), EXAMPLES, ROWS_PER_STEP, aux_loss)
    for actual in on_ranks(
        ranks, train, saved(family), Layout(expert=degree), steps={"aux_coef": 0.7, "flat": ranks != 3}
    ):
        assert_same_steps(actual, expected)
        assert [step["aux_loss"] for step in actual] == pytest.approx([value.item() for value in values], rel=1e-5)


def train_own_model(folder, on_meta):
    model = load_plain(folder)
    if on_meta:
        with torch.device("meta"):
            model = type(model)(model.config)
    return our_steps(parallelize(model, Layout(expert=2), checkpoint_name_or_path=folder if on_meta else None))


@pytest.mark.parametrize("on_meta", [False, True])
def test_parallelize_takes_a_model_that_the_user_built(saved, on_meta):
    expected = reference_steps(load_plain(saved("granite")), EXAMPLES, ROWS_PER_STEP)
    for actual in on_ranks(4, train_own_model, saved("granite"), on_meta):
        assert_same_steps(actual, expected)


def train_with_fault(folder, fault):
    right, unpack = module.parallel_expert_mlp, passes.unpack_experts
    if fault == "unscaled":
        mock.patch.object(
            passes, "unpack_experts", lambda experts, backend, scale: unpack(experts, backend, 1.0)
        ).start()
    else:
        mock.patch.object(
            module,
            "parallel_expert_mlp",
            lambda x, index, weight, *rest: right(x, index, weight.detach() + 0 * weight, *rest),
        ).start()
    return train(folder, Layout(expert=2))


@pytest.mark.parametrize("fault", ["unscaled", "detached"])
def test_the_comparison_catches_a_planted_fault(saved, fault):
    expected = reference_steps(load_plain(saved("mixtral")), EXAMPLES, ROWS_PER_STEP)
    actual = on_ranks(2, train_with_fault, saved("mixtral"), fault)[0]
    with pytest.raises(AssertionError, match=r"experts|mlp\.gate"):
        assert_same_steps(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", list(map(slow, FAMILIES)))
def test_cuda_and_nccl_match(saved, family):
    check(gpus_up_to(4), saved(family), Layout(), on=on_gpus)
