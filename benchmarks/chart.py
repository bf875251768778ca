"""Draws the timed comparisons of a results file: `chart RESULTS.json CHART.svg`."""

import json
import os
import sys
from pathlib import Path

from benchmarks.settings import PACKAGES_VARIABLE

_COLOURS = {"met": "#1b7837", "missed": "#b2182b"}
_TICKS = [0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10]


def main(results: str, chart: str) -> None:
    sys.path.append(os.environ[PACKAGES_VARIABLE])
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rows = [
        row
        for row in json.loads(Path(results).read_text())["results"]
        if row.get("verdict") and len(row["samples"]) > 1
        # The rows of one all lie on the line, and the other has no baseline.
        if row["benchmark"] not in ("handshake", "input_proof")
        # A difference can be below zero.
        if not row["measure"].endswith("beyond stock's")
    ]
    measures = [row["measure"] for row in rows]
    rows.sort(key=lambda row: measures.index(row["measure"]))
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure = Figure(figsize=(9, 1 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        # A rate is drawn as the time that it takes, so that left is always better.
        power = -1 if row["at_most"] is None else 1
        colour = _COLOURS[row["verdict"].rstrip("?")]
        axes.plot([end**power for end in row["interval"]], [y, y], color=colour)
        axes.plot(row["ratio"] ** power, y, "o", color=colour, markersize=4)
        axes.plot((row["at_most"] or row["at_least"]) ** power, y, "k|", markersize=9)
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, map(str, _TICKS))
    axes.set_yticks(range(len(rows)), [f"{r['measure']}: {r['case']}" for r in rows])
    axes.set_ylim(len(rows), -1)
    axes.grid(axis="y", linewidth=0.2)
    axes.set_xlabel("Time taken, as a multiple of the baseline's. Left is better.")
    axes.set_title("CPU and TCP. Median, 95% interval and target (|); red is a miss")
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
