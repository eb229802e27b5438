"""The trainers give one process's result also where stock transformers and TRL do not."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset
from packaging.version import Version
from peft import LoraConfig
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from moe_parallel import Layout, integrations, load_model
from moe_parallel.loss.routers import RouterLossWeights, add_router_losses, load_balancing_loss_share
from moe_parallel.models.moe.find import find_experts, unsupported_reason
from moe_parallel.models.shrink import FEW_HEADS_AND_EXPERTS, shrunk
from moe_parallel.pretrained.processor import read_processor
from moe_parallel.pretrained.repo import Repo
from moe_parallel.verify.run import save_random_model
from tests import families, tiny_models
from tests.building import build_model
from tests.integrations.online import make
from tests.integrations.trainers import LORA, build, trl
from tests.marks import slow
from tests.quantized_releases import WIDE
from tests.ranks import on_ranks
from tests.reference import load_plain, whole
from tests.releases import load_release
from tests.vision_models import draw

ROWS = [[5 + (7 * row + place * place) % 90 for place in range(size)] for row, size in enumerate((3, 3, 4, 40))]
ONE_STEP = {"max_steps": 1, "save_strategy": "no", "max_grad_norm": 0, "train_sampling_strategy": "sequential"}

needs_router_outputs = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="these classes have no auxiliary loss in transformers 5.17",
)


class KeepsGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **others):
        self.gradients = {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def first_step(kind, folder, out, shifts=False, **changes):
    warnings.simplefilter("ignore")
    shards = not any(map(unsupported_reason, find_experts(build_model(folder, None)).values()))
    rows = [{"input_ids": ids, "labels": ids} for ids in ROWS]
    parts = {"train_dataset": Dataset.from_list(rows), "eval_dataset": None, "callbacks": [kept := KeepsGradients()]}
    changes |= {} if kind == "plain" else {"router_aux_loss_coef": 0.0}
    changes["gradient_checkpointing"] = kind != "plain" and build_model(folder, None).supports_gradient_checkpointing
    layout = Layout(expert=2 if shards else 1)
    trainer = build(kind, folder, out, layout, trainer=parts, per_device_train_batch_size=1, **ONE_STEP, **changes)
    if shifts:  # as a collator for sequence parallelism does, which makes the model's own loss run
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: (
            (batch := dict(collate(rows)))
            | {"shift_labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}
        )
    trainer.train()
    return trainer.state.log_history[0]["loss"], kept.gradients


def assert_is_the_mean_over_all_targets(folder, result, smoothing=0.0):
    model, total = load_release(folder).train(), 0
    for ids in map(torch.tensor, ROWS):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum", label_smoothing=smoothing)
    (loss := total / sum(len(ids) - 1 for ids in ROWS)).backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert result[0] == pytest.approx(loss.item(), rel=1e-4)
    errors = torch.stack([(result[1][name] - gradient).norm() for name, gradient in expected.items()])
    assert errors.norm() < 1e-3 * torch.stack([gradient.norm() for gradient in expected.values()]).norm()


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("qwen3_5", "sft", {}),
        slow("gemma4", "plain", {}),
        ("qwen3_vl", "plain", {"shifts": True}),
        slow("gemma4", "sft", {}),
        slow("qwen3_vl", "sft", {}),
        slow("qwen3_5", "plain", {"label_smoothing_factor": 0.1}),
    ],
    ids=str,
)
def test_a_class_with_a_tower_trains_on_the_mean_over_all_targets(vision_model, tmp_path, family, kind, changes):
    result = on_ranks(2, first_step, kind, folder := vision_model(family), tmp_path, **changes)[0]
    assert_is_the_mean_over_all_targets(folder, result, changes.get("label_smoothing_factor", 0.0))


@pytest.mark.slow
@pytest.mark.parametrize("name", families.find_families())
def test_every_family_trains_on_the_mean_over_all_targets(tmp_path, name):
    config = shrunk(CONFIG_MAPPING[name](**families.SETTINGS.get(name, {})), FEW_HEADS_AND_EXPERTS)
    if name == "phimoe":  # whose routers would draw their experts
        config.router_jitter_noise = 0.0
    if released := MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None):
        config.architectures = [released.__name__]
    save_random_model(config, folder := tmp_path / "model", torch.float32)
    assert_is_the_mean_over_all_targets(folder, on_ranks(2, first_step, "sft", str(folder), tmp_path / "out")[0])


class WithItsOwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def on_equal_rows(folder, out, parent, has_own_loss):
    """The mean of these rows' means is right, so that transformers is the reference."""
    model, tokenizer = load_release(folder), tiny_models.tokenizer()
    vars(model.config.text_config).update(output_router_logits=True, router_aux_loss_coef=1.0)
    rows = Dataset.from_list([{"input_ids": ROWS[-1][n : n + 9], "labels": ROWS[-1][n : n + 9]} for n in range(4)])
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1, "use_cpu": True}
    cls = type("Mine", (WithItsOwnLoss, parent), {}) if has_own_loss else parent
    trainer = cls(model, TrainingArguments(str(out), **settings, **ONE_STEP), DataCollatorForSeq2Seq(tokenizer), rows)
    trainer.train()
    return [trainer.state.log_history[0][key] for key in ("loss", "grad_norm")]


