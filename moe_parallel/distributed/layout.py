"""From the degrees of parallelism to device meshes. This is the only module that does arithmetic on ranks.

Ranks are laid out as (replicate, shard, context, tensor), the last varying fastest, and the experts' mesh covers the
same ranks. So the ranks that communicate most are neighbours. With 8 ranks and `Layout(expert=4, context=2, tensor=2)`:

    rank                  0 1 2 3 4 5 6 7
    batch                 0 0 0 0 1 1 1 1
    half of its positions 0 0 1 1 0 0 1 1
    half of the heads     0 1 0 1 0 1 0 1
    quarter of experts    0 1 2 3 0 1 2 3
    shard of that quarter 0 0 0 0 1 1 1 1
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from moe_parallel.errors import UsageError, either, setting, settings, spelled_as

DEGREES = ("replicate", "tensor", "context", "expert")
SWITCHES = {
    "split_experts": "use_tp_sharding",
    "sequence_parallel": "sequence_parallel",
    "loss_parallel": "loss_parallel",
}


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism. FSDP2 shards the model over the ranks that these degrees leave.

    Args:
        expert: The expert-parallel (EP) size: how many ranks the experts are divided among. 1 means plain FSDP2. None
            uses as many of one node's ranks as the number of experts allows, or ranks of all nodes if the model does
            not fit in memory otherwise.
        replicate: The number of whole replicas of the model (HSDP).
        tensor: The tensor-parallel (TP) size, for attention, dense MLPs and the embedding. All ranks of a TP group must
            get the same batch.
        context: The context-parallel (Ulysses) size: how many ranks each sequence is split over. All ranks of a context
            group must get the same batch.
        split_experts: Use expert tensor parallelism: each of the `expert` ranks holds a slice of every expert's
            intermediate dimension, instead of whole experts.
        sequence_parallel: Shard the sequence over the `tensor` ranks between the blocks of a layer.
        loss_parallel: Use the vocab-parallel loss, in which the `tensor` ranks shard the output head's vocabulary.
    """

    expert: int | None = None
    replicate: int = 1
    tensor: int = 1
    context: int = 1
    split_experts: bool = False
    sequence_parallel: bool = False
    loss_parallel: bool = False

    def __post_init__(self) -> None:
        for name in DEGREES:
            degree = getattr(self, name)
            if (type(degree) is not int or degree < 1) and (name, degree) != ("expert", None):
                raise UsageError(f"The {name} degree must be a whole number from 1 up, not {degree!r}.")
        for name in ("sequence_parallel", "loss_parallel"):
            if getattr(self, name) and self.tensor == 1:
                raise UsageError(
                    f"{setting(name)} works within a tensor group. "
                    f"Set {setting('tensor_degree')} above 1, or leave it out."
                )

    def batch_share(self, rank: int, world_size: int) -> tuple[int, int]:
        """Return the `rank` and the `num_replicas` to give this rank's distributed sampler.

        The ranks of a tensor or context group get the same pair of values, so that they read the same batches.
        """
        return rank // (self.tensor * self.context), world_size // (self.tensor * self.context)


