"""The picture that `benchmarks.compare --chart` draws."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

_BARS = {"fit/sk": ("over scikit-learn", "#9db7d5"), "fit": ("over the fastest peer", "#1f4e8c")}


def draw_chart(rows: list[dict[str, Any]], path: Path) -> None:
    """Draw each case's speed-ups in a fit, on a logarithmic scale."""
    figure = Figure((7.5, 1 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (column, (label, colour)) in enumerate(_BARS.items()):
        ratios = np.array([row[column] for row in rows])
        bars = axes.barh(np.arange(len(rows)) + 0.4 * place - 0.2, ratios - 1, 0.4, 1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="Times as fast to fit")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastml"}):
        figure.savefig(path, metadata={"Date": None})
