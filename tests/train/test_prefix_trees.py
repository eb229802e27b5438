"""A run on conversations that are split by turn, and on shared prefixes, trains what its paths would one by one."""

import json
from unittest import mock

import pytest
import torch

from moe_parallel import cli
from moe_parallel.checkpoint import folder as checkpoint_folder
from moe_parallel.data.examples import Example
from moe_parallel.state import get_state
from moe_parallel.train import trainer
from tests.data.reading import chat, write
from tests.data.templates import REWRITING
from tests.forests import random_forest
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain, mean_loss, whole
from tests.releases import read_json
from tests.train.jobs import EXACT, job, write_rows
from tests.vision_models import draw

FLAGS = f"{EXACT} --logging_steps 1 --shuffle False --max_steps 1"


def conversation(turns, topic="tides"):
    answers = ({"role": "assistant", "content": f"It is {n}.", "reasoning_content": "Hm."} for n in range(turns))
    return chat("s:Be brief, and polite.", *(turn for n, a in enumerate(answers) for turn in (f"u:{topic} {n}?", a)))


@pytest.fixture
def chats(tmp_path):
    """The rows, and the flags of a template that rewrites their history."""
    (template := tmp_path / "chat.jinja").write_text(
        REWRITING.replace("<|return|>", "</s>").replace("<|", "<").replace("|>", ">")
    )
    return write(
        tmp_path / "chats", [conversation(turns, f"t{turns}") for turns in (3, 1, 6, 2)]
    ), f"--chat_template {template}"


def first_step(folder, rows, out, flags):
    """Return the first step's metrics and gradients, the notices, and the most tokens that a micro-batch may have."""
    real, grads, planned = trainer.Trainer._gradients, {}, []

    def noting(self):
        grads.update({name: whole(p.grad) for name, p in self.model.named_parameters() if p.requires_grad})
        planned.append(get_state(self.model).config.max_tokens)
        return real(self)

    with mock.patch.object(trainer.Trainer, "_gradients", noting):
        lines, notices = job(folder, rows, out, f"{FLAGS} --save_model False {flags}")
    return lines[0] if lines else None, grads, notices, planned[0]


def both_ways(folder, rows, out, flags):
    return [first_step(folder, rows, out / name, f"{flags} --share_prefixes {name}") for name in ("True", "False")]


def assert_same_gradients(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, grad in expected.items():
        assert (actual[name] - grad).norm() <= tolerance * grad.norm() + 1e-7, name


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--per_device_train_batch_size 2"),
        slow(2, "--packing --max_seq_length 330 --per_device_train_batch_size 2"),
        slow(4, "--context_degree 2 --gradient_accumulation_steps 2"),
    ],
)
def test_a_step_has_the_gradients_of_the_paths_that_data_prints(saved, chats, tmp_path, capsys, ranks, flags):
    (rows, template), folder = chats, saved("qwen3")
    cli.main(f"data --model_name_or_path {folder} --data_path {rows} {template} --json".split())
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    paths = [Example(*(torch.tensor(line[name]).numpy() for name in ("input_ids", "labels"))) for line in lines]
    assert len(paths) == 12
    (loss := mean_loss(plain := load_plain(folder), paths)).backward()
    shared, apart = on_ranks(ranks, both_ways, folder, rows, tmp_path, f"{template} {flags}")[0]
    for line, grads, notices, _ in (shared, apart):
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert_same_gradients(grads, {name: p.grad for name, p in plain.named_parameters()})
        assert "3 conversations, so they are trained turn by turn, as 11 paths" in notices
    assert shared[0]["shared_token_share"] > 0.4
    assert apart[0]["shared_token_share"] == 0


def test_data_says_how_many_tokens_are_computed(saved, tmp_path, capsys):
    examples = [Example(ids := torch.tensor([*range(2, 102), 110 + row]).numpy(), ids) for row in range(8)]
    words = f"data --model_name_or_path {saved('dense')} --data_path {write_rows(tmp_path / 'rows', examples)}"
    for flags, expected in (
        ("4", "208 of 808 tokens"),
        ("1", "all 808 tokens"),
        ("4 --share_prefixes False", "all 808"),
    ):
        cli.main(f"{words} --per_device_train_batch_size {flags}".split())
        assert f"Computed in training: {expected}" in capsys.readouterr().out


