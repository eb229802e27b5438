"""The built-in metrics, a user's own, and what counts as an answer's final text."""

import pytest

from moe_parallel import UsageError
from moe_parallel.answers.scores import find_metrics
from moe_parallel.data.chat.reasoning import without_thought


@pytest.mark.parametrize(
    ("name", "generated", "expected", "score"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("last_number", "2 + 3 is 5, so she pays $1,250.00.", "#### 1250", 1),
        ("last_number", "It is 18.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("last_number", "-5", "5", 0),
        ("last_number", "It falls to -$5", "\u22125", 1),
        ("last_number", "pages 3-5", "5", 1),
        ("last_number", "1,2,3", "3", 1),
        ("last_number", "about .5", "0.50", 1),
        ("last_number", "12345678901234567891", "12345678901234567892", 0),
        ("last_number", "It is 3/2.", r"\frac{1}{2}", 0),
        ("last_number", r"\boxed{-\dfrac{2}{4}}", "-0.5", 1),
        ("last_number", "1/0", "0", 1),
        ("last_number", "I cannot say.", "0", 0),
        ("json", 'Here:\n```json\n{"b": [1.0], "a": null}\n```', '{"a": null, "b": [1]}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": 1', '{"a": 1}', 0),
        ("json", "[" * 10**5, "null", 0),
    ],
    ids=range(18),
)
def test_a_built_in_metric(name, generated, expected, score):
    [metric] = find_metrics([name], "--metric")
    metric.check(expected)
    assert metric.score(generated, expected, {}, "") == score


@pytest.mark.parametrize(
    ("answer", "final"),
    [
        ("<think>\n7?\n</think>\n\n8", "8"),
        ("7?\n</think>\n8", "8"),
        ("<think>\n7, or 8", ""),
        ("<|channel|>analysis<|message|>7?<|end|><|start|>assistant<|channel|>final<|message|>8", "8"),
        ("<|channel|>final<|message|>8", "8"),
        ("<|channel|>analysis<|message|>7, or 8", ""),
        ("<|channel|>analysis<|message|>7?<|end|><|start|>assistant to=functions.f", "to=functions.f"),
        (" 8 ", "8"),
    ],
)
def test_reasoning_is_not_scored(answer, final):
    assert without_thought(answer) == final


FUNCTIONS = """
import numpy
def two(generated, expected): return numpy.bool_(generated == expected)
def three(generated, expected, row): return row["weight"]
def one(generated): return 1
def loss(generated, expected): return 1
"""


def test_a_users_function_and_what_is_refused(tmp_path):
    (file := tmp_path / "own.py").write_text(FUNCTIONS)
    two, three = find_metrics([f"{file}:two", f"{file}:three"], "--metric")
    assert (two.score("a", "a", {}, ""), three.score("a", None, {"weight": 0.5}, "")) == (1, 0.5)
    for row, message in [({}, "line 3: the metric three fails .KeyError"), ({"weight": "1"}, "returns '1'")]:
        with pytest.raises(UsageError, match=message):
            three.score("a", None, row, "line 3")
    for name, message in [("bleu", "Use exact_match, "), (f"{file}:one", "has to take"), (f"{file}:loss", "Rename")]:
        with pytest.raises(UsageError, match=message):
            find_metrics([name], "--metric")
    for expected, message in [(None, "no answer"), ("many", "no number")]:
        with pytest.raises(UsageError, match=message):
            find_metrics(["last_number"], "--metric")[0].check(expected)
