"""Finding the added tokens that the base model never trained, and that an adapter alone cannot make it generate.

Such a token was rarely or never a target. So its row of the head is still at its initial value (zero, or the mean of
the other rows), or it has moved together with the rows of the other unused tokens and is indistinguishable from them.
"""

from collections.abc import Collection

import torch
from transformers import PreTrainedModel

from moe_parallel.models.wrappers import base_tensors
from moe_parallel.pretrained.load import read_rows, trace_origin
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.samples import spread
from moe_parallel.pretrained.weights import HFWeights

_SAMPLED_ROWS = 512
_LAST_ROWS = 64  # which are often spare
# As shares of the median distance from the mean row. In Granite 3.1, <|tool_call|> is at 0.07 from the mean, the
# unused tokens are at 0.03 from each other, and the end token is at 0.45 and at over 0.4.
_NEAR_THE_START = 0.15
_NEAR_ANOTHER_ROW = 0.05


def untrained_tokens(
    model: PreTrainedModel, source: Repo, targets: Collection[int], added: Collection[int]
) -> list[int]:
    """Return the tokens among `targets` whose rows of the head the base model never trained.

    `added` holds the ids of all added tokens. Only a few hundred rows of one tensor are read.
    """
    origin, head = trace_origin(model, HFWeights(source)), model.get_output_embeddings().weight
    stored = origin.keys.targets()
    name = next((name for name, tensor in base_tensors(model).items() if tensor is head and name in stored), None)
    if name is None or not targets:
        return []
    size, width = head.shape
    sampled = spread(range(size), _SAMPLED_ROWS)
    others = {*sampled, *range(max(size - _LAST_ROWS, 0), size), *spread(sorted(added), _SAMPLED_ROWS)}
    ids = sorted(token for token in {*targets, *others} if token < size)
    rows = read_rows(model, origin, name, ids, torch.empty(len(ids), width))

    place = {token: number for number, token in enumerate(ids)}
    ordinary = rows[[place[token] for token in sampled]]
    mean = ordinary.mean(0)
    usual = (ordinary - mean).norm(dim=1).median()

    def is_untrained(token: int) -> bool:
        row = rows[place[token]]
        nearest = (rows - row).norm(dim=1).kthvalue(2).values  # after itself
        return bool(
            min(row.norm(), (row - mean).norm()) < _NEAR_THE_START * usual or nearest < _NEAR_ANOTHER_ROW * usual
        )

    return [token for token in sorted(targets) if token < size and is_untrained(token)]
