"""A model on the hub is pinned to one commit, which every file of a run and of its export comes from."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import yaml
from huggingface_hub import HfApi, constants, hf_hub_download
from transformers import AutoModelForCausalLM

from moe_parallel import UsageError, cli, load_model, parallelize, save_pretrained
from moe_parallel.apply import parallelize_model
from moe_parallel.config import ParallelConfig
from moe_parallel.integrations.models import build_named
from moe_parallel.loading import load_pretrained
from moe_parallel.pretrained.repo import Repo
from tests import tiny_models
from tests.cli.commands import command
from tests.marks import slow
from tests.ranks import on_ranks
from tests.releases import edit_json, other_files, read_json, stored
from tests.serving.mock_hub import talking_to
from tests.train.jobs import EXACT, job, write_rows

NAME = "me/base"
FLAGS = f"{EXACT} --max_steps 2"


@contextlib.contextmanager
def using_hub(url, cache, offline=False):
    with (
        talking_to(url),
        mock.patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=offline),
        mock.patch("time.sleep"),  # between the library's own retries
    ):
        yield


def at_hub(url, cache, function, *args, offline=False, **kwargs):
    with using_hub(url, cache, offline):
        return function(*args, **kwargs)


def publish(hub, folder, name=NAME):
    """Make the folder's files those of main, and return that commit."""
    hub.private[name], hub.files[name] = False, {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return hub.commit_of(name)


@pytest.fixture
def versions(release, tmp_path):
    """Two versions of a release that differ in their weights, their configs, their template and their licence."""
    second = shutil.copytree(first := Path(release("mixtral")), tmp_path / "second")
    tiny_models.build("mixtral", initializer_range=0.3).save_pretrained(second)
    edit_json(second, "generation_config.json", lambda settings: settings | {"max_length": 7})
    (second / "chat_template.jinja").write_text(tiny_models.CHAT_TEMPLATE.replace("03 Feb", "04 Mar"))
    (second / "LICENSE").write_text("Do nothing.")
    return first, second


def job_while_main_moves(url, second, *args):
    """Right after the run has asked for its commit, another process pushes, and downloads what it has pushed."""
    pinned = Repo.pinned

    def pinned_and_then_moved(self, *entry):
        found = pinned(self, *entry)
        if self.revision is None and not self.is_local:
            HfApi(url).upload_folder(repo_id=NAME, folder_path=second)
            hf_hub_download(NAME, "config.json")
        return found

    with mock.patch.object(Repo, "pinned", pinned_and_then_moved):
        return job(*args)


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_an_export_has_the_files_of_the_commit_that_was_loaded(hub, versions, tmp_path, ranks):
    commit, out, rows = publish(hub, versions[0]), tmp_path / "out", write_rows(tmp_path / "rows")
    run = job_while_main_moves, hub.url, versions[1], NAME, rows, out, f"{FLAGS} --learning_rate 0 --save_steps 2"
    on_ranks(ranks, at_hub, hub.url, tmp_path / "cache", *run)
    assert hub.commit_of(NAME) != commit
    assert other_files(out) == other_files(versions[0])
    torch.testing.assert_close(stored(out), stored(versions[0]), rtol=0, atol=0)
    assert read_json(out / "checkpoint-2", "checkpoint.json")["state"]["source_commit"] == commit
    assert yaml.safe_load((out / "resolved_options.yaml").read_text())["model_revision"] == commit
    assert commit in (out / "README.md").read_text()


def after_main_has_moved(rows, scratch):
    lora, adapter = f"{FLAGS} --use_lora all --resume_from_checkpoint True", scratch / "lora"
    assert "nothing to train" in job(NAME, rows, scratch / "finished", lora)[1]
    assert "nothing to train" in job(NAME, rows, scratch / "named", f"{lora} --model_revision main")[1]
    cli.main(["export", "--checkpoint", f"{adapter}/checkpoint-2", "--merge_lora", "--output_dir", f"{scratch}/a"])
    cli.main(["export", "--adapter", str(adapter), "--output_dir", f"{scratch}/b"])
    save_pretrained(load_model(NAME, adapter_name_or_path=adapter), scratch / "c", merge_lora=True)
    losses = [
        json.loads(command("eval", [*words, "--data_path", rows])[0])["eval_loss"]
        for words in (["--adapter", adapter], ["--checkpoint", adapter / "checkpoint-2"])
    ]
    assert losses[0] == pytest.approx(losses[1])
    with pytest.raises(UsageError, match="other weights"):
        command("eval", ["--adapter", adapter, "--model_revision", "main", "--data_path", rows])
    with pytest.raises(UsageError, match="the model has changed"):
        job(NAME, rows, adapter, f"{lora} --max_steps 3 --model_revision main")
    assert "Resumed from" in job(NAME, rows, adapter, f"{lora} --max_steps 3")[1]


@pytest.mark.slow
def test_what_a_run_has_stored_keeps_to_its_commit(hub, versions, tmp_path):
    commit, rows = publish(hub, versions[0]), write_rows(tmp_path / "rows")
    for name, extra in (("lora", "--save_steps 2"), ("finished", ""), ("named", "--model_revision main")):
        run = job, NAME, rows, tmp_path / name, f"{FLAGS} --use_lora all {extra}"
        [(_, notices)] = on_ranks(1, at_hub, hub.url, tmp_path / "cache", *run)
    assert f"vllm serve {NAME} --revision {commit}" in notices
    assert read_json(tmp_path / "lora", "adapter_config.json")["revision"] == commit
    publish(hub, versions[1])
    on_ranks(1, at_hub, hub.url, tmp_path / "another machine's cache", after_main_has_moved, rows, tmp_path)
    for name in "abc":
        assert (tmp_path / name / "LICENSE").read_bytes() == (versions[0] / "LICENSE").read_bytes()


def with_an_unknown_revision(adapter):
    with pytest.warns(match="The adapter names the revision gone, which me/base does not have"):
        return type(load_model(NAME, adapter_name_or_path=adapter)).__name__


@pytest.mark.slow
def test_an_adapter_opens_though_its_base_lacks_the_revision_that_it_names(hub, versions, tmp_path):
    publish(hub, versions[0])
    run = job, NAME, write_rows(tmp_path / "rows"), tmp_path / "out", f"{FLAGS} --use_lora all"
    on_ranks(1, at_hub, hub.url, tmp_path / "cache", *run)
    edit_json(tmp_path / "out", "adapter_config.json", lambda config: config | {"revision": "gone"})
    assert "Peft" in on_ranks(1, at_hub, hub.url, tmp_path / "cache", with_an_unknown_revision, tmp_path / "out")[0]


def by_every_entry_point(rows, scratch):
    job(NAME, rows, scratch / "script", f"{FLAGS} --learning_rate 0 --model_revision v1 --save_steps 2")
    save_pretrained(load_model(NAME, revision="v1", dtype=torch.float32), scratch / "load_model")
    loaded = AutoModelForCausalLM.from_pretrained(NAME, revision="v1")
    save_pretrained(parallelize(loaded, revision="v1"), scratch / "parallelize")
    AutoModelForCausalLM.from_pretrained(NAME)  # so that the cache has main too
    save_pretrained(parallelize(AutoModelForCausalLM.from_pretrained(NAME, revision="v1")), scratch / "untold")
    settings = SimpleNamespace(model_init_kwargs={"revision": "v1"})
    parallelize_model(named := build_named(NAME, settings), ParallelConfig(), torch.device("cpu"))
    save_pretrained(load_pretrained(named), scratch / "trainer")
    with pytest.raises(UsageError, match=r"has no revision v2\. Give --model_revision"):
        job(NAME, rows, scratch / "refused", "--model_revision v2")
    with pytest.raises(SystemExit):
        cli.main(
            [
                "export",
                "--checkpoint",
                f"{scratch}/script/checkpoint-2",
                "--model_revision",
                "v2",
                "--output_dir",
                f"{scratch}/refused",
            ]
        )
    config = ["--config", scratch / "script/resolved_options.yaml"]
    assert "eval_loss" in command("eval", [*config, "--model_name_or_path", scratch / "script"])[0]
    with pytest.raises(UsageError, match="is a folder, and only a model on the hub has a revision"):
        load_model(scratch / "script", revision="v1")


@pytest.mark.slow
def test_a_revision_can_be_named(hub, versions, tmp_path):
    hub.tags["v1"] = publish(hub, versions[0])
    publish(hub, versions[1])
    on_ranks(1, at_hub, hub.url, tmp_path / "cache", by_every_entry_point, write_rows(tmp_path / "rows"), tmp_path)
    for name in ("script", "load_model", "parallelize", "untold", "trainer"):
        assert other_files(tmp_path / name) == other_files(versions[0]), name
        torch.testing.assert_close(stored(tmp_path / name), stored(versions[0]), rtol=0, atol=0)


@pytest.mark.slow
def test_a_cached_model_takes_one_request_at_any_number_of_ranks_and_runs_without_the_hub(hub, release, tmp_path):
    publish(hub, release("mixtral"))
    (rows := tmp_path / "rows.jsonl").write_text('{"question": "Six?", "answer": "It is 6."}\n' * 8)

    def requests(ranks, **how):
        hub.requests.clear()
        run = job, NAME, rows, tmp_path / "out", f"{FLAGS} --use_lora all --merge_lora --overwrite_output_dir"
        on_ranks(ranks, at_hub, hub.url, tmp_path / "cache", *run, **how)
        assert other_files(tmp_path / "out").keys() == other_files(release("mixtral")).keys()
        return list(hub.requests)

    assert len(requests(1)) <= 2 * len(hub.files[NAME]) + 1
    assert requests(1) == requests(4) == [("HEAD", f"/{NAME}/resolve/main/config.json")]
    assert requests(1, offline=True) == []
    hub.failing = set(hub.files[NAME])
    assert set(requests(1)) == {("HEAD", f"/{NAME}/resolve/main/config.json")}


OWN_CONFIG = "import transformers\nclass Own(transformers.LlamaConfig):\n    model_type = 'own'\n"
OWN_MODEL = (
    "import transformers\nfrom .configuration_own import Own\n"
    "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Own\n    version = {}\n"
)


def version_of_the_code():
    return load_model(NAME, revision="v1", trust_remote_code=True).version


def test_a_models_own_code_is_of_that_commit_too(hub, saved, tmp_path):
    folder = shutil.copytree(saved("dense"), tmp_path / "own")
    classes = {"AutoConfig": "configuration_own.Own", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    edit_json(folder, "config.json", lambda config: config | own)
    (folder / "configuration_own.py").write_text(OWN_CONFIG)
    for version in (1, 2):
        (folder / "modeling_own.py").write_text(OWN_MODEL.format(version))
        hub.tags[f"v{version}"] = publish(hub, folder)
    assert on_ranks(1, at_hub, hub.url, tmp_path / "cache", version_of_the_code) == [1]
