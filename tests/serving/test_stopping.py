"""A tuned model stops where its turns were trained to end."""

import json
from datetime import datetime

import pytest
from peft import PeftModel
from tokenizers import AddedToken
from transformers import AutoTokenizer, GenerationConfig

from moe_parallel import UsageError, cli
from moe_parallel.data.chat.conversations import Conversation
from moe_parallel.data.chat.render import render
from moe_parallel.data.chat.stop_tokens import find_stop_tokens
from moe_parallel.data.chat.template import ChatTemplate
from moe_parallel.data.chat.tokenizer import BUILT_IN_TEMPLATES
from moe_parallel.data.rows import BrokenRow
from tests import tiny_models
from tests.data.templates import ENDS_WITH_A_ROLE, FIRST_CALL_ONLY, RESULTS_INSIDE, tokenizer_for, trl_templates
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import read_json
from tests.train.jobs import EXACT, job

EXCHANGE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes."}]


def save_base_model(folder):
    """It has ChatML's tokens, no template, and stops only at the end of a text."""
    tokenizer = tiny_models.tokenizer()
    tokenizer.chat_template = None
    tokenizer.add_tokens([AddedToken(token, special=True) for token in ("<|im_start|>", "<|im_end|>")])
    tiny_models.build("mixtral").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer.convert_tokens_to_ids("<|im_end|>")


def tune(base, rows, out):
    flags = f"{EXACT} --chat_template chatml --max_steps 30 --learning_rate 0.03"
    job(base, rows, out / "full", flags)
    job(base, rows, out / "merged", f"{flags} --use_lora all --merge_lora")


def answer(model, folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(EXCHANGE[:1], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(
        model.eval().generate(**prompt, max_new_tokens=12, **options)[0, prompt["input_ids"].shape[1] :]
    )


@pytest.mark.slow
def test_a_base_model_that_is_tuned_with_chatml_stops_in_plain_transformers(tmp_path):
    end = save_base_model(base := tmp_path / "base")
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": EXCHANGE}))
    on_ranks(1, tune, base, rows, tmp_path)
    cli.main(
        ["export", "--adapter", str(adapter := tmp_path / "merged/adapter"), "--output_dir", str(tmp_path / "later")]
    )
    for folder in (tmp_path / name for name in ("full", "merged", "later")):
        assert answer(load_plain(folder), folder) == "Yes.<|im_end|>"
        assert (
            read_json(folder)["eos_token_id"] == read_json(folder, "generation_config.json")["eos_token_id"] == [end, 1]
        )
    adapted = PeftModel.from_pretrained(load_plain(base), adapter)
    assert answer(adapted, adapter, generation_config=GenerationConfig.from_pretrained(adapter)) == "Yes.<|im_end|>"


def test_an_end_token_of_the_users_is_the_same_on_every_path(release, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "one"}')
    flags = "--eos_token <turn> --chat_template alpaca --max_steps 1 --save_steps 1 --use_lora all --merge_lora"
    on_ranks(1, job, release("mixtral"), rows, run := tmp_path / "run", flags)
    cli.main(["export", "--adapter", str(run / "adapter"), "--output_dir", str(tmp_path / "a")])
    cli.main(["export", "--checkpoint", str(run / "checkpoint-1"), "--merge_lora", "--output_dir", str(tmp_path / "b")])
    for folder in (run, tmp_path / "a", tmp_path / "b"):
        assert (
            read_json(folder)["eos_token_id"]
            == read_json(folder, "generation_config.json")["eos_token_id"]
            == [2, 3, 1]
        )
        assert AutoTokenizer.from_pretrained(folder).eos_token == "<turn>"


def test_a_templates_marker_that_is_no_token_is_reported(release, tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": EXCHANGE}))
    save_base_model(tmp_path / "base")
    for model, warns in ((release("mixtral"), True), (tmp_path / "base", False)):
        cli.main(["data", "--model_name_or_path", str(model), "--data_path", str(rows), "--chat_template", "chatml"])
        assert ("no token for the chat template's <|im_start|>, <|im_end|>" in capsys.readouterr().err) == warns


def stops_of(template, eos="<eos>"):
    tokenizer = tokenizer_for(template)
    tokenizer.eos_token = eos
    return tokenizer.convert_ids_to_tokens(find_stop_tokens(tokenizer))


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (RESULTS_INSIDE, ["<|end|>", "<|result|>"]),
        (ENDS_WITH_A_ROLE, ["<|user|>", "<|observation|>"]),
        (FIRST_CALL_ONLY, ["<|end|>", "<|call|>"]),
        (BUILT_IN_TEMPLATES["chatml"], ["<|im_end|>"]),
        (BUILT_IN_TEMPLATES["alpaca"], []),
        ("{{ raise_exception('no') }}", []),
    ],
    ids=["results inside", "ends with a role", "first call only", "chatml", "alpaca", "broken"],
)
def test_the_stop_tokens_are_those_that_end_a_last_turn_or_a_call(template, stops):
    assert stops_of(template) == ["<eos>", *stops]


def test_a_token_inside_a_turn_is_no_stop_token_even_as_the_end_token():
    template = trl_templates()["gptoss"].read_text()
    assert stops_of(template) == ["<eos>", "<|return|>", "<|call|>"]
    assert stops_of(template, eos="<|end|>") == ["<|return|>", "<|call|>"]


@pytest.mark.slow
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Two and two."}], ids=["plain", "reasoning"])
@pytest.mark.parametrize("name", trl_templates())
def test_a_released_template_stops_at_the_end_of_an_answer_and_nowhere_before(name, reasoning):
    tokenizer = tokenizer_for(trl_templates()[name].read_text())
    reply = {"role": "assistant", "content": "Four.", **reasoning}
    try:
        [rendered] = render(ChatTemplate(tokenizer, datetime.now()), Conversation([EXCHANGE[0], reply], [False, True]))
    except (UsageError, BrokenRow) as error:
        pytest.skip(f"no run takes this answer in this template: {error}")
    *inside, last = tokenizer("".join(rendered.text[span.start : span.end] for span in rendered.spans))["input_ids"]
    assert last in find_stop_tokens(tokenizer)
    assert not set(inside) & set(find_stop_tokens(tokenizer))
