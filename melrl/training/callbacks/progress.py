"""What a run shows while it works (on standard error), and its table when it ends (on standard output)."""

import math
import shlex
import time
from datetime import timedelta

from lightning.pytorch.callbacks import Timer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn
from rich.table import Table

from melrl.report.health import findings_of
from melrl.report.overview import scores_table
from melrl.runs import Run
from melrl.runs.reader import comparable_metrics
from melrl.training.callbacks.base import StepCallback
from melrl.training.callbacks.recorder import RowLogger
from melrl.training.typed import PolicyModule, Trainer

QUIET_SECONDS = 30  # a log file hears of a long phase this often
NOTABLE = 0.02  # a change in a share


class ProgressDisplay(StepCallback):
    """One line a step. On a terminal, also a live bar for the phase in hand."""

    def __init__(self, logger: RowLogger, max_generated_tokens: int | None) -> None:
        self._logger = logger
        self._token_budget = max_generated_tokens
        self._bar: Progress | None = None

    def setup(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._last_line, self._outlook = time.monotonic(), ""
        if trainer.is_global_zero:
            module.engine.monitor.listener = self._show_phase

    def on_train_start(self, trainer: Trainer, module: PolicyModule) -> None:
        self._first_step, self._started = module.counters.step, time.monotonic()

    def on_step_end(self, trainer: Trainer, module: PolicyModule) -> None:
        """Print the step's line. This runs before the recorder, which takes the step's row away."""
        state, metrics = module.counters, self._logger.row
        if "tokens/generated" not in metrics or not trainer.is_global_zero or trainer.state.fn != "fit":
            return
        parts = [f"step {state.step}/{trainer.max_steps}"]
        if self._token_budget is not None:
            parts.append(f"tokens {state.generated_tokens:,}/{self._token_budget:,}")
        if "time/step" in metrics:
            left = timedelta(seconds=round(self._seconds_left(trainer)))
            sampled = "train/reward" in metrics
            headline = f"reward {metrics['train/reward']:.2f}" if sampled else f"loss {metrics['train/loss']:.3f}"
            self._outlook = f"{headline}, {left} left"
            parts += [headline, f"finished {metrics['train/finished']:.0%}"] if sampled else [headline]
            parts += [f"kept {metrics['mel/kept']:.0f}/{metrics['mel/pairs']:.0f}"] if "mel/pairs" in metrics else []
            parts.append(f"{metrics['time/step']:.1f} s  {left} left")
        if "val/average/pass@1" in metrics:
            scores = metrics["val/average/pass@1"], metrics["val/average/finished"]
            parts.append("validation: pass@1 {:.1%}, finished {:.1%}".format(*scores))
        self._say("  ".join(parts))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _seconds_left(self, trainer: Trainer) -> float:
        """The time until the first of the limits on steps, tokens and time."""
        state = trainer.lightning_module.counters
        steps = trainer.max_steps - state.step
        if self._token_budget is not None and state.generated_tokens:
            steps = min(steps, math.ceil(state.step * (self._token_budget / state.generated_tokens - 1)))
        limits: list[float | None] = [steps * (time.monotonic() - self._started) / (state.step - self._first_step)]
        limits += [timer.time_remaining() for timer in trainer.callbacks if isinstance(timer, Timer)]
        return max(min(limit for limit in limits if limit is not None), 0)

    def _show_phase(self, phase: str, done: float) -> None:
        if self._console.is_terminal and not self._console.is_jupyter:
            if self._bar is None:
                columns = (
                    SpinnerColumn(),
                    TextColumn("{task.description}", markup=False),
                    BarColumn(),
                    TextColumn("{task.fields[outlook]}"),
                )
                self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
                self._bar.add_task("", total=1.0, outlook="")
                self._bar.start()
            self._bar.update(TaskID(0), description=phase, completed=done, outlook=self._outlook)
        elif time.monotonic() - self._last_line > QUIET_SECONDS:
            self._say(f"  {phase}: {done:.0%}" if done else f"  {phase}")

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        if self._console.is_jupyter:  # one output stream, where rich would make a block of each line
            print(line, file=self._console.file)
        else:
            self._console.print(line)


def print_summary(run: Run) -> None:
    metrics = comparable_metrics(run)
    if not (cells := scores_table(metrics)).empty:
        table = Table(*map(str.lower, cells.columns))
        for row in cells.itertuples(index=False):
            table.add_row(*row)
        Console(highlight=False, markup=False).print(table)
        scores = metrics.reindex(columns=["val/average/pass@1", "val/average/finished"]).dropna()
        if len(scores) > 1 and (scores.iloc[-1] - scores.iloc[0] >= NOTABLE).all():
            print("More replies finish than at first, which may be part of the gain.")
    if count := len(findings_of(run)):
        print(f"{count} warning{'s' * (count > 1)}: read the overview of `melrl view {shlex.quote(str(run.path))}`.")
    print(f"Run folder: {run.path}")
