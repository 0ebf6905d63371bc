"""Draws the results of ``bench``: for each case, time on the left and memory on the right."""

import textwrap
from typing import Any

from matplotlib.figure import Figure


def _colour(row: dict[str, Any]) -> str:
    ours = row["name"].startswith(("nemo_distloss", "linear_", "PolicyLoss")) or "DistLoss" in row["name"]
    return "#d9d9d9" if row["floor"] else "#2b7a3d" if ours else "#7a8ba6"


def plot(results: list[dict[str, Any]], hardware: str, path: str) -> None:
    heights = [len(result["rows"]) + 2.2 for result in results]
    figure = Figure(figsize=(10, 0.27 * sum(heights) + 0.4), layout="constrained")
    figure.suptitle(f"Forward plus backward; shorter is better. {hardware}", fontsize="small")
    parts = figure.subfigures(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for part, result in zip(parts, results, strict=True):
        part.suptitle(textwrap.shorten(result["title"], 110), fontweight="bold", fontsize="medium")
        rows = result["rows"][::-1]
        for panel, (key, unit) in zip(part.subplots(1, 2, sharey=True), (("ms", "ms"), ("mib", "MiB")), strict=True):
            values = [row[key] for row in rows]
            bars = panel.barh([row["name"] for row in rows], values, color=[_colour(row) for row in rows])
            panel.bar_label(bars, [f"{value:,.0f} {unit}" for value in values], padding=3, fontsize="small")
            panel.set(xlim=(0, 1.25 * max(1, *values)), xticks=[])
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
