"""GRPO and distillation log what the stock trainers do on the same completions, and generate from shards."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from moe_parallel import Layout, UsageError, record_routing, save_pretrained
from moe_parallel.distributed.shards import local
from moe_parallel.models.moe.frozen import frozen_weights
from moe_parallel.models.packing import padding
from moe_parallel.pretrained.processor import read_processor
from moe_parallel.pretrained.repo import Repo
from moe_parallel.state import get_state
from tests.integrations.online import make
from tests.integrations.trainers import LORA, build, datasets, saved_weights, trl
from tests.marks import slow
from tests.quantized_releases import WIDE
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain
from tests.vision_models import VOCAB, draw


def finish(trainer, resume=None):
    trainer.train(resume)
    trainer.save_model()
    keys = ("loss", "grad_norm", "entropy", "kl", "reward")
    return [[line[key] for key in keys if key in line] for line in trainer.state.log_history if "loss" in line]


def run_ours(kind, folder, teacher, out, layout, lora, resume=None, **changes):
    parts = {"layout": layout} | ({"peft_config": LoraConfig(**LORA)} if lora else {})
    with mock.patch.object(trl.trainer.grpo_trainer, "create_model_from_path", None):  # which loads a model whole
        trainer = make(kind, folder, out, teacher, trainer=parts, **changes)
    if lora:
        trainer.save_model(out / "start")
    return finish(trainer, resume)


def run_stock(kind, folder, teacher, out, start, **changes):
    model = PeftModel.from_pretrained(load_plain(folder), start, is_trainable=True) if start else load_plain(folder)
    with mock.patch.object(trl.trainer.grpo_trainer, "create_model_from_path", lambda name, **_: load_plain(name)):
        return finish(make(kind, model, out, load_plain(teacher), stock=True, **changes))


@pytest.mark.parametrize(
    ("kind", "teacher", "lora", "ranks", "changes"),
    [
        ("grpo", "dense", False, 2, {"beta": 0.1}),
        slow("grpo", "dense", True, 4, {"beta": 0.1, "num_iterations": 2, "pad_to_multiple_of": 16}),
        slow(
            "grpo",
            "dense",
            False,
            2,
            {
                "entropy_coef": 0.1,
                "use_adaptive_entropy": True,
                "entropy_target": 9.0,
                "loss_type": "dr_grpo",
                "router_aux_loss_coef": 0,
            },
        ),
        slow("distillation", "mixtral", True, 2, {}),
        slow("distillation", "dense", False, 4, {"beta": 0.5}),
    ],
    ids=str,
)
def test_it_is_the_stock_trainer_and_resumes_elsewhere(saved, tmp_path, kind, teacher, lora, ranks, changes):
    folder = saved("qwen2", router_aux_loss_coef=0.0 if "entropy_coef" in changes else 0.3)
    if "entropy_coef" in changes:  # whose mean is over each rank's own tokens
        ranks = 1
    job = kind, folder, saved(teacher)
    ours = on_ranks(ranks, run_ours, *job, tmp_path / "ours", None, lora, **changes)[0]
    [stock] = on_ranks(1, run_stock, *job, tmp_path / "stock", tmp_path / "ours/start" if lora else None, **changes)
    assert len(stock) == 4
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-6)
    expected, resume = saved_weights(folder, tmp_path / "stock", lora), str(tmp_path / "ours/checkpoint-2")
    resumed = on_ranks(min(ranks, 2), run_ours, *job, tmp_path / "resumed", Layout(expert=1), lora, resume, **changes)[
        0
    ]
    torch.testing.assert_close(resumed, stock, rtol=1e-4, atol=1e-6)
    for name in ("ours", "resumed"):
        torch.testing.assert_close(saved_weights(folder, tmp_path / name, lora), expected, rtol=0, atol=5e-5)


def bytes_of_the_teacher(folder, teacher, out):
    trainer = make("distillation", folder, out, teacher, fixed=False, max_steps=1, save_strategy="no")
    trainer.train()
    [model] = trainer.teacher_models.values()
    assert get_state(model).meshes.dense is get_state(trainer.model).meshes.dense
    assert not any(parameter.requires_grad for parameter in model.parameters())
    return sum(local(parameter).nbytes for parameter in model.parameters())


@pytest.mark.parametrize(("student", "ranks"), [("mixtral", 2), slow("dense", 4)])
def test_a_rank_holds_its_share_of_the_teacher(saved, tmp_path, student, ranks):
    held = on_ranks(ranks, bytes_of_the_teacher, saved(student), saved("granite"), tmp_path)
    assert max(held) < 1.03 * sum(parameter.nbytes for parameter in load_plain(saved("granite")).parameters()) / ranks


def sample_and_replay(folder, out):
    parts = {"replay_routing": True, "peft_config": LoraConfig(**LORA | {"target_modules": "all-linear"})}
    settings = {"beta": 0.1, "num_iterations": 2, "learning_rate": 0.1, "gradient_checkpointing": True}
    trainer = make("grpo", folder, out, fixed=False, trainer=parts, **settings)
    layer, seen = trainer.model.get_base_model().model.layers[0], set()
    layer.register_forward_pre_hook(
        lambda module, args: seen.add((args[0].shape[1] == 1, torch.is_grad_enabled(), module.gradient_checkpointing))
    )
    trainer.train()
    # A generation has its cache, and so runs token by token. The training keeps its recompute.
    assert {(True, False, False), (False, True, True)} <= seen
    assert not {(True, False, True), (False, True, False)} & seen
    return [line["routing/differed"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("launch", [on_ranks, pytest.param(on_gpus, marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_the_samplers_routing_is_replayed_also_after_an_update(saved, tmp_path, launch):
    first, second, third, fourth = launch(2, sample_and_replay, saved("qwen3"), tmp_path)[0]
    assert max(first, third) < 0.01 < min(second, fourth)


def replay_with_images(folder, out, lora):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = read_processor(Repo(folder), AutoConfig.from_pretrained(folder), tokenizer)
    processor.chat_template = tokenizer.chat_template
    rows = [{"prompt": [{"role": "user", "content": "Colour?"}], "image": draw(n, (32, 32))} for n in range(8)]
    parts = {"replay_routing": True, "train_dataset": datasets.Dataset.from_list(rows), "processing_class": processor}
    parts["peft_config"] = LoraConfig(**LORA) if lora else None
    settings = {"max_steps": 1, "max_completion_length": 2, "save_strategy": "no"}
    settings["generation_kwargs"] = {"suppress_tokens": [token for token in range(VOCAB) if token != 40]}
    trainer = make("grpo", folder, out, fixed=False, trainer=parts, **settings)
    trainer.train()
    return trainer.state.log_history[0]["routing/differed"]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_samples_with_the_same_tokens_keep_the_routing_of_their_own_images(vision_model, tmp_path, lora):
    assert on_ranks(2, replay_with_images, vision_model("qwen3_vl"), tmp_path, lora)[0] < 0.01


def replay_rollouts(folder, out, with_prompts):
    def roll_out(prompts, trainer):
        prompts = trainer.processing_class(prompts)["input_ids"]
        completions = [[5 + number, 6, 1] for number in range(len(prompts))]
        with torch.no_grad(), record_routing(trainer.model) as recording:
            for prompt, completion in zip(prompts, completions, strict=True):
                trainer.model(input_ids=torch.tensor([prompt + completion]))
        routed = [choices if with_prompts else choices[-3:] for choices in recording.choices]
        return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": None, "routed_experts": routed}

    warnings.simplefilter("ignore")
    parts = {"replay_routing": True, "rollout_func": roll_out}
    trainer = make("grpo", folder, out, fixed=False, trainer=parts, max_steps=1, save_strategy="no")
    try:
        trainer.train()
    except UsageError as error:
        return str(error)
    return trainer.state.log_history[0]["routing/differed"]


def test_a_rollouts_routing_must_cover_its_prompt(saved, tmp_path):
    assert on_ranks(1, replay_rollouts, saved("qwen3"), tmp_path, True) == [0]
    assert "routed_experts of 3 tokens" in on_ranks(1, replay_rollouts, saved("qwen3"), tmp_path, False)[0]


def with_a_server(folder, out):
    from tests.integrations.mock_vllm import serving

    warnings.simplefilter("ignore")
    parts = {"replay_routing": True, "peft_config": LoraConfig(**LORA)}
    for returns_experts in (False, True):
        (scratch := out / f"{dist.get_rank()}-{returns_experts}").mkdir()
        with serving(folder, scratch, returns_experts) as server:
            settings = {"use_vllm": True, "vllm_mode": "server", "max_steps": 2, "save_steps": 1}
            settings["vllm_server_base_url"] = f"http://127.0.0.1:{server.server_port}"
            trainer = make("grpo", folder, out, fixed=False, trainer=parts, **settings)
            if not returns_experts:
                with pytest.raises(UsageError, match="enable-return-routed-experts"):
                    trainer.train()
                continue
            trainer.train()
            trainer.vllm_generation.sync_weights()
    save_pretrained(trainer.model, out / "merged", merge_lora=True)
    return server.updates, [line for line in trainer.state.log_history if "loss" in line]


@pytest.mark.slow
def test_a_rollout_server_gets_whole_merged_tensors_and_its_routing_is_replayed(saved, tmp_path):
    (first, second, last), lines = on_ranks(2, with_a_server, saved("qwen3"), tmp_path)[0]
    torch.testing.assert_close(last, load_file(tmp_path / "merged/model.safetensors"), rtol=0, atol=0)
    assert not torch.equal(*(each["model.layers.0.mlp.experts.4.up_proj.weight"] for each in (first, second)))
    assert [line["routing/differed"] for line in lines] == [0, 0]
    assert max(line["sampling/sampling_logp_difference/max"] for line in lines) < 1e-4


def sync_once(kind, folder, out):
    from tests.integrations.mock_vllm import serving

    warnings.simplefilter("ignore")
    adapter = LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (scratch := out / str(dist.get_rank())).mkdir()
    with serving(folder, scratch) as server:
        settings = {"use_vllm": True, "vllm_mode": "server"}
        settings["vllm_server_base_url"] = f"http://127.0.0.1:{server.server_port}"
        teacher = [folder] if kind == "distillation" else []
        trainer = make(kind, folder, out, *teacher, fixed=False, trainer={"peft_config": adapter}, **settings)
        trainer.vllm_generation.sync_weights()
    save_pretrained(trainer.model, out / "merged", merge_lora=True)
    return server.updates


@pytest.mark.parametrize("kind", ["grpo", slow("distillation")])
def test_a_server_that_takes_adapters_gets_merged_tensors_too(saved, tmp_path, kind):
    """With no adapter on the experts, TRL by itself would have rank 0 save the adapter for it."""
    (sent,) = on_ranks(2, sync_once, kind, saved("qwen3"), tmp_path)[0]
    torch.testing.assert_close(sent, load_file(tmp_path / "merged/model.safetensors"), rtol=0, atol=0)


def sync_in_the_sources_format(folder, out):
    from tests.integrations import mock_vllm

    warnings.simplefilter("ignore")
    (scratch := out / str(dist.get_rank())).mkdir()
    with mock_vllm.serving(folder, scratch) as server, mock.patch.object(mock_vllm, "load_plain"):
        settings = {"use_vllm": True, "vllm_mode": "server", "seed": 5}
        settings["vllm_server_base_url"] = f"http://127.0.0.1:{server.server_port}"
        given = {"peft_config": LoraConfig(**LORA | {"init_lora_weights": False}), "export_quantization": "source"}
        trainer = make("grpo", folder, out, fixed=False, trainer=given, **settings)
        trainer.vllm_generation.sync_weights()
    save_pretrained(trainer.model, out / "merged", merge_lora=True, export_quantization="source", seed=5)
    return server.updates


def test_a_quantized_server_gets_tensors_in_its_own_format(quantized_release, tmp_path):
    release = quantized_release("gpt-oss").release
    (sent,) = on_ranks(2, sync_in_the_sources_format, release, tmp_path)[0]
    torch.testing.assert_close(sent, load_file(tmp_path / "merged/model.safetensors"), rtol=0, atol=0)
    before = load_file(f"{release}/model.safetensors")
    assert {key: tensor.dtype for key, tensor in sent.items()} == {key: tensor.dtype for key, tensor in before.items()}
    assert all(not torch.equal(sent[key], before[key]) for key in before if key.endswith("_blocks"))


def on_quantized_experts(folder, out):
    parts = {"peft_config": LoraConfig(**LORA), "quantize_experts": "nf4"}
    trainers = [build(kind, folder, out, trainer=parts, max_steps=2) for kind in ("dpo", "kto")]
    trainers.append(make("grpo", folder, out, fixed=False, trainer=parts, beta=0.1, max_steps=2))
    trainers.append(
        make("distillation", folder, out, folder, fixed=False, trainer=parts | {"quantize_teacher": "fp8"}, max_steps=2)
    )
    assert frozen_weights(*trainers[-1].teacher_models.values())
    model = load_plain(folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("experts" not in name)
    frozen = make("grpo", model, out, beta=0.1, trainer={"quantize_experts": "nf4"})
    assert len(frozen_weights(frozen.ref_model)) == len(frozen_weights(frozen.model)) > 0
    for trainer in trainers:
        trainer.train()
        assert frozen_weights(trainer.model)
    return [[line["loss"], line["grad_norm"]] for trainer in trainers for line in trainer.state.log_history[:1]]


@pytest.mark.slow
def test_each_trains_over_quantized_experts(saved, tmp_path):
    pytest.importorskip("bitsandbytes")
    dpo, kto, *others = on_ranks(2, on_quantized_experts, saved("mixtral", **WIDE, router_aux_loss_coef=0.0), tmp_path)[
        0
    ]
    assert (dpo[0], kto[0]) == pytest.approx((0.693147, 0.5), abs=1e-5)  # as the reference has the same experts
    assert all(0 < norm < 1e3 for _, norm in (dpo, kto, *others))


def refusals(folder, out):
    for kind, options, message in [
        ("grpo", {"trainer": {"layout": Layout(tensor=2)}}, "prompts and rewards of its own"),
        ("grpo", {"cast_lm_head_to_fp32": True}, "casts the model"),
        ("grpo", {"trainer": {"replay_routing": True}, "use_vllm": True, "vllm_mode": "colocate"}, "no record"),
        ("distillation", {"teacher": {"a": folder, "b": folder}}, "several teachers"),
    ]:
        with pytest.raises(UsageError, match=message):
            make(kind, folder, out, **options)
    trainer = make(
        "grpo", folder, out, beta=0.1, sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=1.0
    )
    assert all(line[3] < 1e-6 for line in finish(trainer))  # the KL term
    assert (trainer.args.beta, trainer.args.sync_ref_model) == (0.1, True)


def test_settings_are_honored_or_refused(saved, tmp_path):
    on_ranks(2, refusals, saved("mixtral"), tmp_path)


def with_a_compressor_that_takes_no_mask(folder, out):
    mock.patch.object(padding, "argument_names", return_value=["hidden_states"]).start()
    for kind in ("grpo", "distillation"):
        with pytest.raises(UsageError, match="pools that padding"):
            make(kind, folder, out, teacher=folder)


@pytest.mark.slow
def test_a_model_whose_completions_would_depend_on_padding_is_refused(saved, tmp_path):
    on_ranks(1, with_a_compressor_that_takes_no_mask, saved("deepseek4"), tmp_path)
