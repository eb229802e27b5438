"""What fits a small card by `plan`, and the flags that it and `train` name for a run that does not."""

import json
import re
from unittest import mock

import pytest
from card.cases import SMALL_CARD_TOKENS, SMALL_CARDS
from harness.shapes import MXFP4, released_config

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.cli.plan import show_plan
from moe_parallel.options.run import Options
from moe_parallel.planner import defaults
from moe_parallel.planner.gpus import GPUS, find_gpu
from moe_parallel.planner.savers import cheapest_savers
from moe_parallel.train.layout_search import Cluster
from tests.cli.planning import planner
from tests.marks import slow
from tests.ranks import on_ranks
from tests.train.jobs import job, write_rows

LORA = f"--use_lora all --lora_r 8 --max_seq_length {SMALL_CARD_TOKENS}"


def config_of(name, folder):
    config = released_config(name)
    if name.startswith("gpt-oss"):
        config.quantization_config = MXFP4
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", [case if case == "gpt-oss-12gb" else slow(case) for case in SMALL_CARDS])
def test_the_small_cards_hold_their_models_only_with_quantized_experts(case, tmp_path):
    name, gpus, gib, settings = SMALL_CARDS[case]
    flags = " ".join(f"--{key} {' '.join(value) if key == 'offload' else value}" for key, value in settings.items())
    cluster, folder = Cluster.of(gpus, 8, "H100", gib), config_of(name, tmp_path)
    assert planner(folder, f"{LORA} --lora_dtype bfloat16 {flags}").fits(cluster)
    assert not planner(folder, f"{LORA} --lora_dtype bfloat16 --quantize_experts none").fits(cluster)


@pytest.mark.slow
def test_the_flags_that_plan_names_fit_and_none_of_them_is_spare(tmp_path, capsys):
    folder, cluster = config_of("gpt-oss", tmp_path), Cluster.of(1, 8, "4090", 9)
    options = args.parse(Options, f"--model_name_or_path {folder} --max_seq_length {SMALL_CARD_TOKENS}".split())
    assert not show_plan(options, cluster, top=1, as_json=True, total_tokens=None)
    [way] = [way for way in json.loads(capsys.readouterr().out)["would_fit"] if way.startswith("--use_lora all --")]
    way, host = way.split(" (")
    assert "--offload experts" in way and host.startswith("9.5 GiB of host memory")
    assert planner(folder, f"{way} --max_seq_length {SMALL_CARD_TOKENS}").fits(cluster)
    for flag in re.findall(r"--\w+[^-]*", way)[1:]:
        assert not planner(folder, f"{way.replace(flag, '')} --max_seq_length {SMALL_CARD_TOKENS}").fits(cluster)


@pytest.mark.slow
def test_a_small_card_is_first_offered_experts_that_are_quantized_as_well_as_offloaded(tmp_path):
    cluster, planned = Cluster.of(1, 8, "4090", 11.6), planner(config_of("qwen3", tmp_path), LORA)
    quantized, exact = planned.savers(cluster)
    assert quantized.flags.items() >= {"quantize_experts": "nf4", "offload": "experts"}.items()
    assert "quantize_experts" not in exact.flags and exact.host_bytes > 3 * quantized.host_bytes
    runs = [planned.candidates(cluster)[0].run]
    assert cheapest_savers(planned.profile, runs, cluster.usable, True, of_host=2**35) == [quantized]


def follow_the_advice(folder, data, out, usable):
    with mock.patch.object(defaults, "usable_bytes", return_value=usable):
        with pytest.raises(UsageError, match="It would fit with") as refusal:
            job(folder, data, out, "--max_steps 1")
        way = re.search(r"It would fit with ([^,.]*)", str(refusal.value))[1]
        return way, job(folder, data, out, f"--max_steps 1 {way}")[1]


def test_train_names_flags_with_which_it_then_fits(saved, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = saved("mixtral", hidden_size=256, intermediate_size=512, num_local_experts=16)
    [(way, notices)] = on_ranks(
        1, follow_the_advice, folder, write_rows(tmp_path / "rows"), tmp_path / "out", 2**24 * 1.6
    )
    assert way.startswith("--use_lora all") and "--quantize_experts" in way
    assert "not fit" not in notices


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA GeForce RTX 4090", "4090"),
        ("rtx3090", "3090"),
        ("Quadro RTX 6000", "Quadro RTX 6000"),
        ("RTX-5090", "5090"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GH200 144G HBM3e", "GH200 144G"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA GB300", "GB300"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA H800", "H800"),
        ("NVIDIA H800 PCIe", "H800 PCIe"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA A800-SXM4-80GB", "A800"),
        ("AMD Instinct MI300X", "MI300X"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("NVIDIA A100-PCIE-40GB", "A100 40GB PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
    ],
)
def test_a_card_is_known_by_its_names(name, card):
    assert find_gpu(name) is GPUS[card]
