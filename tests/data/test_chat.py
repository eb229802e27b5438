"""Masks under chat templates that have no generation markers."""

import random
import re
from datetime import datetime

import pytest

from moe_parallel import UsageError
from moe_parallel.data.chat.tokenizer import set_chat_template, set_eos_token
from moe_parallel.options.model import DEFAULT_MODEL
from moe_parallel.pretrained.files import read_tokenizer
from moe_parallel.pretrained.repo import Repo
from tests import tiny_models
from tests.data.reading import chat, read, tokenize, write

# Like Mistral's: no generation prompt, the system message in the last user turn, and roles that must alternate.
MOVING = """{{ bos_token }}{% set turns = messages | rejectattr('role', '==', 'system') | list %}
{% for m in turns %}
{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate.') }}{% endif %}
{% if m.role == 'user' %}[I] {% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }}|\
{% endif %}{{ m.content }}[/I]{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}
{% endfor %}"""
# Like Qwen3's: reasoning, even if empty, only after the last user turn, and tool results in a user's turn.
REWRITING = """{% set last = namespace(user=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{% if tools %}<turn>tools {{ tools | map(attribute='function') | list | tojson }}<end>{% endif %}
{% for m in messages %}
{% if m.role == 'assistant' %}
{% set thought, _, said = m.content.rpartition('</think>') %}
<turn>assistant {% if loop.index0 > last.user %}<think>{{ m.reasoning_content or thought.replace('<think>', '') }}\
</think>{% endif %}{{ said }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}<end>;
{%- elif m.role == 'tool' %}<turn>user <result>{{ m.content }}</result><end>;
{%- else %}<turn>{{ m.role }} {{ m.content }}<end>;{% endif %}
{% endfor %}
{% if add_generation_prompt %}<turn>assistant {% endif %}"""
NO_END_TOKEN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
NO_SYSTEM = "{% for m in messages if m.role != 'system' %}<turn>{{ m.content }}<end>{% endfor %}"
NO_SYSTEM += "{% if add_generation_prompt %}<turn>{% endif %}"
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}


def with_template(template):
    set_chat_template(tokenizer := tiny_models.tokenizer(), template, lambda name: read_tokenizer(Repo(name)))
    return tokenizer


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (MOVING, chat("s:S", "u:A", "a:A ", "u:A", "a:A"), "<s>[I] A[/I]« A</s>»[I] S|A[/I]« A</s>»"),
        (
            REWRITING,
            chat("u:Q", "a:<think>T</think>A", "u:R", "a:B"),
            "<turn>user Q<end>;<turn>assistant «A<end>»;<turn>user R<end>;<turn>assistant «<think></think>B<end>»;",
        ),
        (
            REWRITING,
            chat(
                "u:Q",
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                "t:2",
                {"role": "assistant", "content": "A", "reasoning": "T"},
                tools='[{"name": "add"}]',
            ),
            '<turn>tools [{"name": "add"}]<end><turn>user Q<end>;<turn>assistant «<think></think><call>{"name": "add", '
            '"arguments": {"a": 1}}<end>»;<turn>user <result>2</result><end>;<turn>assistant «<think>T</think>A<end>»;',
        ),
        (
            REWRITING,
            chat("u:Q", {"from": "function_call", "value": '{"name": "f"}'}, {"from": "observation", "value": "2"}),
            '<turn>user Q<end>;<turn>assistant «<think></think><call>{"name": "f", "arguments": {}}<end>»;'
            "<turn>user <result>2</result><end>;",
        ),
        (
            NO_SYSTEM,
            chat("a:Hi", "u:Q", "u:", {"role": "assistant", "content": "no", "weight": 0}, "a:<end>A", "u:R", "a:"),
            "<turn>«Hi<end>»<turn>Q<end><turn><end><turn>no<end><turn>«<end>A<end>»<turn>R<end><turn>«<end>»",
        ),
        (
            NO_SYSTEM,
            chat("u:Q", {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": [1, 2]}),
            '<turn>Q<end><turn>«<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><end>»<turn>[1, 2]<end>',
        ),
        (NO_SYSTEM, chat("s:S", "u:Q", "a:A"), "<turn>S\n\nQ<end><turn>«A<end>»"),
        (NO_END_TOKEN, chat("u:Q", "a:A", "u:R", "a:B"), "user: Q\nassistant«: A»\nuser: R\nassistant«: B</s>»"),
        ("alpaca", chat("s:S", "u:Q", "a:A"), "<s>S\n\n### Instruction:\nQ\n\n### Response:\n«A</s>»\n\n"),
        ("chatml", chat("u:Q", "a:A"), "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«A<|im_end|></s>»"),
    ],
    ids=range(10),
)
def test_each_assistant_turn_and_its_end_token_is_trained(tmp_path, template, row, expected):
    assert read(write(tmp_path / "rows", [row]), tokenizer=with_template(template)) == [expected]


