"""Training on images through the script, against plain transformers on each example alone."""

import json
import os
import re
import warnings
from datetime import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file

from moe_parallel import UsageError, cli
from moe_parallel.cli import args
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.options.run import Options
from moe_parallel.train import trainer
from moe_parallel.verify.run import verify
from tests.building import data_of
from tests.cli.commands import command
from tests.data.reading import write
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import whole
from tests.releases import load_release, read_json, stored
from tests.train.jobs import EXACT, job
from tests.vision_models import FAMILIES, draw, drawn_rows, plain_inputs, rows_of_paths

PROJECTOR = re.compile("merger|embed_vision")
IN_A_TOWER = re.compile("visual|vision")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return write(folder / "rows.jsonl", drawn_rows(folder))


def plain_loss(model, folder, data):
    """The labels are ours, and tests/data/test_images.py holds them."""
    examples = data_of(Options.of(data_path=(str(data),)), folder, datetime.now()).training
    total = 0
    for line, example in zip(data.read_text().splitlines(), examples, strict=True):
        for path, row in zip(example.paths, rows_of_paths(json.loads(line), example), strict=True):
            inputs = plain_inputs(folder, data.parent, row)
            assert inputs["input_ids"][0].tolist() == path.input_ids.tolist()
            logits = model(**inputs, use_cache=False).logits[0, :-1]
            total += F.cross_entropy(logits, torch.tensor(path.labels[1:]).long(), reduction="sum")
    return total / int(examples.targets.sum())


def first_gradients(folder, data, out, flags):
    real, grads = trainer.Trainer._gradients, {}

    def noting(self):
        grads.update({name: whole(p.grad) for name, p in self.model.named_parameters() if p.requires_grad})
        return real(self)

    mock.patch.object(trainer.Trainer, "_gradients", noting).start()
    lines, notices = job(folder, data, out, f"{EXACT} --max_steps 1 --gradient_accumulation_steps 8 {flags}")
    return lines[:1], grads, notices


PACKED = "--packing --max_seq_length 400"


