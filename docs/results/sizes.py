"""Charts the probes of docs/results.md by model size, from their summaries.

python docs/results/sizes.py OUT.png SUMMARY.json...
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from melrl.report import drawing

CONTRASTS = {
    "own - none": ("Own lesson - no lesson", drawing.PINK, "o"),
    "clean - none": ("Own, no leak - no lesson", drawing.COLORS[3], "D"),
    "own - other": ("Own lesson - another's", drawing.BLUE, "s"),
}

if __name__ == "__main__":
    summaries = [json.loads(Path(path).read_text()) for path in sys.argv[2:]]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    drawing.label(axes, "What a Lesson Adds to a Replay", "Model Size", "Points, with 95% Intervals")
    for shift, (key, (label, color, marker)) in enumerate(CONTRASTS.items(), -1):
        places = [place + 0.15 * shift for place in range(len(summaries))]
        low, estimate, high = (
            [100 * summary["differences"][key][part] for summary in summaries] for part in ("low", "estimate", "high")
        )
        axes.vlines(places, low, high, color=color)
        axes.plot(places, estimate, marker, color=color, label=label)
    axes.axhline(0, color="#555555", linewidth=0.8)
    axes.set_xticks(range(len(summaries)), [summary["model"].split("-")[1] for summary in summaries])
    figure.legend(loc="outside lower center", ncols=3, fontsize=8.5, frameon=False)
    figure.savefig(sys.argv[1], dpi=160)
