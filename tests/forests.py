"""Random forests of examples, with every awkward shape of a prefix tree, and training on them."""

import contextlib
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from moe_parallel import (
    causal_lm_loss,
    clip_grad_norm_,
    load_model,
)
from moe_parallel.data.batching.loader import collate, flatten
from moe_parallel.data.examples import Example
from moe_parallel.data.prefixes import SHORTEST_PREFIX, Forest
from moe_parallel.models.attention.varlen import branches
from moe_parallel.parallel import compile as compiling
from moe_parallel.state import get_state
from tests.models.plain_attention import use_small_blocks
from tests.ranks import on_ranks
from tests.reference import assert_same_steps, finish_step, load_plain, mean_loss
from tests.tiny_models import VOCAB


def random_forest(seed, count=8):
    """Examples of which most start with a part of an earlier one, in a random order.

    Among them are duplicates, prefixes of others, one-token branches, chains and fans. Any token may be a target.
    """
    draw = np.random.default_rng(seed)

    def tokens(least, most):
        return draw.integers(2, VOCAB, draw.integers(least, most + 1))

    paths = [tokens(SHORTEST_PREFIX + 2, SHORTEST_PREFIX + 9)]
    kinds = draw.permutation(["duplicate", "prefix", "one token", "deep", "deep", "wide", "wide", "new"])
    for kind in np.resize(kinds, count - 1):
        parent = paths[-1] if kind == "deep" else paths[0] if kind == "wide" else paths[draw.integers(len(paths))]
        start = parent[: draw.integers(min(SHORTEST_PREFIX, len(parent)), len(parent) + 1)]
        made = {"duplicate": parent, "prefix": start, "one token": np.r_[start, tokens(1, 1)], "new": tokens(2, 20)}
        paths.append(made.get(kind, np.r_[parent[:-1] if kind == "deep" else start, tokens(2, 9)]))
    shuffled = (paths[number] for number in draw.permutation(count))
    return [Example(ids, np.where(draw.random(len(ids)) < 0.6, ids, -100)) for ids in shuffled]


SETTINGS = {"gpt_oss": {"sliding_window": 5}, "mixtral": {"sliding_window": 19}}
SEEDS = range(2)


@contextlib.contextmanager
def counting_tokens(model):
    """Yield a list that gets the number of tokens of each call of the model."""
    counts = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda module, args: counts.append(args[0].numel())):
        yield counts


def plain_steps(folder, batches, seeds=SEEDS, dtype=torch.float32):
    model, steps = load_plain(folder, dtype=dtype), []
    for seed in seeds:
        loss = mean_loss(model, [example for batch in range(batches) for example in random_forest([seed, batch])])
        loss.backward()
        steps.append(finish_step(model, loss, torch.nn.utils.clip_grad_norm_))
    return steps


def shared_steps(folders, layout, dtype=torch.float32, seeds=SEEDS, **options):
    """Each rank's batch is a forest of its own, and is packed in one step and padded in the next."""
    use_small_blocks()
    mock.patch.object(branches, "GATHERED_TOKENS", 1).start()
    mock.patch.object(compiling, "DEFAULT_BACKEND", "aot_eager").start()
    results = []
    for folder in folders:
        model, steps = load_model(folder, layout, dtype=dtype, **options), []
        own, _ = get_state(model).layout.batch_share(dist.get_rank(), dist.get_world_size())
        for seed in seeds:
            examples = random_forest([seed, own])
            with counting_tokens(model) as counts:
                loss, count = causal_lm_loss(model, (collate if seed % 2 else flatten)(examples))
            assert 0 <= counts[0] - Forest.of([example.input_ids for example in examples]).size < 4  # with padding
            dist.all_reduce(count)
            (loss / count * dist.get_world_size()).backward()
            dist.all_reduce(loss := loss.detach() / count)
            steps.append(finish_step(model, loss, clip_grad_norm_))
        results.append(steps)
    return results


def check_forests(saved, names, ranks, layout, run=on_ranks, tolerance=1e-5, **options):
    folders = [saved(name, **SETTINGS.get(name, {})) for name in names.split()]
    batches = layout.batch_share(0, ranks)[1]
    for folder, steps in zip(folders, run(ranks, shared_steps, folders, layout, **options)[0], strict=True):
        assert_same_steps(steps, plain_steps(folder, batches, options.get("seeds", SEEDS)), tolerance)
