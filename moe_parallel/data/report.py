"""The counts and notes that are collected while data is read."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

# Rows may each have keys of their own, and must not fill the memory with them.
_MOST_KINDS = 100


@dataclass
class Report:
    shapes: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)  # each completes "3 examples have ..."
    added_targets: Counter[int] = field(default_factory=Counter)  # the examples that train each added token
    # These three go by the number of the source.
    examples: Counter[int] = field(default_factory=Counter)
    skipped: Counter[int] = field(default_factory=Counter)
    remarks: list[tuple[int, str]] = field(default_factory=list)
    first_skipped: str = ""
    failed_images: dict[str, str] = field(default_factory=dict)  # the stamp of each file for which a row was skipped
    first_stray_image_token: str = ""  # the place of a row that has an image's token or placeholder, and no image

    def add(self, later: "Report", first_source: int = 0) -> None:
        """Add a report of later rows, whose sources are numbered from `first_source` on in this one."""
        for name in ("shapes", "added_targets", "failed_images"):
            getattr(self, name).update(getattr(later, name))
        for name in ("examples", "skipped"):
            getattr(self, name).update({first_source + n: count for n, count in getattr(later, name).items()})
        self.remarks += [(first_source + number, remark) for number, remark in later.remarks]
        for ours, theirs in ((self.unused_columns, later.unused_columns), (self.notes, later.notes)):
            for kind, count in theirs.items():
                if kind in ours or len(ours) < _MOST_KINDS:
                    ours[kind] += count
        self.first_skipped = self.first_skipped or later.first_skipped
        self.first_stray_image_token = self.first_stray_image_token or later.first_stray_image_token

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Report":
        report = cls(remarks=list(map(tuple, stored["remarks"])), first_skipped=stored["first_skipped"])
        report.first_stray_image_token = stored["first_stray_image_token"]
        for name in ("shapes", "unused_columns", "notes", "failed_images"):
            getattr(report, name).update(stored[name])
        for name in ("examples", "skipped", "added_targets"):
            getattr(report, name).update({int(key): count for key, count in stored[name].items()})
        return report
