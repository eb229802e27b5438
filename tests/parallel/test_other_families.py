"""Sinks, recurrent blocks, shared keys and Llama 4's experts give the gradients of one process on every axis."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import CONFIG_MAPPING

from moe_parallel import (
    Layout,
    MoeParallelWarning,
    UsageError,
    causal_lm_loss,
    clip_grad_norm_,
    load_model,
    parallelize,
)
from moe_parallel.data.batching.loader import collate, flatten
from moe_parallel.data.examples import Example
from moe_parallel.experts.module import sharded_experts
from moe_parallel.models.attention.packed import PackedMask
from moe_parallel.models.layers import find_layers, tower_parameters
from moe_parallel.models.recurrent.blocks import find_recurrent
from moe_parallel.parallel import compile as compiling
from moe_parallel.parallel.compile import count_compilations
from tests.building import build_model
from tests.lora.stock import in_stock_layout
from tests.marks import slow
from tests.models.plain_attention import use_small_blocks
from tests.parallel.layouts import LOSS, SEQUENCE, WIDTH, check, padded_batch, table_id, train_in_small_blocks
from tests.ranks import on_gpus, on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain, make_examples, reference_steps
from tests.releases import load_release
from tests.steps import EXAMPLES, ROWS_PER_STEP, our_steps
from tests.tiny_models import CONFIGS

# Ranks, layout, and the models that it trains. A plus is LoRA, and a star pads the examples and does not pack them.
TABLE = [
    (2, Layout(context=2), "qwen3_5 nemotron+ gemma4 llama4"),
    (2, Layout(tensor=2, **SEQUENCE), "gpt_oss gemma4+"),
    slow(2, Layout(), "qwen3_5+ qwen3_next nemotron kimi_linear+ jamba minimax+ zaya gemma4 llama4+ mimo"),
    slow(2, Layout(context=2), "qwen3_next+ qwen3_5* nemotron* kimi_linear hybrid mimo gpt_oss* gemma4+* llama4*"),
    slow(4, Layout(expert=2, context=4), "qwen3_5 nemotron gpt_oss+ gemma4"),
    slow(2, Layout(tensor=2, **LOSS, **WIDTH), "gpt_oss+ mimo gemma4 llama4+ qwen3_5"),
    slow(4, Layout(tensor=2, context=2, **SEQUENCE), "qwen3_next nemotron gpt_oss gemma4 llama4"),
    slow(2, Layout(tensor=2, **SEQUENCE), "qwen3_5+ jamba minimax"),
]
WINDOW = {"gpt_oss": {"sliding_window": 5}}


def cases(case, names):
    return [case(name, **WINDOW.get(name.rstrip("+*"), {})) for name in names.split()]


@pytest.mark.parametrize(("ranks", "layout", "names"), TABLE, ids=table_id)
def test_every_axis_matches_one_process(case, ranks, layout, names):
    check(cases(case, names), ranks, layout, train_in_small_blocks)


@pytest.mark.parametrize("mode", [slow("full"), slow("none")])
def test_every_recompute_mode_matches(case, mode):
    names = "qwen3_5 nemotron+ jamba gemma4 gpt_oss"
    check(cases(case, names), 2, Layout(), train_in_small_blocks, activation_checkpointing=mode)


def steps_and_calls(job, mode):
    """Also how often a recurrent block runs for a micro-batch."""
    model = load_model(job[0], dtype=torch.float32, activation_checkpointing=mode)
    steps, calls = our_steps(model), []
    find_recurrent(find_layers(model)[0])[0].register_forward_pre_hook(lambda *call: calls.append(call))
    causal_lm_loss(model, flatten(make_examples(3)))[0].backward()
    return steps, len(calls)


@pytest.mark.parametrize(("name", "ranks"), [("jamba", 1), ("qwen3_5", 2)])
def test_a_hybrids_layers_are_recomputed_with_their_examples_apart(case, name, ranks):
    job, expected = case(name)
    for steps, calls in on_ranks(ranks, steps_and_calls, job, "full"):
        assert_same_steps(steps, expected)
        assert calls == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "names"),
    [
        slow(Layout(), "gpt_oss qwen3_5 qwen3_next+ nemotron gemma4 llama4 jamba"),
        slow(Layout(context=2), "gpt_oss qwen3_5 qwen3_next nemotron+ gemma4 llama4"),
    ],
    ids=table_id,
)
def test_fp32_on_cuda_matches_one_process(case, layout, names):
    jobs, expected = zip(*cases(case, names), strict=True)
    for results in on_gpus(2, train_in_small_blocks, jobs, layout, experts_backend="grouped_mm"):
        for actual, steps in zip(results, expected, strict=True):
            assert_same_steps(actual, steps)


def train_compiled(job, layout, backend, **options):
    """Return the steps, and how many graphs they took."""
    use_small_blocks()
    mock.patch.object(compiling, "DEFAULT_BACKEND", backend).start()
    warnings.filterwarnings("error", "torch_compile failed|.* is compiled again", MoeParallelWarning)
    folder, adapter, flat = job
    model = load_model(folder, layout, dtype=torch.float32, adapter_name_or_path=adapter, torch_compile=True, **options)
    return in_stock_layout(our_steps(model, flat=flat)), count_compilations(model)


@pytest.mark.parametrize(
    ("name", "layout", "backend", "options", "graphs"),
    [
        slow("qwen3_5", Layout(), "aot_eager", {}, 2),
        slow("gpt_oss", Layout(), "aot_eager", {}, 2),  # one with the window, and one without
        slow("gpt_oss+", Layout(tensor=2, **SEQUENCE), "aot_eager", {}, 2),
        slow("gpt_oss", Layout(context=2), "inductor", {"activation_checkpointing": "none"}, 2),
        slow("nemotron+", Layout(), "inductor", {"activation_checkpointing": "full"}, 3),
        slow("qwen3_next", Layout(context=2), "aot_eager", {}, 2),
        slow("qwen3_5", Layout(), "aot_eager", {"fsdp_mode": "graph"}, 1),
        slow("gemma4", Layout(), "aot_eager", {}, 4),
        slow("llama4", Layout(), "aot_eager", {}, 2),
    ],
    ids=table_id,
)
def test_each_kind_of_layer_compiles_as_one_graph(case, name, layout, backend, options, graphs):
    [(job, expected)] = cases(case, name)
    for steps, count in on_ranks(2, train_compiled, job, layout, backend, **options):
        assert_same_steps(steps, expected, 1e-4 if backend == "inductor" else 2e-5)
        assert count == graphs


def kept_bytes(folders, layout):
    """What each model saves for the backward of 512 tokens beyond what it does for 4, which is its weights."""
    found = []
    for folder in folders:
        model = load_model(folder, layout, dtype=torch.float32, activation_checkpointing="none")
        found.append(saved_bytes(model, 512) - saved_bytes(model, 4))
    return found


def saved_bytes(model, length):
    storages, ids = {}, torch.randint(2, 263, (length,), generator=torch.Generator().manual_seed(0)).numpy()

    def note(tensor):
        if type(tensor) is torch.Tensor:
            # Holding the storage keeps its address from going to another tensor.
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = causal_lm_loss(model, flatten([Example(ids, ids)]))[0]
    # Outside the hooks: what a scan's recompute saves lasts only for that scan's backward.
    loss.backward()
    return sum(size for _, size in storages.values())


def test_at_context_degree_2_a_rank_keeps_about_half(saved):
    folders = [saved(name) for name in ("gpt_oss", "qwen3_5", "nemotron")]
    whole, halves = (on_ranks(2, kept_bytes, folders, Layout(expert=1, context=n))[0] for n in (1, 2))
    assert all(half <= 0.6 * each for half, each in zip(halves, whole, strict=True)), (halves, whole)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("whole_gemma4", Layout(context=2)),
        slow("whole_gemma4", Layout(tensor=2, **SEQUENCE)),
        slow("qwen3_vl", Layout(context=2)),
    ],
    ids=table_id,
)
def test_a_model_with_a_vision_tower_shards_its_text(release, name, layout):
    examples = make_examples(5)
    plain = load_release(release(name), attn_implementation="eager", experts_implementation="eager").train()
    for key, parameter in plain.named_parameters():
        parameter.requires_grad_("language_model" in key or "lm_head" in key)
    expected = reference_steps(plain, examples, len(examples))
    for flat, padded in on_ranks(2, one_step_each_way, release(name), layout, examples):
        assert_same_steps(flat, expected, 1e-4)
        assert_same_steps(padded, expected, 1e-4)


def one_step_each_way(folder, layout, examples):
    results = []
    for batch in (flatten(examples), collate(examples)):
        model = build_model(folder, torch.float32, whole=True)
        for parameter in tower_parameters(model):
            parameter.requires_grad_(False)
        model = parallelize(model, layout, checkpoint_name_or_path=folder)
        loss, count = causal_lm_loss(model, batch)
        dist.all_reduce(count)
        (loss / count * dist.get_world_size()).backward()
        dist.all_reduce(loss := loss.detach() / count)
        results.append([finish_step(model, loss, clip_grad_norm_)])
    return results


def refusals(folders):
    with pytest.raises(UsageError, match="does not divide the 3 heads of the model's linear attention"):
        load_model(folders["three_heads"], Layout(context=2))
    assert len(sharded_experts(load_model(folders["llama4"]))) == 2


def test_what_cannot_be_sharded_by_heads_is_refused(saved):
    folders = {"llama4": saved("llama4")}
    on_ranks(2, refusals, folders | {"three_heads": saved("qwen3_5", linear_num_key_heads=1, linear_num_value_heads=3)})


def narrow_step(folder):
    return our_steps(load_model(folder, dtype=torch.float32, compute_dtype=torch.bfloat16))[:1]


@pytest.mark.parametrize("name", ["bailing", slow("kimi_linear")])
def test_fp32_weights_in_a_recurrent_block_train_beside_narrow_ones(saved, name):
    if CONFIGS[name][0] not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    folder = saved(name, num_experts_per_tok=4)
    expected = reference_steps(load_plain(folder), EXAMPLES, ROWS_PER_STEP, steps=1)
    assert_same_steps(on_ranks(2, narrow_step, folder)[0], expected, 0.2)


def masks_of_a_padded_batch(folder):
    model, masks = load_model(folder, Layout(context=2), dtype=torch.float32), set()
    for layer in find_layers(model):
        layer.register_forward_pre_hook(
            lambda _, args, given: masks.add(type(given["attention_mask"])), with_kwargs=True
        )
    causal_lm_loss(model, padded_batch(7))
    return masks


def test_sinks_need_no_square_for_a_padded_batch_that_the_ranks_do_not_divide(saved):
    assert on_ranks(2, masks_of_a_padded_batch, saved("gpt_oss")) == [{PackedMask}] * 2
