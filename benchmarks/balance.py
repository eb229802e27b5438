"""What `--balance_experts` would do at any expert degree, from a model's real routing, in one process.

    python benchmarks/balance.py --data_path train.jsonl --expert_degree 8

It places the experts by the first rows, as training does, and judges the placement on as many other rows.
"""

import sys
from datetime import datetime
from typing import Any

import numpy as np
import torch

from moe_parallel import Layout, load_model
from moe_parallel.cli import args
from moe_parallel.experts.load_balance import default_owners, imbalance, rebalanced
from moe_parallel.experts.module import sharded_experts
from moe_parallel.options.run import Options
from moe_parallel.train.data.reader import read_data
from moe_parallel.train.expert_balancer import SAMPLE_TOKENS
from moe_parallel.train.model.trainable import resolve_run


def tokens_sent(choices: torch.Tensor, owners: torch.Tensor) -> int:
    """Count the copies of the tokens. Each token goes once to each rank that owns one of its experts."""
    return len(choices) + int((owners[choices].sort().values.diff() != 0).sum())


@torch.no_grad()
def main(options: Options) -> None:
    spec, ranks = resolve_run(options).spec, options.layout.expert_degree or 8
    examples = read_data(options.data, spec, datetime.now()).training
    model = load_model(
        spec.configs.name, Layout(expert=1), revision=spec.configs.commit, num_layers=options.model.num_layers
    ).eval()
    seen: dict[Any, list[torch.Tensor]] = {experts: [] for experts in sharded_experts(model)}
    for experts in seen:
        experts.register_forward_pre_hook(lambda module, args: seen[module].append(args[1].cpu()))
    order, samples = iter(np.random.default_rng(options.data.seed).permutation(len(examples))), []
    for _ in range(2):
        tokens = 0
        while tokens < SAMPLE_TOKENS:
            ids = torch.tensor(examples[int(next(order))].input_ids, device=model.device).long()
            model(input_ids=ids[None], use_cache=False, logits_to_keep=1)
            tokens += len(ids)
        samples.append([torch.cat(choices) for choices in seen.values()])
        seen.update({experts: [] for experts in seen})

    counts = [experts.num_experts for experts in seen]
    placed = [
        rebalanced(default_owners(count, ranks), choices.flatten().bincount(minlength=count), ranks, 0.0)
        for choices, count in zip(samples[0], counts, strict=True)
    ]
    print("| on other rows | busiest rank over the mean | in the worst layer | rows a token |\n|---|---|---|---|")
    for title, owners in (("in order", [default_owners(count, ranks) for count in counts]), ("placed", placed)):
        pairs = list(zip(samples[1], owners, strict=True))
        loads = [imbalance(c.flatten().bincount(minlength=len(o)).double(), o, ranks) for c, o in pairs]
        rows = np.mean([tokens_sent(c, o) / len(c) for c, o in pairs])
        print(f"| {title} | {np.mean(loads):.3f} | {max(loads):.2f} | {rows:.2f} |")


if __name__ == "__main__":
    main(args.parse(Options, sys.argv[1:]))
