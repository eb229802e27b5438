"""A packed sequence gives the loss and gradients of its examples run one by one."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening, DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe_parallel import MoeParallelWarning, UsageError, _compat, causal_lm_loss
from moe_parallel.data.batching.loader import collate, flatten
from moe_parallel.data.examples import Example
from moe_parallel.models.build import truncate
from moe_parallel.models.packed_batch import PackedBatch
from moe_parallel.models.packing import apply as packing
from moe_parallel.models.packing import probe
from moe_parallel.models.recurrent import scan
from tests import tiny_models
from tests.marks import slow
from tests.models.plain_attention import use_small_blocks
from tests.ranks import on_gpus
from tests.reference import assert_same_steps, finish_step, load_plain, make_examples, reference_steps

EXAMPLES = make_examples(7)
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
EAGER = {"attn_implementation": "eager"}
CASES = [
    *((name, {}) for name in (*tiny_models.FAMILIES, "deepseek", "gpt_oss")),
    ("mixtral", {"sliding_window": 3}),
    ("qwen2", SLIDING),  # which tells only the mask of its window
    ("gpt_oss", {"sliding_window": 5}),
    ("capped", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    *((name, {}) for name in ("llama4", "mimo", "gemma4", *tiny_models.HYBRIDS)),
]


def build(name, **settings):
    return tiny_models.build(name, experts_implementation="eager", **settings)


def packed_step(model, batch):
    loss, count = causal_lm_loss(model, batch)
    (loss / count).backward()
    return [finish_step(model, loss / count, torch.nn.utils.clip_grad_norm_)]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_a_packed_row_is_its_examples_one_by_one(name, settings):
    expected = reference_steps(build(name, **settings | EAGER), EXAMPLES, len(EXAMPLES))
    with use_small_blocks():
        assert_same_steps(packed_step(model := build(name, **settings), flatten(EXAMPLES)), expected)

    # Afterwards the model takes a padded batch as before.
    batch, plain = {name: tensor.flip(1) for name, tensor in collate(EXAMPLES).items()}, build(name, **settings)
    plain.load_state_dict(model.state_dict())
    is_real = batch["attention_mask"].bool()
    torch.testing.assert_close(model(**batch).logits[is_real], plain(**batch).logits[is_real])
    last = {"input_ids": batch["input_ids"][:1, -3:].repeat(1, 4), "logits_to_keep": 5}
    torch.testing.assert_close(model(**last).logits, plain(**last).logits)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5", "minimax", "llama4"])
def test_a_users_own_packed_batch_may_have_several_rows_padding_and_unmasked_first_labels(family):
    rows = [flatten(EXAMPLES[:3]), flatten(EXAMPLES[3:])]
    rows[0]["labels"][0, len(EXAMPLES[0])] = 7
    width = max(row["labels"].shape[1] for row in rows)
    batch = {
        name: torch.cat([F.pad(r[name], (0, width - r[name].shape[1]), value=-100 * (name == "labels")) for r in rows])
        for name in rows[0]
    }
    assert_same_steps(packed_step(build(family), batch), reference_steps(build(family), EXAMPLES, 7))


class Largest(TorchDispatchMode):
    largest = total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.largest, self.total = max([self.largest, *sizes]), self.total + sum(sizes)
        return result


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 16}, {"attn_implementation": "eager"}])
def test_a_packed_rows_tensors_grow_linearly(settings):
    model, seen = build("mixtral", **settings), []
    for count in (16, 64):
        with Largest() as mode:
            causal_lm_loss(model, flatten([Example(np.arange(64), np.arange(64))] * count))[0].backward()
        seen.append(mode)
    assert seen[1].largest <= 4.1 * seen[0].largest
    assert seen[1].total <= 4.1 * seen[0].total


@pytest.mark.parametrize("name", ["gpt_oss", "capped", "llama4", "qwen3_5", "nemotron", "kimi_linear"])
def test_what_one_long_example_keeps_grows_linearly(name):
    model, kept = build(name, **EAGER if name == "capped" else {}), []
    for length in (64, 256):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            causal_lm_loss(model, flatten([Example(np.arange(length), np.arange(length))]))
        kept.append(None)
    short, long = kept[: kept.index(None)], kept[kept.index(None) + 1 : -1]
    assert sum(long) <= 4 * sum(short)


@pytest.mark.parametrize("rule", scan.CHUNK_SIZES)
def test_the_work_of_a_scan_and_its_backward_grows_linearly(rule):
    totals = []
    for length in (512, 2048):
        shapes = [(1, 4), (1, 4), (2, 4), (2, 4) if rule == "kda" else (2,), (2,)]
        inputs = [torch.rand(length, *shape, requires_grad=True) for shape in shapes]
        with Largest() as mode:
            scan.scan(rule, (0, length), *inputs[:3], -inputs[3], inputs[4]).sum().backward()
        totals.append(mode.total)
    assert totals[1] <= 4.1 * totals[0]


def test_a_batch_that_is_padded_on_the_right_needs_no_eager_attention_either():
    model, batch = build("gpt_oss", sliding_window=5), collate(EXAMPLES)
    packing.apply_linear_memory_kernels(model, torch.device("cpu"), torch.float32)
    with mock.patch.object(sys.modules[type(model).__module__], "eager_attention_forward", None):
        (loss := model(**batch).loss).backward()
    expected = reference_steps(build("gpt_oss", sliding_window=5), EXAMPLES, len(EXAMPLES))
    assert_same_steps([finish_step(model, loss, torch.nn.utils.clip_grad_norm_)], expected)
    assert model(**batch, output_attentions=True).attentions[0].shape[2:] == batch["labels"].shape[1:] * 2


def test_an_eager_attention_that_does_more_than_our_kernels_keeps_running(monkeypatch):
    source = sys.modules[type(build("gpt_oss")).__module__]
    own = source.eager_attention_forward
    monkeypatch.setattr(
        source, "eager_attention_forward", lambda m, q, *rest, **options: own(m, q.tanh(), *rest, **options)
    )
    expected = reference_steps(build("gpt_oss"), EXAMPLES, len(EXAMPLES))
    assert_same_steps(packed_step(model := build("gpt_oss"), flatten(EXAMPLES)), expected)
    assert not packing.replaces_eager(model)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5"])
def test_a_model_that_mixes_its_tokens_in_a_way_that_we_do_not_know_is_refused(name, monkeypatch):
    block = type(build(name).model.layers[0].mlp)
    own = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: own(self, x + 0.01 * F.pad(x, (0, 0, 1, -1))))
    with pytest.raises(UsageError, match="lets one packed example change the next"):
        causal_lm_loss(build(name), flatten(EXAMPLES))


def test_a_hybrid_is_refused_if_the_check_cannot_be_made():
    with mock.patch.object(probe, "shrunk", side_effect=ValueError("odd sizes")):
        assert "odd sizes" in packing.packing_unsupported_reason(build("qwen3_5"))


def test_the_check_does_not_go_by_the_precision_of_matmuls():
    torch.set_float32_matmul_precision("medium")
    try:
        assert packing.packing_unsupported_reason(build("qwen3_5")) is None
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", ["qwen3_5", "jamba", "gpt_oss", "mixtral"])
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_a_direct_call_keeps_apart_the_examples_of_transformers_collator(name, told_by):
    model, rows = build(name), [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in EXAMPLES]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    packing.apply_linear_memory_kernels(model, torch.device("cpu"), torch.float32)
    inputs = {key: batch[key] for key in ("input_ids", "labels", "position_ids", told_by)}
    (loss := model(**inputs).loss).backward()
    expected = reference_steps(build(name), EXAMPLES, len(EXAMPLES))
    assert_same_steps([finish_step(model, loss, torch.nn.utils.clip_grad_norm_)], expected)
    with pytest.raises(UsageError, match="takes no cache"):
        causal_lm_loss(model, inputs | {"past_key_values": DynamicCache(config=model.config)})


def test_positions_that_only_skip_forward_are_no_packed_batch():
    model, inputs = (
        build("mixtral"),
        {"input_ids": torch.tensor([[3, 4, 5, 6]]), "position_ids": torch.tensor([[0, 1, 7, 8]])},
    )
    expected = model(**inputs).logits
    packing.apply_linear_memory_kernels(model, torch.device("cpu"), torch.float32)
    torch.testing.assert_close(model(**inputs).logits, expected)


def test_a_direct_call_refuses_a_packed_batch_that_the_model_would_mix():
    packing.apply_linear_memory_kernels(model := build("unpackable"), torch.device("cpu"), torch.float32)
    with pytest.raises(UsageError, match="would mix its examples"):
        model(torch.tensor([[3, 4, 5, 6]]), position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_a_switch_of_mode_leaves_the_recurrent_blocks_of_a_pretrained_model_on_our_kernels(saved):
    """transformers 5.27 applies the hub's kernels by default, and again in each call of `train` and `eval`."""
    model = load_plain(saved("qwen3_5"), use_kernels=None)
    model.model.norm.forward = users_own = mock.Mock(wraps=model.model.norm.forward)
    packing.apply_linear_memory_kernels(model, torch.device("cpu"), torch.float32)
    steps = packed_step(model.eval().train(), flatten(EXAMPLES))
    assert users_own.called
    assert_same_steps(steps, reference_steps(load_plain(saved("qwen3_5")), EXAMPLES, len(EXAMPLES)))


