"""Sparse, compressed and biased attention gives the gradients of examples run one by one, however they are batched."""

import pytest
import torch
from peft import LoraConfig
from transformers import CONFIG_MAPPING

from moe_parallel import Layout, UsageError, causal_lm_loss, load_model
from moe_parallel.data.batching.loader import flatten
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.packing.sharing import why_not_shared
from moe_parallel.models.shrink import FEW_HEADS_AND_EXPERTS
from moe_parallel.models.sparse.sizes import find_selectors
from tests import tiny_models
from tests.forests import check_forests
from tests.marks import slow
from tests.parallel.layouts import SEQUENCE, check, table_id, train_in_small_blocks
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain, make_examples, whole

pytestmark = pytest.mark.skipif(
    "qwen4_moe_text" not in CONFIG_MAPPING, reason="this release of transformers has other indexers"
)
SPARSE = "glm5 hy4 deepseek4 qwen4 minimax3 kolibri"
OTHERS = "inkling beam zaya jamba minimax"


def each(names, suffix):
    return " ".join(name + suffix for name in names.split())


@pytest.mark.parametrize(
    ("ranks", "layout", "names", "options"),
    [
        (2, Layout(context=2), "glm5 deepseek4+ qwen4", {}),
        slow(1, Layout(), f"{SPARSE} inkling", {}),
        slow(2, Layout(), each(SPARSE, "*"), {"activation_checkpointing": "full"}),
        slow(2, Layout(context=2), f"{SPARSE} {OTHERS}", {"activation_checkpointing": "none"}),
        slow(2, Layout(context=2), each(f"{SPARSE} {OTHERS}", "*"), {}),
        slow(4, Layout(expert=2, context=4), "glm5+ deepseek4 qwen4+ minimax3", {"activation_checkpointing": "full"}),
        slow(2, Layout(tensor=2, **SEQUENCE), f"{SPARSE} inkling beam zaya", {}),
        slow(4, Layout(tensor=2, context=2, **SEQUENCE), f"{SPARSE} {OTHERS}", {}),
        (2, Layout(context=2), "inkling2", {}),
        slow(2, Layout(tensor=2, **SEQUENCE), "inkling2 inkling2*", {}),
    ],
    ids=table_id,
)
def test_every_axis_matches_one_process(case, ranks, layout, names, options):
    # The second step magnifies the first one's rounding, in Inkling 2 from 1e-6 to 4e-5, also on one rank.
    later = 1e-4 if "inkling2" in names else None
    check(
        [case(name) for name in names.split()], ranks, layout, train_in_small_blocks, later_tolerance=later, **options
    )


@pytest.mark.parametrize(
    ("ranks", "layout", "names"),
    [
        (1, Layout(), "glm5 deepseek4 minimax3 kolibri"),
        slow(1, Layout(), "hy4 qwen4 inkling inkling2"),
        slow(2, Layout(context=2), f"{SPARSE} {OTHERS} inkling2"),
    ],
    ids=table_id,
)
def test_a_random_forest_has_the_gradients_of_its_examples(saved, ranks, layout, names):
    check_forests(saved, names, ranks, layout)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "names"), [(Layout(), "deepseek4"), slow(Layout(context=2), SPARSE)], ids=table_id)
def test_a_forest_in_fp32_on_cuda(saved, layout, names):
    check_forests(saved, names, layout.context, layout, on_gpus, experts_backend="grouped_mm")


def test_examples_that_lose_no_key_match_too(case):
    check([case("glm5", index_topk=64), case("deepseek4", index_topk=64)], 1, Layout(), train_in_small_blocks)


def generated_and_padded(folder, ids, mask):
    model = load_model(folder, dtype=torch.float32)
    causal_lm_loss(model, flatten(make_examples(3)))[0].backward()
    indexers = [module for module in find_selectors(model) if "Indexer" in type(module).__name__]
    assert all(parameter.grad is None for indexer in indexers for parameter in indexer.parameters())
    logits = model.train()(input_ids=ids, attention_mask=mask).logits.detach()
    return model.eval().generate(ids[:1], max_new_tokens=4, do_sample=False), logits


@pytest.mark.parametrize("name", ["minimax3", slow("glm5"), slow("deepseek4"), slow("inkling2")])
@pytest.mark.parametrize("padding", [slice(0, 3), slice(4, 6)], ids=["left", "gap"])
def test_generation_and_padded_batches_after_a_packed_step_are_those_of_transformers(saved, name, padding):
    ids = torch.randint(2, tiny_models.VOCAB, (2, 14), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, padding] = 0
    [(generated, logits)], plain = on_ranks(1, generated_and_padded, saved(name), ids, mask), load_plain(saved(name))
    assert torch.equal(generated, plain.eval().generate(ids[:1], max_new_tokens=4, do_sample=False))
    if padding.start:
        expected = plain(input_ids=ids, attention_mask=mask, use_cache=False).logits[1, 6:]
    else:
        expected = plain(input_ids=ids[1:, 3:], use_cache=False).logits[0, 3:]
    torch.testing.assert_close(logits[1, 6:], expected, rtol=1e-4, atol=1e-4)


def gradients_with_dropout(folder, mode):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.3)
    model = load_model(folder, dtype=torch.float32, peft_config=config, activation_checkpointing=mode)
    causal_lm_loss(model, flatten(make_examples(3)))[0].backward()
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def test_a_recompute_that_skips_the_indexer_has_the_dropout_of_its_forward(saved):
    found = (on_ranks(1, gradients_with_dropout, saved("glm5"), mode) for mode in ("none", "selective"))
    torch.testing.assert_close(*found)


def refuses_a_gap(folder):
    model, mask = load_model(folder, Layout(context=2)).train(), torch.tensor([[1, 1, 0, 1, 1, 1]])
    with pytest.raises(UsageError, match="attention_mask with no gaps"):
        model(input_ids=mask + 2, attention_mask=mask)


def test_context_parallelism_refuses_a_mask_with_a_gap(saved):
    on_ranks(2, refuses_a_gap, saved("glm5"))


def test_the_packing_check_needs_an_indexer_that_drops_keys(monkeypatch):
    assert why_not_shared(tiny_models.build("indexed", index_topk=2048)) is None
    monkeypatch.setitem(FEW_HEADS_AND_EXPERTS, "^index_topk$", 64)
    assert "its indexer drops no key" in packing_unsupported_reason(tiny_models.build("indexed", index_topk=2048))
