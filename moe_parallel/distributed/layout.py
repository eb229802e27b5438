"""From degrees of parallelism to device meshes: the only place that knows rank arithmetic.

Ranks are laid out as (replicate, shard, context, tensor), the last varying fastest, and the experts' mesh lies over the
same ranks. So the ranks that talk most are neighbours. With 8 ranks and `Layout(expert=4, context=2, tensor=2)`:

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

from moe_parallel.errors import UsageError, either

DEGREES = ("replicate", "tensor", "context", "expert")
SWITCHES = {
    "split_experts": "--use_tp_sharding",
    "sequence_parallel": "--sequence_parallel",
    "loss_parallel": "--loss_parallel",
}


@dataclass(frozen=True)
class Layout:
    """How a model is spread over the ranks. FSDP2 takes the ranks that are left.

    Args:
        expert: how many ranks share out a layer's experts. None takes as many as fit, and 1 is plain FSDP2.
        replicate: how many whole copies of the model there are (hybrid sharding).
        tensor: how many ranks share out the attention heads, the dense MLPs and the embedding. They get one batch.
        context: how many ranks share out a row's positions. They get one batch too.
        split_experts: give each of the `expert` ranks a slice of every expert's width, in place of whole experts.
        sequence_parallel: between blocks, the `tensor` ranks share out the positions.
        loss_parallel: the `tensor` ranks share out the head's vocabulary.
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
                raise UsageError(f"--{name} works within a tensor group. Add --tensor_degree 2, or leave it out.")

    def batch_share(self, rank: int, world_size: int) -> tuple[int, int]:
        """Which batch `rank` takes, and of how many: the `rank` and `num_replicas` of a sampler."""
        return rank // (self.tensor * self.context), world_size // (self.tensor * self.context)


def target_share(layout: Layout, rank: int) -> tuple[int, int]:
    """Which part of its batch's targets `rank` computes the loss of, and of how many parts."""
    ranks = layout.tensor * layout.context
    return (rank % ranks // layout.tensor, layout.context) if layout.loss_parallel else (rank % ranks, ranks)


def ranks_of_one_seed(layout: Layout) -> int:
    """Neighbours that hold the same activations must drop the same values. All others draw numbers of their own."""
    return 1 if layout.sequence_parallel else layout.tensor


@dataclass(frozen=True)
class ModelSizes:
    """What a model offers to divide. 0 is for what it lacks."""

    experts: int = 0
    intermediate_size: int = 0
    heads: int = 0
    key_value_heads: int = 0


def resolve_layout(layout: Layout, world_size: int, sizes: ModelSizes) -> Layout:
    """Check the degrees against the ranks and the model, and fill in the expert degree."""
    layout = _with_expert_degree(layout, world_size, sizes)
    if not (problem := _problem(layout, world_size, sizes)):
        return layout
    name, cause = problem
    alone = [d for d in _divisors(world_size) if not _problem(_changed(layout, **{name: d}), world_size, sizes)]
    switched = name == "tensor" and (layout.sequence_parallel or layout.loss_parallel)
    if alone := [degree for degree in alone if degree > 1 or not switched]:
        raise UsageError(f"--{name}_degree {getattr(layout, name)} {cause}. Use {either(alone)}.")

    def distance(other: Layout) -> float:
        return sum(abs(math.log(getattr(other, name) / getattr(layout, name))) for name in DEGREES)

    nearest = [as_flags(other) for other in sorted(possible_layouts(layout, world_size, sizes), key=distance)[:3]]
    raise UsageError(f"--{name}_degree {getattr(layout, name)} {cause}. These work: {'; '.join(nearest)}.")


def possible_layouts(like: Layout, world_size: int, sizes: ModelSizes) -> Iterator[Layout]:
    """All degrees that work, with the switches of `like` where they apply."""
    for degrees in itertools.product(_divisors(world_size), repeat=len(DEGREES)):
        layout = _changed(like, **dict(zip(DEGREES, degrees, strict=True)))
        if not _problem(layout, world_size, sizes):
            yield layout


def as_flags(layout: Layout) -> str:
    degrees = [
        f"--{n}_degree {getattr(layout, n)}" for n in DEGREES[::-1] if (getattr(layout, n) or 0) > (n != "expert")
    ]
    return " ".join(degrees + [flag for name, flag in SWITCHES.items() if getattr(layout, name)])


def ranks_needed(layout: Layout) -> int:
    """The fewest ranks on which a layout can run."""
    return math.lcm(layout.expert or 1, layout.tensor * layout.context) * layout.replicate


def experts_per_rank(num_experts: int, degree: int) -> int:
    """Experts are split as `torch.chunk` splits, so the last ranks may own fewer than this, or none."""
    return -(-num_experts // degree)


def _with_expert_degree(layout: Layout, world_size: int, sizes: ModelSizes) -> Layout:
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
    """The degree at fault, and what is wrong with it."""
    ranks, expert, tensor, context = world_size // layout.replicate, layout.expert or 1, layout.tensor, layout.context
    scope = f"the {ranks} ranks" + " of each replica" * (layout.replicate > 1)
    heads, shared = sizes.heads, sizes.key_value_heads or sizes.heads
    for name, wrong, cause in (
        ("replicate", world_size % layout.replicate, f"does not divide the {world_size} ranks"),
        ("tensor", ranks % tensor, f"does not divide {scope}"),
        (
            "context",
            ranks % (tensor * context),
            f"times the tensor degree {tensor} " * (tensor > 1) + f"does not divide {scope}",
        ),
        ("expert", ranks % expert, f"does not divide {scope}"),
        ("expert", expert > 1 and not sizes.experts, "is set, but the model has no experts"),
        (
            "expert",
            layout.split_experts and sizes.intermediate_size % expert,
            f"does not divide the experts' width of {sizes.intermediate_size}, which --use_tp_sharding splits",
        ),
        ("tensor", heads % tensor, f"does not divide the {heads} attention heads"),
        (
            "tensor",
            shared % tensor and tensor % shared,
            f"is neither a divisor nor a multiple of the {shared} key-value heads",
        ),
        ("context", heads // tensor % context, f"does not divide the {heads // tensor} attention heads of a rank"),
    ):
        if wrong:
            return name, cause
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
