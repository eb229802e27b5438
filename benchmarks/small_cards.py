"""The peak memory of LoRA over quantized experts, at the full sizes of released models, beside the estimate.

    python -m tests.simulated_gpu --lazy_memory python benchmarks/small_cards.py [CASE ...]

It is a dry run of the script's own steps, as rank 0: the card's allocator counts, and little is computed.
"""

import subprocess
import sys
import tempfile

from card.cases import LONG_EXAMPLES, SMALL_ADAPTERS, SMALL_CARD_TOKENS, SMALL_CARDS
from card.steps import planning_for
from dry_run.tracing import dry_run, stay_on_flash_2
from harness import loopback, memory
from harness.random_weights import fill_randomly, random_loader
from harness.shapes import MXFP4, released_config
from harness.sharding import shard_by_options

from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.options.run import Options
from moe_parallel.planner.memory_plan import memory_plan_of
from moe_parallel.train.trainer import Trainer

GIB = 2**30


def measure(case: str) -> str:
    name, ranks, card_gib, flags, tokens, host_gib = LONG_EXAMPLES.get(case) or (
        *SMALL_CARDS[case],
        SMALL_CARD_TOKENS,
        None,
    )
    if ranks > 1:
        loopback.join_as_rank_zero(ranks)
    device, config = join_process_group(), released_config(name)
    if name.startswith("gpt-oss"):
        config.quantization_config = MXFP4
    options = Options.of(use_lora="all", torch_compile=False, balance_experts=False, **SMALL_ADAPTERS | flags)
    with tempfile.TemporaryDirectory() as folder, planning_for(card_gib, host_gib):
        config.save_pretrained(folder)
        model = shard_by_options(options, folder, device, max_tokens=tokens, max_seqlen=tokens)
    plan = memory_plan_of(model)
    assert plan is not None and plan.memory is not None
    with dry_run():
        trainer = Trainer(fill_randomly(model, is_dry_run=True), options)
        for _, step in zip(range(2), random_loader(model, 1, tokens), strict=False):
            trainer.train_step(step)
    sizes_in_gib = [plan.usable, plan.memory.peak, memory.peak(device), sum((plan.host or {}).values())]
    cells = [case, "yes" if plan.fits else "no", *(f"{size / GIB:.1f}" for size in sizes_in_gib), plan.describe()]
    return f"| {' | '.join(cells)} |"


def main(cases: list[str]) -> None:
    stay_on_flash_2()
    if len(cases) == 1:
        print(measure(cases[0]), flush=True)
        return
    print(f"| case | fits | usable GiB | estimated | counted | in host memory | recompute |\n|{'---|' * 7}", flush=True)
    for case in cases or [*SMALL_CARDS, *LONG_EXAMPLES]:  # each with a process group and an allocator of its own
        subprocess.run([sys.executable, __file__, case], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
