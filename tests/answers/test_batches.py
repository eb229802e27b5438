"""Each prompt goes into one batch, and no batch passes its limits."""

import random

from moe_parallel.answers.batches import Limits, deal_batches


def test_random_prompts_are_dealt_within_the_limits():
    draw = random.Random(0)
    for _ in range(300):
        lengths, replicas = [draw.randint(1, 40) for _ in range(draw.randint(1, 60))], draw.randint(1, 5)
        limits = Limits(draw.randint(1, 9), draw.randint(1, 50), draw.randint(20, 200), draw.randint(20, 400), 7)
        rounds = list(deal_batches(lengths, replicas, limits))
        assert all(len(batches) == replicas and batches[0] for batches in rounds)
        batches = [batch for each in rounds for batch in each]
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        for own in ([lengths[index] for index in batch] for batch in batches if len(batch) > 1):
            assert len(own) <= limits.prompts and len(own) * max(own) <= limits.prefill_tokens
            assert len(own) * (max(own) + 7) <= limits.cached_tokens
            assert max(own) <= limits.longest_padded or len(set(own)) == 1


def test_few_prompts_are_spread_over_all_ranks():
    assert [list(map(len, batches)) for batches in deal_batches([5] * 64, 4, Limits(64))] == [[16] * 4]
