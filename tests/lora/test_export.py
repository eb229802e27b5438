import json
import warnings
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file

from moe_parallel import Layout, UsageError, cli, load_model, prepare_peft, save_pretrained
from moe_parallel.pretrained import load
from tests.checkpoint.reading import load_strictly
from tests.lora.stock import stock_config, stock_model
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain, mean_loss
from tests.releases import stored
from tests.steps import our_steps
from tests.train.jobs import EXAMPLES, job, write_rows

ROW = torch.arange(3, 40)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=ROW).logits


def with_stock_peft(folder, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected|did not match|no module was|no parameter was).*")
        warnings.filterwarnings("ignore", r"target_modules=\{'NOT FOR SGLang")  # where only experts are adapted
        model = PeftModel.from_pretrained(load_plain(folder), adapter)
    result = model.load_adapter(adapter, "default")
    assert not result.missing_keys
    assert not result.unexpected_keys
    return model


def train_and_save(folder, config, layout, out):
    model = load_model(folder, layout, dtype=torch.float32, peft_config=config)
    torch.testing.assert_close(logits(model), logits(load_plain(folder)), atol=2e-5, rtol=1e-5)
    our_steps(model.train())
    assert model.generate(input_ids=ROW, min_new_tokens=2, max_new_tokens=2).shape[1] == ROW.shape[1] + 2
    trained = logits(model)
    model.save_pretrained(out / "adapter")
    save_pretrained(model, out / "merged", merge_lora=True, max_shard_bytes=30_000)
    return trained


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "settings"),
    [
        ("mixtral", 4, Layout(2), {"target_modules": "all-linear", "lora_dropout": 0.1, "use_rslora": True}),
        slow("qwen2", 4, Layout(4), {"target_modules": ["gate_proj", "up_proj", "down_proj", "q_proj"], "bias": "all"}),
        ("qwen3", 2, Layout(1), {"target_parameters": ["gate_up_proj"], "modules_to_save": ["lm_head", "norm"]}),
        slow("granite", 3, Layout(3), {"target_modules": ["experts", "lm_head", "embed_tokens"]}),
        ("deepseek", 2, Layout(2), {"target_modules": ["o_proj"], "modules_to_save": ["gate"]}),
        ("granite", 2, Layout(2), {"target_modules": ["w2"], "modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_the_adapter_and_both_merges_give_the_trained_logits(saved, tmp_path, family, ranks, layout, settings):
    folder, config = saved(family), LoraConfig(r=3, task_type="CAUSAL_LM", **settings)
    trained = on_ranks(ranks, train_and_save, folder, config, layout, tmp_path)[0]
    assert not torch.allclose(trained, logits(load_plain(folder)), atol=1e-3)
    torch.testing.assert_close(logits(with_stock_peft(folder, tmp_path / "adapter")), trained, atol=2e-5, rtol=1e-5)

    cli.main(["export", "--adapter", str(tmp_path / "adapter"), "--output_dir", str(tmp_path / "exported")])
    for name in ("merged", "exported"):
        load_strictly(tmp_path / name)
        torch.testing.assert_close(logits(load_plain(tmp_path / name)), trained, atol=2e-5, rtol=1e-5)
        assert stored(tmp_path / name).keys() - {"lm_head.weight"} == stored(folder).keys() - {"lm_head.weight"}
        assert (tmp_path / name / "tokenizer.json").exists()


def pass_through(folder, adapter, layout, out):
    model = load_model(folder, layout, dtype=torch.float32, adapter_name_or_path=adapter)
    save_pretrained(model, out)
    return logits(model)


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "settings"),
    [
        ("mixtral", 4, Layout(2), {"target_modules": "all-linear"}),
        (
            "qwen2",
            3,
            Layout(3),
            {"target_modules": ["gate_proj", "up_proj", "lm_head"], "alpha_pattern": {"lm_head": 2}},
        ),
        ("granite", 2, Layout(2), {"target_modules": "all-linear", "modules_to_save": ["router"]}),
    ],
    ids=str,
)
def test_a_stock_adapter_goes_in_and_comes_out_unchanged(saved, tmp_path, family, ranks, layout, settings):
    (stock := stock_model(saved(family), LoraConfig(r=5, **settings))).save_pretrained(tmp_path / "in")
    ours = on_ranks(ranks, pass_through, saved(family), tmp_path / "in", layout, tmp_path / "out")[0]
    torch.testing.assert_close(ours, logits(stock), atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(stored(tmp_path / "out"), stored(tmp_path / "in"), rtol=0, atol=0)
    assert torch.equal(logits(with_stock_peft(saved(family), tmp_path / "out")), logits(stock))


@pytest.mark.slow
def test_the_script_trains_goes_on_from_its_adapter_and_merges(saved, tmp_path):
    folder, rows = saved("qwen2"), write_rows(tmp_path / "rows")
    common = "--load_model_dtype float32 --mixed_precision no --per_device_train_batch_size 20 --max_steps 4 "
    (first, *_), notices = on_ranks(2, job, folder, rows, tmp_path / "a", common + "--use_lora all --lora_r 2")[0]
    assert first["learning_rate"] == 1e-4
    assert "LoRA trains" in notices
    after = mean_loss(with_stock_peft(folder, tmp_path / "a"), EXAMPLES).item()
    assert after < first["loss"] - 1e-3

    extra = f"--adapter_name_or_path {tmp_path / 'a'} --merge_lora --learning_rate 1e-2 --learning_rates self_attn=0"
    (first, *_), _ = on_ranks(3, job, folder, rows, tmp_path / "b", common + extra)[0]
    assert first["loss"] == pytest.approx(after, rel=1e-5)
    old, new = stored(tmp_path / "a"), stored(tmp_path / "b/adapter")
    assert all(torch.equal(old[key], new[key]) == ("self_attn" in key) for key in old)
    expected = logits(with_stock_peft(folder, tmp_path / "b/adapter"))
    torch.testing.assert_close(logits(load_plain(tmp_path / "b")), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["qwen2", "granite", "deepseek"])
def test_freeze_router_freezes_the_routers_alone(saved, tmp_path, family):
    extra = "--freeze_router --max_steps 2 --learning_rate 0.1 --per_device_train_batch_size 10"
    on_ranks(2, job, saved(family), write_rows(tmp_path / "rows"), tmp_path / "out", extra)
    before = stored(saved(family))
    same = {key for key, value in stored(tmp_path / "out").items() if torch.equal(value, before[key].to(value.dtype))}
    assert {key for key in same if ".experts." not in key} == {
        key for key in before if ".gate." in key or "router" in key
    }


def refusals(folder, other, adapter, rows, out):
    mock.patch.object(load, "read_box", None).start()  # every refusal comes before a weight is read
    for model, extra, message in [
        (other, f"--adapter_name_or_path {adapter}", "does not fit"),
        (folder, f"--adapter_name_or_path {adapter} --truncate_model_for_debug 1", "has no place for"),
        (folder, f"--adapter_name_or_path {adapter} --lora_r 4", "made with 8"),
        (folder, f"--adapter_name_or_path {folder}", "has no adapter_config.json"),
        (folder, "--use_lora all --learning_rates router=1e-3", "takes its rate from router"),
        (folder, "--merge_lora", "no effect without LoRA"),
    ]:
        with pytest.raises(UsageError, match=message):
            job(model, rows, out, extra)
    save_file(dict(list(stored(adapter).items())[1:]), adapter / "adapter_model.safetensors")
    with pytest.raises(UsageError, match="also needs"):
        job(folder, rows, out, f"--adapter_name_or_path {adapter}")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"use_novelty": True}))
    with pytest.raises(UsageError, match="use_novelty"):
        job(folder, rows, out, f"--adapter_name_or_path {adapter}")


