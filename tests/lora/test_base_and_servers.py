"""An adapter knows its base and its settings, and no server ignores it silently."""

import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import save_file

from moe_parallel import UsageError, cli, load_model, prepare_peft, save_pretrained
from moe_parallel.experts.module import sharded_experts
from moe_parallel.pretrained.adapter import open_adapter
from tests.checkpoint.fp8_blocks import in_blocks
from tests.checkpoint.rewriting import rewritten
from tests.cli.commands import command
from tests.lora.stock import ATTENTION, EXPERTS
from tests.quantized_releases import WIDE
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import edit_json, export_checkpoint, load_release, read_json, stored
from tests.train.jobs import job, write_rows

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TWICE, OTHER = "merged into it already", "has other weights than the adapter"


def export(*words):
    cli.main(["export", *map(str, words)])


def save_adapter(base, out, size=0.01, load=load_plain, adapter_format="peft", **settings):
    """B has entries of about this size."""
    torch.manual_seed(0)
    model = prepare_peft(load(base), LoraConfig(r=4, **settings or {"target_modules": [*ATTENTION, "experts"]}))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.detach().normal_(std=size)
    save_pretrained(model, out, adapter_format=adapter_format)
    return out


def in_dtype(dtype):
    return lambda tensors: {key: tensor.to(dtype) for key, tensor in tensors.items()}


def in_fp8(source, folder):
    def quantized(tensors):
        for key in [key for key in tensors if "_proj" in key or ".experts." in key]:
            tensors[key], tensors[f"{key}_scale_inv"], _ = in_blocks(tensors[key].float(), (16, 16))
        return tensors

    rewritten(source, folder, quantized)
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    edit_json(folder, "config.json", lambda config: config | {"quantization_config": quantization})
    return folder


def verdict(adapter, base, capsys, *flags):
    out = adapter.with_name("merged again")
    try:
        export(
            "--adapter", adapter, "--model_name_or_path", base, "--output_dir", out, "--overwrite_output_dir", *flags
        )
    except SystemExit:
        return capsys.readouterr().err
    return "accepted"


def going_on(base, rows, adapter, out):
    with pytest.raises(UsageError, match=f"{TWICE}.* pass --allow_other_base"):
        job(base, rows, out, f"--adapter_name_or_path {adapter}")
    with pytest.raises(UsageError, match=f"{TWICE}.* pass allow_other_base=True"):
        load_model(base, adapter_name_or_path=adapter)
    job(base, rows, out, f"--adapter_name_or_path {adapter} --max_steps 1 --allow_other_base")
    load_model(base, adapter_name_or_path=out)  # whose base those weights now are


