import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from harness.sharding import shard_by_options
from peft import LoraConfig, PeftModel
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from moe_parallel import Layout, causal_lm_loss, clip_grad_norm_, load_model, prepare_peft, shard_moe
from moe_parallel.cli import args
from moe_parallel.data.batching.loader import collate
from moe_parallel.distributed.shards import local
from moe_parallel.loading import load_pretrained
from moe_parallel.lora.formats import load_adapter
from moe_parallel.options.run import Options
from moe_parallel.pretrained.adapter import open_adapter
from tests.lora.stock import ATTENTION, in_stock_layout, stock_config, stock_model
from tests.marks import slow
from tests.own_loop import stock_steps
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain, mean_loss, reference_steps, whole
from tests.steps import EXAMPLES, ROWS_PER_STEP, our_steps, route_to_the_first_experts
from tests.tiny_models import FAMILIES

CPU = torch.device("cpu")
SCOPES, RANKS = ("attn-only", "mlp-only", "all"), (1, 6, 16)
LAYOUTS = [(1, 1, 1), (2, 2, 1), (2, 1, 1), (3, 3, 1), (4, 4, 1), (4, 2, 1), (4, 2, 2)]  # ranks, expert, replicate


def train_from_flags(jobs, degree, replicate, skewed):
    """The flags decide what is adapted. Stock PEFT's file gives the values, and must fit exactly."""
    results = []
    for folder, adapter, scope, rank in jobs:
        argv = f"--use_lora {scope} --lora_r {rank} --lora_alpha 5 --use_rslora {rank == 6} --expert_degree {degree} "
        argv += f"--replicate_degree {replicate} --load_model_dtype float32 --mixed_precision no"
        model = load_pretrained(shard_by_options(args.parse(Options, argv.split()), folder, CPU), open_adapter(adapter))
        if skewed:
            route_to_the_first_experts(model)
        results.append(in_stock_layout(our_steps(model)))
    return results


@pytest.fixture(scope="module")
def stock_run(saved, tmp_path_factory):
    """A case's job, and its steps under stock PEFT, which all layouts share."""

    @functools.cache
    def stock_run(family, scope, rank, skewed):
        config = stock_config(load_plain(saved(family)), scope, r=rank, lora_alpha=5, use_rslora=rank == 6)
        stock = stock_model(saved(family), config)
        stock.save_pretrained(adapter := str(tmp_path_factory.mktemp("adapter")))
        if skewed:
            route_to_the_first_experts(stock)
        return (saved(family), adapter, scope, rank), reference_steps(stock, EXAMPLES, ROWS_PER_STEP)

    return stock_run


def check(stock_run, cases, layout, skewed=False):
    jobs, expected = zip(*(stock_run(*case, skewed) for case in cases), strict=True)
    for results in on_ranks(layout[0], train_from_flags, jobs, *layout[1:], skewed):
        for actual, steps in zip(results, expected, strict=True):
            assert_same_steps(actual, steps)


