"""`shard_moe` with nothing but stock torch around it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from examples import own_loop
from moe_parallel import UsageError, causal_lm_loss, clip_grad_norm_, get_moe_kwargs, shard_moe
from moe_parallel.data.batching.loader import collate
from moe_parallel.errors import MoeParallelWarning
from tests import tiny_models
from tests.marks import slow
from tests.own_loop import stock_steps
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain, mean_loss, reference_steps, whole
from tests.steps import EXAMPLES, ROWS_PER_STEP, route_to_the_first_experts


def train_families(folders, degree):
    return [stock_steps(own_loop.build(folder, degree)) for folder in folders]


@pytest.mark.parametrize(
    ("ranks", "degree"),
    [
        (1, 1),
        (2, 2),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [(2, 1), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4)]),
    ],
)
def test_the_example_matches_one_process(saved, ranks, degree):
    folders = [saved(family) for family in tiny_models.FAMILIES]
    results = on_ranks(ranks, train_families, folders, degree)
    for number, folder in enumerate(folders):
        expected = reference_steps(load_plain(folder), EXAMPLES, ROWS_PER_STEP)
        for actual in results:
            assert_same_steps(actual[number], expected)


def train_checkpointed(folder, reentrant):
    model = own_loop.build(folder, 2)
    route_to_the_first_experts(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return stock_steps(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_stock_checkpointing_with_all_tokens_on_one_rank(saved, reentrant):
    plain = load_plain(saved("qwen3"))
    route_to_the_first_experts(plain)
    expected = reference_steps(plain, EXAMPLES, ROWS_PER_STEP)
    for actual in on_ranks(4, train_checkpointed, saved("qwen3"), reentrant):
        assert_same_steps(actual, expected)


def train_with_adamw(folder, degree, options):
    model = own_loop.build(folder, degree)
    stock_steps(model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **options))
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("degree", "options"), [(4, {"foreach": True}), (2, {"fused": True}), slow(4, {"fused": True})]
)
def test_stock_adamw_is_right(saved, degree, options):
    plain = load_plain(saved("qwen2"))
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-2, eps=1e-3)
    for start in range(0, len(EXAMPLES), ROWS_PER_STEP):
        (loss := mean_loss(plain, EXAMPLES[start : start + ROWS_PER_STEP])).backward()
        finish_step(plain, loss, torch.nn.utils.clip_grad_norm_, optimizer)
    actual = on_ranks(4, train_with_adamw, saved("qwen2"), degree, options)[-1]
    torch.testing.assert_close(actual, {name: p.detach() for name, p in plain.named_parameters()})


def shard_with_every_argument(folder):
    model = load_plain(folder)
    names = [name for name, _ in model.named_parameters()]
    settings = get_moe_kwargs(model.config, has_bias=False, fp16=False, bf16=True, mlp_impl="auto")
    mesh = shard_moe(
        model,
        MixtralSparseMoeBlock,
        checkpoint_name_or_path=folder,
        rank=dist.get_rank(),
        world_size=4,
        ep_size=2,
        moe_kwargs=settings,
        device_type="cpu",
        key_dp="dp",
        key_ep="ep",
        parallize_tensor=False,
    )
    assert (mesh.shape, mesh.mesh_dim_names) == ((2, 2), ("dp", "ep"))
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh)
    weight = model.model.layers[0].mlp.experts.down_proj
    assert isinstance(weight, DTensor)
    assert (weight.placements, weight.to_local().shape[0]) == ((Replicate(), Shard(0)), 2)
    assert [name for name, _ in model.named_parameters()] == names
    loss, count = causal_lm_loss(model, collate(EXAMPLES[:4]))
    (loss / count).backward()
    return [finish_step(model, loss / count, torch.nn.utils.clip_grad_norm_)]


def test_the_long_call_and_our_loss_under_the_users_own_fsdp(saved):
    expected = reference_steps(load_plain(saved("mixtral")), EXAMPLES[:4], 4)
    assert_same_steps(on_ranks(4, shard_with_every_argument, saved("mixtral"))[0], expected)


def train_without_fsdp(folder):
    model = load_plain(folder)
    shard_moe(model)
    if dist.get_rank():
        return stock_steps(model, clip=clip_grad_norm_)
    with pytest.warns(MoeParallelWarning, match="fully_shard was not applied"):
        return stock_steps(model, clip=clip_grad_norm_)


def test_shard_moe_is_enough_by_itself(saved):
    expected = reference_steps(load_plain(saved("granite")), EXAMPLES, ROWS_PER_STEP)
    for actual in on_ranks(2, train_without_fsdp, saved("granite")):
        assert_same_steps(actual, expected)


def leave_a_parameter_out(folder, how):
    model = load_plain(folder)
    mesh = shard_moe(model)
    for layer in model.model.layers:
        ignored = set(layer.mlp.parameters()) if how == "hidden router" else None
        fully_shard(layer, mesh=mesh, ignored_params=ignored)
    if how != "no root":
        fully_shard(model, mesh=mesh, ignored_params={p for p in model.model.layers.parameters()})  # noqa: C416
    if how == "late adapter":
        model.model.layers[0].adapter = torch.nn.Linear(2, 2)
    with pytest.raises(UsageError, match="Nothing reduces the gradients") as caught:
        stock_steps(model)
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "name"), [("hidden router", "mlp.gate.weight"), ("late adapter", "adapter"), ("no root", "embed_tokens")]
)
def test_a_parameter_that_nothing_reduces_is_named_in_the_first_step(saved, how, name):
    assert all(name in message for message in on_ranks(2, leave_a_parameter_out, saved("mixtral"), how))


def refusals():
    with torch.device("meta"):
        empty = tiny_models.build("mixtral")
    sharded = tiny_models.build("mixtral")
    shard_moe(sharded)
    mixing = tiny_models.build("mixtral")
    mixing.model.layers[1].mlp.experts.act_fn = torch.nn.Softmax(-1)
    for model, options, message in [
        (tiny_models.build("dense"), {}, "has no experts"),
        (tiny_models.build("qwen2"), {"moe_cls": MixtralSparseMoeBlock}, "no experts in a MixtralSparseMoeBlock"),
        (tiny_models.build("jetmoe"), {}, "do not use transformers' experts interface"),
        (mixing, {}, "layers.1.mlp.experts .* activation"),
        (tiny_models.build("mixtral"), {"ep_size": 3}, "3 does not divide the 2 ranks. Use 1 or 2."),
        (tiny_models.build("mixtral"), {"ep_size": 0}, "from 1 up"),
        (tiny_models.build("mixtral"), {"world_size": 8}, "process group says 2"),
        (
            tiny_models.build("mixtral", intermediate_size=9),
            {"parallize_tensor": True, "ep_size": 2},
            "intermediate size of 9",
        ),
        (tiny_models.build("mixtral"), {"moe_kwargs": {"has_bias": True}}, "no biases"),
        (tiny_models.build("mixtral"), {"moe_kwargs": {"mlp_impl": "fast"}}, "no mlp_impl 'fast'"),
        (empty, {}, "Pass checkpoint_name_or_path"),
        (sharded, {}, "sharded already"),
    ]:
        with pytest.raises(UsageError, match=message):
            shard_moe(model, **options)


def test_what_cannot_be_sharded_is_refused_with_the_reason():
    on_ranks(2, refusals)


def ask_for_megablocks():
    model = tiny_models.build("mixtral")
    with pytest.warns(MoeParallelWarning, match="megablocks backend cannot run: .* on grouped_mm instead"):
        shard_moe(model, moe_kwargs=get_moe_kwargs(model.config, bf16=True, mlp_impl="sparse"))


def test_a_backend_that_cannot_run_gives_way_with_a_warning():
    on_ranks(1, ask_for_megablocks)
