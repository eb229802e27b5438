import copy
import warnings

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from moe_parallel import UsageError, causal_lm_loss, parallelize, prepare_peft, shard_moe
from moe_parallel.data.batching.loader import collate
from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.errors import MoeParallelWarning
from moe_parallel.lora.formats import gather_adapter
from moe_parallel.lora.kinds import describe_trainable, targets_of
from tests import tiny_models
from tests.ranks import on_ranks
from tests.reference import make_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def expert_sizes(model):
    """Rank and scale by layer and projection."""
    found = {
        name: module for name, module in model.named_modules() if ".adapters." in name and hasattr(module, "scale")
    }
    return {(int(n.split(".")[4]), n.split(".")[-1]): (m.lora_A["default"].shape[1], m.scale) for n, m in found.items()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granite", {"target_parameters": ["experts.down_proj"]}),
        ("granite", {"target_parameters": ["gate_up_proj", "router.weight"], "rank_pattern": {"1.*gate_up_proj": 2}}),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"], "use_rslora": True}),
        ("mixtral", {"target_modules": ["gate", "w2"], "alpha_pattern": {"down_proj": 3}}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": r".*\.(w1|w3|v_proj)"}),
        ("qwen2", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("qwen2", {"target_modules": "all-linear"}),
        ("qwen3", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        ("qwen3", {"target_modules": ["q_proj", "embed_tokens"], "bias": "all"}),
        ("dense", {}),
    ],
    ids=str,
)
def test_a_config_means_what_it_means_to_stock_peft(family, settings):
    config = LoraConfig(r=3, lora_alpha=7, init_lora_weights=False, **settings)
    ours = prepare_peft(tiny_models.build(family, experts_implementation="eager"), config)
    assert config == LoraConfig(r=3, lora_alpha=7, init_lora_weights=False, **settings)
    stock = get_peft_model(tiny_models.build(family, experts_implementation="eager"), copy.deepcopy(config))
    state = dict(gather_adapter(ours, Lockstep()))
    assert state.keys() == get_peft_model_state_dict(stock, save_embedding_layers=False).keys()
    set_peft_model_state_dict(stock, state)
    row = torch.arange(9)[None]
    torch.testing.assert_close(ours(input_ids=row).logits, stock(input_ids=row).logits)


BOTH = {"gate_up_proj": (4, 2.0), "down_proj": (4, 2.0)}


@pytest.mark.parametrize(
    ("family", "targets", "sizes", "said"),
    [
        ("granite", ["experts"], BOTH, None),
        ("mixtral", ["mlp.experts"], BOTH, None),
        ("granite", "all-linear", BOTH, None),
        ("granite", ["input_linear", "output_linear"], BOTH, None),
        ("mixtral", ["gate_up_proj", "down_proj"], BOTH, None),
        ("granite", ["w1", "w3"], {"gate_up_proj": (8, 2.0)}, "w1 and w3 .* rank 8 and alpha 16"),
        ("mixtral", r".*experts\.\d+\.(gate|up)_proj", {"gate_up_proj": (8, 2.0)}, "rank 8"),
        ("qwen2", ["up_proj"], {"gate_up_proj": (4, 2.0)}, "up_proj is half of a fused projection"),
        ("mixtral", ["w2", "q_a_proj"], {"down_proj": (4, 2.0)}, "q_a_proj adapt nothing"),
    ],
    ids=str,
)
def test_every_name_for_the_experts_gives_them_adapters(family, targets, sizes, said):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = prepare_peft(tiny_models.build(family), LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    assert expert_sizes(model) == {(layer, name): size for layer in (0, 1) for name, size in sizes.items()}
    ours = [warning for warning in caught if warning.category is MoeParallelWarning]
    assert len(ours) == bool(said)
    if said:
        with pytest.warns(MoeParallelWarning, match=said):
            warnings.warn(ours[0].message, stacklevel=1)


def test_layers_can_be_picked():
    model = prepare_peft(tiny_models.build("mixtral"), LoraConfig(target_modules=["w2"], layers_to_transform=[1]))
    assert list(expert_sizes(model)) == [(1, "down_proj")]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(target_modules=["experts"], use_dora=True), "use_dora=True"),
        (LoraConfig(target_modules=["experts"], lora_bias=True), "lora_bias=True"),
        (LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), "pissa"),
        (LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 1)]), "layer_replication"),
        (LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]), "holds sharded experts"),
        (LoraConfig(target_modules=["experts.1.w2"]), "only some experts"),
        (LoraConfig(target_modules=["self_attn"]), "Name the linear layers"),
        (LoraConfig(target_modules=["q_a_proj"]), "match nothing"),
        (LoraConfig(target_modules=["w2", "qproj"]), "qproj match nothing in the model. Check the spelling"),
        (LoraConfig(target_modules=["w2", "self_atn.q_proj"]), "self_atn.q_proj match nothing"),
        (LoraConfig(target_modules=".*qproj", target_parameters=["experts.down_proj"]), "qproj match nothing"),
        (LoraConfig(target_modules=["q_proj"], rank_pattern={r"0\.self_attn\.q_prj": 2}), "rank_pattern .*q_prj"),
        (LoraConfig(target_parameters=["experts.w1"]), "which the model lacks"),
        (LoraConfig(r=0, target_modules=["experts"]), "ranks from 1 up"),
        (IA3Config(), "IA3Config is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honored_is_refused_by_name(config, message):
    with pytest.raises(UsageError, match=message):
        prepare_peft(tiny_models.build("mixtral"), config)


def misuse():
    def config():
        return LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])

    shard_moe(model := tiny_models.build("granite"))
    causal_lm_loss(model, collate(make_examples(1)))
    with torch.no_grad(), pytest.raises(UsageError, match=r"Call moe_parallel\.prepare_peft"):
        causal_lm_loss(get_peft_model(model, config()), collate(make_examples(1)))
    with pytest.raises(UsageError, match=r"Call moe_parallel\.prepare_peft"):
        shard_moe(get_peft_model(tiny_models.build("granite"), config()))
    with pytest.raises(UsageError, match="before fully_shard"):
        prepare_peft(parallelize(tiny_models.build("granite")), config())
    unshardable = tiny_models.build("granite")
    unshardable.model.layers[0].block_sparse_moe.experts.register_buffer("scale", torch.ones(1))
    with pytest.raises(UsageError, match="attn-only"):
        prepare_peft(unshardable, config())
    model = prepare_peft(tiny_models.build("granite"), config())
    for call, message in [
        (lambda: set_peft_model_state_dict(model, dict(gather_adapter(model, Lockstep()))), "cannot load adapters"),
        (lambda: model.save_pretrained("out", safe_serialization=False), "safe_serialization"),
        (model.merge_and_unload, "merge_lora=True"),
        (lambda: model.add_adapter("other", config()), "one adapter"),
        (lambda: prepare_peft(model, config()), "has adapters already"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_other_ways_in_are_refused_with_the_call_to_use():
    on_ranks(2, misuse)


@pytest.mark.parametrize(
    ("model_type", "settings", "attention"),
    [
        (*tiny_models.CONFIGS["deepseek"], {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}),
        ("phi3", {"intermediate_size": 20}, {"qkv_proj", "o_proj"}),
    ],
    ids=["latent", "fused"],
)
def test_attention_is_found_by_structure(monkeypatch, model_type, settings, attention):
    monkeypatch.setitem(tiny_models.CONFIGS, "other", (model_type, settings))
    model = tiny_models.build("other")
    leaves = {s: {n.split(".")[-1] for n in targets_of(model, s)["target_modules"]} for s in ("attn-only", "mlp-only")}
    assert leaves["attn-only"] == attention
    assert leaves["mlp-only"] in ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})