@pytest.mark.parametrize(
    ("family", "launch", "ranks", "flags"),
    [
        *((family, on_ranks, 2, PACKED) for family in FAMILIES),
        slow(
            "qwen3_vl", on_ranks, 4, "--tensor_degree 2 --loss_parallel --train_vision all --merge_micro_batches False"
        ),
        slow("qwen3_vl", on_ranks, 4, f"{PACKED} --context_degree 2 --train_vision all"),
        slow("qwen3_vl", on_ranks, 2, f"{PACKED} --tensor_degree 2 --sequence_parallel --train_vision all"),
        slow("qwen3_5", on_ranks, 4, f"{PACKED} --context_degree 2 --train_vision all"),
        slow("gemma4", on_ranks, 2, f"{PACKED} --tensor_degree 2 --attn_implementation eager --train_vision all"),
        pytest.param("gemma4", on_gpus, 1, PACKED, marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("qwen3_vl", on_gpus, 2, PACKED, marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_a_step_has_the_gradients_of_one_process(vision_model, data, tmp_path, family, launch, ranks, flags):
    folder = vision_model(family)
    [line], grads, notices = launch(ranks, first_gradients, folder, data, tmp_path / "out", flags)[0]
    assert "6 examples have images, 8 in all" in notices
    plain = load_release(folder)
    (loss := plain_loss(plain, folder, data)).backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    trained = {
        n: p
        for n, p in plain.named_parameters()
        if "all" in flags.split() or PROJECTOR.search(n) or not IN_A_TOWER.search(n)
    }
    assert grads.keys() == trained.keys()
    for name, parameter in trained.items():
        assert (grads[name] - parameter.grad).norm() < 5e-5 * parameter.grad.norm() + 1e-7, name
    assert all(grads[name].any() for name in grads if PROJECTOR.search(name))
    before, after = stored(folder), stored(tmp_path / "out")
    changed = {key for key in before if IN_A_TOWER.search(key) and not torch.equal(before[key], after[key])}
    assert changed >= set(filter(PROJECTOR.search, before))
    assert all(map(PROJECTOR.search, changed)) != ("all" in flags.split())
    assert (tmp_path / "out/preprocessor_config.json").exists()


def lora_and_resume(folder, data, out, extra):
    warnings.simplefilter("ignore")
    flags = f"{EXACT} {PACKED} --use_lora all --lora_r 3 --learning_rate 0.01 --max_steps 4 --save_steps 2 {extra}"
    flags += f" --projector_learning_rate 1e-3 --merge_lora --eval_data_path {data}"
    lines, _ = job(folder, data, out / "whole", flags)
    job(folder, data, out / "resumed", f"{flags} --resume_from_checkpoint {out}/whole/checkpoint-2")
    subjects = (f"--checkpoint {out}/whole/checkpoint-4", f"--adapter {out}/whole/adapter")
    shown = [command("eval", [*words.split(), "--data_path", data])[0] for words in subjects]
    options = args.parse(Options, f"{flags} --model_name_or_path {folder} --data_path {data}".split())
    assert [verdict for verdict in verify(options, join_process_group(), False, 1) if not verdict.passes] == []
    return [line["eval_loss"] for line in (*lines, *map(json.loads, filter(None, shown))) if "eval_loss" in line]


@pytest.mark.parametrize(
    ("family", "extra"),
    [("qwen3_vl", ""), slow("gemma4", "--lora_target_modules q_proj,v_proj"), slow("qwen3_5", "--train_vision all")],
)
def test_lora_resumes_and_its_results_load(vision_model, data, tmp_path, family, extra):
    folder = vision_model(family)
    losses = on_ranks(2, lora_and_resume, folder, data, tmp_path, extra)[0]
    torch.testing.assert_close(stored(tmp_path / "resumed"), stored(tmp_path / "whole"), rtol=0, atol=0)
    adapted = PeftModel.from_pretrained(load_release(folder), tmp_path / "whole/adapter")
    losses += [plain_loss(model, folder, data).item() for model in (adapted, load_release(tmp_path / "whole"))]
    assert losses == pytest.approx([losses[0]] * 5, rel=1e-4)
    of_tower = [
        key for key in load_file(tmp_path / "whole/adapter/adapter_model.safetensors") if IN_A_TOWER.search(key)
    ]
    assert any(map(PROJECTOR.search, of_tower))
    assert any(".lora_" in key for key in of_tower) == ("all" in extra)
    before, after = stored(folder), stored(tmp_path / "whole")
    assert 1e-3 < max((before[key] - after[key]).abs().max() for key in filter(PROJECTOR.search, before)) < 3e-3


def from_a_text_adapter(folder, data, out):
    warnings.simplefilter("ignore")
    text = write(out / f"text-{torch.distributed.get_rank()}.jsonl", [{"text": "Only words."}] * 2)
    job(folder, text, out / "text", f"{EXACT} --use_lora all --learning_rate 0.05")
    flags = f"{EXACT} --adapter_name_or_path {out}/text --max_steps 1 --gradient_accumulation_steps 8"
    for refused, message in [
        ("--packing --packing_strategy wrapped", "would cut images apart"),
        ("--train_vision all", "the adapter has nothing in the vision tower"),
        ("--projector_learning_rate 0.1", "no projector trains"),
        ("--use_images False", "a turn has an image, and this run takes no images"),
    ]:
        with pytest.raises(UsageError, match=message):
            job(folder, data, out / "never", f"{flags} {refused}")
    with pytest.raises(UsageError, match="--train_vision is set, but the run trains on no images"):
        job(folder, text, out / "never", "--train_vision all")
    return job(folder, data, out / "images", flags)[0][0]["loss"]


@pytest.mark.slow
def test_an_adapter_of_text_goes_on_with_images(vision_model, data, tmp_path):
    folder = vision_model("qwen3_5")
    [loss] = on_ranks(1, from_a_text_adapter, folder, data, tmp_path)
    adapted = PeftModel.from_pretrained(load_release(folder), tmp_path / "text")
    assert loss == pytest.approx(plain_loss(adapted, folder, data).item(), rel=1e-5)


def verdicts_of(folder, data):
    flags = f"{EXACT} --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --merge_micro_batches False"
    options = args.parse(Options, f"{flags} --model_name_or_path {folder} --data_path {data}".split())
    return verify(options, join_process_group(), False, 1)


def test_verify_tells_examples_apart_that_differ_only_in_their_images(vision_model, tmp_path):
    for number in range(4):
        draw(number, (32, 32)).save(tmp_path / f"{number}.png")
    data = write(
        tmp_path / "rows.jsonl", [{"question": "Red?", "answer": "Yes", "image": f"{n}.png"} for n in range(4)]
    )
    [verdicts] = on_ranks(1, verdicts_of, vision_model("qwen3_vl"), data)
    assert "routing" in {verdict.name for verdict in verdicts}
    assert [verdict for verdict in verdicts if not verdict.passes] == []


def resumed_on_other_images(folder, scratch):
    data = write(scratch / "rows.jsonl", drawn_rows(scratch))
    flags = f"{EXACT} --use_lora attn-only --max_steps 2 --save_steps 1 --max_image_pixels 2048"
    job(folder, data, scratch / "out", flags)
    flags += f" --resume_from_checkpoint {scratch}/out/checkpoint-1"
    with pytest.raises(UsageError, match="its images, or the size to which they are scaled, differ"):
        job(folder, data, scratch / "again", f"{flags} --max_image_pixels 2049")
    for path in scratch.glob("*.png"):
        Image.open(path).rotate(180).save(path)
    with pytest.raises(UsageError, match="its images"):
        job(folder, data, scratch / "again", flags)


def test_a_resume_notices_other_images_and_an_export_keeps_their_limit(vision_model, tmp_path):
    on_ranks(1, resumed_on_other_images, vision_model("qwen3_vl"), tmp_path)
    cli.main(["export", "--adapter", str(tmp_path / "out"), "--output_dir", str(tmp_path / "merged")])
    cli.main(["export", "--checkpoint", str(tmp_path / "out/checkpoint-1"), "--output_dir", str(tmp_path / "first")])
    for name in ("out", "merged", "first"):
        assert read_json(tmp_path / name, "preprocessor_config.json")["size"]["longest_edge"] == 2048


def images_on_nodes_that_share_no_cache(folder, data):
    os.environ.update(MOE_PARALLEL_CACHE=str(data.parent / f"cache{dist.get_rank()}"), LOCAL_RANK="0")
    return data_of(Options.of(data_path=(str(data),)), folder, datetime(2001, 2, 3), torch.device("cpu")).digest


def test_another_nodes_copy_of_the_cache_follows_changed_images(vision_model, tmp_path):
    data = write(tmp_path / "rows.jsonl", drawn_rows(tmp_path))
    before = on_ranks(2, images_on_nodes_that_share_no_cache, vision_model("qwen3_vl"), data)
    for path in tmp_path.glob("*.png"):
        Image.open(path).rotate(180).save(path)
    first, second = on_ranks(2, images_on_nodes_that_share_no_cache, vision_model("qwen3_vl"), data)
    assert first == second != before[1]