def ours_and_stock(folder, out):
    return [
        [on_equal_rows(folder, out, parent, has_own_loss) for has_own_loss in (False, True)]
        for parent in (integrations.MoETrainer, Trainer)
    ]


@needs_router_outputs
def test_the_auxiliary_loss_and_a_loss_of_the_users_keep_their_scale(vision_model, tmp_path):
    torch.testing.assert_close(*on_ranks(1, ours_and_stock, vision_model("qwen3_vl"), tmp_path)[0], rtol=1e-4, atol=0)


def aux_losses(name):
    model = tiny_models.build(name, experts_implementation="eager")
    logits = [torch.randn(5, 4, generator=torch.Generator().manual_seed(0))]
    returned = model(torch.tensor([[3, 4, 5]]), output_router_logits=True).router_logits[0]
    torch.testing.assert_close(returned.sum(-1), torch.ones_like(returned.sum(-1)))
    top_k = model.config.get_text_config().top_k_experts
    weights = RouterLossWeights.in_config(model)
    return add_router_losses(
        torch.zeros(()), model, [logits[0].softmax(-1)], None, weights
    ).aux_loss, load_balancing_loss_share(logits, torch.ones(5), top_k)


@needs_router_outputs
def test_a_trainer_takes_the_log_of_routers_that_return_probabilities():
    torch.testing.assert_close(*on_ranks(1, aux_losses, "gemma4")[0])


def first_losses(folder, out):
    def first_loss(model, **parts):
        trainer = build("dpo", model, out, trainer=parts, router_aux_loss_coef=0.0, **ONE_STEP)
        trainer.train()
        return trainer.state.log_history[0]["loss"]

    def tuned():
        trainer = build("sft", folder, out, max_steps=2, save_strategy="no")
        trainer.train()
        return trainer.model

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "rope_theta": 1e4}
    quantized = load_model(folder, dtype=torch.float32, peft_config=LoraConfig(**LORA), quantize_experts="nf4")
    same = [
        first_loss(tuned()),
        first_loss(load_plain(folder, rope_parameters=yarn, head_dim=WIDE["hidden_size"] // 4)),
    ]
    same += [first_loss(tiny_models.build("mixtral", initializer_range=0.1)), first_loss(quantized, ref_model=folder)]
    for name, parameter in (changed := load_plain(folder)).named_parameters():
        if "experts" in name:
            parameter.requires_grad_(False).mul_(1.5)
    same += [first_loss(changed, quantize_experts="nf4"), first_loss(load_plain(folder).to(torch.bfloat16).float())]
    grpo = make("grpo", tuned(), out, beta=0.1, max_steps=1, save_strategy="no")
    grpo.train()
    return same, first_loss(tuned(), ref_model=folder), grpo.state.log_history[0]["kl"]


@pytest.mark.slow
def test_the_reference_is_the_policy_as_it_starts_unless_another_is_given(saved, tmp_path):
    same, other, divergence = on_ranks(2, first_losses, saved("mixtral", **WIDE), tmp_path)[0]
    assert same == pytest.approx([math.log(2)] * 6, abs=1e-5)
    assert other != pytest.approx(math.log(2), abs=1e-2)
    assert divergence < 1e-8


def with_a_reference_that_follows(folder, out, layout, resume=None):
    trainer = build("dpo", folder, out, layout, sync_ref_model=True, ref_model_sync_steps=1)
    trainer.train(resume)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.slow
def test_a_reference_that_follows_the_policy_is_resumed_too(saved, tmp_path):
    folder, checkpoint = saved("qwen2"), str(tmp_path / "first/checkpoint-2")
    expected = on_ranks(2, with_a_reference_that_follows, folder, tmp_path / "first", None)[0]
    resumed = on_ranks(2, with_a_reference_that_follows, folder, tmp_path / "again", Layout(expert=1), checkpoint)[0]
    assert resumed == pytest.approx(expected, rel=1e-4)


def with_one_image(folder, out, stock):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = read_processor(Repo(folder), AutoConfig.from_pretrained(folder), tokenizer)
    processor.chat_template = tokenizer.chat_template
    rows = [{"prompt": [{"role": "user", "content": f"Shape {n}?"}], "images": [draw(n)] * (1 - n)} for n in range(2)]
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": processor}
    settings = {"max_steps": 1, "save_strategy": "no", "shuffle_dataset": False, "router_aux_loss_coef": 0.0}
    settings["per_device_train_batch_size"] = 4 // dist.get_world_size()
    trainer = make("grpo", load_release(folder) if stock else folder, out, stock=stock, trainer=parts, **settings)
    trainer.train()
    assert isinstance(trainer, trl.GRPOTrainer)
    return trainer.state.log_history[0]["grad_norm"], [len(images) for images in trainer._logs["images"]]


def test_grpo_goes_on_where_only_one_rank_has_an_image(vision_model, tmp_path):
    [(norm, logged)] = on_ranks(1, with_one_image, folder := vision_model("qwen3_5"), tmp_path, True)
    assert norm > 0
    assert on_ranks(2, with_one_image, folder, tmp_path, False)[0] == (pytest.approx(norm, rel=1e-4), logged)
