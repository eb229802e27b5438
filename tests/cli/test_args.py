import json
import re
import shlex
import subprocess
import sys

import pytest

from moe_parallel import UsageError
from moe_parallel.cli import app, args, main
from moe_parallel.cli.help import describe
from moe_parallel.options.as_yaml import as_yaml
from moe_parallel.options.commands import COMMANDS
from moe_parallel.options.method import MethodOptions
from moe_parallel.options.run import Options
from tests.paths import ROOT


def parse(*argv):
    return args.parse(Options, list(argv))


@pytest.mark.parametrize(
    ("argv", "name", "value"),
    [
        (["--shuffle", "false"], "shuffle", False),
        (["--noshuffle"], "shuffle", False),
        (["--tf32", "--seed", "1"], "tf32", True),
        (["--max-steps=3"], "max_steps", 3),
        (["--truncate_model_for_debug"], "num_layers", 2),
        (["--truncate_model_for_debug", "true"], "num_layers", 2),
        (["--truncate_model_for_debug", "1"], "num_layers", 1),
        (["--truncate_model_for_debug", "False"], "num_layers", None),
        (["--response_template", "[INST]"], "response_template", "[INST]"),
        (["--save_steps", "9999999999"], "save_steps", 9999999999),
        (["--eval_data_path", "a", "--eval_data_path", "None"], "eval_data_path", None),
        (["--output_dir", "1e5"], "output_dir", "1e5"),
        (["--betas", "(0.8, 0.95)"], "betas", (0.8, 0.95)),
        (["--mixed_precision", "no"], "mixed_precision", "no"),
        (["--mixed_precision", "False"], "mixed_precision", False),
    ],
)
def test_values_get_their_types(argv, name, value):
    options = parse(*argv)
    assert (options.flat() | {"num_layers": options.model.num_layers})[name] == value


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--expert_degre", "2"], "Did you mean --expert_degree"),
        (["--max_steps", "1.5"], "takes a whole number, not '1.5'"),
        (["--max_steps"], "has no value"),
        (["--data_path", "--tf32"], "has no value"),
        (["--learning_rate", "nan"], "takes a number"),
        (["--learning_rate", "-1"], "at least 0"),
        (["--betas", "0.9,1"], "below 1"),
        (["--betas", "0.9"], "2 numbers"),
        (["--load_model_dtype", "int8"], "bfloat16, float16 or float32"),
        (["--max_steps", str(10**20)], "must be below"),
        (["--output_dir", "x" * 300], "too long for a path"),
        (["--data_path", "a", "b/" + "x" * 300], "too long for a path"),
        (["--shuffle", "maybe"], "True or False"),
        (["data.json"], "belongs to no flag"),
        (["--", "--interactive"], "not a flag"),
        (["--config", "absent.yaml"], "cannot be read"),
        (["--lr_scheduler_type", "constant", "--num_warmup_steps", "3"], "constant_with_warmup"),
    ],
)
def test_bad_flags_are_refused(argv, message):
    with pytest.raises(UsageError, match=message):
        parse(*argv)


