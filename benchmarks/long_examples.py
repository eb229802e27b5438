"""How a rank's activations grow with one example's length, at the sizes of released models, beside the estimate.

    python -m tests.simulated_gpu --lazy_memory --memory_gib 140 python benchmarks/long_examples.py [MODEL [LENGTH ...]]

It is a dry run of four layers as rank 0 of 8, with no recompute: the card's allocator counts, and little is computed.
"""

import dataclasses
import gc
import sys
import tempfile
from collections.abc import Sequence

import torch
from dry_run.tracing import dry_run, stay_on_flash_2
from harness import loopback, memory
from harness.random_weights import fill_randomly, random_loader
from harness.shapes import released_config
from harness.sharding import shard_by_options

from moe_parallel import causal_lm_loss
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.loss.causal_lm import model_inputs
from moe_parallel.models.build import truncate
from moe_parallel.models.layers import find_layers
from moe_parallel.options.run import Options
from moe_parallel.planner.activations import kept_bytes
from moe_parallel.planner.memory import estimate
from moe_parallel.planner.profile import Workload
from moe_parallel.state import get_state
from moe_parallel.train.layout_search import Planner

LENGTHS, LAYERS, RANKS, GIB = (2048, 4096, 8192, 16384, 32768), 4, 8, 2**30
CONTEXT_DEGREES = {"gpt-oss": (1, 2), "qwen3.5": (1, 2), "glm-5": (1,), "deepseek-v4": (1,)}


def measure(name: str, context_degree: int, lengths: Sequence[int], device: torch.device) -> None:
    """Print a table's row for each length, under LoRA: what the layers keep for the backward, and the step's peak."""
    truncate(config := released_config(name), LAYERS)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        options = Options.of(
            model_name_or_path=folder,
            use_lora="all",
            context_degree=context_degree,
            activation_checkpointing="none",
            torch_compile=False,
        )
        profile, model = Planner(options).profile, shard_by_options(options, folder, device)
    readings, layers, state = [], find_layers(model), get_state(model)
    layers[0].register_forward_pre_hook(lambda *call: readings.append(memory.in_use(device)))
    layers[-1].register_forward_hook(lambda *call: readings.append(memory.in_use(device)))

    def counted(length: int) -> tuple[int, int]:
        batch = model_inputs(next(iter(random_loader(model, 1, length))).batches[0])
        memory.reset_peak(device)
        causal_lm_loss(model, batch)[0].backward()
        return readings[-1] - readings[-2], memory.peak(device)

    with dry_run():
        fill_randomly(model)
        counted(128)  # which leaves the gradients
        of_weights = counted(128)[0]
        for length in lengths:
            run = Workload.of(state.config, RANKS, state.compute_dtype, "cuda")
            run = dataclasses.replace(run, tokens=length, max_seqlen=length)
            (kept, peak), estimated = counted(length), estimate(profile, run)
            sizes = [(kept - of_weights) * length / (length - 128)]
            sizes += [sum(kept_bytes(profile, each, run, "none") for each in profile.layer_sizes)]
            sizes += [peak, estimated.peak - estimated.optimizer]
            cells = " | ".join(f"{size / GIB:.2f}" for size in sizes)
            print(f"| {name} | {context_degree} | {length:,} | {cells} |", flush=True)


def main(names: Sequence[str], lengths: Sequence[int]) -> None:
    stay_on_flash_2()
    loopback.join_as_rank_zero(RANKS)
    device = join_process_group()
    print(f"| model | context degree | tokens | GiB kept | estimated | GiB at the peak | estimated |\n|{'---|' * 7}")
    for name in names:
        for degree in CONTEXT_DEGREES[name]:
            measure(name, degree, lengths, device)
            gc.collect()


if __name__ == "__main__":
    main(sys.argv[1:2] or list(CONTEXT_DEGREES), list(map(int, sys.argv[2:])) or LENGTHS)
