"""The tables that gpu.py ends with."""

from collections import defaultdict
from typing import Any

GIB, MIB = 2**30, 2**20
# A column's title, its key in the results, the unit of that, and its format.
_STEP_COLUMNS = (
    ("tokens/s", "tokens_per_second", 1, ",.0f"),
    ("MFU", "mfu", 1, ".1%"),
    ("step ms", "step_seconds", 1e-3, ",.0f"),
    ("profiled", "profiled_step_seconds", 1e-3, ",.0f"),
    ("host ms", "host_seconds", 1e-3, ",.0f"),
    ("device ms", "device_seconds", 1e-3, ",.0f"),
    ("kernels", "kernel_launches", 1, ",.0f"),
    ("peak GiB", "peak_bytes", GIB, ".1f"),
    ("estimate", "estimated_peak_bytes", GIB, ".1f"),
    ("backend", "backend", None, ""),
    ("attention", "attention", None, ""),
    ("recompute", "recompute", None, ""),
)
_KERNEL_COLUMNS = (
    ("TFLOP/s", "flops_per_second", 1e12, ".1f"),
    ("of dense", "share_of_dense", 1, ".0%"),
    ("kept MiB", "kept_bytes", MIB, ",.0f"),
    ("peak MiB", "peak_bytes", MIB, ",.0f"),
    ("worst error", "worst_error", 1, ".1e"),
)
_TIMING_COLUMNS = (("ms", "seconds", 1e-3, ".3f"), ("TFLOP/s", "flops_per_second", 1e12, ".0f"))


def print_tables(results: list[dict[str, Any]]) -> None:
    machines = dict.fromkeys(result["machine"] for result in results if "machine" in result)
    print(f"\n{'; '.join(machines)}")
    _print_table({result["case"]: result for result in results if "tokens_per_second" in result}, _STEP_COLUMNS)
    for key, columns in (("problems", _KERNEL_COLUMNS), ("timings", _TIMING_COLUMNS)):
        rows = {f"{result['case']}, {name}": row for result in results for name, row in result.get(key, {}).items()}
        _print_table(rows, columns)
    by_status = defaultdict(list)
    for result in results:
        by_status[result["status"]].append(result["case"])
    print(f"\nok: {len(by_status.pop('ok', []))} of {len(results)} cases")
    for result in results:
        if "summary" in result:
            print(f"{result['case']}: {result['summary']}")
        for warning in dict.fromkeys(result.get("warnings", ())):
            print(f"{result['case']} warns: {warning[:200]}")
    for status, names in by_status.items():
        print(f"{status}: {' '.join(names)}")


def _print_table(rows: dict[str, dict[str, Any]], columns: tuple[tuple[str, str, float | None, str], ...]) -> None:
    if not rows:
        return
    print(f"\n| case | {' | '.join(title for title, *_ in columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        cells = (
            format(row[key] / unit if unit else row[key], form) if key in row else "" for _, key, unit, form in columns
        )
        print(f"| {name} | {' | '.join(cells)} |")
