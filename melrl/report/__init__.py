"""Statistics and charts over run folders."""

from melrl.report.comparison import Comparison, compare
from melrl.report.pages import view
from melrl.report.single_run import plot_run

__all__ = ["Comparison", "compare", "plot_run", "view"]