def test_flags_override_the_yaml_file(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("learning_rate: 1e-4\nseed: 1\nmixed_precision: no\nbetas: [0.5, 0.6]\nmax_steps: null\n")
    assert parse("--seed", "2", "--config", str(path)) == Options.of(
        learning_rate=1e-4, seed=2, mixed_precision="no", betas=(0.5, 0.6)
    )
    path.write_text("sead: 1")
    with pytest.raises(UsageError, match=r"run.yaml: sead .* --seed"):
        parse("--config", str(path))


def test_help_needs_no_torch():
    code = "import sys; from moe_parallel.cli import main; main(['train', '--help'])"
    code += "; assert not {'torch', 'pydantic'} & set(sys.modules)"
    assert (
        "--expert_degree"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_the_docs_list_every_flag_as_it_is():
    page = (ROOT / "docs/flags.md").read_text()
    rows = [
        f"| `{name}` | {f'`{default}`' if default else ''} | {text} |"
        for name, option in Options.flags().items()
        for default, text in [describe(option)]
    ]
    assert [row for row in rows if row not in page] == []


def test_a_repeated_list_flag_adds_up_and_replaces_a_configs_list(tmp_path):
    (config := tmp_path / "run.yaml").write_text("data_path: [x, y]\ncolumns: {text: body}\n")
    assert parse("--config", str(config)).data.data_path == ("x", "y")
    assert parse("--config", str(config), "--data_path", "null").data.data_path is None
    assert parse("--data_path", "a", "b", "--config", str(config), "--data_path=c").data.data_path == ("a", "b", "c")
    assert parse("--columns", "question=q", "--columns", "answer=a").data.columns == {"question": "q", "answer": "a"}
    assert parse("--seed", "1", "--seed", "2", "--betas", "0.1,0.2", "--betas", "0.3,0.4") == Options.of(
        seed=2, betas=(0.3, 0.4)
    )


def test_a_later_config_overrides_an_earlier_one_and_a_duplicate_key_is_refused(tmp_path):
    (first := tmp_path / "first.yaml").write_text("seed: 1\nmax_steps: 5\n")
    (second := tmp_path / "second.yaml").write_text("seed: 2\nmax_steps:\n")
    assert parse("--config", str(first), "--config", str(second)) == Options.of(seed=2, max_steps=5)
    for text in ("max_steps: 1\nseed: 1\nmax-steps: 2", "columns:\n  text: a\n  text: b"):
        second.write_text(text)
        with pytest.raises(UsageError, match=r"second.yaml has (max-steps|text) twice, again in line 3"):
            parse("--config", str(second))


def test_a_config_is_read_as_it_is_meant(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "model_name_or_path: ~/model\ndata_path: [~/a, b]\neval_data_path:\nreport_to: []\npacking: on\nshuffle: off"
    (tmp_path / "run.yaml").write_text(text)
    assert parse("--config", "~/run.yaml") == Options.of(
        model_name_or_path=f"{tmp_path}/model", data_path=(f"{tmp_path}/a", "b"), packing=True, shuffle=False
    )


@pytest.mark.parametrize(("command", "first"), [("plan", "--gpus"), ("verify", "--shrink"), ("train", "--model_name")])
def test_a_commands_own_flags_come_first_in_its_help(capsys, command, first):
    main([command, "--help"])
    flags = [line.strip() for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
    assert flags[0].startswith(first)
    assert any(flag.startswith("--expert_degree") for flag in flags)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_starts_with_an_example_that_it_takes(capsys, command):
    main([command, "--help"])
    text = capsys.readouterr().out
    assert text.index("example:") < text.index("usage:")
    program, name, *words = shlex.split(re.search("example: (.*)", text)[1])
    assert (program, name) == ("moe-parallel", command)
    cls = COMMANDS[command][0]
    args.parse(cls, app._runs_as_a_flag(words) if command == "report" else words)
    assert set(cls.USES) <= cls.flags().keys()
    assert ("  --learning_rate\n" in text) == (command in ("train", "verify", "dpo", "kto", "grpo", "distill"))


def test_a_path_with_half_a_surrogate_pair_is_refused(tmp_path):
    (config := tmp_path / "run.yaml").write_text('output_dir: "\\ud800"')
    with pytest.raises(UsageError, match="output_dir takes") as refusal:
        args.parse(Options, ["--config", str(config)])
    assert "ud800" in str(refusal.value)
    assert args.parse(Options, ["--output_dir", "\udcff"]).output.output_dir == "\udcff"  # a name that is not UTF-8


@pytest.mark.parametrize("command", ["eval", "generate", "export", "report", "train", "verify"])
def test_a_grpo_runs_config_serves_every_command_that_computes_no_other_loss(tmp_path, command):
    loss = MethodOptions.of(method="grpo", reward_funcs=("a.py:f",), temperature=0.7, beta=0.1)
    (config := tmp_path / "run.yaml").write_text(as_yaml(Options.of(use_lora="all"), "a/b", loss=loss))
    own = {"export": "--adapter run --output_dir out", "generate": "--prompt Hi", "report": "--runs run"}
    words = ["--config", str(config), *own.get(command, "").split()]
    if command in ("train", "verify"):
        with pytest.raises(
            UsageError,
            match=r"^\S+ method grpo is not supported\. This command is for sft alone\. "
            r"To train with grpo, run moe-parallel grpo\.$",
        ):
            args.read(COMMANDS[command][0], words)
        return
    parsed = args.read(COMMANDS[command][0], words)
    advice = ["To generate as that run did, give --temperature."] if command in ("eval", "generate") else []
    assert parsed.notices == [
        "These keys of the run's config apply to training alone: beta, reward_funcs, temperature.",
        *advice,
    ]
    assert "temperature" not in parsed.options.given()  # which is that of the rollouts


def read_with_config(tmp_path, command, text):
    (config := tmp_path / "run.yaml").write_text(f"model_name_or_path: a/b\ndata_path: rows.jsonl\n{text}")
    own = {"export": "--adapter run --output_dir out", "report": "--runs run"}
    return args.read(COMMANDS[command][0], ["--config", str(config), *own.get(command, "").split()])


@pytest.mark.parametrize("command", ["eval", "generate", "export", "report"])
@pytest.mark.parametrize(
    ("method", "text", "dropped"),
    [
        ("dpo", "beta: 0.3\nloss_type: sigmoid", "beta, loss_type"),
        ("dpo", "rl: dpo\nrl_beta: 0.3", "rl_beta"),
        ("grpo", "reward_funcs: a.py:f\nepsilon_high: 0.28", "reward_funcs, epsilon_high"),
        ("grpo", "rl: grpo\ntrl: {reward_funcs: [a.f], beta: 0.1}", "reward_funcs, beta"),
        ("dpo", "loss_type: ipo", "loss_type"),
        ("dpo", "ld_alpha: 0.5", "ld_alpha"),
        ("distill", "teacher_model_name_or_path: c/d\ntop_p: 0.9", "teacher_model_name_or_path, top_p"),
    ],
)
def test_a_config_that_a_user_wrote_for_a_method_serves_the_other_commands(tmp_path, command, method, text, dropped):
    pytest.importorskip("trl")
    read_with_config(tmp_path, method, text)
    notice = read_with_config(tmp_path, command, text).notices[0]
    assert notice == f"These keys of the run's config apply to training alone: {dropped}."


@pytest.mark.parametrize("command", ["train", "eval", "generate", "export", "report"])
def test_an_sft_config_may_turn_the_other_methods_off(tmp_path, command):
    read_with_config(tmp_path, command, "rl: false\nbeta: 0\nrl_beta:\nloss_type: nll")
    if command != "train":  # an adapter may come from a method that only another tool has
        assert (
            read_with_config(tmp_path, command, "rl: orpo").options == read_with_config(tmp_path, command, "").options
        )


def test_generate_says_how_to_repeat_a_runs_prompts_and_plan_asks_for_the_method(tmp_path):
    text = "rl: grpo\ntrl: {max_completion_length: 9, chat_template_kwargs: {enable_thinking: false}}"
    assert read_with_config(tmp_path, "generate", text).notices[1:] == [
        "To generate as that run did, give --max_new_tokens.",
        "To get that run's prompts, put its chat_template_kwargs into each row of the data.",
    ]
    with pytest.raises(UsageError, match=r"reward_funcs is not a known option\. Name its method"):
        read_with_config(tmp_path, "plan", "reward_funcs: a.py:f")


def test_a_config_for_generate_keeps_its_temperature_and_typos_are_refused(tmp_path):
    assert read_with_config(tmp_path, "generate", "method: sft\ntemperature: 0.7").options.answers.temperature == 0.7
    for text, message in [
        ("method: dpoo", "method dpoo is not supported"),
        ("temperature: 0.7\ntop_p: 0.9", "top_p is not a known option"),
        ("beta: 0.1\nmax_new_token: 5", "Did you mean --max_new_tokens"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_with_config(tmp_path, "generate", text)


def test_a_json_config_may_spell_a_character_as_a_surrogate_pair(tmp_path):
    (config := tmp_path / "run.json").write_text(json.dumps({"output_dir": "run \N{ROCKET}"}))
    assert args.parse(Options, ["--config", str(config)]).output.output_dir == "run \N{ROCKET}"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_a_whole_runs_config_and_flags(tmp_path, command):
    run = Options.of(use_lora="all", shuffle=False, output_dir="run", overwrite_output_dir=True, save_steps=5)
    (config := tmp_path / "run.yaml").write_text(as_yaml(run, "a/b", "0" * 40) + "overwrite_output_dir: true\n")
    own = {"export": "--adapter run --output_dir out", "generate": "--prompt Hi", "report": "--runs run"}
    own |= dict.fromkeys(("dpo", "kto"), "--data_path rows")
    own |= {
        "grpo": "--data_path rows --reward_funcs a.py:f",
        "distill": "--data_path rows --teacher_model_name_or_path b",
    }
    words = ["--config", str(config), "--learning_rate", "1e-3", *own.get(command, "").split()]
    parsed = args.read(COMMANDS[command][0], words)
    if command in ("export", "report"):
        assert parsed.notices == ["These flags of train change nothing here: --learning_rate."]
    else:
        assert (parsed.options.run.optimizer.learning_rate, parsed.options.run.data.shuffle) == (1e-3, False)
    if command == "export":  # it merges the adapter, as it does with no config, and replaces nothing
        model = {"model_name_or_path": "a/b", "model_revision": "0" * 40}
        assert parsed.options.given() == {"adapter": "run", "output_dir": "out", **model}
        with pytest.raises(UsageError, match="export needs --output_dir"):
            args.parse(COMMANDS[command][0], ["--config", str(config), "--adapter", "run"])


def test_export_leaves_a_runs_form_and_upload_to_that_run(tmp_path):
    export = COMMANDS["export"][0]
    (config := tmp_path / "a.yaml").write_text(
        "use_lora: all\npush_to_hub: true\nmerge_lora: true\nadapter_format: vllm"
    )
    parsed = args.read(export, f"--config {config} --adapter a --output_dir o".split())
    assert parsed.options.given() == {"adapter": "a", "output_dir": "o"}
    assert "push_to_hub, merge_lora, adapter_format" in parsed.notices[0]
    config.write_text("adapter: a\noutput_dir: o\nload_model_dtype: float16")
    assert args.parse(export, ["--config", str(config)]).given() == {"adapter": "a", "output_dir": "o"}
    with pytest.raises(UsageError, match="--hub_token is not a known option"):
        args.parse(export, ["--config", str(config), "--hub_token", "hf_abcdefgh"])
    with pytest.raises(UsageError, match="--packing takes True or False"):
        args.parse(COMMANDS["report"][0], ["--packing", "a", "--runs", "b"])


def test_a_name_stays_a_name():
    options = parse("--resume_from_checkpoint", "n", "--data_path", "donn\udce9es.jsonl")
    assert (options.output.resume_from_checkpoint, options.data.data_path) == ("n", ("donn\udce9es.jsonl",))


def test_the_problems_of_all_groups_come_at_once():
    words = "--seed x --packing_strategy wrapped --warmup_ratio 0.1 --num_warmup_steps 2 --lora_r 4 --data_path a"
    with pytest.raises(UsageError, match="have 4 problems"):
        parse(*words.split())
