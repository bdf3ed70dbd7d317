"""Draws the chart in docs/reference/performance.md from the results of `./dev bench --json FILE`.

It needs `pip install matplotlib`.
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

CASES = (
    "large, durable save, disk",
    "large, restore in place, warm cache, disk",
    "many, durable save, disk",
    "many, restore in place, disk",
)
COLOURS = {"torchcairn": "#1f6fb2", "raw I/O": "#d9d9d9"}


def main(results: Path, chart: Path) -> None:
    samples = {
        line["case"]: line["samples"] for line in map(json.loads, results.read_text().splitlines())
    }
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplots(2, 2, figsize=(9, 4.6), layout="constrained")
    for case, panel in zip(CASES, panels.flat, strict=True):
        medians = {name: statistics.median(times) for name, times in samples[case].items()}
        names = sorted(medians, key=medians.__getitem__, reverse=True)
        bars = panel.barh(
            names,
            [medians[name] for name in names],
            color=[COLOURS.get(name, "#8c8c8c") for name in names],
        )
        panel.bar_label(bars, fmt="%.2f s", padding=3)
        panel.set_title(case.replace(" in place", ""), loc="left", fontsize=9, fontweight="bold")
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(
        chart, metadata={"Date": None, "Creator": None} if chart.suffix == ".svg" else None
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
