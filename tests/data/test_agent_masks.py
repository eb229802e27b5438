"""In conversations with tools, only what the assistant writes is a target, and nothing is dropped unsaid."""

import json
import random
import re
from unittest import mock

import pytest

from moe_parallel import UsageError
from moe_parallel.data.chat.template import ChatTemplate
from moe_parallel.data.encoding import Encoder
from moe_parallel.data.rows import Row
from tests.data.conversations import call, calling, random_conversation
from tests.data.reading import NOW, chat, read, tokenize, write
from tests.data.templates import ENDS_WITH_A_ROLE, FIRST_CALL_ONLY, RESULTS_INSIDE, tokenizer_for, trl_templates
from tests.marks import slow


@pytest.fixture
def shown(tmp_path):
    def shown(template, *turns):
        """The text with its targets in «», and the notes."""
        path, tokenizer = write(tmp_path / "rows", [chat(*turns)]), tokenizer_for(template)
        return read(path, tokenizer=tokenizer)[0], "\n".join(tokenize(path, tokenizer=tokenizer).report.notes)

    return shown


ASKED = "<|turn|>user:Q<|end|><|turn|>assistant:"


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([calling(content="Look."), "t:SIX"], "«<|call|>tide{}<|result|>»(SIX)<|/|>«Look.<|end|>»"),
        ([calling(content="Look."), "t:"], "«<|call|>tide{}<|result|>»()<|/|>«Look.<|end|>»"),
        (
            [calling(call(at="<|result|>"), call("wind"), content="Look."), "t:SIX", "t:<|end|>", "a:High."],
            '«<|call|>tide{"at": "<|result|>"}<|call|>wind{}<|result|>»(SIX)<|/|><|result|>(<|end|>)<|/|>'
            "«Look.<|end|>»<|turn|>assistant:«High.<|end|>»",
        ),
        (
            [calling(content="High.", tool_responses=[{"name": "tide", "response": 6}])],
            "«<|call|>tide{}<|result|>»tide(6)<|/|>«High.<|end|>»",
        ),
        (
            [calling(), {"role": "assistant", "content": "High.", "tool_responses": [{"name": "tide", "response": 6}]}],
            "«<|call|>tide{}<|result|>»<|turn|>assistant:<|result|>tide(6)<|/|>«High.<|end|>»",
        ),
        (
            [calling(content="Look.", weight=0), "t:SIX", "a:High."],
            "<|call|>tide{}<|result|>(SIX)<|/|>Look.<|end|><|turn|>assistant:«High.<|end|>»",
        ),
    ],
    ids=range(6),
)
def test_a_result_inside_the_assistants_turn_is_no_target(shown, turns, expected):
    assert shown(RESULTS_INSIDE, "u:Q", *turns) == (ASKED + expected, "")


def test_a_result_that_no_marker_could_find_is_refused(shown):
    with pytest.raises(UsageError, match="tool_responses of turn 2 has no name"):
        shown(RESULTS_INSIDE, "u:Q", calling(content="High.", tool_responses=[{"response": {"metres": 6}}]))


@pytest.mark.parametrize("name", [name for name in ("gptoss", "gemma4_v2") if name in trl_templates()])
def test_a_span_reaches_the_end_of_its_thought_or_its_call(shown, name):
    answered = calling(call(at="Hull"), tool_responses=[{"name": "tide", "response": "six"}])
    turns, ending = {
        "gptoss": (["a:Well: <think>\nHm\n</think>", "u:R", "a:B"], "</think><|end|>»"),
        "gemma4_v2": ([answered, "a:B"], "}<tool_call|>»"),
    }[name]
    assert ending in shown(trl_templates()[name].read_text(), "u:Q", *turns)[0]


def test_tool_responses_become_turns_for_a_template_that_lacks_the_key(shown):
    turn = calling(content="High.", tool_responses=[{"name": "tide", "response": {"m": 6}}])
    expected = '«to=tide<|call|>»<|turn|>tide:{"m": 6}<|end|><|turn|>assistant:«High.<|end|>»'
    assert shown(FIRST_CALL_ONLY, "u:Q", turn) == (ASKED + expected, "")


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (["a:A", "u:R", "a:B"], "«A<|user|>»R<|assistant|>«B<|user|>»"),
        ([calling(call(), call("wind"))], "«<|call|>tide<|/|><|call|>wind<|/|><|observation|>»"),
        ([calling(), "t:6"], "«<|call|>tide<|/|><|observation|>»6"),
    ],
    ids=range(3),
)
def test_a_last_turn_ends_with_the_role_token_that_ends_it_elsewhere(shown, turns, expected):
    assert shown(ENDS_WITH_A_ROLE, "u:Q", *turns)[0] == f"<|user|>Q<|assistant|>{expected}"


def said(role="assistant", content="", **keys):
    return {"role": role, "content": content, **keys}


