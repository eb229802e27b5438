"""Each trainer logs what the stock one does on one process, resumes at another layout, and saves an ordinary model."""

import copy
import math
import os

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import Trainer

from moe_parallel import Layout, UsageError
from moe_parallel.integrations import MoESFTTrainer, MoETrainerMixin
from moe_parallel.integrations.checkpoints import Checkpoints
from moe_parallel.parallel.compile import count_compilations
from moe_parallel.state import get_state
from tests import tiny_models
from tests.integrations.trainers import LORA, build, finish, run_stock, saved_weights, trl
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain


def run_ours(kind, folder, out, layout, lora, resume=None, **changes):
    adapters = {"peft_config": LoraConfig(**LORA)} if lora else {}
    trainer = build(kind, folder, out, layout, trainer=adapters, **changes)
    if lora:
        trainer.save_model(out / "start")
    return finish(trainer, resume) | {
        "compilations": count_compilations(trainer._given),
        "class": type(trainer.model_wrapped).__name__,
    }


@pytest.mark.parametrize(
    ("kind", "lora", "ranks", "layout", "changes"),
    [
        ("plain", False, 2, None, {}),
        slow("sft", True, 2, None, {}),
        ("dpo", True, 2, None, {}),
        slow("plain", False, 2, None, {"label_smoothing_factor": 0.1}),
        slow("plain", True, 4, Layout(expert=2, tensor=2, sequence_parallel=True, loss_parallel=True), {}),
        slow("plain", False, 4, Layout(expert=2), {"optim": "sgd", "max_grad_norm": 0}),
        slow("sft", False, 4, Layout(expert=2), {"padding_free": True, "max_length": None}),
        slow("sft", False, 4, Layout(context=2), {"gradient_checkpointing_kwargs": {"selective": True}}),
        slow("sft", False, 2, Layout(tensor=2, loss_parallel=True), {"pad_to_multiple_of": 16}),
        slow("dpo", False, 4, Layout(expert=2), {"use_weighting": True, "pad_to_multiple_of": 16}),
        slow("dpo", False, 4, Layout(context=2), {}),
        slow("sft", False, 2, None, {"label_smoothing_factor": 0.1, "loss_type": "nll"}),
        slow("mixin", False, 2, None, {}),
        slow("kto", False, 2, None, {}),
        slow("kto", True, 4, Layout(expert=2), {}),
    ],
    ids=str,
)
def test_a_trainer_is_the_stock_one_at_any_layout(saved, tmp_path, kind, lora, ranks, layout, changes):
    folder = saved("qwen2", output_router_logits=True, router_aux_loss_coef=0.3)
    ours = on_ranks(ranks, run_ours, kind, folder, tmp_path / "ours", layout, lora, **changes)[0]
    start = tmp_path / "ours/start" if lora else None
    [stock] = on_ranks(1, run_stock, kind, folder, tmp_path / "stock", start, **changes)
    assert len(stock["steps"]) == 4
    torch.testing.assert_close(ours["steps"], stock["steps"], rtol=2e-5, atol=1e-7)
    # The auxiliary loss in it pools the rows of all ranks, and the stock trainer has one at a time.
    assert ours["eval"] == pytest.approx(stock["eval"], rel=0.1)
    expected = saved_weights(folder, tmp_path / "stock", lora)
    torch.testing.assert_close(saved_weights(folder, tmp_path / "ours", lora), expected, rtol=0, atol=2e-5)

    other = (4, Layout(expert=2)) if ranks == 2 and lora else (2, Layout(expert=1))
    resume = str(tmp_path / "ours/checkpoint-2")
    resumed = on_ranks(other[0], run_ours, kind, folder, tmp_path / "resumed", other[1], lora, resume, **changes)[0]
    torch.testing.assert_close(resumed["steps"], stock["steps"], rtol=2e-5, atol=1e-7)
    torch.testing.assert_close(saved_weights(folder, tmp_path / "resumed", lora), expected, rtol=0, atol=2e-5)


def best_of_a_run(folder, out, layout):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = build("plain", folder, out, layout, **settings)
    result = finish(trainer)
    (out / "checkpoint-9").mkdir(exist_ok=True)  # as a crash while saving would leave it
    dist.barrier()
    again = build("plain", folder, out, layout, max_steps=5)
    again.train(True)
    return result["eval"], trainer.state.best_metric, again.state.global_step


@pytest.mark.slow
def test_evaluation_counts_each_row_once_and_the_best_model_comes_back(saved, tmp_path):
    last, best, steps = on_ranks(4, best_of_a_run, saved("mixtral"), tmp_path / "ours", Layout(tensor=2))[0]
    assert (last, steps) == (pytest.approx(best, rel=1e-6), 5)
    stock = on_ranks(
        1, run_stock, "plain", saved("mixtral"), tmp_path / "stock", None, eval_strategy="steps", eval_steps=2
    )
    ours = on_ranks(4, run_ours, "plain", saved("mixtral"), tmp_path / "again", Layout(tensor=2), False)
    assert ours[0]["eval"] == pytest.approx(stock[0]["eval"], rel=0.02)


