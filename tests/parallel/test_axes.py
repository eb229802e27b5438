"""Width, tensor, sequence, loss and context parallelism give the loss, norm and gradients of one process."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard

from moe_parallel import (
    Layout,
    UsageError,
    _compat,
    causal_lm_loss,
    clip_grad_norm_,
    load_checkpoint,
    load_model,
    prepare_peft,
    save_checkpoint,
    shard_moe,
)
from moe_parallel.data.batching.loader import collate
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.lora.formats import load_adapter
from moe_parallel.models.layers import find_layers
from moe_parallel.planner import memory
from moe_parallel.pretrained.adapter import open_adapter
from tests.lora.stock import in_stock_layout, stock_model
from tests.own_loop import stock_steps
from tests.parallel.layouts import LOSS, SEQUENCE, WIDTH, check, padded_batch, table_id, train_jobs
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain, reference_steps
from tests.steps import EXAMPLES, ROWS_PER_STEP

# Ranks, layout, and the models that it trains. A plus is LoRA, and a star pads the rows and does not pack them.
TABLE = [
    (2, Layout(expert=2, **WIDTH), "mixtral qwen2+ gpt_oss"),
    (2, Layout(expert=2, tensor=2), "qwen2 qwen3+"),
    (2, Layout(tensor=2, **SEQUENCE, **LOSS), "granite dense+* capped"),
    (2, Layout(context=2), "qwen3* dense+ gpt_oss"),
    (4, Layout(expert=2, tensor=2, context=2, **LOSS), "mixtral+ qwen3"),
    (4, Layout(expert=2, context=4, **WIDTH), "granite"),
]
SLOW_TABLE = [
    (4, Layout(expert=2, tensor=2, **WIDTH, **SEQUENCE), "qwen2 granite+"),
    (4, Layout(tensor=4, **SEQUENCE), "qwen3+ dense"),
    (2, Layout(expert=1, tensor=2, **LOSS), "deepseek granite+ dense"),
    (2, Layout(tensor=2, **SEQUENCE), "deepseek gpt_oss+ hybrid qwen2*"),
    (4, Layout(expert=2, **WIDTH), "granite qwen3+ gpt_oss+"),
    (4, Layout(expert=4, tensor=2), "qwen2+ qwen3 granite*"),
    (4, Layout(tensor=2, **LOSS), "dense dense+ capped+"),
    (4, Layout(context=2), "dense deepseek mixtral+*"),
    (4, Layout(expert=2, replicate=2, tensor=2, **SEQUENCE, **LOSS), "granite+ qwen2"),
    (4, Layout(tensor=2, context=2, **SEQUENCE), "dense qwen2+ capped"),
    (8, Layout(expert=4, tensor=2, context=2, **SEQUENCE, **LOSS), "granite qwen2+"),
    (8, Layout(expert=2, replicate=2, tensor=2, **WIDTH, **LOSS), "qwen3 mixtral+"),
    (8, Layout(tensor=4, **LOSS), "dense+ dense"),
]


@pytest.mark.parametrize(
    ("ranks", "layout", "names"),
    [*TABLE, *(pytest.param(*row, marks=pytest.mark.slow) for row in SLOW_TABLE)],
    ids=table_id,
)
def test_every_axis_matches_one_process(case, ranks, layout, names):
    check(map(case, names.split()), ranks, layout)


def test_each_of_four_heads_may_share_one_key_and_value(case):
    cases = [
        case("qwen2", num_key_value_heads=1),
        case("dense+", num_key_value_heads=1, attention_bias=True, mlp_bias=True),
    ]
    check(cases, 2, Layout(tensor=2))


def called_directly(folder, layout):
    model = load_model(folder, layout, dtype=torch.float32)
    results = []
    for length in (1, 7, 8):
        output = model(**padded_batch(length), output_router_logits=True, output_hidden_states=True)
        results.append([output.logits, output.aux_loss, *output.hidden_states, *output.router_logits])
    output.loss.backward()
    steps = [finish_step(model, output.loss, clip_grad_norm_)]
    counts = [int(causal_lm_loss(model, padded_batch(length))[1]) for length in (1, 2, 7)]
    return [[tensor.detach() for tensor in result] for result in results], steps, counts


def test_a_direct_call_returns_whole_rows_of_any_length(saved):
    plain = load_plain(saved("mixtral"))
    outputs = [plain(**padded_batch(n), output_router_logits=True, output_hidden_states=True) for n in (1, 7, 8)]
    expected = [[out.logits, out.aux_loss, *out.hidden_states, *out.router_logits] for out in outputs]
    outputs[-1].loss.backward()
    steps = [finish_step(plain, outputs[-1].loss, torch.nn.utils.clip_grad_norm_)]
    ranks = on_ranks(4, called_directly, saved("mixtral"), Layout(tensor=2, context=2, **SEQUENCE, **LOSS))
    for actual, our_step, _ in ranks:
        torch.testing.assert_close(actual, expected)
        assert_same_steps(our_step, steps)
    assert [sum(counts) for counts in zip(*(rank[2] for rank in ranks), strict=True)] == [0, 2, 9]


def own_loop_by_width(folder, adapter, same_batch):
    model = load_plain(folder)
    mesh = shard_moe(model, ep_size=2, parallize_tensor=True)
    model = prepare_peft(model, open_adapter(adapter).config) if adapter else model
    if adapter:
        load_adapter(model, open_adapter(adapter), torch.device("cpu"))
    for module in (*find_layers(model), model):
        fully_shard(module, mesh=mesh)
    if not same_batch:
        return in_stock_layout(stock_steps(model))
    loss, count = causal_lm_loss(model, collate(EXAMPLES[:ROWS_PER_STEP]))
    (loss / count).backward()
    return in_stock_layout([finish_step(model, loss / count, torch.nn.utils.clip_grad_norm_)])


@pytest.mark.parametrize(("name", "ranks", "same_batch"), [("mixtral+", 4, False), ("qwen2", 2, True)])
def test_shard_moe_splits_by_width_under_stock_clipping(case, name, ranks, same_batch):
    (folder, adapter, _), expected = case(name)
    for actual in on_ranks(ranks, own_loop_by_width, folder, adapter, same_batch):
        assert_same_steps(actual, expected[: len(actual)])


def refusals(folders):
    for name, layout, options, message in [
        ("unpackable", Layout(context=2), {}, "in its sparse attention, so its sequences cannot be sharded"),
        ("mixtral", Layout(context=2), {"attn_implementation": "flex_attention"}, "Use attn_implementation='sdpa'"),
        ("mixtral", Layout(tensor=2, context=2), {}, "times the tensor degree 2 does not divide the 2 ranks"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_model(folders[name], layout, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_model(folders["hybrid"], Layout(tensor=2, **SEQUENCE))
    assert dist.get_rank() or any("no usable split of model.layers.*.conv" in str(w.message) for w in caught)


def test_what_an_axis_cannot_split_is_refused_or_named(saved):
    on_ranks(2, refusals, {name: saved(name) for name in ("hybrid", "mixtral", "unpackable")})


def draws_after_a_resume(folder, path):
    torch.manual_seed(dist.get_rank())
    for layout in (Layout(tensor=2), Layout()):
        save_checkpoint(load_model(folder, Layout() if layout.tensor > 1 else Layout(tensor=2)), path)
        load_checkpoint(load_model(folder, layout), path)
        assert len(set(gather_objects(float(torch.rand(()))))) == 2 // layout.tensor


def test_a_resume_gives_a_tensor_group_one_seed_and_other_ranks_their_own(saved, tmp_path):
    on_ranks(2, draws_after_a_resume, saved("mixtral"), tmp_path / "checkpoint")


def unequal_chunks(jobs, layout):
    mock.patch.object(_compat, "FSDP_TAKES_A_MESH_PER_PARAMETER", False).start()
    mock.patch.object(memory, "CPU_LOGITS", 300).start()
    return train_jobs(jobs, layout)


@pytest.mark.slow
def test_a_head_whose_replicas_stay_whole_is_reduced_once_for_all_chunks(saved, tmp_path):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    (stock := stock_model(saved("dense"), config)).save_pretrained(tmp_path)
    job = saved("dense"), tmp_path, True
    check([(job, reference_steps(stock, EXAMPLES, ROWS_PER_STEP))], 4, Layout(tensor=2, **LOSS), unequal_chunks)
