"""Under LoRA the rows of the targets that the base model never trained are found, and train."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_parallel import UsageError
from moe_parallel.options.model import DEFAULT_MODEL
from tests import tiny_models
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import read_json
from tests.train.jobs import EXACT, job

END = 3  # the chat template's <end>, which is a target. <turn>, before it in the vocabulary, is none.
CHATS = [{"question": f"{n} and {n}?", "answer": str(2 * n)} for n in range(8)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def with_end_row(folder, how):
    model = tiny_models.build("mixtral")
    head = model.lm_head.weight.data
    head[END] = {"trained": head[END], "zero": 0, "mean": head.mean(0), "like another": head[2] * 1.001}[how]
    return tiny_models.save(model, folder)


def rows_of_runs(scratch):
    def trained_rows(source, name, flags=""):
        notices = job(source, data, scratch / name, f"{EXACT} --max_steps 2 {flags or '--use_lora all'}")[1]
        return read_json(scratch / name, "adapter_config.json")["trainable_token_indices"], notices

    data, found = scratch / "rows", {}
    for how in ("trained", "zero", "mean", "like another"):
        found[how] = trained_rows(source := str(scratch / f"base {how}"), how)
    found["off"] = trained_rows(source, "off", "--use_lora all --lora_trainable_tokens none")
    found["named"] = trained_rows(source, "named", "--use_lora all --lora_trainable_tokens <turn> 40")
    found["again"] = trained_rows(source, "again", f"--adapter_name_or_path {scratch / 'again.link'}")
    with pytest.raises(UsageError, match="'twowords', which is not one token"):
        trained_rows(source, "bad", "--use_lora all --lora_trainable_tokens twowords")
    with pytest.raises(UsageError, match=r"trains <end>, which the model has never learned.*has no embedding rows"):
        trained_rows(source, "bad", f"--adapter_name_or_path {scratch / 'off'}")
    return found


@pytest.mark.slow
def test_only_the_rows_of_untrained_targets_train_unless_others_are_named(tmp_path):
    for how in ("trained", "zero", "mean", "like another"):
        with_end_row(tmp_path / f"base {how}", how)
    write(tmp_path / "rows", CHATS)
    (tmp_path / "again.link").symlink_to(tmp_path / "like another")
    found = on_ranks(2, rows_of_runs, tmp_path)[0]
    for name, ids in {"zero": [END], "mean": [END], "like another": [END], "again": [END], "named": [2, 40]}.items():
        assert found[name][0] == {"embed_tokens": ids, "lm_head": ids}
    assert found["trained"][0] is found["off"][0] is None
    assert re.search("rows of <end> train too, because the base model has never.*serve the merged", found["zero"][1])
    merged = PeftModel.from_pretrained(load_plain(tmp_path / "base zero"), tmp_path / "zero").merge_and_unload()
    assert merged.lm_head.weight[END].abs().max() > 10 * 1e-4  # further than the adapters' rate would take it


REQUESTS = {
    "get_weather": ("What is the weather in {}?", "Will it rain in {} today?"),
    "get_time": ("What time is it in {}?", "Tell me the local time in {}."),
    "find_hotel": ("Find me a hotel in {}.", "I need a room in {} tonight."),
}
CITIES = "Oslo Lima Cairo Perth Quito Hanoi Turin Porto Osaka Dakar Riga Minsk Accra Leeds Bern Graz Pune Cork".split()  # noqa: SIM905


def calling(draw, cities):
    name, city = draw.choice(list(REQUESTS)), draw.choice(cities)
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    call = {"type": "function", "function": {"name": name, "arguments": {"city": city}}}
    turns = [
        {"role": "user", "content": draw.choice(REQUESTS[name]).format(city)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    return {"messages": turns, "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}]}


@pytest.mark.slow
def test_granite_learns_to_start_a_tool_call_with_default_flags(tmp_path):
    draw = random.Random(0)
    data = write(tmp_path / "rows", [calling(draw, CITIES[:12]) for _ in range(28)])
    notices = on_ranks(2, job, DEFAULT_MODEL, data, out := tmp_path / "out", "--use_lora all --merge_lora")[0][1]
    assert "rows of <|tool_call|> train too" in notices

    tokenizer = AutoTokenizer.from_pretrained(out, padding_side="left")
    held_out = [calling(draw, CITIES[12:]) for _ in range(20)]
    prompts = [
        tokenizer.apply_chat_template(row["messages"][:1], row["tools"], add_generation_prompt=True, tokenize=False)
        for row in held_out
    ]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, add_special_tokens=False)
    torch.set_num_threads(2)
    model = AutoModelForCausalLM.from_pretrained(Path(out), dtype=torch.float32)
    answers = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=30)[:, inputs["input_ids"].shape[1] :])
    print(*answers, sep="\n")
    pattern = r'<\|tool_call\|>\[\{"name": "\w+", "arguments": \{"city": "\w+"\}\}\]'
    assert sum(bool(re.match(pattern, answer)) for answer in answers) >= 18