def test_an_adapter_that_does_not_fit_is_refused(saved, tmp_path):
    stock_model(saved("mixtral"), stock_config(load_plain(saved("mixtral")), "all")).save_pretrained(tmp_path / "a")
    other = saved("mixtral", intermediate_size=16)
    on_ranks(1, refusals, saved("mixtral"), other, tmp_path / "a", write_rows(tmp_path / "rows"), tmp_path / "out")


def test_resized_embeddings_go_with_the_adapter(saved, tmp_path):
    model = load_plain(saved("mixtral"))
    model.resize_token_embeddings(270, mean_resizing=False)
    prepare_peft(model, LoraConfig(target_modules=["experts"])).save_pretrained(tmp_path, safe_serialization=True)
    assert torch.equal(stored(tmp_path)["base_model.model.lm_head.weight"], model.lm_head.weight)


def save_into_the_base(folder):
    model = load_model(folder, Layout(expert=2), peft_config=LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(UsageError, match="holds the base model"):
        save_pretrained(model, folder)


def test_an_adapter_does_not_replace_its_base(saved, tmp_path):
    load_plain(saved("mixtral")).save_pretrained(tmp_path)
    before = sorted(tmp_path.iterdir())
    on_ranks(2, save_into_the_base, str(tmp_path))
    assert sorted(tmp_path.iterdir()) == before
