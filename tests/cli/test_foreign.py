"""Other tools' flags and keys mean here what they mean there, or are refused."""

import contextlib
import dataclasses
import json
import random

import pytest
import yaml

from moe_parallel import UsageError
from moe_parallel.cli import args, main
from moe_parallel.options.commands import EvalCommand
from moe_parallel.options.foreign.table import RULES, as_markdown
from moe_parallel.options.run import Options
from tests.paths import ROOT

BASE = "base_model: a/b\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(flags="", config=None, cls=Options):
        if config is not None:
            (tmp_path / "run.yaml").write_text(config)
        return args.read(cls, [*(["--config", "run.yaml"] if config is not None else []), *flags.split()])

    return read


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--num_train_epochs 3 --max_steps -1 --max_length 64", "--num_epochs 3 --max_seq_length 64"),
        ("--warmup_steps 0.03 --run_name x --adam_beta2 0.95", "--num_warmup_steps 0.03 --label x --betas 0.9,0.95"),
        ("--dtype float32 --bf16", "--load_model_dtype float32 --mixed_precision bf16"),
        ("--bf16 False", "--load_model_dtype float32 --mixed_precision no"),
        ("--fp16 --dtype float32", "--load_model_dtype float16"),
        ("--gradient_checkpointing", "--activation_checkpointing full"),
        ("--no_gradient_checkpointing", "--activation_checkpointing none"),
        ("--activation_checkpointing true", "--activation_checkpointing full"),
        ("--use_peft --lora_r 4 --optim paged_adamw_8bit", "--use_lora all --lora_r 4 --optim adamw_8bit"),
        ("--use_peft false --lora_r 4", "--use_lora none"),
        ("--dataset_name a/b --dataset_config c --dataset_train_split train[:9]", "--data_path a/b:c:train[:9]"),
        ("--dataset_name a/b --eval_strategy epoch", "--data_path a/b --eval_data_path a/b:test --eval_strategy epoch"),
        ("--dataset_name x.jsonl --dataset_train_split train[:5%] --eval_steps 9", "--data_path x.jsonl[:5%]"),
        ("--assistant_only_loss", ""),
        ("--assistant_only_loss false --completion_only_loss true", "--train_on_prompt conversations"),
        ("--assistant_only_loss false --completion_only_loss false", "--train_on_prompt"),
        ("--expert-model-parallel-size 4 --tensor-model-parallel-size 2", "--expert_degree 4 --tensor_degree 2"),
        ('--model_init_kwargs {"dtype":"float16","use_cache":false}', "--load_model_dtype float16"),
        ("--warmup_steps 5 --lr_scheduler_type constant", "--lr_scheduler_type constant"),
        ("--dataset_text_field body --attn_implementation flash_attention_2", "--columns text=body"),
    ],
)
def test_their_flags_are_ours(read, theirs, ours):
    assert read(theirs).options == read(ours).options


AXOLOTL = """
base_model: a/b
adapter: qlora
load_in_4bit: true
load_in_8bit: false
lora_target_linear: true
lora_target_modules:
lora_model_dir:
datasets:
  - path: c/d
    type: chat_template
    split: train[:20%]
    field_messages: conversations
    message_property_mappings: {role: from, content: said}
  - {path: json, data_files: [x.jsonl], type: alpaca}
val_set_size: 0.1
sequence_len: 512
sample_packing: true
num_epochs: 2
evals_per_epoch: 4
saves_per_epoch: 1
optimizer: adamw_bnb_8bit
lr_scheduler: cosine
cosine_min_lr_ratio: 0.1
gradient_checkpointing: false
fsdp_config: {fsdp_activation_checkpointing: true, fsdp_offload_params: true, state_dict_type: FULL_STATE_DICT}
special_tokens: {eos_token: <|end|>, pad_token: <pad>}
tokens: [<|start|>]
wandb_project: mine
liger_rope: true
a_key_of_a_later_release:
"""


