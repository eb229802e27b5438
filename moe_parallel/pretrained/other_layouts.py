"""The layouts in which quantizers store experts, and for which transformers has no rule.

Most quantizers work on linear layers, so they take a fused stack of experts apart. These rules put it together again
for any family, from the names alone.

    experts.7.gate_proj.weight        llm-compressor and ModelOpt; also w1, w2 and w3
    experts.gate_up_projs.7.weight    Unsloth, which also has router.linear.weight
    experts.gate_up_proj.weight       compressed-tensors' stacks; also gate_proj and up_proj apart
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import nn

from moe_parallel.distributed.shards import Box
from moe_parallel.models.moe.find import find_experts, unsupported_reason
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.models.wrappers import base_name
from moe_parallel.pretrained.pieces import Piece, Shape

_KEY = re.compile(
    r"(?P<owner>.*?\bexperts)(\.experts)?(\.(?P<before>\d+))?"
    r"\.(?P<projection>(gate|up|down|gate_up)_proj|w[123])(s\.(?P<after>\d+))?\.(?P<leaf>weight|bias)"
)
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
USUAL_NAMES = {theirs: ours for ours, theirs in MIXTRAL_NAMES.items()}


class _Part(NamedTuple):
    key: str
    expert: int | None  # None for a stack of all
    half: int | None  # 0 for the gate of a fused projection, and 1 for its other half


def expert_specs(model: nn.Module) -> dict[str, ExpertsSpec]:
    """Return the form of the experts that each fused weight or bias belongs to, by the tensor's name."""
    modules = {base_name(name): each for name, each in find_experts(model).items() if not unsupported_reason(each)}
    specs = {name: ExpertsSpec.of(module) for name, module in modules.items()}
    return {f"{name}.{tensor}": spec for name, spec in specs.items() for tensor in spec.tensors}


def match_other_layouts(
    specs: dict[str, ExpertsSpec], missing: dict[str, Shape], keys: Iterable[str], rename: Callable[[str], str]
) -> dict[str, list[Piece]]:
    """Return the pieces of each `missing` tensor that the `keys` store whole in one of these layouts.

    `rename` gives the model's name for a key.
    """
    found, parts = {}, defaultdict(list)
    for key in keys:
        if match := _KEY.fullmatch(key):
            projection, bias = USUAL_NAMES.get(match["projection"], match["projection"]), match["leaf"] == "bias"
            number, half = match["before"] or match["after"], {"gate_proj": 0, "up_proj": 1}.get(projection)
            for fused, place in [(projection, None), *[("gate_up_proj", half)] * (half is not None)]:
                if (target := rename(f"{match['owner']}.{fused}{'_bias' * bias}")) in missing and target in specs:
                    parts[target].append(_Part(key, int(number) if number else None, place))
        elif (target := rename(key.replace(".linear.", "."))) in missing:
            found[target] = [Piece(key, target, Box.whole(missing[target]), missing[target])]
    for target, stored in parts.items():
        if _is_whole(stored, missing[target][0]):
            pieces = [_piece_of(part, target, missing[target], specs[target]) for part in stored]
            found[target] = sorted(pieces, key=lambda piece: (piece.box.start, piece.alternate or 0))
    return found


def _is_whole(parts: list[_Part], num_experts: int) -> bool:
    experts = [None] if parts[0].expert is None else range(num_experts)
    halves = [None] if parts[0].half is None else (0, 1)
    expected = {(expert, half) for expert in experts for half in halves}
    return len(parts) == len(expected) and {(part.expert, part.half) for part in parts} == expected


def _piece_of(part: _Part, target: str, shape: Shape, spec: ExpertsSpec) -> Piece:
    """Return the piece for a tensor of linear layers, whose weights are [out, in] however the model holds its own."""
    transposed = spec.transposed and len(shape) == 3
    outputs, size = 2 if transposed else 1, [shape[0] if part.expert is None else 1, *shape[1:]]
    stored = [size[0], *(size[:0:-1] if transposed else size[1:])]
    start = 0
    if part.half is not None:
        stored[1] //= 2
        if spec.halves:
            size[outputs], start = stored[1], part.half * stored[1]
    box = Box.whole(tuple(size)).moved(0, part.expert or 0).moved(outputs, start)
    stored_shape = tuple(stored if part.expert is None else stored[1:])
    return Piece(part.key, target, box, stored_shape, transposed, None if spec.halves else part.half)
