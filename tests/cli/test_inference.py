"""`generate` and `eval` give what plain transformers gives, for each kind of result and at any layout."""

import json
import sys

import pytest
import torch
from transformers import AutoTokenizer

from moe_parallel import UsageError
from moe_parallel.terminal import printable
from tests.cli.commands import command
from tests.cli.processes import finish, in_scratch_on_cpu  # noqa: F401
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain, mean_loss
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows

PROMPTS = ["Hello", "What is a router?"]


def train(source, rows, out):
    flags = f"{EXACT} --max_steps 2 --save_steps 2 --learning_rate 0.05 --eval_fraction 0.3"
    job(source, rows, out / "full", flags)
    lines, _ = job(source, rows, out / "lora", f"{flags} --use_lora all --merge_lora --adapter_format per-expert")
    return [line["eval_loss"] for line in lines if "eval_loss" in line]


@pytest.fixture(scope="module")
def runs(release, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    [held_out_loss] = on_ranks(2, train, release("mixtral"), write_rows(out / "rows"), out)[0]
    return out, held_out_loss


def run_both(subjects, rows, layout):
    results = []
    for words in subjects:
        words = [*words, *layout.split()]
        answers = command("generate", [*words, "--prompt", *PROMPTS, "--max_new_tokens", 4])[0]
        results.append((answers, command("eval", [*words, "--data_path", rows])[0]))
    return results


def plain_answers(folder):
    model, tokenizer, answers = load_plain(folder).eval(), AutoTokenizer.from_pretrained(folder), ""
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=4, do_sample=False)[0, given["input_ids"].shape[1] :].tolist()
        answers += printable(tokenizer.decode([token for token in tokens if token not in (1, 3)])) + "\n"
    return answers


@pytest.mark.parametrize(
    ("run", "ranks", "layout"),
    [
        (on_ranks, 2, "--expert_degree 2 --packing"),
        slow(on_ranks, 4, "--expert_degree 2 --tensor_degree 2 --sequence_parallel --loss_parallel"),
        slow(on_ranks, 2, "--context_degree 2 --use_tp_sharding --fsdp_mode graph"),
        slow(on_ranks, 1, ""),
        pytest.param(
            on_gpus,
            2,
            "--expert_degree 2 --experts_backend grouped_mm --packing",
            marks=[pytest.mark.gpu, pytest.mark.slow],
        ),
    ],
)
def test_a_model_an_adapter_and_their_checkpoints_answer_as_in_plain_transformers(release, runs, run, ranks, layout):
    out, _ = runs
    subjects = {
        "full": [["--model_name_or_path", out / "full"], ["--checkpoint", out / "full/checkpoint-2"]],
        "lora": [["--adapter", out / "lora/adapter"], ["--model_name_or_path", out / "lora/checkpoint-2"]],
    }
    first, *others = run(ranks, run_both, [*subjects["full"], *subjects["lora"]], out / "rows", layout)
    assert all(result == ("", "") for results in others for result in results)
    for name, (answers, line) in zip(["full", "full", "lora", "lora"], first, strict=True):
        loss = mean_loss(load_plain(out / name), EXAMPLES).item()
        assert answers == plain_answers(out / name)
        shown = json.loads(line)
        assert 0 <= shown.pop("eval_mean_token_accuracy") < 1
        assert shown == pytest.approx(
            {
                "eval_loss": loss,
                "perplexity": torch.tensor(loss).exp().item(),
                "examples": len(EXAMPLES),
                "targets": sum(example.num_targets for example in EXAMPLES),
            },
            rel=1e-4,
        )
    # The three models answer differently, so an answer from the wrong weights would have shown above.
    assert len({plain_answers(release("mixtral")), first[0][0], first[2][0]}) == 3


def evaluate_and_refuse(out, other):
    adapter, rows = ["--model_name_or_path", out / "lora/adapter"], out / "rows"
    for words, message in [
        (["--data_path", rows], "Name what to run"),
        (adapter, "eval needs examples"),
        (["--checkpoint", out / "lora", "--data_path", rows], "checkpoint.json is missing"),
        (
            ["--checkpoint", out / "lora/checkpoint-2", "--model_name_or_path", other, "--data_path", rows],
            "other weights",
        ),
        (["--checkpoint", out / "lora/checkpoint-2", "--adapter", out, "--data_path", rows], "not both"),
    ]:
        with pytest.raises(UsageError, match=message):
            command("eval", words)
    with pytest.raises(UsageError, match="needs a chat template"):
        command("generate", [*adapter, "--prompt=a", "--system_prompt=b", "--use_chat_template=no"])
    sampled = [
        command("generate", [*adapter, "--prompt=a", "--max_new_tokens=6", "--temperature=2", seed])
        for seed in ("--seed=1", "--seed=1", "--seed=2")
    ]
    assert sampled[0] == sampled[1] != sampled[2]
    assert "has not stopped within 6 tokens" in sampled[0][1]
    return json.loads(command("eval", [*adapter, "--data_path", rows, "--eval_fraction", 0.3])[0])


def test_eval_repeats_a_runs_own_evaluation_and_bad_input_is_named(runs):
    out, held_out_loss = runs
    assert on_ranks(1, evaluate_and_refuse, out, out / "full")[0]["eval_loss"] == pytest.approx(held_out_loss, rel=1e-5)


@pytest.mark.slow
def test_generate_starts_its_own_ranks(runs):
    words = ["--checkpoint", runs[0] / "lora/checkpoint-2", "--expert_degree", 2, "--max_new_tokens", 4, *EXACT.split()]
    done = finish(sys.executable, "-m", "moe_parallel", "generate", *map(str, words), "--prompt", *PROMPTS)
    assert (done.returncode, done.stdout) == (0, plain_answers(runs[0] / "lora"))
