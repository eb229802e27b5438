import html
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import ModelCard, constants
from peft import LoraConfig

from moe_parallel import UsageError, cli, load_model, prepare_peft, save_pretrained
from moe_parallel.export.serving.card import write_card
from moe_parallel.export.serving.description import Export
from moe_parallel.pretrained import load
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import other_files, read_json, stored
from tests.serving.mock_hub import TOKEN, talking_to
from tests.train.jobs import job, write_rows

FLAGS = "--max_steps 1 --push_to_hub"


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
    flags = "--use_lora all --merge_lora --save_steps 1 --overwrite_output_dir --hub_model_id tuned"
    notices = on_ranks(2, push, hub.url, source, write_rows(tmp_path / "secret-rows"), out, flags)[0]
    side = set(other_files(source)) - {"config.json", "generation_config.json"}
    adapter = {f"adapter/{name}" for name in (*side, "README.md", "adapter_config.json", "adapter_model.safetensors")}
    uploaded = hub.files["me/tuned"]
    assert uploaded.pop("logo.png") == b""
    assert uploaded.keys() == {*other_files(source), "README.md", "model.safetensors", *adapter}
    changed = [name for name, content in uploaded.items() if content != (out / name).read_bytes()]
    assert changed == ["adapter/adapter_config.json"]
    assert json.loads(uploaded[changed[0]])["base_model_name_or_path"] == Path(source).name
    assert read_json(out, changed[0])["base_model_name_or_path"] == source
    assert not [name for name, content in uploaded.items() if str(tmp_path.parent).encode() in content]
    assert not list(out.glob(".partial*"))
    assert "the private hub repository me/tuned" in notices
    assert f"  vllm serve {out}" in notices.splitlines()[-6:]
    assert TOKEN not in notices
    assert not [file for file in out.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
    for card in ("README.md", "adapter/README.md"):
        assert b"| steps | 1 |" in uploaded[card]


def refusals(url, source, rows, out):
    mock.patch.object(load, "read_box", None).start()  # each comes before a weight is read
    for token, flags, message in [
        ("", "", "needs a token with write access"),
        ("hf_wrong", "", "cannot be written: .*Check the network"),
        (TOKEN, "--hub_model_id them/model", "them/model cannot be written"),
        (TOKEN, "--hub_model_id me/open", "exists and is public"),
        (TOKEN, "--hub_model_id a/b/c", "not a valid repository name"),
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


@pytest.mark.parametrize("form", [None, "vllm", "sglang"])
def test_the_servers_commands_trust_a_models_own_code(tmp_path, form):
    write_card(Export(base="me/base", adapter_format=form, rank=8, runs_own_code=True), {}, tmp_path)
    servers = ("vllm serve", "python -m sglang")
    commands = [line for line in (tmp_path / "README.md").read_text().splitlines() if line.startswith(servers)]
    assert commands and all("--trust-remote-code" in line for line in commands)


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


def pushes_by_the_folders_name(url, source, rows, scratch):
    resume = "--resume_from_checkpoint True --save_steps 1"
    return [
        push(url, source, rows, scratch / "taken", ""),
        push(url, source, rows, scratch / "new", resume),
        push(url, source, rows, scratch / "new", f"{resume} --max_steps 2"),
        push(url, source, rows, scratch / "new", "--overwrite_output_dir"),
    ]


def test_a_repository_of_the_folders_name_is_replaced_only_by_the_run_that_made_it(hub, release, tmp_path):
    hub.private["me/taken"], hub.files["me/taken"] = True, {"model.safetensors": b"theirs"}
    rows = write_rows(tmp_path / "rows")
    taken, first, resumed, another = on_ranks(
        1, pushes_by_the_folders_name, hub.url, release("mixtral"), rows, tmp_path
    )[0]
    assert "error: The hub repository me/taken has the output folder's name and holds model.safetensors" in taken
    assert hub.files["me/taken"] == {"model.safetensors": b"theirs"}
    assert "Uploaded" in first
    assert "Uploaded" in resumed
    assert "error: The hub repository me/new has" in another


@pytest.mark.slow
def test_resuming_a_finished_run_repeats_only_an_upload_that_failed(hub, release, tmp_path):
    run = push, hub.url, release("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out"
    hub.refuses_commits = True
    assert "upload to me/out failed" in on_ranks(2, *run, "--use_lora all")[0]
    hub.refuses_commits = False
    notices = [on_ranks(2, *run, "--use_lora all --resume_from_checkpoint True")[0] for _ in range(2)]
    assert [("nothing to train" in each, "Uploaded" in each) for each in notices] == [(True, True), (True, False)]
    assert {"adapter_config.json", "vllm/adapter_config.json"} <= hub.files["me/out"].keys()
    assert not [name for name, content in hub.files["me/out"].items() if str(tmp_path.parent).encode() in content]


def fetch_all(url, cache, offline=False):
    """Return the message if loading and exporting is refused, and else the export's files."""
    with talking_to(url), mock.patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=offline):
        try:
            with mock.patch("time.sleep"):  # between the library's own retries
                save_pretrained(load_model("me/base"), cache / "out")
        except UsageError as error:
            return str(error)
    return other_files(cache / "out")


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", "model-00002-of-*"])
def test_a_file_for_which_the_hub_fails_is_not_taken_for_absent(hub, saved, tmp_path, file):
    source = Path(saved("qwen2"))
    hub.private["me/base"], hub.files["me/base"] = False, {path.name: path.read_bytes() for path in source.iterdir()}
    hub.failing = {name := next(source.glob(file)).name}
    assert re.match(f"{name} of me/base cannot be fetched .*503", on_ranks(1, fetch_all, hub.url, tmp_path)[0])
    hub.failing = set()
    files = on_ranks(1, fetch_all, hub.url, tmp_path)[0]
    assert files.keys() == other_files(source).keys()
    if file == "generation_config.json":  # the cache now knows each file, and which are absent
        hub.failing = {*hub.files["me/base"], "hf_quant_config.json", "model.safetensors", "vocab.json"}
        assert on_ranks(1, fetch_all, hub.url, tmp_path)[0] == files
        assert on_ranks(1, fetch_all, hub.url, tmp_path, offline=True)[0] == files


def test_a_mirrors_plain_404_means_that_a_file_is_absent(hub, saved, tmp_path):
    source, hub.is_mirror = Path(saved("qwen2")), True
    hub.private["me/base"], hub.files["me/base"] = False, {path.name: path.read_bytes() for path in source.iterdir()}
    assert on_ranks(1, fetch_all, hub.url, tmp_path)[0].keys() == other_files(source).keys()


def test_a_bases_name_stays_text_in_the_card(tmp_path):
    write_card(Export(base="/models/<img src=x onerror=alert(1)> [a](b) `c`", adapter_format="peft"), {}, tmp_path)
    title = next(line for line in (tmp_path / "README.md").read_text().splitlines() if line.startswith("# "))
    assert not set("<>[]`") & set(title)
    assert html.unescape(title) == "# LoRA adapter for <img src=x onerror=alert(1)> [a](b) `c`"
