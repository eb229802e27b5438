"""A packed sequence gives the loss and gradients of its examples run one by one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe_parallel import UsageError, causal_lm_loss
from moe_parallel.data.examples import Example
from moe_parallel.data.loader import collate, flatten
from moe_parallel.models import attention, varlen
from moe_parallel.models.build import truncate
from tests import tiny_models
from tests.marks import slow
from tests.ranks import on_gpus
from tests.reference import assert_same_steps, finish_step, make_examples, reference_steps

EXAMPLES = make_examples(7)
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
CASES = [
    *((name, {}) for name in (*tiny_models.FAMILIES, "deepseek", "gpt_oss")),
    ("mixtral", {"sliding_window": 3}),
    ("qwen2", SLIDING),  # which tells only the mask of its window
    ("gpt_oss", {"sliding_window": 5}),
    ("capped", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    ("llama4", {"attention_chunk_size": 4, "attn_temperature_tuning": False}),
]


def build(name, **settings):
    return tiny_models.build(name, experts_implementation="eager", **settings)


def packed_step(model, batch):
    loss, count = causal_lm_loss(model, batch)
    (loss / count).backward()
    return [finish_step(model, loss / count, torch.nn.utils.clip_grad_norm_)]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_a_packed_row_is_its_examples_one_by_one(name, settings, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 5)
    expected = reference_steps(build(name, **settings), EXAMPLES, len(EXAMPLES))
    assert_same_steps(packed_step(model := build(name, **settings), flatten(EXAMPLES)), expected)

    # Afterwards the model takes a padded batch as before.
    batch, plain = {name: tensor.flip(1) for name, tensor in collate(EXAMPLES).items()}, build(name, **settings)
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(**batch).logits, plain(**batch).logits)


def test_a_users_own_packed_batch_may_have_several_rows_padding_and_unmasked_first_labels():
    rows = [flatten(EXAMPLES[:3]), flatten(EXAMPLES[3:])]
    rows[0]["labels"][0, len(EXAMPLES[0])] = 7
    width = max(row["labels"].shape[1] for row in rows)
    batch = {
        name: torch.cat([F.pad(r[name], (0, width - r[name].shape[1]), value=-100 * (name == "labels")) for r in rows])
        for name in rows[0]
    }
    assert_same_steps(packed_step(build("mixtral"), batch), reference_steps(build("mixtral"), EXAMPLES, 7))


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


@pytest.mark.parametrize(("name", "reason"), [("llama4", "scales attention"), ("hybrid", "layers of type")])
def test_a_model_that_would_mix_the_examples_is_refused(name, reason):
    with pytest.raises(UsageError, match=reason):
        causal_lm_loss(build(name), flatten(EXAMPLES))


def test_flash_attention_is_told_the_edges(monkeypatch):
    monkeypatch.setattr(attention, "attention_of", lambda model: "flash_attention_2")
    starts = torch.tensor([[True, False, True, False, False]])
    with attention.packed_attention(build("mixtral"), starts, torch.device("cpu")) as inputs:
        assert inputs["attention_mask"] is None
        assert (inputs["cu_seq_lens_k"].tolist(), inputs["max_length_q"]) == ([0, 2, 5], 3)


def test_the_gpu_kernel_is_called_as_torch_defines_it():
    """On the meta device, where torch checks the arguments and computes nothing."""
    query, key, value = (torch.empty(9, *shape, device="meta") for shape in [(4, 12), (2, 12), (2, 6)])
    edges = torch.empty(3, dtype=torch.int32, device="meta")
    assert varlen.attend(query, key, value, edges, 5, 3, None).shape == (9, 4, 6)


def packed_steps_on_cuda(dtype):
    return [packed_step(build(name, **settings).to("cuda", dtype), flatten(EXAMPLES)) for name, settings in CASES]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [slow(torch.float32, 1e-4), (torch.float16, 5e-2)], ids=str)
def test_a_packed_row_on_cuda(dtype, tolerance):
    for (name, settings), actual in zip(CASES, on_gpus(1, packed_steps_on_cuda, dtype)[0], strict=True):
        assert_same_steps(actual, reference_steps(build(name, **settings), EXAMPLES, len(EXAMPLES)), tolerance)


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
    if attention.packing_unsupported_reason(empty) or empty.num_parameters() > 3e7:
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
        with attention.packed_attention(model, attention.example_starts(batch), torch.device("cpu")) as inputs:
            logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False, **inputs).logits
        assert (logits - alone).norm() < 1e-4 * alone.norm(), family
        checked += 1
    assert checked > 50