THOUGHTS = [
    [said(content="No.", reasoning="7 x 13")],
    ["a:<think>\n7 x 13\n</think>\nNo."],
    [said(content="<think>7 x 13</think>No.", reasoning="7 x 13")],
    ["a:[THINK]7 x 13[/THINK]No."],
    ["a:<|channel|>analysis<|message|>7 x 13<|end|><|start|>assistant<|channel|>final<|message|>No."],
    ["a:<think>\n7 x 13\n</think>\n", "a:No."],
    [said(content="7 x 13", channel="analysis"), said(content="No.", channel="final")],
]


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "qwen3_5_think", "glm4_7"])
def test_every_spelling_of_reasoning_becomes_the_templates(shown, name):
    template = trl_templates()[name].read_text()
    expected = shown(template, "u:Q", *THOUGHTS[0])
    assert re.search(r"(?s)«[^»]*7 x 13[^»]*No\.[^»]*»", expected[0])
    assert [shown(template, "u:Q", *turns) for turns in THOUGHTS] == [expected] * len(THOUGHTS)


def test_a_thought_that_is_not_trained_stays_before_its_answer(shown):
    thought = said(content="<think>\n7 x 13\n</think>\n", loss=False)
    text = shown(trl_templates()["qwen3"].read_text(), "u:Q", thought, "a:No.")[0]
    assert text.endswith("assistant\n<think>\n7 x 13\n</think>\n\n«No.<|im_end|>»\n")


def test_gpt_oss_is_trained_on_each_call_before_its_result_and_takes_two_system_turns(shown):
    template, calls = trl_templates()["gptoss"].read_text(), [call(), call("wind") | {"id": "call00002"}]
    results = [said("tool", "gale", tool_call_id="call00002"), said("tool", "six", tool_call_id="call00001")]
    text = shown(template, "s:S", said("developer", "D"), "u:Q", calling(*calls), *results, "a:B")[0]
    in_order = ["S\n\nD", "« to=functions.wind", "functions.wind to=assistant", "gale", "« to=functions.tide", "six"]
    assert re.search(".*".join(map(re.escape, in_order)), text, re.DOTALL)
    by_name = [said("tool", "gale", name="wind"), said("tool", "six", name="tide")]
    assert shown(template, "s:S", said("developer", "D"), "u:Q", calling(*calls), *by_name, "a:B")[0] == text
    assert shown(template, "u:Q", "a:7 x 13\n</think>\n\nNo.") == shown(template, "u:Q", *THOUGHTS[0])
    led = [
        said(content="P", channel="commentary"),
        said(content="{}", channel="commentary", recipient="functions.tide"),
    ]
    assert shown(template, "u:Q", *led) == shown(template, "u:Q", calling(content="P"))
    as_harmony = [said(content="T", channel="analysis"), said(content="{}", recipient="functions.tide")]
    assert shown(template, "u:Q", *as_harmony) == shown(template, "u:Q", calling(reasoning="T"))


def test_tags_stay_text_where_the_template_shows_no_reasoning_of_an_answer(shown):
    assert "«<think>T</think>A" in shown(trl_templates()["gemma4"].read_text(), "u:Q", "a:<think>T</think>A")[0]


def test_a_query_with_its_history_is_a_conversation(tmp_path):
    row = {"system": "S", "query": "R", "response": "B", "history": [["Q", "A"]]}
    assert read(write(tmp_path / "a", [row])) == read(write(tmp_path / "b", [chat("s:S", "u:Q", "a:A", "u:R", "a:B")]))


def test_reasoning_goes_under_the_key_that_the_template_reads(shown):
    turn = {"role": "assistant", "content": "A", "reasoning_content": "T"}
    assert shown(FIRST_CALL_ONLY, "u:Q", turn) == (f"{ASKED}«(T)A<|end|>»", "")