def evaluating(words):

    with pytest.raises(UsageError, match=TWICE):
        command("eval", words, exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_vl"])
def test_a_base_that_the_merged_model_was_copied_over_is_refused(release, tmp_path, capsys, family):
    base, _ = rewritten(release(family), tmp_path / "base", in_dtype(torch.bfloat16))
    rows, adapter = write_rows(tmp_path / "rows"), tmp_path / "adapter"
    on_ranks(2, job, base, rows, adapter, "--use_lora all --max_steps 2 --learning_rate 1e-2 --save_steps 2")
    export("--adapter", adapter, "--adapter_format", "sglang", "--output_dir", tmp_path / "converted")
    export("--adapter", adapter, "--output_dir", tmp_path / "merged")
    shutil.copytree(tmp_path / "merged", base, dirs_exist_ok=True)
    for each in (adapter, tmp_path / "converted", adapter / "sglang"):
        assert TWICE in verdict(each, base, capsys)
    assert verdict(adapter, base, capsys, "--allow_other_base") == "accepted"
    with pytest.raises(UsageError, match="other weights than the model that was trained on"):
        export_checkpoint(adapter / "checkpoint-2", tmp_path / "of the checkpoint")
    on_ranks(1, evaluating, ["--adapter", adapter, "--data_path", rows])
    on_ranks(2, going_on, base, rows, adapter, tmp_path / "out")

    save_file(stored(adapter), adapter / WEIGHTS, {"format": "pt"})  # as earlier releases and PEFT write it
    assert verdict(adapter, base, capsys) == "accepted"


@pytest.mark.parametrize("size", [0.002, 0.05])
def test_the_same_release_is_accepted_in_any_precision_and_a_merge_in_none(saved, tmp_path, capsys, size):
    """The smaller deltas are a tenth of FP8's error."""
    base = saved("mixtral", **WIDE, initializer_range=0.08)
    adapter = save_adapter(base, tmp_path / "adapter", size)
    export("--adapter", adapter, "--output_dir", merged := tmp_path / "merged")
    for source, expected in ((base, "accepted"), (merged, TWICE)):
        shutil.rmtree(copies := tmp_path / "copies", ignore_errors=True)
        for name in ("bfloat16", "float16"):
            rewritten(source, copies / name, in_dtype(getattr(torch, name)), name)
        in_fp8(source, copies / "fp8")
        for copy in copies.iterdir():
            assert expected in verdict(adapter, copy, capsys), copy

    def with_another_norm(tensors):
        return tensors | {"model.norm.weight": 1.01 * tensors["model.norm.weight"]}

    export(
        "--adapter",
        save_adapter(base, tmp_path / "second", target_modules=["q_proj"]),
        "--output_dir",
        copies / "second",
    )
    for other in (
        rewritten(base, copies / "norm", with_another_norm)[0],
        copies / "second",
        in_fp8(copies / "norm", copies / "norm8"),
    ):
        assert OTHER in verdict(adapter, other, capsys), other


def on_a_quantized_release(release, out):
    model = load_model(release, peft_config=LoraConfig(target_modules=["experts"], init_lora_weights=False))
    save_pretrained(model, out)


@pytest.mark.slow
def test_an_adapter_of_a_quantized_release_takes_its_twin_in_floats_and_not_its_merge(
    quantized_release, tmp_path, capsys
):
    job = quantized_release("gpt-oss")
    on_ranks(1, on_a_quantized_release, job.release, adapter := tmp_path / "adapter")
    assert verdict(adapter, job.twin, capsys) == "accepted"
    export("--adapter", adapter, "--output_dir", tmp_path / "merged")
    assert TWICE in verdict(adapter, tmp_path / "merged", capsys)


def dropouts(source, rows, scratch):
    job(source, rows, scratch / "first", "--use_lora all --lora_dropout 0.25 --max_steps 1 --save_steps 1")
    going_on = f"--adapter_name_or_path {scratch}/first --max_steps 1"
    job(source, rows, scratch / "kept", going_on)
    job(source, rows, scratch / "off", f"{going_on} --lora_dropout 0")
    model = load_model(source, adapter_name_or_path=scratch / "kept")
    return {adapter.dropout.p for experts in sharded_experts(model) for adapter in experts.adapters.values()}


def test_an_adapter_keeps_its_dropout(saved, tmp_path):
    assert on_ranks(1, dropouts, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path) == [{0.25}]
    export_checkpoint(tmp_path / "first/checkpoint-1", tmp_path / "exported")
    export("--adapter", tmp_path / "first", "--adapter_format", "peft", "--output_dir", tmp_path / "converted")
    found = {name: open_adapter(str(tmp_path / name)).config.lora_dropout for name in ("exported", "converted", "off")}
    assert found == {"exported": 0.25, "converted": 0.25, "off": 0}
    assert (tmp_path / "exported" / WEIGHTS).read_bytes() == (tmp_path / "first" / WEIGHTS).read_bytes()
    assert read_json(tmp_path / "first", CONFIG)["lora_dropout"] == 0  # or PEFT would refuse it


def refusals(folder):
    """vLLM refuses any module to save, and SGLang a target that it does not know."""
    config = read_json(folder, CONFIG)
    names = [*(config["modules_to_save"] or ()), *config["target_modules"]]
    assert not [name for name in config["target_modules"] if "NOT FOR vLLM" in name]
    return [name.removeprefix("NOT FOR ") for name in names if name.startswith("NOT FOR ")]


BOTH = ["vLLM - load the folder named vllm", "SGLang - load the folder named sglang"]
MERGE = ["vLLM - merge it with moe-parallel export", "SGLang - merge it with moe-parallel export"]


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("mixtral", {}, BOTH),
        ("qwen3", {"target_parameters": EXPERTS, "target_modules": []}, BOTH),
        ("gpt_oss", {}, BOTH[1:]),
        ("gpt_oss", {"target_parameters": EXPERTS[:1], "target_modules": []}, BOTH),
        ("qwen3_5", {}, BOTH[1:]),
        ("qwen2", {}, [BOTH[0], "SGLang - run moe-parallel export --adapter_format sglang"]),
        ("mixtral", {"target_modules": ["q_proj", "v_proj"]}, []),
        ("mixtral", {"target_modules": ATTENTION, "use_rslora": True}, BOTH[1:]),
        ("mixtral", {"target_modules": "all-linear"}, MERGE),  # with the routers
    ],
)
def test_a_server_loads_the_default_adapter_whole_or_refuses_it(release, tmp_path, family, settings, expected):
    adapter = save_adapter(release(family), tmp_path / "adapter", load=load_release, **settings)
    assert refusals(adapter) == expected
    beside = {each.rpartition(" ")[2] for each in expected if "the folder" in each}
    assert {path.name for path in adapter.iterdir() if path.is_dir()} == beside
    for server in beside:
        export("--adapter", adapter, "--adapter_format", server, "--output_dir", tmp_path / server)
        assert (adapter / server / WEIGHTS).read_bytes() == (tmp_path / server / WEIGHTS).read_bytes()
        assert not [each for each in refusals(adapter / server) if each.lower().startswith(server)]

    save_adapter(release(family), adapter, load=load_release, target_modules=ATTENTION)
    assert not [path for path in adapter.iterdir() if path.is_dir()]


def test_a_config_that_is_used_again_passes_on_no_refusal(saved, tmp_path):
    first = save_adapter(saved("mixtral"), tmp_path / "first")
    save_pretrained(prepare_peft(load_plain(saved("mixtral")), LoraConfig.from_pretrained(first)), tmp_path / "second")
    for folder in ("", "vllm", "sglang"):
        assert refusals(tmp_path / "second" / folder) == refusals(first / folder)


def test_a_run_prints_the_folder_that_each_server_loads(saved, tmp_path):
    rows, out = write_rows(tmp_path / "rows"), tmp_path / "out"
    notices = on_ranks(1, job, saved("mixtral"), rows, out, "--use_lora all --max_steps 1")[0][1]
    assert f"--lora-modules tuned={out}/vllm" in notices
    assert f"--lora-paths tuned={out}/sglang" in notices
