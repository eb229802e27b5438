"""The per-expert form: an adapter for each matrix of the base checkpoint, under that matrix's own name.

    model.layers.0.mlp.experts.7.gate_proj.lora_A.weight

An expert's gate and up projection share A, and each has its rows of B. A checkpoint that stores its experts fused has
no such names, and gets those that its block has in Mixtral or in Qwen.
"""

import re
from collections.abc import Iterable, Iterator

import torch
from transformers import PreTrainedModel

from moe_parallel.errors import UsageError, some
from moe_parallel.lora.factors import Factors, join_rows
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.pretrained.keys import Conversion, KeyMap
from moe_parallel.pretrained.other_layouts import MIXTRAL_NAMES

# Of a module's name: what comes before the expert's number, that number, and the projection.
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")


def projection_rows(spec: ExpertsSpec, projection: str, outputs: int) -> dict[str, slice]:
    """Return which output rows of a stored projection belong to gate_proj, up_proj and down_proj."""
    if projection != "gate_up_proj":
        return {projection: slice(None)}
    if spec.halves:
        return {"gate_proj": slice(outputs // 2), "up_proj": slice(outputs // 2, None)}
    return {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}


def by_stored_name(model: PreTrainedModel, keys: KeyMap, adapters: dict[str, Factors]) -> dict[str, Factors]:
    """Convert adapters keyed by the model's weight names to adapters keyed by the checkpoint's module names."""
    stored: dict[str, Factors] = {}
    for weight, factors in adapters.items():
        if factors.a.ndim == 3:
            stored |= _of_experts(model, keys, weight, factors)
        elif weight in keys.pieces:
            stored[module_of(keys.pieces[weight][0].key)] = factors
    for conversion in keys.conversions:
        if any(adapters[name].a.ndim == 2 for name in conversion.targets if name in adapters):
            stored |= _of_converted(model, conversion, adapters)
    return stored


def target_modules(adapted: Iterable[str], keys: KeyMap) -> list[str]:
    """Return the `target_modules` that match exactly the `adapted` modules.

    A name is shortened to its last component if no unadapted module of the checkpoint ends in that component.
    """
    adapted = set(adapted)
    blocks = {match[1] for name in adapted if (match := EXPERT.fullmatch(name))}
    others = {module_of(piece.key) for pieces in keys.pieces.values() for piece in pieces if len(piece.shape) == 2}
    others |= {module_of(key) for key in keys.unused}
    taken = {_leaf(name) for name in others - adapted}
    fused = (pieces[0].key for pieces in keys.pieces.values() if len(pieces[0].shape) == 3)
    if any(".experts" in key and experts_of(key) not in blocks for key in fused):
        taken |= {*MIXTRAL_NAMES, *MIXTRAL_NAMES.values()}
    return sorted({name if _leaf(name) in taken else _leaf(name) for name in adapted})


def module_of(key: str) -> str:
    return key.removesuffix(".weight")


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def experts_of(fused_key: str) -> str:
    """Return the name that a checkpoint would give the module with the experts of this fused tensor."""
    return re.sub(r"(\.experts)?\.[^.]+(\.weight)?$", ".experts", fused_key, count=1)


def _of_experts(model: PreTrainedModel, keys: KeyMap, weight: str, factors: Factors) -> Iterator[tuple[str, Factors]]:
    pieces = keys.pieces.get(weight, [])
    if pieces and len(pieces[0].shape) == 2:
        for piece in pieces:
            rows = slice(piece.box.start[1], piece.box.stop[1])
            yield module_of(piece.key), factors.expert(piece.box.start[0]).rows(rows)
        return
    experts, (owner, _, projection) = experts_of(keys.first_key(weight)), weight.rpartition(".")
    names = MIXTRAL_NAMES if experts.endswith(".block_sparse_moe.experts") else {}
    spec = ExpertsSpec.of(model.get_submodule(owner))
    for name, rows in projection_rows(spec, projection, factors.b.shape[1]).items():
        for number in range(len(factors.a)):
            yield f"{experts}.{number}.{names.get(name, name)}", factors.expert(number).rows(rows)


def _of_converted(model: PreTrainedModel, conversion: Conversion, adapters: dict[str, Factors]) -> dict[str, Factors]:
    """Return the adapters of dense weights that the checkpoint stores transposed, fused or with reordered rows."""
    if conversion.only_transposes:
        return {module_of(min(conversion.shapes)): adapters[conversion.targets[0]].transposed()}
    heights = [model.get_submodule(module_of(name)).weight.shape[0] for name in conversion.targets]
    starts = [sum(heights[:number]) for number in range(len(heights))]
    parts = zip(conversion.targets, starts, heights, strict=True)
    joined = join_rows(
        [(slice(at, at + height), adapters[name]) for name, at, height in parts if name in adapters], sum(heights)
    )
    # What moves only a weight's rows does the same to B.
    stored = conversion.revert(model, dict(zip(conversion.targets, torch.split(joined.b, heights), strict=True)))
    shapes = {key: (len(b), joined.a.shape[1]) for key, b in stored.items() if b.shape[1:] == (joined.rank,)}
    if shapes != conversion.shapes:
        raise UsageError(
            f"The checkpoint stores {some(conversion.targets)} in a form that has no low-rank adapter. "
            "Keep the adapter in PEFT's format, or merge it."
        )
    return {module_of(key): Factors(joined.a, b, joined.scale) for key, b in stored.items()}
