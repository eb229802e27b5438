"""How a rank's activations grow with one example's length, at the sizes of GPT-OSS-20B and Qwen3.5-35B-A3B.

    python -m tests.simulated_gpu --lazy_memory python benchmarks/long_examples.py

It is a dry run of four layers as rank 0 of 8, with no recompute: the card's allocator counts, and little is computed.
"""

import gc
import tempfile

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

LENGTHS, LAYERS, RANKS, GIB = (2048, 4096, 8192, 16384), 4, 8, 2**30


def measure(name: str, context_degree: int, device: torch.device) -> list[str]:
    """Return a table cell for each length, under LoRA.

    A cell has the GiB that the layers keep for the backward, and the peak that the forward and the backward add.
    """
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
        model = shard_by_options(options, folder, device)
    readings, layers, cells = [], find_layers(model), []
    layers[0].register_forward_pre_hook(lambda *call: readings.append(memory.in_use(device)))
    layers[-1].register_forward_hook(lambda *call: readings.append(memory.in_use(device)))

    def added(length: int) -> tuple[int, int]:
        batch = model_inputs(next(iter(random_loader(model, 1, length))).batches[0])
        batch["labels"][:, :-64] = -100  # so that the logits do not count
        before = memory.reset_peak(device)
        causal_lm_loss(model, batch)[0].backward()
        return readings[-1] - readings[-2], memory.peak(device) - before

    with dry_run():
        fill_randomly(model)
        added(128)  # which leaves the gradients
        of_weights = added(128)[0]
        for length in LENGTHS:
            kept, peak = added(length)
            cells.append(f"{(kept - of_weights) * length / (length - 128) / GIB:.2f}; {peak / GIB:.2f}")
    return cells


def main() -> None:
    stay_on_flash_2()
    loopback.join_as_rank_zero(RANKS)
    device = join_process_group()
    print(f"| GiB kept; at the peak | context degree | {' | '.join(f'{n:,}' for n in LENGTHS)} |\n|{'---|' * 6}")
    for name in ("gpt-oss", "qwen3.5"):
        for degree in (1, 2):
            print(f"| {name} | {degree} | {' | '.join(measure(name, degree, device))} |", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
