"""The speed-ups as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.convolutions import Row


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(7.5, 0.9 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for group in dict.fromkeys(row.case.group for row in rows):
        members = [row for row in rows if row.case.group == group]
        bars = axes.barh([row.case.name for row in members], [row.speed_up for row in members], label=group)
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed-up over the fastest of PyTorch, ONNX Runtime and OpenVINO", ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.08)
    axes.tick_params(labelsize=8)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "voxelith"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
