"""Preference data and prompts, as people write them, become the rows that TRL takes."""

import json

import pytest

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.cli.app import main
from moe_parallel.options.commands import DataCommand, DpoCommand, GrpoCommand, TrainCommand
from moe_parallel.options.method import MethodOptions
from moe_parallel.post_training.rows import Item, read_rows, tokenizer_for
from moe_parallel.post_training.trainers import _as_dataset, load_rewards
from moe_parallel.train.model.trainable import resolve_run
from tests.data.reading import write
from tests.post_training.jobs import turn

ASKED, GOOD, BAD = turn("user", "Q"), turn("assistant", "yes"), turn("assistant", "no")
PAIR = {"prompt": ASKED, "chosen": GOOD, "rejected": BAD}
TEXTS = {"prompt": "Q", "chosen": " yes", "rejected": " no"}


@pytest.fixture
def read(saved, tmp_path):
    def read(method, rows, flags=""):
        path = rows if not isinstance(rows, list) else write(tmp_path / "rows.jsonl", rows)
        words = f"--method {method} --model_name_or_path {saved('mixtral')} --data_path {path} {flags}"
        command = args.parse(DataCommand, words.split())
        spec, data = resolve_run(command.run).spec, command.run.data
        items = read_rows(data, command.loss, spec, tokenizer_for(data, spec), True).training
        return [
            {k: v for k, v in row.items() if k not in ("tools", "chat_template_kwargs")}
            for row in _as_dataset(items, command.loss.generates)
        ]

    return read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (PAIR, PAIR),
        ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, PAIR),
        ({"prompt": "Q", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD}, PAIR),
        ({"prompt": "Q", "chosen": GOOD, "rejected": BAD}, PAIR),
        ({"Question": "Q", "system": "", "chosen": "yes", "rejected": "no"}, PAIR),
        ({"instruction": "Q", "input": "", "chosen_response": "yes", "rejected_response": "no"}, PAIR),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": BAD[0],
            },
            PAIR,
        ),
        (TEXTS, TEXTS),
        ({"chosen": "Q yes", "rejected": "Q no"}, TEXTS),
    ],
)
def test_the_ways_to_write_a_pair(read, row, expected):
    assert read("dpo", [row]) == [expected]
    assert [(each["completion"], each["label"]) for each in read("kto", [row])] == [
        (expected["chosen"], True),
        (expected["rejected"], False),
    ]
    assert [each["prompt"] for each in read("distill", [row])] == [expected["prompt"]]


