"""Frozen weights stay as they are and cost no gradient, and the rest trains as in plain transformers."""

import estimates
import pytest
import torch

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.loading import load_pretrained
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import Options
from moe_parallel.train.model.sharding import shard_for_run
from moe_parallel.train.model.trainable import build_trainable, resolve_run
from tests.marks import slow
from tests.quantized_releases import WIDE
from tests.ranks import on_ranks, on_simulated_gpus
from tests.reference import assert_same_steps, load_plain, reference_steps
from tests.simulated_gpu.card import Card
from tests.steps import EXAMPLES, ROWS_PER_STEP, our_steps
from tests.train.jobs import EXACT, job, write_rows


def options_of(folder, flags):
    return args.parse(Options, f"--model_name_or_path {folder} {flags}".split())


def steps(folder, flags):
    options = options_of(folder, f"{EXACT} {flags}")
    return our_steps(
        load_pretrained(shard_for_run(resolve_run(options), parallel_config(options), join_process_group()))
    )


@pytest.mark.parametrize(
    ("ranks", "flags", "trains"),
    [
        (2, "--freeze mlp.experts", lambda name: "mlp.experts" not in name),
        slow(
            4,
            "--expert_degree 2 --train_only layers.1 lm_head --freeze *norm*",
            lambda name: ("layers.1" in name or "lm_head" in name) and "norm" not in name,
        ),
        slow(2, "--tensor_degree 2 --train_only mlp.experts", lambda name: "mlp.experts" in name),
    ],
    ids=["experts", "last layer", "all but experts"],
)
def test_the_gradients_are_those_of_plain_transformers(saved, ranks, flags, trains):
    plain = load_plain(saved("qwen2"))
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(trains(name))
    expected = reference_steps(plain, EXAMPLES, ROWS_PER_STEP)
    for actual in on_ranks(ranks, steps, saved("qwen2"), flags):
        assert actual[0]["grads"].keys() == expected[0]["grads"].keys()
        assert_same_steps(actual, expected)


def test_quantized_frozen_experts_resume_and_are_exported(saved, tmp_path):
    folder, out = saved("mixtral", **WIDE), tmp_path / "out"
    flags = f"{EXACT} --freeze experts --quantize_experts fp8 --merge_base original --save_steps 1 --learning_rate 1e-2"
    for more in ("--max_steps 1", "--max_steps 2 --resume_from_checkpoint True"):
        on_ranks(2, job, folder, write_rows(tmp_path / "rows"), out, f"{flags} {more}")
    before, after = (load_plain(each).state_dict() for each in (folder, out))
    assert {name for name in before if torch.equal(before[name], after[name])} == {
        name for name in before if "experts" in name
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--freeze experts absent",
            "--freeze absent matches no parameter. This model's parameters have names such as model.embed_tokens",
        ),
        ("--train_only norm --freeze norm", "nothing to train"),
        ("--freeze experts --use_lora all", "for a run with no adapters"),
        ("--unfrozen_parameters layers.0", "matches no parameter"),
        ("--unfrozen_parameters lm_head.weight[:10]", "a part of a weight"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(saved, flags, message):
    with pytest.raises(UsageError, match=message):
        build_trainable(resolve_run(options_of(saved("mixtral"), flags)))


def peak(options):
    return estimates.measure(options, join_process_group(), counts_sent=False)["peak"]


@pytest.mark.slow
def test_the_memory_falls_as_the_plan_says(saved):
    folder, peaks = saved("mixtral", hidden_size=128, intermediate_size=1024, num_hidden_layers=4), []
    for flags in ("", "--freeze experts", "--train_only layers.3"):
        options = options_of(folder, f"--max_seq_length 256 --activation_checkpointing none {flags}")
        [(estimated, counted)] = on_simulated_gpus(Card(triton=False), 1, peak, options)
        assert estimated == pytest.approx(counted, rel=0.15), flags
        peaks.append((estimated, counted))
    print(peaks)
    assert max(peaks[1][1], peaks[2][1]) < 0.7 * peaks[0][1]