@pytest.mark.slow
def test_torch_compile_compiles_the_layers_and_never_the_model(saved, tmp_path):
    changes = {"packing": True, "packing_strategy": "wrapped", "max_length": 8, "max_steps": 3}
    compiled = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    ours = on_ranks(2, run_ours, "sft", saved("mixtral"), tmp_path / "ours", None, False, **changes, **compiled)[0]
    [stock] = on_ranks(1, run_stock, "sft", saved("mixtral"), tmp_path / "stock", None, **changes)
    torch.testing.assert_close(ours["steps"], stock["steps"], rtol=2e-5, atol=1e-7)
    assert ours["compilations"] in (1, 2)  # a batch with the one short row has a mask, and a graph of its own
    assert ours["class"] == "FSDPMixtralForCausalLM"


def refusals(folder, out):
    stale = torch.optim.AdamW((model := load_plain(folder)).parameters())
    for kind, options, message in [
        ("plain", {"model": model, "trainer": {"optimizers": (stale, None)}}, "from before the sharding"),
        ("plain", {"optim": "adafactor"}, "Adafactor does not work on shards"),
        ("plain", {"auto_find_batch_size": True}, "cannot retry alone"),
        ("mixin", {"layout": Layout(tensor=2, loss_parallel=True)}, "gathers the head"),
        ("sft", {"trainer": {"peft_config": LoraConfig(target_modules=["lm_head"])}}, "adapter on the head"),
        ("sft", {"model_init_kwargs": {"revision": "old"}}, "only a model on the hub has a revision"),
        ("sft", {"model_init_kwargs": {"subfolder": "old"}}, "subfolder is no setting of the config"),
    ]:
        with pytest.raises(UsageError, match=message):
            build(kind, **{"model": folder, "out": out} | options).train()

    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP")
    for name, value, message in [
        ("FSDP_VERSION", "1", "fsdp_version"),
        ("FSDP_OFFLOAD_PARAMS", "true", "fsdp_offload_params"),
        ("FSDP_AUTO_WRAP_POLICY", "SIZE_BASED_WRAP", "fsdp_auto_wrap_policy"),
        ("FSDP_TRANSFORMER_CLS_TO_WRAP", "MixtralAttention", "fsdp_transformer_layer_cls_to_wrap"),
        ("FSDP_CPU_RAM_EFFICIENT_LOADING", "true", "gives weights to one rank alone"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match=message):
            patch.setenv(name, value)
            build("plain", tiny_models.build("mixtral"), out)
    os.environ.update(FSDP_ACTIVATION_CHECKPOINTING="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    trainer = build("plain", folder, out, max_steps=1)
    assert trainer.model.model.layers[0].mlp.experts.recomputes
    trainer.train()
    with pytest.raises(UsageError, match="global batch was 8 and is 4"):
        build("plain", folder, out, gradient_accumulation_steps=1).train(True)


def test_settings_are_honored_or_refused(saved, tmp_path):
    on_ranks(2, refusals, saved("mixtral"), tmp_path)


def test_the_methods_that_we_override_still_exist():
    names = {name for cls in (Checkpoints, MoETrainerMixin) for name, value in vars(cls).items() if callable(value)}
    assert {name for name in names if not hasattr(Trainer, name)} == {
        "_stepped",
        "_loss_of",
        "_finish_setup",
        "_shard_frozen_models",
        "_keep_adapter_as_reference",
        "_with_its_reference",
        "_keeping_our_card",
    }


def as_trl_runs_by_default(folder, out):
    config = LoraConfig(**LORA, lora_dropout=0.5)
    trainer = build("dpo", folder, out, bf16=True, max_steps=2, trainer={"peft_config": config})
    assert trainer.model.get_base_model().model.layers[0].mlp.experts.adapters["down_proj"].factors().dropout == 0
    plain = build("plain", folder, out, bf16=True, max_steps=2)
    count = plain._get_num_items_in_batch([{"labels": torch.ones(1, 130)}], torch.device("cpu"))
    assert (count.dtype, count.item()) == (torch.int64, 258)
    return finish(trainer)["steps"][0][0], finish(plain)["steps"][0][0]


@pytest.mark.slow
def test_under_bf16_dpo_has_no_dropout_and_counts_stay_whole(saved, tmp_path):
    first, plain = on_ranks(2, as_trl_runs_by_default, saved("mixtral"), tmp_path)[0]
    assert (first, plain) == (pytest.approx(math.log(2), abs=0.01), pytest.approx(math.log(tiny_models.VOCAB), abs=1))


def two_trainers_from_one_config(folder, out):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}}
    arguments = trl.SFTConfig(str(out), use_cpu=True, bf16=False, report_to=[], **settings)
    before, data = copy.deepcopy(arguments.to_dict()), Dataset.from_dict({"text": ["one two"] * 4})
    trainers = [MoESFTTrainer(folder, args=arguments, train_dataset=data) for _ in range(2)]
    assert arguments.to_dict() == before
    return [get_state(trainer.model).config.activation_checkpointing for trainer in trainers]


def test_the_callers_arguments_stay_as_they_are(saved, tmp_path):
    assert on_ranks(1, two_trainers_from_one_config, saved("mixtral"), tmp_path) == [["selective"] * 2]