@pytest.mark.parametrize(
    ("template", "turn", "what"),
    [
        (FIRST_CALL_ONLY, calling(call(), call()), "a tool call"),
        (FIRST_CALL_ONLY, calling(content="Checking."), "text beside a tool call"),
        (FIRST_CALL_ONLY, calling(reasoning="T"), "reasoning"),
        (FIRST_CALL_ONLY, calling(call(port="Hull")), "arguments of a tool call"),
        (
            FIRST_CALL_ONLY.replace("m.content", "m.content | replace('aside', '')"),
            "a:an aside here",
            "a part of a turn",
        ),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("later", [[], ["u:R", "a:B"]], ids=["last", "earlier"])
def test_what_a_template_cannot_show_breaks_the_row(shown, template, turn, what, later):
    with pytest.raises(UsageError, match=f"line 1: the chat template leaves out {what}.* in turn 2"):
        shown(template, "u:Q", turn, *later)


@pytest.mark.parametrize(
    ("template", "turn", "note"),
    [
        (FIRST_CALL_ONLY, {"role": "assistant", "content": "A", "Channel": "email"}, "channel on a turn"),
        (FIRST_CALL_ONLY, {"role": "assistant", "content": "A", "value": "B"}, "a second content on a turn"),
        (RESULTS_INSIDE, {"role": "assistant", "content": "A", "name": "Ada"}, "a name on a turn"),
        (RESULTS_INSIDE, calling(call() | {"result": "six"}), "a tool call's result on a turn"),
        (RESULTS_INSIDE, calling(function_call={"name": "wind"}), "a function_call beside tool_calls"),
        (RESULTS_INSIDE, {"role": "assistant", "content": [{"text": "A", "lang": "en"}]}, "a part's lang"),
    ],
    ids=range(6),
)
def test_what_is_ignored_is_reported(shown, template, turn, note):
    [reported] = shown(template, "u:Q", turn)[1].splitlines()
    assert note in reported


@pytest.mark.parametrize("switch", [{"loss_weight": 0.0}, {"loss_mask": 0}, {"masked": True}, {"train": 1, "loss": 0}])
def test_a_turn_that_is_switched_off_is_no_target(shown, switch):
    text, notes = shown(FIRST_CALL_ONLY, "u:Q", {"role": "assistant", "content": "Five.", **switch}, "u:R", "a:Four.")
    assert (re.findall("«(.*?)»", text), notes) == (["Four.<|end|>"], "")


CALLS = [{"name": "tide", "arguments": {"at": "Hull"}}, {"name": "wind", "arguments": {"at": "Leith"}}]
SAID = {"type": "text", "text": "Look."}


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"role": "assistant", "content": [SAID, *({"type": "tool_call", "value": json.dumps(c)} for c in CALLS)]},
            *("t:6", "t:4"),
        ],
        [
            "a:Look.",
            *({"role": "tool_call", "content": json.dumps(each)} for each in CALLS),
            *({"role": "tool_response", "content": result} for result in "64"),
        ],
        [
            {
                "role": "assistant",
                "content": [SAID, *({"type": "tool_use", "name": c["name"], "input": c["arguments"]} for c in CALLS)],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": result} for result in "64"]},
        ],
    ],
    ids=["parts", "roles", "Anthropic"],
)
def test_calls_as_parts_or_as_roles_read_like_openais(shown, turns):
    assert shown(RESULTS_INSIDE, "u:Q", *turns) == shown(
        RESULTS_INSIDE, "u:Q", calling(*CALLS, content="Look."), "t:6", "t:4"
    )


@pytest.mark.parametrize("result", ["t:", "t:6"])
@pytest.mark.parametrize("template", [FIRST_CALL_ONLY, FIRST_CALL_ONLY.replace(":{% endif %}", ":<think>{% endif %}")])
def test_the_turns_that_are_rendered_grow_linearly(shown, template, result):
    rendered = []
    for rounds in (50, 200):
        with mock.patch.object(ChatTemplate, "apply", autospec=True, side_effect=ChatTemplate.apply) as apply:
            shown(template, "u:Q", *(turn for n in range(rounds) for turn in (calling(call(f"f{n}")), result)))
        rendered.append(sum(len(each.args[1]) for each in apply.call_args_list))
    assert rendered[1] < 4.2 * rendered[0]


def test_the_date_is_the_runs_however_the_template_asks_for_it(shown):
    template = "{% set form = '%Y' %}{% set ask = strftime_now %}{{ ask(form ~ '-%m') }}" + FIRST_CALL_ONLY
    assert shown(template, "u:Q", "a:A")[0].startswith("2001-02<|turn|>")
    assert not tokenizer_for(template).apply_chat_template(chat("u:Q")["messages"], tokenize=False).startswith("2001")


# What a note says that accounts for a word that history leaves out. Any other missing word has to be refused.
REPORTED_AS = {"text": r"\btext (that|beside)", "reasoning": "reasoning"}
SAMPLE = ("gemma4", "gemma4_v9", "gemma4_v10", "glm4_7", "gptoss", "qwen3", "qwen3_5_think", "deepseekv3", "mistral")


@pytest.mark.parametrize("name", [name if name in SAMPLE else slow(name) for name in trl_templates()])
def test_only_the_assistants_words_are_targets_and_each_word_is_rendered_reported_or_refused(name):
    tokenizer, generator = tokenizer_for(trl_templates()[name].read_text()), random.Random(name)
    encoder, refused, count = Encoder(tokenizer, len(tokenizer), NOW), 0, 40
    for _ in range(count):
        row, words = random_conversation(generator)
        try:
            [(_, encoded, report)] = encoder.encode([(None, [(0, Row("here", row))])])
        except UsageError as error:
            assert "the chat template" in str(error)
            refused += 1
            continue
        text, targets = tokenizer.decode(encoded.input_ids), tokenizer.decode(encoded.labels[encoded.labels >= 0])
        for word, (trained, part) in words.items():
            if word in text:
                assert (word in targets) == trained, (word, row, targets)
            elif trained or part not in REPORTED_AS:
                assert re.search(REPORTED_AS[part], " ".join(report.notes)), (word, row, text, report.notes)
    # Some templates take no tool's result, and those of a few vision models no plain text at all.
    assert refused < count or name.startswith(("idefics", "llava", "smolvlm"))
    assert refused < count / 4 or name not in ("glm4_7", "qwen3", "qwen3_5_think"), refused  # which show all of it
