"""The fingerprint of an adapter's base model, which tells different weights apart but ignores their precision.

Samples of the base's tensors show any change that is larger than their precision. An adapter that has been merged into
the base may change them by less than quantizing does. So the fingerprint also has the inner product of some of the
base's matrices with the adapter's own deltas. Merging adds the deltas' squared norm to that, and quantization error,
which is nearly orthogonal to them, adds almost nothing.
"""

import base64
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, setting, some
from moe_parallel.export.merge import find_deltas
from moe_parallel.lora.formats import from_peft, stored_names
from moe_parallel.models.layers import count_layers
from moe_parallel.models.vocabulary import token_layers
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.samples import (
    Sample,
    common_name,
    differing,
    read_block,
    read_sample,
    spread,
    stored_tensors,
)

ReadFactor = Callable[[str], Tensor]  # by its key, in PEFT's layout

_SAMPLED_TENSORS = 256
_PROJECTED_MATRICES = 8
_PROJECTED_SIDE = 2048
_STANDARD_DEVIATIONS = 5


class _Projection(NamedTuple):
    expert: int
    product: float  # of a block of the base's matrix and of the delta
    squared_norm: float  # of that block of the delta


def take_fingerprint(model: Model, origin: Origin, read: ReadFactor) -> dict[str, Any]:
    """Return the base model's fingerprint as a JSON-serializable dict, whose keys are part of the adapter format."""
    tensors = stored_tensors(model, origin)
    layers = {f"{layer}.weight" for layer in token_layers(unwrap(model))}  # whose rows may be new
    adapted = sorted(find_deltas(model).keys() & tensors.keys() - layers, key=common_name)
    projected = dict(_project(model, origin, read, dict.fromkeys(spread(adapted, _PROJECTED_MATRICES))))
    sampled = {*spread(sorted(tensors, key=common_name), _SAMPLED_TENSORS), *projected}
    samples = {common_name(name): read_sample(model, origin, name, tensors[name]) for name in sampled}
    origin.checkpoint.close()
    return {
        "layers": count_layers(model.config),
        "samples": {name: [_encode(sample.values), sample.is_quantized] for name, sample in sorted(samples.items())},
        # The last digits depend on the number of threads.
        "products": {
            common_name(name): [each.expert, float(f"{each.product:.8g}")] for name, each in projected.items()
        },
    }


def require_same_base(model: Model, adapter: Adapter, origin: Origin) -> None:
    """Refuse a base model whose weights differ from those that the adapter was trained on.

    The model's weights need not be loaded.
    """
    if not (fingerprint := adapter.facts.base) or adapter.allows_other_base:
        return
    tensors = stored_tensors(model, origin)
    names = {common_name(name): name for name in tensors}
    before = {name: Sample(_decode(text), quantized) for name, (text, quantized) in fingerprint["samples"].items()}
    now = {name: read_sample(model, origin, names[name], tensors[names[name]]) for name in before if name in names}

    products = {name: entry for name, entry in fingerprint["products"].items() if name in now}
    experts = {names[name]: expert for name, (expert, _) in products.items()}
    shift = norm = variance = 0.0
    for own, projection in _project(model, origin, lambda key: adapter.tensors[key].read(), experts):
        name = common_name(own)
        shift += projection.product - products[name][1]
        norm += projection.squared_norm
        variance += projection.squared_norm * float((now[name].values - before[name].values).square().mean())
    origin.checkpoint.close()

    base, title = origin.checkpoint.name, f"the adapter {adapter.weights.name}"
    anyway = f"To apply it anyway, pass {setting('allow_other_base', True)}."
    if norm / 2 < shift < 3 * norm / 2 and shift > _STANDARD_DEVIATIONS * math.sqrt(variance):
        raise UsageError(
            f"{base} has {title} merged into it already, so the adapter would count twice. Use that model with no "
            f"adapter, or name the original base model. {anyway}"
        )
    if changed := differing(before, now):
        raise UsageError(
            f"{base} has other weights than {title} was trained on: {some(changed, 2)} differ. Name the model that it "
            f"was trained on, in any precision. {anyway}"
        )
    if (depth := fingerprint["layers"]) < count_layers(model.config):
        raise UsageError(
            f"Only the first {depth} layers of {base} were loaded when {title} was trained. Add "
            f"{setting('truncate_model_for_debug', depth)}. {anyway}"
        )


def _project(
    model: Model, origin: Origin, read: ReadFactor, experts: dict[str, int | None]
) -> Iterator[tuple[str, _Projection]]:
    """Yield the inner product of a block of each base weight with the adapter's delta, and that delta's squared norm.

    `experts` maps each weight to the expert to use. None selects the expert that training has changed the most.
    """
    own, deltas = model.state_dict(keep_vars=True), find_deltas(model)
    keys = {own[name]: key for key, name in stored_names(model).items()}
    for name in (name for name in experts if name in deltas):
        delta = deltas[name]
        a, b = (from_peft(keys[factor], read(keys[factor]), factor.shape) for factor in (delta.a, delta.b))
        expert, stack = experts[name] or 0, [1] * (a.ndim - 2)
        if stack:
            expert = int(b.abs().amax((1, 2)).argmax()) if experts[name] is None else expert
            a, b = a[expert], b[expert]
        a, b = (b.T, a.T) if delta.transposed else (a, b)
        change = delta.scale * b[:_PROJECTED_SIDE].double() @ a[:, :_PROJECTED_SIDE].double()
        box = Box.whole((*stack, *change.shape)).moved(0, expert)
        block = read_block(model, origin, name, box)
        yield name, _Projection(expert, float((block * change).sum()), float(change.square().sum()))


def _encode(values: Tensor) -> str:
    return base64.b64encode(values.numpy().astype("<f4").tobytes()).decode()


def _decode(text: str) -> Tensor:
    return torch.tensor(np.frombuffer(base64.b64decode(text), "<f4"))
