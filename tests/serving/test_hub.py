import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import ModelCard, constants
from peft import LoraConfig

from moe_parallel import UsageError, cli, prepare_peft, save_pretrained
from moe_parallel.checkpoint.hf import load
from moe_parallel.serving.card import write_card
from moe_parallel.serving.export import Export
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import other_files, stored
from tests.serving.mock_hub import TOKEN, running_hub
from tests.train.test_run import job, write_rows

FLAGS = "--max_steps 1 --push_to_hub"


@pytest.fixture
def hub():
    with running_hub() as running:
        yield running


@contextlib.contextmanager
def talking_to(url, token=TOKEN):
    """The mock is the only hub, and this the only token, of the process and of any that it starts."""
    variables = {"HF_ENDPOINT": url, "HF_TOKEN": token, "HF_TOKEN_PATH": os.devnull, "HF_HUB_DISABLE_XET": "1"}
    variables |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    settings = {"ENDPOINT": url, "HF_TOKEN_PATH": os.devnull, "HF_HUB_DISABLE_XET": True}
    with mock.patch.dict(os.environ, variables), mock.patch.multiple(constants, **settings):
        yield


def push(url, source, rows, out, flags):
    """Return the run's notices, or its error."""
    with talking_to(url):
        try:
            return job(source, rows, out, f"{FLAGS} {flags}")[1]
        except UsageError as error:
            return f"error: {error}"


def test_only_the_export_and_its_card_go_to_a_private_repository(hub, release, tmp_path):
    source, out = release("mixtral"), tmp_path / "tuned"
    out.mkdir()
    (out / "notes.py").write_text("mine")
    hub.private["me/tuned"], hub.files["me/tuned"] = True, {"model-00001-of-00002.safetensors": b"old", "logo.png": b""}
    flags = "--use_lora all --merge_lora --save_steps 1 --overwrite_output_dir"
    notices = on_ranks(2, push, hub.url, source, write_rows(tmp_path / "secret-rows"), out, flags)[0]
    side = set(other_files(source)) - {"config.json", "generation_config.json"}
    adapter = {f"adapter/{name}" for name in (*side, "README.md", "adapter_config.json", "adapter_model.safetensors")}
    uploaded = hub.files["me/tuned"]
    assert uploaded.pop("logo.png") == b""
    assert uploaded.keys() == {*other_files(source), "README.md", "model.safetensors", *adapter}
    assert all(content == (out / name).read_bytes() for name, content in uploaded.items())
    assert "the private hub repository me/tuned" in notices
    assert f"  vllm serve {out}" in notices.splitlines()[-6:]
    assert TOKEN not in notices
    assert not [file for file in out.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
    for card in ("README.md", "adapter/README.md"):
        assert b"| steps | 1 |" in uploaded[card]
        assert str(tmp_path.parent).encode() not in uploaded[card]


def refusals(url, source, rows, out):
    mock.patch.object(load, "read_box", None).start()  # each comes before a weight is read
    for token, flags, message in [
        ("", "", "needs a token that may write"),
        ("hf_wrong", "", "cannot be written: .*Check the network"),
        (TOKEN, "--hub_model_id them/model", "them/model cannot be written"),
        (TOKEN, "--hub_model_id me/open", "exists and is public"),
        (TOKEN, "--hub_model_id a/b/c", "no name for a repository"),
        (TOKEN, "--save_model False", "conflicts"),
    ]:
        with talking_to(url, token), pytest.raises(UsageError, match=message) as refusal:
            job(source, rows, out, f"{FLAGS} {flags}")
        assert "hf_" not in str(refusal.value)
    with pytest.raises(UsageError, match="no effect without an upload"):
        job(source, rows, out, "--hub_model_id me/model")


def test_an_upload_that_cannot_work_is_refused_before_the_training(hub, release, tmp_path):
    hub.private |= {"me/open": False, "them/model": True}
    on_ranks(2, refusals, hub.url, release("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert not any(hub.files.values())


def test_a_failed_upload_leaves_the_folder_whole_and_its_retry_works(hub, release, tmp_path):
    hub.refuses_commits, source, out = True, release("mixtral"), tmp_path / "out"
    errors = on_ranks(2, push, hub.url, source, write_rows(tmp_path / "rows"), out, "--hub_model_id me/model")
    assert errors[0] == errors[1]
    assert "upload to me/model failed" in errors[0]
    assert TOKEN not in errors[0]
    assert stored(out).keys() == stored(source).keys()

    hub.refuses_commits = False
    program, *words = shlex.split(errors[0].splitlines()[-1])
    with talking_to(hub.url):
        subprocess.run([Path(sys.executable).with_name(program), *words], check=True, capture_output=True)
    assert hub.files["me/model"].keys() == {*other_files(source), "README.md", "model.safetensors"}
    assert hub.private == {"me/model": True}


def test_export_uploads_too_and_in_public_only_when_told_to(hub, release, tmp_path):
    save_pretrained(
        prepare_peft(load_plain(release("mixtral")), LoraConfig(target_modules=["experts"])), tmp_path / "a"
    )
    words = f"export --adapter {tmp_path / 'a'} --adapter_format vllm --output_dir {tmp_path / 'b'} --push_to_hub"
    with talking_to(hub.url):
        cli.main([*words.split(), "--hub_private_repo", "False"])
    assert hub.private == {"me/b": False}
    assert hub.files["me/b"].keys() == {file.name for file in (tmp_path / "b").iterdir()}


@pytest.mark.parametrize(("base", "named"), [("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B"), ("/home/a/base", None)])
def test_the_card_names_a_base_on_the_hub_and_no_local_path(tmp_path, base, named):
    write_card(Export(base=base, adapter_format="vllm", rank=8, new_stop_tokens=[5, 1]), {}, tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == named
    assert (
        f"vllm serve {named or 'BASE'} --enable-lora --lora-modules tuned=FOLDER --generation-config FOLDER"
        in card.text
    )
    assert "/home" not in card.content