def test_an_axolotl_config(read):
    parsed = read(config=AXOLOTL)
    assert parsed.options == Options.of(
        model_name_or_path="a/b",
        use_lora="all",
        quantize_experts="nf4",
        lora_target_modules=("all-linear",),
        data_path=("c/d:train[:20%]", "x.jsonl"),
        columns={"content": "said"},
        alpaca_prompt=True,
        eval_fraction=0.1,
        max_seq_length=512,
        packing=True,
        num_epochs=2,
        eval_steps=0.125,
        save_strategy="epoch",
        optim="adamw_8bit",
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        activation_checkpointing="full",
        offload=("experts",),
        eos_token="<|end|>",
        add_special_tokens=("<|end|>",),
        add_tokens=("<|start|>",),
        report_to=("wandb",),
        weight_decay=0,
        num_warmup_steps="auto",
        long_examples="drop",
    )
    assert parsed.environment == {"WANDB_PROJECT": "mine"}
    defaults, otherwise, idle, _ = parsed.notices
    assert "Axolotl's default: weight_decay 0, num_warmup_steps auto, long_examples drop" in defaults
    assert "special_tokens.pad_token, since" in otherwise
    assert all(name in idle for name in ("liger_rope", "fsdp_config.state_dict_type"))
    assert read(config=AXOLOTL, cls=EvalCommand).options.subject.adapter is None
    assert read("--adapter out --max_seq_length 9", AXOLOTL, EvalCommand).options.run.data.max_seq_length == 9


def test_trls_mix_and_deepspeeds_file(read, tmp_path):
    zero = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, "gradient_clipping": 0.5}
    (tmp_path / "zero.json").write_text(json.dumps(zero))
    options = read(
        "--deepspeed zero.json", "datasets: [{path: a/b, fraction: 3}, {path: c/d, name: e, fraction: 1}]"
    ).options
    assert (options.data.data_path, options.data.data_weights) == (("a/b", "c/d:e:"), (3, 1))
    assert (options.data.data_stopping_strategy, options.memory.offload, options.optimizer.max_grad_norm) == (
        "first_exhausted",
        ("optimizer",),
        0.5,
    )
    (tmp_path / "zero.json").write_text(json.dumps({"optimizer": {"type": "Lamb"}}))
    with pytest.raises(UsageError, match=r"deepspeed.optimizer is not supported"):
        read("--deepspeed zero.json")


@pytest.mark.parametrize(
    ("config", "flags", "ours"),
    [
        ("test_datasets: [{path: c/d}]", "", "--eval_data_path c/d:test"),
        ("test_datasets: [{path: splits, split: 'train[-2:]'}]", "", "--eval_data_path splits:train[-2:]"),
        (
            "datasets: [{path: x.jsonl, type: completion}]",
            "",
            "--data_path x.jsonl --columns text=text --long_examples split",
        ),
        ("datasets: [{path: splits, data_files: splits/train.jsonl}]", "", "--data_path splits/train.jsonl"),
        ("datasets: [{path: c/d, type: alpaca, fraction: 1, shards: 3}]", "--data_path x", "--data_path x"),
        ("warmup_steps: 10", "--warmup_ratio 0.1", "--warmup_ratio 0.1"),
        ("warmup_ratio: 0.1", "--warmup_steps 0", "--num_warmup_steps 0"),
        ("sequence_len: 9\nexcess_length_strategy: truncate", "", "--max_seq_length 9 --long_examples truncate"),
        ("lr_scheduler: constant\nweight_decay: null", "", "--lr_scheduler_type constant --num_warmup_steps 0"),
        ("router_aux_loss_coef: 0.1\nmodel_config: {output_router_logits: false}", "", ""),
        ("saves_per_epoch: 1", "--save_steps 5", "--save_steps 5"),
        ("assistant_only_loss: true\ncompletion_only_loss: false", "", ""),
        (
            "tf32: auto\nearly_stopping_patience: 0\nactivation_checkpointing: None",
            "",
            "--tf32 --activation_checkpointing none",
        ),
    ],
)
def test_what_a_config_comes_to(read, tmp_path, config, flags, ours):
    (tmp_path / "splits").mkdir()
    (tmp_path / "splits/train.jsonl").touch()
    theirs = f"--weight_decay 0 --lr_scheduler_type cosine {'' if 'warmup' in ours else '--num_warmup_steps auto'}"
    assert read(flags, BASE + config).options == read(f"--model_name_or_path a/b {theirs} {ours}").options


