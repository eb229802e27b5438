"""The docs' links lead somewhere, their flags exist, and their commands and code run on a tiny model."""

import contextlib
import io
import json
import os
import re
import shlex
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from torch.distributed.fsdp import fully_shard

import moe_parallel
from moe_parallel import load_model
from moe_parallel.cli import app, args
from moe_parallel.data.sources.find import SAMPLE
from moe_parallel.options.commands import COMMANDS
from tests import tiny_models
from tests.cli.processes import LOCAL, SCRIPT, TORCHRUN, finish, in_scratch_on_cpu  # noqa: F401
from tests.paths import ROOT
from tests.ranks import on_ranks
from tests.reference import load_plain

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def pages_with(found):
    return [pytest.param(p, id=p.name, marks=pytest.mark.slow) for p in PAGES if found(p)]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """Each is whether it is a whole command for one node, and its words after the program."""
    for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        if (found := re.search(r"(?:^moe-parallel|(train)_moe.py) (.*)", line)) and not re.search(
            r"\.\.\.|\bDIR\b", line
        ):
            yield "--nnodes" not in line, [*filter(None, [found[1]]), *shlex.split(found[2], comments=True)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
            anchor
        )
    for _, (command, *words) in commands(page):
        args.parse(COMMANDS[command][0], app._runs_as_a_flag(words) if command == "report" else words)


@pytest.mark.parametrize("page", pages_with(lambda page: page != TUTORIAL and any(commands(page))))
def test_the_commands_run(page, saved):
    smaller = {
        "--expert_degree": "2",
        "--save_steps": "1",
        "--checkpoint": "out/checkpoint-2",
        "--data_path": str(SAMPLE),
        "--eval_data_path": str(SAMPLE),
        "--dataset_name": str(SAMPLE),
        "--model_name_or_path": saved("granite"),
    }
    for local, (command, *words) in commands(page):
        words = [smaller.get(before, word) for before, word in zip(["", *words], words, strict=False)]
        if command != "report" and "--model_name_or_path" not in words:
            words += ["--model_name_or_path", saved("granite")]
        words += ["--max_steps", "2"] * (command == "train")
        program = [*TORCHRUN, *LOCAL, SCRIPT] if command == "train" else [sys.executable, "-m", "moe_parallel", command]
        if local:
            done = finish(*program, *words)
            assert done.returncode == 0, (words, done.stderr[-2000:])


def run_blocks(codes, folder, scratch):
    os.chdir(scratch)
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(2, 12)[None])
    for code in codes:
        given = {
            "torch": torch,
            "fully_shard": fully_shard,
            "name": folder,
            "batch": batch,
            "batches": [batch],
            "step": 1,
        }
        given |= {
            "dataset": Dataset.from_dict({"text": ["one two"] * 32}),
            "settings": {"use_cpu": True, "bf16": False},
        }
        given["model"] = load_plain(folder) if "shard_moe(" in code else load_model(folder)
        given["optimizer"] = torch.optim.AdamW(given["model"].parameters())
        given["scheduler"] = torch.optim.lr_scheduler.LinearLR(given["optimizer"])
        given["shard_moe"] = moe_parallel.shard_moe
        exec(code.replace("expert=8", "expert=2"), given)


def under_the_name(name, tiny_model, scratch):
    """Make a model's name on the hub lead to a tiny model, in a folder of that name."""
    (folder := scratch / name).parent.mkdir()
    folder.symlink_to(tiny_model)
    return folder


def test_the_readmes_loop_runs_as_it_is_pasted(saved, tmp_path):
    [code] = blocks(PAGES[0], "python")
    model = under_the_name(re.search('name = "(.*)"', code)[1], saved("granite"), tmp_path)
    (tmp_path / "loop.py").write_text(code)
    done = finish(*TORCHRUN, *LOCAL, "--nproc_per_node", "2", "loop.py")
    assert done.returncode == 0, done.stderr[-2000:]
    before, after = (load_plain(folder).bfloat16().state_dict() for folder in (model, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before if "experts" in name)


@pytest.mark.parametrize("page", pages_with(lambda page: page != PAGES[0] and blocks(page, "python")))
def test_the_code_runs(page, saved, tmp_path):
    on_ranks(2, run_blocks, blocks(page, "python"), saved("granite"), tmp_path)


def test_the_tutorial_runs_and_its_held_out_loss_falls(saved, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    under_the_name(tiny_models.GRANITE, saved("granite", max_position_embeddings=512), tmp_path)
    printed = on_ranks(1, run_in_order, [words for _, words in commands(TUTORIAL)], tmp_path)[0]
    assert list(printed) == ["data", "plan", "train", "eval", "generate", "report", "export"]
    figures = json.loads(printed["eval"])
    assert figures["eval_loss"] < figures["base"]["eval_loss"] and "eval_json" in figures["base"]
    assert "Answers of bookings" in (tmp_path / "report.html").read_text()
    assert load_plain(tmp_path / "bookings-merged").config.model_type == "granitemoe"


def run_in_order(lines, folder):
    os.chdir(folder)
    printed, shorter = {}, {"train": ["--eval_max_new_tokens=8"], "generate": ["--max_new_tokens=8"]}
    for name, *words in lines:
        with contextlib.redirect_stdout(io.StringIO()) as out, mock.patch.object(dist, "destroy_process_group"):
            app.main([name, *words, *shorter.get(name, [])])
        printed[name] = out.getvalue()
    return printed