def test_a_table_as_a_spreadsheet_saves_it(read, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes("Question;Answer;Label\r\nQ;yes;TRUE\r\nQ;no;0\r\n".encode("utf-8-sig"))
    assert read("kto", path) == [
        {"label": label, "prompt": ASKED, "completion": answer} for label, answer in ((True, GOOD), (False, BAD))
    ]
    path.write_text("question\nQ\n")
    assert read("distill", path) == [{"prompt": ASKED}]


def test_the_rewards_get_the_columns_and_the_rows_own_answer(read):
    rows = [
        {"question": "Q", "answer": 4, "level": "easy"},
        {"messages": ASKED + GOOD},
        {"prompt": ASKED, "answer": "x"},
    ]
    found = read("grpo", rows)
    assert [row["prompt"] for row in found] == [ASKED] * 3
    assert [(row["answer"], row["solution"], row["level"]) for row in found] == [
        (4, 4, "easy"),
        ("yes", "yes", None),
        ("x", "x", None),
    ]


def test_messages_keep_their_own_keys(read):
    named = [{"role": "user", "content": "Q", "name": "a"}]
    assert [row["prompt"] for row in read("distill", [{"prompt": named}, {"prompt": ASKED}])] == [named, ASKED]


@pytest.mark.parametrize(
    ("method", "rows", "message"),
    [
        ("dpo", [PAIR, PAIR | {"rejected": None}], "line 2: rejected is empty"),
        ("dpo", [{"messages": ASKED + GOOD}], "no chosen and rejected answer"),
        ("dpo", [{"chosen": ASKED + GOOD, "rejected": turn("user", "R") + BAD}], "Give both the same prompt"),
        ("dpo", [PAIR, TEXTS], "both conversations and plain texts"),
        ("dpo", [PAIR | {"images": ["a.png"]}], "--use_images False"),
        ("kto", [{"prompt": "Q", "completion": "A", "label": "maybe"}], "its label is maybe"),
        ("kto", [{"prompt": "Q", "label": True}], "no answer after its prompt"),
        ("grpo", [{"prompt": ASKED, "tools": [{"name": "f"}]}], "would leave out of the prompt"),
    ],
)
def test_a_row_that_cannot_be_trained_is_refused(read, method, rows, message):
    with pytest.raises(UsageError, match=message):
        read(method, rows)


def test_a_held_out_prompt_is_not_trained_on(read):
    rows = read("kto", [TEXTS | {"prompt": f"Q{n}"} for n in range(10)], "--eval_fraction 0.3")
    assert (len(rows), len({row["prompt"] for row in rows})) == (14, 7)


def test_data_and_plan_take_a_method(saved, tmp_path, capsys):
    flags = f"--model_name_or_path {saved('mixtral')} --data_path {write(tmp_path / 'rows', [PAIR])}".split()
    main(["data", *flags, "--method", "dpo"])
    assert "rejected: [[no" in capsys.readouterr().out
    plans = []
    for method in ("sft", "dpo --beta 0.2"):
        main(["plan", *flags[:2], *f"--gpus 1 --json --method {method}".split()])
        plans.append(json.loads(capsys.readouterr().out)["layouts"][0])
    assert plans[1]["memory_bytes"]["weights"] == 2 * plans[0]["memory_bytes"]["weights"]
    assert "-m moe_parallel dpo" in plans[1]["command"] and "--beta 0.2" in plans[1]["command"]


def test_axolotls_and_trls_keys(tmp_path, saved):
    (config := tmp_path / "run.yaml").write_text(
        f"base_model: {saved('mixtral')}\nrl: ipo\nrl_beta: 0.2\ndpo_use_weighting: true\n"
        "datasets:\n- {path: a/b, type: chat_template.default, field_messages: conversation, field_chosen: good}"
    )
    command = args.parse(DpoCommand, ["--config", str(config)])
    assert command.loss.given() == {
        "method": "dpo",
        "beta": 0.2,
        "loss_type": ("ipo",),
        "trl_options": ("use_weighting=true",),
    }
    assert command.run.data.columns == {"messages": "conversation", "chosen": "good"}
    with pytest.raises(UsageError, match="run moe-parallel dpo"):
        args.parse(TrainCommand, ["--config", str(config)])
    config.write_text("data_path: a\ntrl: {num_generations: 4, scale_rewards: false, reward_funcs: [rewards.f]}")
    assert args.parse(GrpoCommand, ["--config", str(config)]).loss.num_generations == 4


@pytest.mark.parametrize("is_only_read", [True, False])
def test_values_of_mixed_types_reach_trl_unchanged(is_only_read):
    values = [7, "1.50", "12", {"a": 1}, 10**20 if is_only_read else 2.5]
    rows = [
        {"prompt": [{"role": "user", "content": "a", "x": v}]} | ({"answer": v} if is_only_read else {}) for v in values
    ]
    dataset = _as_dataset([Item(row, [], 1, 1) for row in rows], is_only_read)
    assert json.dumps([dataset[index] for index in range(len(rows))]) == json.dumps(rows)


def test_a_reward_of_the_wrong_form_is_named(tmp_path):
    (file := tmp_path / "own.py").write_text("def strict(completions): ...\ndef one(completions, **others): return 1.0")
    with pytest.raises(UsageError, match=r"has to take \*\*kwargs"):
        load_rewards(MethodOptions(method="grpo", reward_funcs=(f"{file}:strict",)))
    [reward] = load_rewards(MethodOptions(method="grpo", reward_funcs=(f"{file}:one",)))
    with pytest.raises(UsageError, match="a number for each completion"):
        reward(completions=["a", "b"])