def test_a_config_file_has_its_tools_defaults_and_a_flag_switches_none(read, saved):
    model = saved("mixtral", router_aux_loss_coef=0.25)
    config = f"model_name_or_path: {model}\ndataset_name: a/b\nuse_peft: true\n"
    ours = f"--model_name_or_path {model} --data_path a/b --use_lora all"
    theirs = "--learning_rate 2e-5 --per_device_train_batch_size 8 --num_epochs 3 --weight_decay 0 --lora_alpha 32 "
    theirs += "--lora_dropout 0.05 --router_aux_loss_coef 0.25 --lora_target_modules q_proj v_proj"
    assert read(config=config).options == read(f"{ours} {theirs}").options
    assert read("--lora_alpha 4", config).options.lora.lora_alpha == 4
    assert read(config=config + "max_length: 9").options.data.long_examples == "truncate"
    off = "router_aux_loss_coef: 0.1\nmodel_init_kwargs: {output_router_logits: false}"
    assert read(config=config + off).options.routers.router_aux_loss_coef == 0
    assert read(f"--base_model {model} --dataset_name a/b --use_peft").options == read(ours).options


def test_a_key_that_does_something_there_is_never_called_idle_or_advised_away(read, saved):
    keys = {"chat_template": "qwen3", "loss_watchdog_threshold": 0, "trackio_space_id": "a/b", "eot_tokens": ["x"]}
    notices = read(config=yaml.safe_dump(keys | {"base_model": saved("qwen3")})).notices
    [otherwise] = [notice for notice in notices if "not honoured" in notice]
    assert all(f"{name}, since" in otherwise for name in keys)
    assert "leave it out" not in as_markdown().lower()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("datasets: [{path: a/b, field_messages: chat}, {path: c/d}]", "all share one --columns"),
        ("adapter: lora\nlora_target_linear: true\nlora_target_modules: [gate]", "cannot be joined with gate"),
        ("accelerator_config: {split_batches: true}", "split_batches true is not supported"),
    ],
)
def test_what_would_train_otherwise_is_refused(read, config, message):
    with pytest.raises(UsageError, match=message):
        read(config=BASE + config)


def test_keys_that_depend_on_the_model(read, saved):
    base = f"base_model: {saved('qwen3', router_aux_loss_coef=0.25)}\n"
    options = read(config=base + "chat_template: qwen3\nmodel_config: {output_router_logits: true}").options
    assert (options.data.tokenizer.chat_template, options.routers.router_aux_loss_coef) == (None, 0.25)
    lent = read(f"--chat_template_path {saved('dense')}").options.data.tokenizer
    assert (lent.eos_token, lent.add_special_tokens) == ("</s>", ("</s>",))
    with pytest.raises(UsageError, match="chat_template llama3 is not supported"):
        read(config=base + "chat_template: llama3")


def test_all_problems_come_at_once(read):
    config = "neftune_noise_alpha: 5\nsead: 1\noptimizer: lion_8bit\nlora_r: many\nwarmup_ratio: 2\nmerge_lora: true\n"
    with pytest.raises(UsageError) as raised:
        read("--use_dora --nonsense 1", config + "datasets: [{path: a/b, drop_system_message: true}]")
    message = str(raised.value)
    assert "9 problems" in message
    for name in ("neftune", "--seed?", "lion_8bit", "lora_r", "warmup_ratio", "merge_lora", "use_dora", "drop_system"):
        assert name in message


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("--num_epochs 2 --num_train_epochs 2", None),
        ("", BASE + "model_name_or_path: a/b"),
        ("--max_length 8 --sequence_len 9", None),
        ("--dataset_name a/b --data_path c", None),
        ("--betas 0.8,0.9 --adam_beta1 0.8", None),
    ],
)
def test_both_spellings_are_refused(read, flags, config):
    with pytest.raises(UsageError, match="both set"):
        read(flags, config)


