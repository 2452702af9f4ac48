"""What all charts share. Nothing here touches pyplot, the backend or rcParams, which belong to the user."""

import io
import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator
from rich.cells import cell_len

from melrl.runs import layout

BLUE, PINK = "#2f6fbf", "#e8466e"
COLORS = (BLUE, PINK, "#1b9e77", "#e69f00", "#7b52ab", "#8c564b", "#17becf", "#555555")
MARKERS = ("o", "^", "s", "D", "v", "P", "X")
STEP_LABEL = "Training Step"
SCORE_LABEL = "Validation Score"
# How the fonts of Linux, macOS and Windows begin that have the scripts which matplotlib's own lacks.
FALLBACK_FONTS = (
    *("Noto Sans CJK", "Noto Sans SC", "Noto Sans Devanagari", "Noto Sans Thai", "WenQuanYi", "Droid Sans Fallback"),
    *("Arial Unicode MS", "PingFang SC", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),
)

# Logged metric: its chart's title and y label.
TRAINING_CHARTS = {
    "train/reward": ("Training Reward", "Mean Reward"),
    "train/right": ("Right Rollouts", "Share of Rollouts"),
    "train/mixed_groups": ("Mixed Groups", "Share of Groups"),
    "train/length": ("Completion Length", "Tokens"),
    "train/entropy": ("Policy Entropy", "Nats per Token"),
    "train/finished": ("Finished Rollouts", "Share of Rollouts"),
    "train/grad_norm": ("Gradient Norm", "Before Clipping"),
    "mel/retention": ("Retention Ratio", "Share Kept"),
    "mel/leak_rate": ("Leak Rate", "Share of Analyses"),
    "mel/retention_leaking": ("Retention, Answer Leaked", "Share Kept"),
    "mel/retention_clean": ("Retention, No Leak", "Share Kept"),
}


class Chart(Figure):
    """A figure that Jupyter shows even though pyplot was never imported."""

    def render(self, format: str, dpi: int = 200) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format=format, dpi=dpi, metadata={"Date": None} if format == "svg" else None)
        return image.getvalue()

    def save(self, stem: Path) -> None:
        for format in ("png", "svg"):
            layout.write(stem.with_name(f"{stem.name}.{format}"), self.render(format))

    def _repr_png_(self) -> bytes:
        return self.render("png", dpi=100)


def show_as_typed(text: Text) -> None:
    """Make a text fit for a user's name: no formula between dollar signs, and fonts for other scripts."""
    text.set_parse_math(False)
    installed = sorted(name for name in fontManager.get_font_names() if name.startswith(FALLBACK_FONTS))
    text.set_fontfamily([*text.get_fontfamily(), *(() if text.get_text().isascii() else installed)])


def panels(count: int, footnote: str = "") -> tuple[Chart, list[Axes]]:
    """A grid with margins fixed in inches: a layout engine would draw everything twice."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    width, height = (5.4, 4.0) if count == 1 else (4.5, 3.5)
    left, right, top, bottom, foot = 0.85, 0.2, 0.4, 0.6, 0.2 if footnote else 0.0
    total_width, total_height = columns * width, rows * height + foot
    chart = Chart(figsize=(total_width, total_height), facecolor="white")
    chart.set_layout_engine("none")
    grid = []
    for index in range(count):
        row, column = divmod(index, columns)
        x, y = (column * width + left) / total_width, ((rows - 1 - row) * height + bottom + foot) / total_height
        size = (width - left - right) / total_width, (height - top - bottom) / total_height
        grid.append(chart.add_axes((x, y, *size)))
    if footnote:
        show_as_typed(chart.text(0.5, 0.08 / total_height, footnote, ha="center", fontsize=7.5, color="#555555"))
    return chart, grid


def label(axes: Axes, title: str, x: str, y: str) -> None:
    show_as_typed(axes.set_title(title, fontsize=12, fontweight="bold", y=1.0))  # y spares a slow search for a place
    axes.set_xlabel(x, fontsize=11)
    axes.set_ylabel(y, fontsize=11)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=x == STEP_LABEL, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.grid(color="#e3e3e3", linewidth=0.7)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if y == SCORE_LABEL or y.startswith("Share"):
        percent = FuncFormatter(lambda share, _: f"{round(100 * share, 6) + 0:g}%" if -1e-9 < share < 1 + 1e-9 else "")
        axes.yaxis.set_major_formatter(percent)


def legend(axes: Axes, lines: dict[str, Line2D]) -> None:
    """Put the legend at the lower right, and lower the axis until no curve runs under it."""
    box = axes.legend(list(lines.values()), list(lines), loc="lower right", fontsize=8.5, edgecolor="#cccccc")
    for text in box.get_texts():
        show_as_typed(text)
    # Sizes in inches are estimated from the text, since measuring them takes a drawing pass.
    width, height = axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi
    wide, tall = (0.6 + 0.07 * max(map(cell_len, lines))) / width, min((0.2 + 0.18 * len(lines)) / height, 0.5)
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    edge = right - wide * (right - left)
    curves = [np.asarray(line.get_xydata()).T for line in axes.lines]
    under = [min([np.interp(edge, x, y), *y[x >= edge]]) for x, y in curves if len(x) and x[-1] >= edge]
    axes.set_ylim(min(low, (min(under, default=high) - tall * high) / (1 - tall)), high)
