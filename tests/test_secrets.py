"""A secret appears in no output and no file, wherever it is given and however broken the config around it is."""

import contextlib
import io
import os
import random
import string
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainingArguments

from moe_parallel import UsageError, cli
from moe_parallel.cli import args
from moe_parallel.errors import logger
from moe_parallel.files.names import cache_folder
from moe_parallel.integrations import MoETrainer
from moe_parallel.options.run import Options
from moe_parallel.planner import flops
from moe_parallel.redaction import redact
from tests.ranks import on_ranks
from tests.serving.mock_hub import TOKEN, running_hub, talking_to
from tests.train.jobs import write_rows

# With nothing by which it could be told from any other word.
MARKER = "Zq7xKv93JwPb2Ym8RtLc4HgN6dSf"
PLACES = [
    "hub_token: {}",
    'hub_token: "{}"',
    "model_init_kwargs:\n  token: {}\n  use_cache: false",
    "model_init_kwargs: {{token: {}}}",
    'model_init_kwargs: \'{{"token": "{}"}}\'',
    "model_init_kwargs:\n  - token: {}",
    "model_init_kwargs:\n  use_auth_token: {}",
    "env:\n  HF_TOKEN: {}\n  OTHER: 1",
    "env:\n  ANYTHING: {}",
    "env:\n  - WANDB_API_KEY={}",
    "env: [ANYTHING={}]",
    "env: {{ANYTHING={}}}",
    "env: ANYTHING={}",
    "hf_use_auth_token: {}",
    "wandb_api_key: {}",
    "data_path: https://me:{}@127.0.0.1/rows.jsonl",
    "model_name_or_path: https://127.0.0.1/model?sig={}",
]
FLAGS = [
    ["--hub_token", "{}"],
    ["--hub_token={}"],
    ["--hub_token", "a", "{}"],
    ["--hub_token", "-{}"],
    ["--hub-token", "{}", "--hub_token", "{}2"],
    ["--hub_tokn", "{}"],
    ["--env", "ANYTHING={}"],
    ["--model_init_kwargs", '{{"token": "{}"'],
    ["--model_init_kwargs", "token={}"],
    ["--learning_rate", "hub_token={}"],
]
OTHERS = ["learning_rate: 1e-4", "label: mine", "betas: [0.9, 0.99]", "packing: true", "seed:"]


def pieces_in(text):
    return {MARKER[start : start + 6] for start in range(len(MARKER) - 5) if MARKER[start : start + 6] in text}


def with_a_typo(text, draw):
    """Between the words, where it leaves the name of the secret and the secret itself as they are."""
    gaps = [
        n for n in range(len(text) + 1) if not (text[n - 1 : n + 1].replace("_", "a").isalnum() and 0 < n < len(text))
    ]
    place = draw.choice(gaps)
    if draw.random() < 0.3 and text[place : place + 1] in tuple(" :\n\"'[]{}"):
        return text[:place] + text[place + 1 :]
    return text[:place] + draw.choice([*" \t\n:\"'[]{}*&!|>%@`,\\", ": ", "- ", "\n  ", "\x01"]) + text[place:]


def all_that_is_said(words):
    with mock.patch.dict(os.environ), mock.patch("moe_parallel.redaction._known", set()):
        try:
            return "\n".join(args.read(Options, words).notices)
        except UsageError as error:
            return "".join(traceback.format_exception(error, limit=0))


@pytest.mark.parametrize("place", PLACES)
def test_no_config_prints_its_secret(tmp_path, place):
    draw, refused = random.Random(place), 0
    for number in range(150):
        lines = draw.sample(OTHERS, 2)
        lines.insert(draw.randrange(3), place.format(MARKER))
        text = "\n".join(lines) + "\n"
        if number and "://" not in place:
            text = with_a_typo(text, draw)
        (tmp_path / "config.yaml").write_text(text)
        said = all_that_is_said(["--config", str(tmp_path / "config.yaml")])
        assert not pieces_in(said), (text, said)
        refused += "Error" in said or "Problems" in said
    assert refused or "://" in place