def test_a_hybrid_that_we_do_not_pack_refuses_a_collators_packing():
    packing.apply_linear_memory_kernels(model := build("qwen3_5"), torch.device("cpu"), torch.float32)
    has_indexer = mock.patch.object(packing, "_reason_in_its_structure", return_value="has an indexer")
    with has_indexer, pytest.raises(UsageError, match="has an indexer, which would mix its examples"):
        model(torch.ones(1, 4).long(), seq_idx=torch.tensor([[0, 0, 1, 1]], dtype=torch.int32), use_cache=False)


def test_a_hybrid_whose_layers_were_patched_is_refused():
    layer = (model := build("qwen3_5")).model.layers[0]
    with mock.patch.object(layer, "forward", layer.forward), pytest.raises(UsageError, match="has been replaced"):
        causal_lm_loss(model, flatten(EXAMPLES))


def test_a_direct_call_in_training_makes_no_cache_that_would_keep_it_off_our_kernels():
    model = build("qwen3_5", use_cache=True)
    packing.apply_linear_memory_kernels(model, torch.device("cpu"), torch.float32)
    with mock.patch.object(scan, "scan", wraps=scan.scan) as ours:
        model(**collate(EXAMPLES))
        assert ours.call_count == 2
        with pytest.warns(MoeParallelWarning, match="Pass use_cache=False"):
            model(**collate(EXAMPLES), use_cache=True)


