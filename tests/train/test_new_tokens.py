"""New tokens, in spare rows or in a grown embedding, at each layout and through every export."""

import json
import sys
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_parallel import UsageError, causal_lm_loss, load_model
from moe_parallel.cli import args, main
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.options.run import Options
from moe_parallel.verify.run import verify
from tests import tiny_models
from tests.cli.commands import command
from tests.cli.processes import finish
from tests.data.reading import chat, write
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain
from tests.tiny_models import GRANITE
from tests.train.jobs import EXACT, job

KNOWN = len(tiny_models.tokenizer())
SPARE, GROWN = "--add_special_tokens <a> <b>", "--add_special_tokens <a> <b> <c> --add_tokens <d>"
ROWS = [chat(f"u:<b>{n}<c>", f"a:<a>{n * n}<d><b>") for n in range(8)]
LORA, SPLIT = "--use_lora all --lora_r 3 --merge_lora", "--tensor_degree 2 --loss_parallel"


def wrong_verdicts(cases, data):
    warnings.simplefilter("ignore")
    wrong = {}
    for model, flags in cases:
        argv = f"{EXACT} --model_name_or_path {model} --data_path {data} --learning_rate 0.01 {flags}"
        verdicts = verify(args.parse(Options, argv.split()), join_process_group(), False, 2)
        assert "--use_lora" not in flags or "to_save" in flags or any("trainable_tokens" in v.name for v in verdicts)
        wrong |= {(flags, verdict.name): verdict for verdict in verdicts if not verdict.passes}
    return wrong


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [("granite", f"{GROWN} {LORA} {SPLIT}"), ("mixtral", f"{SPARE} {LORA}"), ("mixtral", f"{GROWN} {SPLIT}")]),
        slow(1, [("granite", f"{SPARE} {LORA}"), ("gemma4", f"{GROWN} {LORA}"), ("granite", GROWN)]),
        slow(2, [("qwen2", f"{GROWN} {LORA} --fsdp_mode graph"), ("gemma4", f"{GROWN} {LORA} {SPLIT}")]),
        slow(
            2,
            [
                ("granite", f"{GROWN} {LORA} --lora_modules_to_save embed_tokens lm_head"),
                ("granite", f"{GROWN} {LORA}"),
            ],
        ),
        slow(4, [("mixtral", f"{GROWN} {LORA} {SPLIT} --sequence_parallel"), ("granite", f"{SPARE} {SPLIT}")]),
        slow(4, [("mixtral", f"{GROWN} {LORA} --tensor_degree 2 --context_degree 2 --packing")]),
    ],
)
def test_gradients_checkpoints_and_exports_are_those_of_peft(saved, tmp_path, ranks, cases):
    cases = [(saved(name), flags) for name, flags in cases]
    assert on_ranks(ranks, wrong_verdicts, cases, write(tmp_path / "rows.jsonl", ROWS))[0] == {}


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu(saved, tmp_path):
    cases = [(saved("granite"), f"{GROWN} {LORA}")]
    assert on_gpus(1, wrong_verdicts, cases, write(tmp_path / "rows.jsonl", ROWS))[0] == {}


def train_and_resume(model, data, out):
    flags = f"{EXACT} {GROWN} {LORA} --chat_template chatml --learning_rate 0.03 --max_steps 4 --save_steps 2"
    lines, notices = job(model, data, out / "whole", f"{flags} --eval_data_path {data}")
    job(model, data, out / "resumed", f"{flags} --resume_from_checkpoint {out}/whole/checkpoint-2")
    subjects = [
        f"--checkpoint {out}/whole/checkpoint-4",
        f"--adapter {out}/whole/adapter",
        f"--model_name_or_path {out}/whole",
    ]
    shown = [command("eval", [*words.split(), "--data_path", data])[0] for words in subjects]
    with pytest.raises(UsageError, match="no embedding rows for <e>"):
        job(model, data, out / "never", f"--adapter_name_or_path {out}/whole/adapter --add_special_tokens <e>")
    for refused in ("--lora_modules_to_save lm_head", "--lora_target_modules embed_tokens"):
        with pytest.raises(UsageError, match="cannot also be a LoRA target"):
            job(model, data, out / "never", f"{flags} {refused}")
    return lines and lines[-2]["eval_loss"], shown, notices