def test_a_flag_overrides_a_file_in_either_spelling(read):
    assert read("--max_length 8", "max_seq_length: 9").options.data.max_seq_length == 8
    assert read("--max_seq_length 8", "max_length: 9").options.data.max_seq_length == 8
    assert read("--data_path x", BASE + "datasets: [{path: a/b}]").options.data.data_path == ("x",)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("model_name", "--model_name_or_path?"),
        ("num_train_epoch", "--num_train_epochs?"),
        ("base_optimizer", "See --help"),
        ("moe_parallel_size", "See --help"),
        ("save_optimizer", "See --help"),
    ],
)
def test_a_hint_is_close_in_meaning(read, name, hint):
    with pytest.raises(UsageError) as raised:
        read(f"--{name} 1")
    assert hint in str(raised.value)


def test_the_defaults_that_differ_are_said_once_and_only_to_their_users(read):
    assert read("--max_steps 3 --use_lora all --attn_implementation flash_attention_2").notices == []
    [notice] = read("--use_peft").notices
    assert all(word in notice for word in ("assistant's turns", "auxiliary loss", "lora_alpha is 16", "not 1024"))
    [notice] = read("--use_peft --assistant_only_loss --router_aux_loss_coef 0 --lora_alpha 8 --max_length 9").notices
    assert not any(word in notice for word in ("assistant", "auxiliary", "lora_alpha", "1024"))


def test_a_secret_goes_to_the_environment_and_into_no_option_or_message(read, capsys):
    parsed = read("--hub_token hf_secret", "env: {WANDB_API_KEY: other_secret}")
    assert parsed.environment == {"HF_TOKEN": "hf_secret", "WANDB_API_KEY": "other_secret"}
    assert "secret" not in repr((parsed.options, parsed.notices))
    with pytest.raises(SystemExit):
        main(["train", "--hub_token", "hf_secret", "more_secret", "--seed", "x"])
    assert "secret" not in capsys.readouterr().err


def test_every_field_of_trls_script_is_known_and_its_default_is_accepted(read):
    trl = pytest.importorskip("trl")
    classes = (trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig)
    defaults = {each.name: each.default for cls in classes for each in dataclasses.fields(cls) if each.init}
    assert defaults.keys() - RULES.keys() - Options.flags().keys() == set()
    plain = {name: value for name, value in defaults.items() if isinstance(value, str | int | float | None)}
    options = read(config=yaml.safe_dump(plain | {"dataset_name": "a/b"})).options
    assert (options.data.max_seq_length, options.batches.num_epochs, options.lora.trains_adapters) == (1024, 3, False)


def test_no_value_gives_anything_but_options_or_a_message(read):
    draw = random.Random(0)
    values = [None, "", True, False, 0, -1, 1, 0.5, "nan", "inf", "x", "{", "a\0", [], ["x"], [{}], [{"path": ["x"]}]]
    values += [{"x": {"y": 1}}, {"dtype": [1]}, [{"path": "a/b", "fraction": "x"}], {"zero_optimization": 1}]
    names = sorted(
        RULES.keys()
        - {"model_config", "overrides_of_model_config", "chat_template", "chat_template_path"}
        - {"model_type", "type_of_model"}
    )  # which read a model
    names = [name for name in names if RULES[name].kind != "idle"]
    for _ in range(600):
        with contextlib.suppress(UsageError):
            parsed = read(config=yaml.safe_dump({draw.choice(names): draw.choice(values) for _ in range(3)}))
            assert isinstance(parsed.options, Options)


def test_anchors_and_merges_are_read_and_a_bomb_is_not(read):
    config = "datasets:\n- &first {path: a/b, type: alpaca}\n- {<<: *first, path: c/d}"
    assert read(config=config).options.data.data_path == ("a/b", "c/d")
    with pytest.raises(UsageError, match="too many values"):
        read(config="k0: &k0 [x]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60)))


def test_the_docs_have_the_table():
    assert as_markdown() in (ROOT / "docs/other-tools.md").read_text()