def test_the_check_leaves_the_random_state_and_other_models_of_the_family_alone():
    model, other, batch = build("nemotron"), build("nemotron"), collate(EXAMPLES)
    before, state = other(**batch).logits, torch.get_rng_state()
    causal_lm_loss(model, flatten(EXAMPLES))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(other(**batch).logits, before)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron", "gpt_oss", "gemma4", "llama4"])
def test_a_model_generates_as_before(name):
    model, ids, settings = build(name).eval(), torch.arange(2, 9)[None], {"max_new_tokens": 4, "do_sample": False}
    expected = model.generate(ids, **settings)
    causal_lm_loss(model, flatten(EXAMPLES))
    assert torch.equal(model.generate(ids, **settings), expected)


def test_flash_attention_is_told_the_edges():
    model = build("mixtral")
    _compat.set_attention_implementation(model.config, "flash_attention_2")
    with packing.packed_attention(model, PackedBatch.of_lengths([2, 3]), torch.device("cpu")) as inputs:
        assert inputs["attention_mask"] is None
        assert (inputs["cu_seq_lens_k"].tolist(), inputs["max_length_q"]) == ([0, 2, 5], 3)


def on_cuda(name, settings):
    """With every expert chosen, rounding to 16 bits changes no choice."""
    names = dict.fromkeys(("qwen3_5", "qwen3_next", "kimi_linear"), "num_experts_per_tok") | {"gemma4": "top_k_experts"}
    return settings | ({names[name]: 4} if name in names else {})


def packed_steps_on_cuda(dtype):
    use_small_blocks()
    return [packed_step(build(name, **on_cuda(name, own)).to("cuda", dtype), flatten(EXAMPLES)) for name, own in CASES]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [slow(torch.float32, 3e-5), (torch.float16, 5e-2)], ids=str)
def test_a_packed_row_on_cuda(dtype, tolerance):
    for (name, settings), actual in zip(CASES, on_gpus(1, packed_steps_on_cuda, dtype)[0], strict=True):
        plain = build(name, **on_cuda(name, settings) | EAGER)
        assert_same_steps(actual, reference_steps(plain, EXAMPLES, len(EXAMPLES)), tolerance)


SMALL = {"vocab_size": tiny_models.VOCAB, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "kv_lora_rank": 8, "q_lora_rank": 8}
SMALL |= {"num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2}
SMALL |= {"n_group": 2, "topk_group": 1, "shared_expert_intermediate_size": 16, "ffn_hidden_size": 32}
SMALL |= {"expert_ffn_hidden_size": 16, "pad_token_id": 0, "initializer_range": 0.1}


def small_model(family):
    """None if the family cannot be shrunk in this way, or is no decoder."""
    config = AutoConfig.for_model(family)
    if config.get_text_config() is not config or getattr(config, "is_decoder", None) is False:
        return None
    sizes = {name: size for name, size in SMALL.items() if hasattr(config, name)}
    if hasattr(config, "qk_rope_head_dim"):
        sizes.pop("head_dim", None)
    truncate(config := AutoConfig.for_model(family, **sizes), 4)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    if packing.packing_unsupported_reason(empty) or empty.num_parameters() > 3e7:
        return None
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.slow
@torch.no_grad()
def test_every_family_that_is_allowed_to_pack_keeps_its_examples_apart():
    batch, checked = flatten(EXAMPLES), 0
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = small_model(family)
            alone = torch.cat([model(torch.tensor(e.input_ids)[None], use_cache=False).logits for e in EXAMPLES], 1)
        except Exception:
            continue
        with packing.packed_attention(model, PackedBatch.of_labelled(batch), torch.device("cpu")) as inputs:
            logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False, **inputs).logits
        assert (logits - alone).norm() < 1e-4 * alone.norm(), family
        checked += 1
    assert checked > 50
