"""Models with more than text, where one rank's batch has no image."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText

from examples.vision import Captioner
from moe_parallel import Layout, UsageError, clip_grad_norm_, load_model, parallelize, prepare_peft, save_pretrained
from moe_parallel.integrations.models import build_named
from moe_parallel.lora.formats import load_adapter
from moe_parallel.models.shrink import FEW_HEADS_AND_EXPERTS, shrunk
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.pretrained.adapter import open_adapter
from tests import tiny_models
from tests.building import build_model
from tests.lora.stock import in_stock_layout
from tests.marks import slow
from tests.parallel.encoders import tiny_encoder
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain

IMAGE, START = 260, 261


@pytest.fixture(scope="module")
def qwen_vl(tmp_path_factory):
    text = tiny_models.COMMON | tiny_models.CONFIGS["qwen3"][1] | {"head_dim": 12}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 24, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": START}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision, **tokens)
    folder = tiny_models.save(AutoModelForImageTextToText.from_config(config), tmp_path_factory.mktemp("vision"))
    Path(folder, "preprocessor_config.json").write_text("{}")
    return folder


def batch_for(kind, step, number):
    """The image goes from one batch to the other."""
    draw = torch.Generator().manual_seed(10 * step + number)
    ids = torch.randint(2, 250, (1, 9), generator=draw)
    if (step + number) % 2:
        return {"input_ids": ids} | ({"labels": ids} if kind == "qwen" else {})
    if kind != "qwen":
        return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 56, 56, generator=draw)}
    ids[0, 1], ids[0, 2:6] = START, IMAGE
    image = {"pixel_values": torch.randn(16, 24, generator=draw), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == IMAGE).long(), **image}


def steps_of(model, kind, numbers, clip):
    steps = []
    for step in range(3):
        outputs = [model(**batch_for(kind, step, number)) for number in numbers]
        loss = sum(getattr(output, "loss", output) for output in outputs) / len(outputs)
        loss.backward()
        if dist.is_initialized():
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        steps.append(finish_step(model, loss, clip))
    return steps


def load_qwen(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager").train()


def train_qwen(folder, out, layout):
    model = parallelize(load_qwen(folder), layout)
    steps = steps_of(model, "qwen", [layout.batch_share(dist.get_rank(), dist.get_world_size())[0]], clip_grad_norm_)
    save_pretrained(model, out)
    with pytest.raises(UsageError, match="needs a text model"):
        load_model(folder, fsdp_mode="graph")
    return steps


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, Layout()),
        slow(4, Layout(2, tensor=2)),
        slow(4, Layout(context=2)),
        slow(4, Layout(tensor=2, sequence_parallel=True)),
    ],
)
def test_qwen3_vl_matches_one_process(qwen_vl, tmp_path, ranks, layout):
    expected = steps_of(plain := load_qwen(qwen_vl), "qwen", [0, 1], torch.nn.utils.clip_grad_norm_)
    assert expected[0]["grads"]["model.visual.patch_embed.proj.weight"].any()
    for actual in on_ranks(ranks, train_qwen, qwen_vl, tmp_path, layout):
        assert_same_steps(actual, expected)
    torch.testing.assert_close(load_qwen(tmp_path).state_dict(), plain.state_dict())
    assert (tmp_path / "preprocessor_config.json").exists()


def train_captioner(folder, adapter):
    language = load_plain(folder).requires_grad_(False)
    if adapter:
        language = prepare_peft(language, open_adapter(adapter).config)
        load_adapter(language, open_adapter(adapter), torch.device("cpu"))
    model = Captioner(tiny_encoder(), language)
    if dist.get_rank():
        model.projector.reset_parameters()
    return in_stock_layout(steps_of(parallelize(model), "own", [dist.get_rank()], clip_grad_norm_))


@pytest.mark.parametrize("name", ["mixtral", "mixtral+"])
def test_a_module_of_the_users_own_matches_one_process(case, name):
    folder, adapter, _ = case(name)[0]
    language = load_plain(folder).requires_grad_(False)
    language = PeftModel.from_pretrained(language, adapter, is_trainable=True) if adapter else language
    expected = steps_of(Captioner(tiny_encoder(), language), "own", [0, 1], torch.nn.utils.clip_grad_norm_)
    for actual in on_ranks(2, train_captioner, folder, adapter):
        assert_same_steps(actual, expected)


def test_a_trainer_builds_the_class_that_was_released(tmp_path):
    config = shrunk(
        AutoConfig.for_model("qwen3_5_moe", architectures=["Qwen3_5MoeForConditionalGeneration"]), FEW_HEADS_AND_EXPERTS
    )
    config.save_pretrained(tmp_path)
    assert type(build_named(str(tmp_path), None)).__name__ == config.architectures[0]
    assert type(build_model(tmp_path, torch.float32)).__name__ == "Qwen3_5MoeForCausalLM"


def test_a_tower_adds_nothing_to_the_flops_of_text(qwen_vl):
    model = AutoModelForImageTextToText.from_pretrained(qwen_vl)
    text_only = tiny_models.build("qwen3", head_dim=12)
    assert FlopCounter.of(model).count([9], 5) == FlopCounter.of(text_only).count([9], 5)