def test_what_trains_is_told_by_kind():
    model = tiny_models.build("qwen2")
    told = describe_trainable(prepare_peft(model, LoraConfig(r=1, **targets_of(model, "all"))))
    assert told.endswith(
        f"attention {2 * (96 + 72)}, routed experts {2 * 6 * (44 + 34)}, shared experts and MLPs {2 * 3 * 44}"
    )


def test_exclusions_and_patterns_reach_the_experts():
    def adapt(**settings):
        return expert_sizes(
            prepare_peft(tiny_models.build("granite"), LoraConfig(target_modules="all-linear", **settings))
        )

    assert adapt(exclude_modules=["experts"]) == {}
    with pytest.warns(MoeParallelWarning, match="rank_pattern or alpha_pattern q_a_proj adapt nothing"):
        assert set(adapt(rank_pattern={"experts": 2, "q_a_proj": 1}).values()) == {(2, 4.0)}


def test_layers_that_a_mamba_mixer_does_not_call_are_not_targets(monkeypatch):
    settings = {"intermediate_size": 16, "num_experts": 2, "mamba_dt_rank": 4, "use_mamba_kernels": False}
    monkeypatch.setitem(
        tiny_models.CONFIGS, "jamba", ("jamba", settings | {"attn_layer_period": 2, "attn_layer_offset": 1})
    )
    names = targets_of(tiny_models.build("jamba"), "attn-only")["target_modules"]
    assert {name.split(".")[-1] for name in names if "mamba" in name} == {"in_proj", "x_proj"}