@pytest.mark.parametrize(
    "number",
    [pytest.param(n, marks=[pytest.mark.slow] * (n in (2, 3, 4, 5, 6))) for n in range(len(LAYOUTS))],
    ids=[str(layout) for layout in LAYOUTS],
)
def test_adapter_gradients_match_stock_peft(stock_run, number):
    cases = [(f, SCOPES[(number + n) % 3], RANKS[(number // 3 + n) % 3]) for n, f in enumerate(FAMILIES)]
    check(stock_run, cases, LAYOUTS[number])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(1, 1, 1), (2, 2, 1), (3, 3, 1), (4, 2, 1)], ids=str)
def test_every_family_scope_and_rank_matches_stock_peft(stock_run, layout):
    check(stock_run, itertools.product(FAMILIES, SCOPES, RANKS), layout)


@pytest.mark.parametrize("layout", [(2, 2, 1), slow((4, 2, 1))], ids=str)
def test_a_rank_may_receive_no_token(stock_run, layout):
    # Under mlp-only, nothing before the first layer's experts needs a gradient.
    check(stock_run, [("mixtral", "mlp-only", 6), ("qwen3", "all", 1)], layout, skewed=True)


def own_loop(folder, config, adapter, order):
    with torch.device("meta" if "meta" in order else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model = model if "meta" in order else load_plain(folder)
    torch.manual_seed(7 + dist.get_rank())
    if "before" in order:
        model = prepare_peft(model, config, gradient_checkpointing=True)
    mesh = shard_moe(model, checkpoint_name_or_path=folder, ep_size=2)
    if "after" in order:
        model = prepare_peft(model, config, gradient_checkpointing=True)
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    assert isinstance(model, PeftModel)
    start = trained_tensors(model)
    load_adapter(model, open_adapter(adapter), CPU)
    return start, in_stock_layout(stock_steps(model.train())), model.get_nb_trainable_parameters()


def trained_tensors(model):
    return {name: whole(parameter).clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


def start_of(folder, config, seed):
    torch.manual_seed(seed)
    return trained_tensors(load_model(folder, dtype=torch.float32, peft_config=config))


@pytest.mark.parametrize("order", ["before", slow("after"), slow("before, on meta"), "after, on meta"])
def test_prepare_peft_in_the_users_own_loop(saved, tmp_path, order):
    # all-linear also adapts Qwen's routers and the shared expert's gate.
    folder = saved("qwen2")
    config = LoraConfig(r=3, target_modules="all-linear", modules_to_save=["lm_head", "input_layernorm"])
    stock = stock_model(folder, copy.deepcopy(config))
    stock.save_pretrained(tmp_path)
    expected = reference_steps(stock, EXAMPLES, ROWS_PER_STEP)
    [start] = on_ranks(1, start_of, folder, config, 7)
    for own_start, actual, counts in on_ranks(4, own_loop, folder, config, str(tmp_path), order):
        assert_same_steps(actual, expected)
        assert counts == stock.get_nb_trainable_parameters()
        torch.testing.assert_close(own_start, start, rtol=0, atol=0)


def test_the_start_is_pefts_and_differs_between_experts_and_seeds(saved):
    config = LoraConfig(r=16, target_modules=["experts", "q_proj"])
    [first], [second] = (on_ranks(1, start_of, saved("granite"), config, seed) for seed in (0, 1))
    for name, tensor in first.items():
        if "lora_B" in name:
            assert not tensor.any()
        else:
            assert float(tensor.abs().max()) == pytest.approx(tensor.shape[-1] ** -0.5, rel=0.05)
            assert not torch.equal(tensor, second[name])
            assert not torch.equal(tensor[0], tensor[-1])


def reference_pass_then_train(folder, adapter):
    model = load_model(folder, Layout(expert=2), dtype=torch.float32, adapter_name_or_path=adapter)

    def reference_loss():
        with torch.no_grad(), model.disable_adapter():
            loss, count = causal_lm_loss(model, collate(EXAMPLES[:4]))
        return float(loss / count)

    before, steps = reference_loss(), our_steps(model)
    return [before, reference_loss()], in_stock_layout(steps)


def test_disable_adapter_gives_the_base_model_and_leaves_every_layer_training(saved, tmp_path):
    config = stock_config(load_plain(saved("mixtral")), "all", modules_to_save=["lm_head"])
    (stock := stock_model(saved("mixtral"), config)).save_pretrained(tmp_path)
    losses, steps = on_ranks(4, reference_pass_then_train, saved("mixtral"), tmp_path)[0]
    assert losses == pytest.approx([mean_loss(load_plain(saved("mixtral")), EXAMPLES[:4]).item()] * 2, rel=1e-5)
    assert_same_steps(steps, reference_steps(stock, EXAMPLES, ROWS_PER_STEP))


def step_with_dropout(folder, mode, targets):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=targets, lora_dropout=0.5, init_lora_weights=False)
    model = load_model(folder, dtype=torch.float32, peft_config=config, activation_checkpointing=mode)
    with torch.no_grad():
        losses = [float(causal_lm_loss(model.eval(), collate(EXAMPLES[:4]))[0]) for _ in range(2)]
    loss, _ = causal_lm_loss(model.train(), collate(EXAMPLES[:4]))
    assert losses[0] == losses[1] != pytest.approx(float(loss.detach()))
    loss.backward()
    return [finish_step(model, loss, clip_grad_norm_)]


@pytest.mark.parametrize("targets", [slow(["experts"]), slow(["q_proj"]), "all-linear"], ids=str)
def test_dropout_acts_in_training_alone_and_repeats_in_a_recompute(saved, targets):
    none, *others = (
        on_ranks(2, step_with_dropout, saved("qwen2"), m, targets)[0] for m in ("none", "selective", "full")
    )
    for steps in others:
        assert_same_steps(steps, none)


def step_over_a_16_bit_base(folder, adapter, config, dtype, own):
    if own:
        mesh = shard_moe(model := load_plain(folder, dtype=dtype))
        model = prepare_peft(model, config, bf16=True, autocast_adapter_dtype=own == "fp32")
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
        load_adapter(model, open_adapter(adapter), CPU)
    else:
        model = load_model(folder, Layout(expert=2), dtype=dtype, compute_dtype=dtype, adapter_name_or_path=adapter)
    loss, count = causal_lm_loss(model, collate(EXAMPLES[:4]))
    (loss / count).backward()
    kinds = {(local(p).dtype, p.requires_grad, p.grad is not None) for p in model.parameters()}
    assert kinds == {(dtype, False, False), (dtype if own == "same" else torch.float32, True, True)}
    return in_stock_layout([finish_step(model, loss / count, clip_grad_norm_)])


@pytest.mark.parametrize(
    ("dtype", "own", "ranks"),
    [(torch.bfloat16, None, 4), (torch.float16, None, 2), (torch.bfloat16, "fp32", 2), (torch.bfloat16, "same", 2)],
)
def test_adapters_over_a_16_bit_base(saved, tmp_path, dtype, own, ranks):
    folder = saved("granite", num_experts_per_tok=8)
    config = LoraConfig(r=4, target_modules=ATTENTION, target_parameters=["gate_up_proj", "down_proj"])
    (stock := stock_model(folder, copy.deepcopy(config))).save_pretrained(tmp_path)
    actual = on_ranks(ranks, step_over_a_16_bit_base, folder, str(tmp_path), config, dtype, own)[0]
    assert_same_steps(actual, reference_steps(stock, EXAMPLES[:4], 4), tolerance=0.06)