@pytest.mark.slow
def test_every_way_to_a_result_has_the_new_rows(saved, tmp_path):
    model, whole = saved("granite"), tmp_path / "whole"
    loss, shown, notices = on_ranks(2, train_and_resume, model, write(tmp_path / "rows.jsonl", ROWS), tmp_path)[0]
    assert [json.loads(line)["eval_loss"] for line in shown if line] == pytest.approx([loss] * 3, rel=1e-5)
    tokenizer = AutoTokenizer.from_pretrained(whole / "adapter")
    assert tokenizer.tokenize("<|im_start|><d><|im_end|>") == ["<|im_start|>", "<d>", "<|im_end|>"]
    assert "<|im_end|>" in notices
    assert f"resize_token_embeddings({KNOWN + 6})" in (whole / "adapter/README.md").read_text()
    stored = load_file(whole / "adapter/adapter_model.safetensors")
    assert [tensor.shape for key, tensor in stored.items() if ".lora_" not in key] == [(6, 24)]

    merged = load_file(whole / "model.safetensors")
    main(f"export --checkpoint {whole}/checkpoint-4 --merge_lora --output_dir {tmp_path}/a".split())
    main(f"export --adapter {whole}/adapter --adapter_format per-expert --output_dir {tmp_path}/each".split())
    main(f"export --adapter {tmp_path}/each --output_dir {tmp_path}/b".split())
    for name in ("resumed", "a", "b"):
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), merged)
    base, tuned = load_plain(model), load_plain(whole)
    assert tuned.lm_head.weight is tuned.model.embed_tokens.weight
    assert torch.equal(tuned.lm_head.weight[:KNOWN], base.lm_head.weight[:KNOWN])
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in tuned.generation_config.eos_token_id
    base.resize_token_embeddings(len(tokenizer))
    ids = tokenizer("<a>1<|im_end|>", return_tensors="pt").input_ids
    torch.testing.assert_close(PeftModel.from_pretrained(base, whole / "adapter")(ids).logits, tuned(ids).logits)


def test_new_rows_start_from_the_mean_of_the_tokens_before(saved, tmp_path):
    flags = f"{EXACT} {GROWN} --learning_rate 0 --max_steps 1"
    on_ranks(2, job, saved("mixtral"), write(tmp_path / "rows.jsonl", ROWS), tmp_path / "out", flags)
    before, after = load_plain(saved("mixtral")).state_dict(), load_plain(tmp_path / "out").state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = before[name][:KNOWN]
        torch.testing.assert_close(after[name], torch.cat([old, old.mean(0).expand(4, -1)]))


def loss_with_some_rows(folder):
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=[7, 3])
    model, ids = load_model(folder, dtype=torch.float32, peft_config=config), torch.tensor([[3, 5, 7, 3]])
    loss = causal_lm_loss(model, {"input_ids": ids, "labels": ids})[0] / 3
    with torch.no_grad():
        next(p for name, p in model.named_parameters() if "tokens_delta" in name).add_(1)
        with model.disable_adapter():
            without = model(input_ids=ids, labels=ids).loss
        return loss.item(), without.item(), model(input_ids=ids, labels=ids).loss.item()


def test_pefts_own_setting_starts_from_the_rows_that_are_there(saved):
    ids = torch.tensor([[3, 5, 7, 3]])
    *untouched, changed = on_ranks(1, loss_with_some_rows, saved("granite"))[0]
    assert untouched == pytest.approx([load_plain(saved("granite"))(ids, labels=ids).loss.item()] * 2)
    assert changed != pytest.approx(untouched[0], rel=1e-3)


@pytest.mark.slow
def test_the_real_granite_learns_a_new_token(tmp_path):
    write(data := tmp_path / "rows.jsonl", [chat(f"u:What is {n} plus {n}?", f"a:<|sum|>{2 * n}") for n in range(96)])
    flags = (
        f"--model_name_or_path {GRANITE} --data_path {data} --output_dir {tmp_path}/out --expert_degree 2 --merge_lora"
    )
    flags += (
        " --add_special_tokens <|sum|> --use_lora attn-only --learning_rate 1e-3 --learning_rates tokens_delta=2e-2"
    )
    done = finish(sys.executable, "-m", "moe_parallel", "train", *flags.split(), "--per_device_train_batch_size", "2")
    assert done.returncode == 0, done.stderr
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(
        chat("u:What is 104 plus 104?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )

    def answer(model):
        return tokenizer.decode(
            model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt.input_ids.shape[1] :]
        )

    assert answer(AutoModelForCausalLM.from_pretrained(tmp_path / "out")).startswith("<|sum|>")
    base = AutoModelForCausalLM.from_pretrained(GRANITE)
    base.resize_token_embeddings(len(tokenizer))
    assert answer(PeftModel.from_pretrained(base, tmp_path / "out/adapter")).startswith("<|sum|>")