@pytest.mark.parametrize(
    ("template", "end"), [(MOVING, "</s>"), (REWRITING, "<end>"), (tiny_models.CHAT_TEMPLATE, "<end>")], ids=range(3)
)
def test_turns_that_quote_each_other_and_the_template_do_not_confuse_the_mask(tmp_path, template, end):
    generator, words = random.Random(0), ["a", "é", "assistant", "<end>", "</s>", "<turn>", "[/I]", "\n", "user"]
    talks = [
        [f"{role}:x{''.join(generator.choices(words, k=generator.randrange(4)))}x" for role in "ua" * length]
        for length in generator.choices([1, 2, 5], k=40)
    ]
    texts = read(write(tmp_path / "rows", [chat(*talk) for talk in talks]), tokenizer=with_template(template))
    for talk, text in zip(talks, texts, strict=True):
        trained = [part.strip().removeprefix("<think></think>") for part in re.findall("«(.*?)»", text, re.S)]
        assert trained == [turn[2:] + end for turn in talk[1::2]]


def test_what_a_template_drops_is_reported_or_refused(tmp_path):
    row = chat("s:S", "u:Q", {"role": "assistant", "content": "A", "reasoning_content": "T"}, tools=[TOOL])
    with pytest.raises(UsageError, match=r"leaves out (reasoning in turn 3|the list of tools)"):
        tokenize(path := write(tmp_path / "rows", [row]), tokenizer=with_template(NO_SYSTEM))
    notes = tokenize(path, tokenizer=with_template(NO_SYSTEM), as_before=True).report.notes
    assert {re.search("reasoning|tools|system", note)[0] for note in notes} == {"reasoning", "tools", "system"}
    rows = [chat("u:Q", "a:<think>T</think>A", "u:R", "a:B"), chat("u:Q", "a:<think>T</think>A")]
    assert [*tokenize(write(tmp_path / "rows", rows), tokenizer=with_template(REWRITING)).report.notes.values()] == [1]
    for template, row, message in [
        (NO_SYSTEM + "{# tool_calls #}", chat("u:Q", {"role": "assistant", "tool_calls": [CALL]}), "the tool calls"),
        (NO_SYSTEM, chat("u:Q", "s:S", "a:A"), "line 1: .*leaves out turn 2, the system's"),
        (MOVING, chat("u:Q", "u:R", "a:A"), "line 1: .*Roles must alternate"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", chat("u:Q", "a:A"), "unsafe"),
        ("{% for %}", chat("u:Q", "a:A"), "the chat template fails"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(write(tmp_path / "rows", [row]), tokenizer=with_template(template))


def test_another_days_cache_is_not_read_for_a_template_with_a_date(tmp_path):
    path, tokenizer = write(tmp_path / "rows", [chat("u:Q", "a:A")]), with_template(tiny_models.DATED_TEMPLATE)
    assert read(path, tokenizer=tokenizer, now=datetime(2001, 5, 6))[0].startswith("<s>06 May<turn>")
    assert read(path, tokenizer=tokenizer, now=datetime(2001, 5, 7))[0].startswith("<s>07 May<turn>")


def test_a_template_and_an_end_token_can_be_given(tmp_path, saved):
    (file := tmp_path / "mine.jinja").write_text(MOVING, encoding="utf-8-sig")
    set_eos_token(tokenizer := with_template(str(file)), "<end>")
    path = write(tmp_path / "rows", [chat("u:Q", "a:A"), {"text": "T"}])
    assert read(path, tokenizer=tokenizer) == ["<s>[I] Q[/I]« A<end>»", "<s>«T<end>»"]
    assert with_template(saved("dense")).chat_template == tiny_models.CHAT_TEMPLATE
    with pytest.raises(UsageError, match="not one token"):
        set_eos_token(tokenizer, "<stop>")
    with pytest.raises(UsageError, match="gives no template"):
        with_template("absent.jinja")
    tokenizer.chat_template = None
    with pytest.raises(UsageError, match="has no chat template"):
        read(path, tokenizer=tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"), [(DEFAULT_MODEL, "<|end_of_text|>"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>")]
)
def test_real_tokenizers(tmp_path, name, end):
    row, tokenizer = chat("u:Six?", "a:It is 6.", "u:It is 6.", "a:Yes 😀"), read_tokenizer(Repo(name))
    [text] = read(write(tmp_path / "rows", [row]), tokenizer=tokenizer)
    assert re.findall("«(.*?)»", text) == [f"It is 6.{end}", f"Yes 😀{end}"]
    assert ("February 03, 2001" in text) == (name == DEFAULT_MODEL)
    row = chat("s:Be brief.", "u:Six?", "a:6")
    [example] = tokenize(write(tmp_path / "rows", [row]), tokenizer=tokenizer).examples
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"]