@pytest.mark.parametrize("words", FLAGS, ids=" ".join)
def test_no_flag_prints_its_secret(words):
    assert not pieces_in(all_that_is_said([word.format(MARKER) for word in words]))


def command(words):
    """Return all that it prints."""
    mock.patch.object(flops, "MEASURING_SECONDS", 0.01).start()
    with (
        contextlib.redirect_stdout(out := io.StringIO()),
        contextlib.redirect_stderr(out),
        mock.patch("moe_parallel.train.launch.ranks.run_rank", lambda job: job(torch.device("cpu"))),
        mock.patch.dict(os.environ),
        contextlib.suppress(SystemExit),
    ):
        cli.main(list(map(str, words)))
    return out.getvalue()


def every_command(source, scratch):
    config = f"hub_token: {MARKER}\nenv:\n  ANYTHING: {MARKER}x\n  WANDB_API_KEY: {MARKER}y\n"
    Path(scratch, "config.yaml").write_text(config)
    given = ["--config", scratch / "config.yaml", "--hub_token", MARKER]
    given += ["--model_name_or_path", source, "--data_path", write_rows(scratch / "rows"), "--use_lora", "all"]
    train = ["train", *given, "--max_steps", 3, "--output_dir"]
    printed = [command([*train, scratch / "work/a", "--save_minutes", 1e-9])]
    printed += [command([*train, scratch / "work/b", "--save_steps", 1]) for _ in range(2)]
    printed += [command(["plan", *given]), command(["data", *given])]
    printed += [command(["report", scratch / "work/a", "--output", scratch / "work/report.html"])]
    for place in ("--data_path", "--model_name_or_path", "--adapter_name_or_path", "--chat_template", "--config"):
        url = f"https://me:{MARKER}@127.0.0.1:9/a?sig={MARKER}"
        printed += [command([*train, scratch / "work/c", place, url])]
        assert "error" in printed[-1], place
    return "\n".join(printed)


def test_no_command_prints_or_stores_a_secret(saved, tmp_path):
    printed = on_ranks(1, every_command, saved("mixtral"), tmp_path)[0]
    assert "--hub_token '***'" in printed  # in the command that resumes the run
    assert not pieces_in(printed), printed
    files = [file for folder in (tmp_path / "work", cache_folder()) for file in folder.rglob("*") if file.is_file()]
    assert len(files) > 30
    assert not [file for file in files if MARKER.encode() in file.read_bytes()]


def pushing_trainer(url, source, out):
    rows = Dataset.from_list([{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * 2)
    settings = {"max_steps": 1, "save_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    with talking_to(url):
        given = TrainingArguments(str(out), push_to_hub=True, hub_token=TOKEN, **settings)
        trainer = MoETrainer(source, given, train_dataset=rows, peft_config=LoraConfig(target_modules="all-linear"))
        trainer.train()
        assert TOKEN.encode() not in (out / "training_args.bin").read_bytes()
        trainer.push_to_hub()
    assert given.hub_token == TOKEN
    assert torch.load(out / "training_args.bin", weights_only=False).max_steps == 1


def test_a_trainer_stores_no_token_and_uploads_no_path(saved, tmp_path):
    with running_hub() as hub:
        on_ranks(1, pushing_trainer, hub.url, saved("mixtral"), tmp_path / "out")
    assert {"training_args.bin", "adapter_config.json"} <= hub.files["me/out"].keys()
    assert not [name for name, content in hub.files["me/out"].items() if str(tmp_path.parent).encode() in content]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_a_log_line_hides_a_secret_of_the_environment_and_leaves_ordinary_text(capsys):
    with mock.patch.dict(os.environ, WANDB_API_KEY=MARKER):
        logger.info(f"The server says that {MARKER} has expired.")
    assert capsys.readouterr().err == "The server says that *** has expired.\n"
    for text in (
        "eos_token: <|end|>",
        "Did you mean --seed? See https://example.org/a@2x.png.",
        r"(?P<a>x)?b",
        "--output_dir 'Basic training' --data_path data/part?lang=en/*.jsonl",
        string.printable,
    ):
        assert redact(text) == text
