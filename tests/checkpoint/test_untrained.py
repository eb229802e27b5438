"""An export changes only what was trained, and no default dtype loses what a training does."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import TrainingArguments

from moe_parallel import AdamW, UsageError, cli, iter_hf_weights, load_model, parallelize, save_pretrained, shard_moe
from moe_parallel.integrations.models import build_named
from tests import tiny_models
from tests.checkpoint.rewriting import rewritten
from tests.data.reading import chat, write
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import export_checkpoint, stored
from tests.train.jobs import job, write_rows

COPIES = {
    "model.layers.2.embed_tokens.weight": "model.embed_tokens.weight",
    "model.layers.2.shared_head.head.weight": "lm_head.weight",
}


def changed(before, folder):
    after = stored(folder)
    assert after.keys() == before.keys()
    return {key for key, t in before.items() if t.dtype != after[key].dtype or not torch.equal(t, after[key])}


def with_side_tensors_in_fp32(tensors):
    return {
        key: t if key.endswith(("A_log", "linear_attn.norm.weight")) else t.bfloat16() for key, t in tensors.items()
    }


def merged_in_a_loop(source, out):
    model = load_model(source, peft_config=LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    save_pretrained(model, out / "default", merge_lora=True)
    save_pretrained(model, out / "named", merge_lora=True, dtype=torch.float16)
    torch.testing.assert_close(dict(iter_hf_weights(model, True)), stored(out / "default"), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32"), slow("float16")])
def test_untrained_tensors_keep_their_dtype_and_bytes(release, tmp_path, dtype):
    def cast(tensors):
        return {key: t.to(getattr(torch, dtype)) for key, t in tensors.items()}

    change = with_side_tensors_in_fp32 if dtype == "bfloat16" else cast
    source, before = rewritten(release("qwen3_5"), tmp_path / "source", change, dtype)
    flags = "--use_lora all --lora_target_modules q_proj --merge_lora --max_steps 1 --save_steps 1 --learning_rate 0.1"
    on_ranks(2, job, source, write_rows(tmp_path / "rows"), tmp_path / "script", flags)
    export_checkpoint(tmp_path / "script/checkpoint-1", tmp_path / "checkpoint", merge_lora=True)
    cli.main(["export", "--adapter", str(tmp_path / "script/adapter"), "--output_dir", str(tmp_path / "adapter")])
    on_ranks(2, merged_in_a_loop, source, tmp_path)
    for name in ("script", "checkpoint", "adapter", "default"):
        assert changed(before, tmp_path / name) == {"model.language_model.layers.1.self_attn.q_proj.weight"}, name
    assert {tensor.dtype for tensor in stored(tmp_path / "named").values()} == {torch.float16}


def test_a_rate_of_zero_keeps_the_sources_bytes_too(release, tmp_path):
    source, before = rewritten(release("qwen3_5"), tmp_path / "source", with_side_tensors_in_fp32)
    flags = "--max_steps 1 --learning_rate 0.1 --learning_rates A_log=0"
    on_ranks(1, job, source, write_rows(tmp_path / "rows"), tmp_path / "out", flags)
    kept = before.keys() - changed(before, tmp_path / "out")
    assert {key for key in kept if "language_model" in key} == {"model.language_model.layers.0.linear_attn.A_log"}


@pytest.mark.parametrize("flags", ["", "--use_lora all --merge_lora"])
def test_a_prediction_heads_copies_follow_the_embedding_and_the_head(saved, tmp_path, flags):
    own = "model.layers.3.embed_tokens.weight"  # of the same shape, and no copy

    def with_copies(tensors):
        return tensors | {copy: tensors[key] for copy, key in COPIES.items()} | {own: tensors["lm_head.weight"] + 1}

    size = len(tiny_models.tokenizer())
    source, before = rewritten(saved("mixtral", vocab_size=size), tmp_path / "source", with_copies, "float32")
    rows = write(tmp_path / "rows", [chat("u:Add", "a:<|sum|>2")] * 2)
    flags += " --max_steps 2 --learning_rate 1e-2 --add_special_tokens <|sum|> --load_model_dtype float32"
    on_ranks(2, job, source, rows, tmp_path / "out", flags)
    after = stored(tmp_path / "out")
    for copy, key in COPIES.items():
        assert len(after[copy]) == size + 1
        assert torch.equal(after[copy], after[key])
    assert len(after[own]) == size + 1
    assert torch.equal(after[own][:size], before[own])


def test_auto_is_the_weights_dtype_where_the_config_has_none(saved, tmp_path):
    source, _ = rewritten(saved("gpt_oss"), tmp_path / "source", with_side_tensors_in_fp32, None)
    teacher = build_named(source, TrainingArguments(str(tmp_path), use_cpu=True), settings="teacher_model_init_kwargs")
    assert teacher.dtype == torch.bfloat16


def one_step(source, optimizer_class, **options):
    model = load_model(source, **options)
    optimizer = optimizer_class([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    model(input_ids=(ids := torch.arange(3, 20)[None]), labels=ids).loss.backward()
    optimizer.step()


def steps_in_bf16(source):
    for stock in (torch.optim.AdamW, torch.optim.SGD):
        with pytest.raises(UsageError, match=r"Use moe_parallel\.AdamW.* or pass dtype=torch\.float32"):
            one_step(source, stock)
    one_step(source, AdamW)
    one_step(source, torch.optim.AdamW, dtype=torch.float32)
    one_step(source, torch.optim.AdamW, dtype=torch.bfloat16)
    one_step(source, torch.optim.AdamW, peft_config=LoraConfig(target_modules="all-linear"))


def test_torchs_optimizers_are_refused_on_weights_that_are_bf16_by_default(saved):
    on_ranks(2, steps_in_bf16, saved("mixtral"))


def with_real_weights(source, copy):
    untrained = load_plain(source)
    for parameter in untrained.parameters():
        parameter.detach().normal_(std=0.02)
    for shard in (shard_moe, parallelize):
        with pytest.raises(UsageError, match="none is on the meta device, so none would be read"):
            shard(untrained, checkpoint_name_or_path=source)
    shard_moe(load_plain(source, dtype=torch.bfloat16), checkpoint_name_or_path=copy)


def test_random_weights_are_not_trained_in_the_place_of_the_checkpoint_that_is_named(saved, tmp_path):
    on_ranks(2, with_real_weights, saved("mixtral"), shutil.copytree(Path(saved("mixtral")), tmp_path / "copy"))
