"""How many chunks `auto` takes, and what the planner makes of them and of a relay."""

import pytest
import torch
from harness.shapes import released_config

from moe_parallel import Layout, UsageError
from moe_parallel.config import ParallelConfig
from moe_parallel.options.run import Options
from moe_parallel.planner.chunks import Speeds, best_chunks
from moe_parallel.planner.gpus import GPUS
from moe_parallel.planner.profile import MoeSizes, ranks_per_token
from moe_parallel.planner.timing import exposed_seconds
from moe_parallel.planner.traffic import traffic
from moe_parallel.train.layout_search import Cluster, Planner

QWEN3, GRANITE = MoeSizes(2048, 128, 8, 3 * 2048 * 768), MoeSizes(1024, 32, 8, 3 * 1024 * 512)


@pytest.mark.parametrize(
    ("layer", "degree", "tokens", "speeds", "pays"),
    [
        (QWEN3, 8, 512, Speeds.of_gpu(GPUS["H100"], False), False),
        (QWEN3, 8, 4096, Speeds.of_gpu(GPUS["H100"], False), False),
        (QWEN3, 8, 16384, Speeds.of_gpu(GPUS["H100"], False), True),
        (QWEN3, 8, 4096, Speeds.of_gpu(GPUS["L40S"], False), True),
        (QWEN3, 1, 16384, Speeds.of_gpu(GPUS["L40S"], False), False),
        (QWEN3, 32, 4096, Speeds.of_gpu(GPUS["H100"], True), True),
        (GRANITE, 2, 1024, Speeds.of_cpu(torch.bfloat16, 6e8), False),
        (GRANITE, 2, 1024, Speeds.of_cpu(torch.bfloat16, 7e7), True),
    ],
)
def test_auto_takes_one_chunk_where_overlap_would_not_pay(layer, degree, tokens, speeds, pays):
    assert (best_chunks(layer, Layout(expert=degree), 8, tokens, 2, speeds) > 1) == pays


def test_a_pipeline_exposes_its_ends_or_what_the_compute_cannot_cover():
    assert exposed_seconds(6.0, 100.0, 4, False, 0.0) == pytest.approx(1.0)
    assert exposed_seconds(100.0, 6.0, 4, False, 0.0) == pytest.approx(94.0)


def test_the_planner_sends_a_token_once_to_each_node(tmp_path):
    released_config("qwen3").save_pretrained(tmp_path)
    planner = Planner(Options.of(model_name_or_path=str(tmp_path), expert_degree=32, activation_checkpointing="none"))
    run = next(each for each in planner.candidates(Cluster(32, 8, GPUS["H100"])) if not each.complexity).run
    between = sum(flow.between_nodes(8) for flow in traffic(planner.profile, run) if flow.kind != "FSDP")
    copies = between / (48 * run.tokens * 4 * 2048 * 2)
    assert copies == pytest.approx(2.75, rel=0.02)
    assert ranks_per_token(QWEN3, run.layout) * 3 / 4 == pytest.approx(5.5, rel=0.02)


@pytest.mark.parametrize("chunks", [0, 17, 2.0, True, "many"])
def test_a_wrong_number_of_chunks_is_refused(chunks):
    with pytest.raises(UsageError, match="whole number from 1 to 16"):
        ParallelConfig(dispatch_chunks=chunks)
