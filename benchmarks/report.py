"""Results as a Markdown table, and the machine that they come from."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.results import Comparison, Result, Skipped, quartiles

_HEADER = ["Measure", "Case", "Median", "Beside", "Ratio (95%)", "Target", "Verdict"]


def machine() -> dict[str, object]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(memory / 2**30),
        "python": platform.python_version(),
    }


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _median(samples: Sequence[float], unit: str) -> str:
    """With half the interquartile range, if there is one."""
    low, median, high = quartiles(samples)
    spread = f" ±{(high - low) / 2 / median:.0%}" if len(samples) > 1 else ""
    return f"{_number(median)} {unit}".strip() + spread


def _target(result: Comparison) -> str:
    bounds = [("≥", result.at_least), ("≤", result.at_most)]
    if result.at_least == result.at_most:
        bounds = [("=", result.at_most)]
    return " ".join(f"{sign} {n:.3g}" for sign, n in bounds if n is not None)


def _cells(result: Result) -> list[str]:
    if isinstance(result, Skipped):
        return [result.measure, result.reason, "", "", "", "", "not measured"]
    ratio = f"{result.ratio:.3f}"
    if len(result.samples) > 1:
        ratio += " ({:.2f} to {:.2f})".format(*result.interval)
    return [
        result.measure,
        result.case,
        _median(result.samples, result.unit),
        f"{result.beside}: {_median(result.baseline, result.unit)}",
        ratio,
        _target(result),
        result.verdict,
    ]


def table(results: Iterable[Result]) -> str:
    """Rows of one measure stand together."""
    rows = [_cells(result) for result in results]
    measures = [row[0] for row in rows]
    rows = [_HEADER, *sorted(rows, key=lambda row: measures.index(row[0]))]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
