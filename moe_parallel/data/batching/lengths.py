"""Handling an example that is longer than a sequence: it is split, truncated, dropped or kept whole.

In a conversation that is split by turn, the length limits each path.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from moe_parallel.data.stored import Examples
from moe_parallel.errors import UsageError, counted, warn


@dataclass(frozen=True)
class Lengths:
    capacity: int  # of a packed sequence
    is_given: bool  # as --max_seq_length
    rule: Literal["split", "truncate", "drop"] | None  # --long_examples
    context: int | None  # the model's
    skips_bad_rows: bool = False
    cuts_images: bool = False  # as a run that release 0.2.0 began does

    @property
    def limit(self) -> int:
        """The maximum length of a piece of a split example, and of a truncated example."""
        return self.capacity if self.is_given else min(self.capacity, self.context or self.capacity)

    @property
    def truncates(self) -> bool:
        return self.rule == "truncate" or (self.is_given and self.rule is None)

    def keeps(self, examples: Examples) -> np.ndarray:
        """Return a mask of the examples that are neither dropped nor broken."""
        is_dropped = (examples.shortest_paths > self.limit) & (self.rule == "drop")
        return ~(is_dropped | self._passes_context(examples) | self._loses_an_image(examples))

    def fit(self, examples: Examples) -> Examples:
        """Return the examples as they are trained, in their order, after dropping, splitting and truncation."""
        if not (kept := self.keeps(examples)).all():
            examples = examples.select(np.flatnonzero(kept))
        examples = examples.as_paths(self.splits(examples))
        examples = examples.split(self.splits(examples), self.limit)
        if self.rule == "drop":
            return examples.cut_to(self.limit, drops_paths=True)
        return examples.cut_to(self.limit if self.truncates else None)

    def splits(self, examples: Examples) -> np.ndarray:
        """Return a mask of the examples to split.

        By default only plain texts are split, because a piece of a conversation would train an answer without its
        request.
        """
        may_split = examples.is_text if self.rule is None else self.rule == "split"
        return (examples.whole_lengths > self.limit) & may_split

    def refuse_broken(self, examples: Examples) -> None:
        why = f"the model's context has only {self.context or 0:,}, unless --rope_scaling extends it"
        refuse_too_long(examples, self._passes_context(examples), why, self.skips_bad_rows)
        cause = (
            "an example with images cannot be split" if self.rule == "split" else "truncation would cut an image off"
        )
        problem = (
            f"and {cause}. Raise --max_seq_length above {self.limit}, lower --max_image_pixels, or leave such examples "
            "out with --long_examples drop."
        )
        _refuse(examples, self._loses_an_image(examples), problem, self.skips_bad_rows)

    def _passes_context(self, examples: Examples) -> np.ndarray:
        most = self.context if self.context and not (self.is_given or self.rule) else np.inf
        return (examples.whole_lengths > most) & ~examples.is_text

    def _loses_an_image(self, examples: Examples) -> np.ndarray:
        loses = np.zeros(len(examples), bool)
        if examples.images and not self.cuts_images and (self.truncates or self.rule == "split"):
            for index in np.flatnonzero((examples.whole_lengths > self.limit) & (examples.images.counts > 0)):
                loses[index] = self.rule == "split" or any(
                    image.stop > self.limit for image in examples.images_of(index)
                )
        return loses


def refuse_too_long(examples: Examples, is_too_long: np.ndarray, why: str, skips_bad_rows: bool) -> None:
    """Treat the examples in `is_too_long` as broken rows: refuse them, or warn under `skips_bad_rows`.

    `why` names the limit that they exceed.
    """
    problem = (
        f"and {why}. Shorten it, or give --long_examples drop to leave long examples out, or --long_examples truncate "
        "to keep their first tokens. --max_seq_length sets the length limit."
    )
    _refuse(examples, is_too_long, problem, skips_bad_rows)


def _refuse(examples: Examples, is_broken: np.ndarray, problem: str, skips_bad_rows: bool) -> None:
    if not len(broken := np.flatnonzero(is_broken)):
        return
    message = f"{examples.place_of(broken[0])}: the example has {examples.whole_lengths[broken[0]]:,} tokens, {problem}"
    if not skips_bad_rows:
        raise UsageError(f"{message} (--skip_bad_rows skips such rows. The data has {len(broken):,}.)")
    lost = describe_lost(int(examples.whole_targets[broken].sum()), int(examples.whole_targets.sum()))
    skipped = counted(len(broken), "long example is", "long examples are")
    warn(f"{skipped} skipped as broken, which loses {lost}. The first: {message}")


def describe_lost(lost: int, whole: int) -> str:
    share = lost / max(whole, 1)
    return f"{lost:,} of {whole:,} targets ({'under 0.1%' if 0 < share < 0.001 else f'{share:.1%}'})"