def target_share(layout: Layout, rank: int) -> tuple[int, int]:
    """Return the index of the part of its batch's targets whose loss `rank` computes, and the number of parts."""
    ranks = layout.tensor * layout.context
    return (rank % ranks // layout.tensor, layout.context) if layout.loss_parallel else (rank % ranks, ranks)


def ranks_of_one_seed(layout: Layout) -> int:
    """Return how many consecutive ranks share a random seed.

    Ranks that hold the same activations must draw the same dropout masks. All other ranks draw their own numbers.
    """
    return 1 if layout.sequence_parallel else layout.tensor


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model that parallelism can divide. A size is 0 if the model lacks that part."""

    experts: int = 0
    intermediate_size: int = 0
    heads: int = 0
    key_value_heads: int = 0


def resolve_layout(layout: Layout, world_size: int, sizes: ModelSizes) -> Layout:
    """Check the degrees against the ranks and the model, and fill in the expert degree."""
    layout = with_expert_degree(layout, world_size, sizes)
    if not (problem := _problem(layout, world_size, sizes)):
        return layout
    name, cause = problem
    refusal = f"{setting(f'{name}_degree', getattr(layout, name))} {cause}."
    alone = [d for d in _divisors(world_size) if not _problem(_changed(layout, **{name: d}), world_size, sizes)]
    switched = name == "tensor" and (layout.sequence_parallel or layout.loss_parallel)
    if alone := [degree for degree in alone if degree > 1 or not switched]:
        raise UsageError(f"{refusal} Use {either(alone)}.")

    def distance(other: Layout) -> float:
        return sum(abs(math.log(getattr(other, name) / getattr(layout, name))) for name in DEGREES)

    nearest = [
        settings(_given(other)) for other in sorted(possible_layouts(layout, world_size, sizes), key=distance)[:3]
    ]
    raise UsageError(f"{refusal} These work: {'; '.join(nearest)}.")


def possible_layouts(like: Layout, world_size: int, sizes: ModelSizes) -> Iterator[Layout]:
    """Yield every layout that fits the ranks and the model, with the switches of `like` where they apply."""
    for degrees in itertools.product(_divisors(world_size), repeat=len(DEGREES)):
        layout = _changed(like, **dict(zip(DEGREES, degrees, strict=True)))
        if not _problem(layout, world_size, sizes):
            yield layout


def as_flags(layout: Layout) -> str:
    with spelled_as("flags"):
        return settings(_given(layout))


def _given(layout: Layout) -> dict[str, object]:
    """Return the layout's settings that differ from the defaults, by their flags' names."""
    default = Layout()
    flags = {**{name: f"{name}_degree" for name in reversed(DEGREES)}, **SWITCHES}
    return {
        flag: getattr(layout, name) for name, flag in flags.items() if getattr(layout, name) != getattr(default, name)
    }


def ranks_needed(layout: Layout) -> int:
    """Return the fewest ranks on which a layout can run."""
    return math.lcm(layout.expert or 1, layout.tensor * layout.context) * layout.replicate


def experts_per_rank(num_experts: int, degree: int) -> int:
    """Return the most experts that a rank owns. As with `torch.chunk`, the last ranks may own fewer, or none."""
    return -(-num_experts // degree)


def relay_size(degree: int, ranks_per_node: int) -> int:
    """Return among how many ranks of a node a token from another node is relayed, or 1 if tokens go directly."""
    return 1 if ranks_per_node % degree == 0 else math.gcd(degree, ranks_per_node)


def with_expert_degree(layout: Layout, world_size: int, sizes: ModelSizes) -> Layout:
    """Fill in a missing expert degree with the highest that the ranks and the experts allow."""
    if layout.expert is not None:
        return layout
    degrees = _divisors(max(world_size // layout.replicate, 1)) if sizes.experts else [1]
    if layout.split_experts:
        return replace(layout, expert=max(degree for degree in degrees if sizes.intermediate_size % degree == 0))
    return replace(layout, expert=max(degree for degree in degrees if degree <= max(sizes.experts, 1)))


def _changed(layout: Layout, **degrees: int) -> Layout:
    alone = {"sequence_parallel": False, "loss_parallel": False} if degrees.get("tensor") == 1 else {}
    return replace(layout, **{**degrees, **alone})  # type: ignore[arg-type]


def _problem(layout: Layout, world_size: int, sizes: ModelSizes) -> tuple[str, str] | None:
    """Return the name of a degree that does not fit and what is wrong with it, or None if all degrees fit."""
    ranks, expert, tensor, context = world_size // layout.replicate, layout.expert or 1, layout.tensor, layout.context
    scope = f"the {ranks} ranks of each replica" if layout.replicate > 1 else f"the {ranks} ranks"
    heads, kv_heads = sizes.heads, sizes.key_value_heads or sizes.heads
    if world_size % layout.replicate:
        return "replicate", f"does not divide the {world_size} ranks"
    if ranks % tensor:
        return "tensor", f"does not divide {scope}"
    if ranks % (tensor * context):
        return "context", f"{f'times the tensor degree {tensor} ' if tensor > 1 else ''}does not divide {scope}"
    if ranks % expert:
        return "expert", f"does not divide {scope}"
    if expert > 1 and not sizes.experts:
        return "expert", "is set, but the model has no experts"
    if layout.split_experts and sizes.intermediate_size % expert:
        size, switch = sizes.intermediate_size, setting("use_tp_sharding")
        return "expert", f"does not divide the experts' intermediate size of {size}, which {switch} splits"
    if heads % tensor:
        return "tensor", f"does not divide the {heads} attention heads"
    if kv_heads % tensor and tensor % kv_heads:
        return "tensor", f"is neither a divisor nor a multiple of the {kv_heads} key-value heads"
    if heads // tensor % context:
        return "context", f"does not divide the {heads // tensor} attention heads of a rank"
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