def test_the_memory_plan_counts_the_computed_tokens(saved, tmp_path):
    examples = [Example(ids := torch.tensor([*range(2, 102), 110 + row]).numpy(), ids) for row in range(8)]
    rows = write_rows(tmp_path / "rows", examples)
    shared, apart = on_ranks(1, both_ways, saved("mixtral"), rows, tmp_path, "--per_device_train_batch_size 8")[0]
    assert (shared[3], apart[3]) == (135, 808)
    assert shared[0]["mean_token_accuracy"] == pytest.approx(apart[0]["mean_token_accuracy"])
    assert_same_gradients(shared[1], apart[1])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mixtral", "--router_aux_loss_coef 0.5 --router_z_loss_coef 0.3"),
        slow("mixtral", "--use_lora all --quantize_experts fp8 --lora_r 4"),
        slow("mixtral", "--use_megablocks_sharding"),
        slow("mixtral", "--use_tp_sharding"),
        slow("mixtral", "--activation_checkpointing full --attn_implementation eager"),
        slow("jetmoe", "--expert_degree 1"),
    ],
)
def test_sharing_changes_no_result(saved, tmp_path, name, flags):
    rows, flags = write_rows(tmp_path / "rows", random_forest(3, 16)), f"--per_device_train_batch_size 8 {flags}"
    shared, apart = on_ranks(2, both_ways, saved(name), rows, tmp_path, flags)[0]
    assert shared[0]["shared_token_share"] > 0.3
    for metric in {"loss", "aux_loss", "z_loss"} & apart[0].keys():
        assert shared[0][metric] == pytest.approx(apart[0][metric], rel=1e-5)
    assert_same_gradients(shared[1], apart[1])


def biases_after_steps(folder, rows, out):
    flags = f"{FLAGS} --max_steps 3 --per_device_train_batch_size 4 --router_bias_update_rate 0.02 --learning_rate 0"
    for name in ("True", "False"):
        job(folder, rows, out / name, f"{flags} --share_prefixes {name}")


def test_the_bias_update_counts_a_token_as_often_as_it_occurs(saved, tmp_path):
    on_ranks(2, biases_after_steps, saved("deepseek"), write_rows(tmp_path / "rows", random_forest(4, 24)), tmp_path)
    shared, apart = (load_plain(tmp_path / name).state_dict() for name in ("True", "False"))
    torch.testing.assert_close(shared, apart, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "shares"), [("qwen3_vl", True), slow("qwen3_5", True), slow("gemma4", False)])
def test_equal_text_with_other_images_is_not_shared(vision_model, tmp_path, family, shares):
    for number in range(2):
        draw(number, (24, 24)).save(tmp_path / f"{number}.png")

    def row(image, answer):
        parts = [{"type": "text", "text": "Look at this picture: "}, {"type": "image", "image": f"{image}.png"}]
        return chat({"role": "user", "content": [*parts, {"type": "text", "text": " What is it?"}]}, f"a:{answer}")

    rows = write(tmp_path / "rows", [row(1, "A dot."), row(0, "A dot."), row(1, "A ring."), row(0, "A ball.")])
    flags = "--per_device_train_batch_size 4 --train_vision all"
    shared, apart = on_ranks(1, both_ways, vision_model(family), rows, tmp_path, flags)[0]
    assert (shared[0]["shared_token_share"] > 0.4) == shares
    assert shared[2].count("is computed for each") == (not shares)
    assert shared[0]["loss"] == pytest.approx(apart[0]["loss"], rel=1e-5)
    assert_same_gradients(shared[1], apart[1], 5e-5)


def resumed_from_an_earlier_release(folder, rows, out, flags):
    flags = f"{FLAGS} {flags} --max_steps 3 --save_steps 1"
    expected = job(folder, rows, out / "old", f"{flags} --split_turns False")[0]
    manifest = read_json(checkpoint := out / "old/checkpoint-1", checkpoint_folder.MANIFEST)
    extra = manifest["state"]["extra"]
    del extra["options"]["split_turns"], extra["identity"]["data"]["--split_turns"]
    content = {key: value for key, value in manifest.items() if key not in ("format", "xxh3")}
    (checkpoint / checkpoint_folder.MANIFEST).write_text(
        json.dumps(manifest | {"xxh3": checkpoint_folder._content_checksum(content)})
    )
    first = job(folder, rows, out / "first", f"{flags} --resume_from_checkpoint {checkpoint}")[0]
    second = job(folder, rows, out / "second", f"{flags} --resume_from_checkpoint {out}/first/checkpoint-2")[0]
    return [[line["loss"] for line in lines if "loss" in line] for lines in (expected, first, second)]


def test_a_run_of_an_earlier_release_goes_on_with_whole_conversations(saved, chats, tmp_path):
    [(expected, first, second)] = on_ranks(
        1, resumed_from_an_earlier_release, saved("mixtral"), chats[0], tmp_path, chats[1]
    )
    assert (first, second) == (expected[1:], expected[2:])
