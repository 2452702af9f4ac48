"""Pooling MEL's rates over several steps for charts, since each step has only a few analyses."""

from collections.abc import Iterable

import pandas as pd

WINDOW = 10  # steps
RATES = ("mel/retention", "mel/leak_rate", "mel/retention_leaking", "mel/retention_clean")


def pooled(metrics: pd.DataFrame) -> pd.DataFrame:
    """A run's metrics, with each rate taken over all its analyses of that step and the WINDOW - 1 before it."""
    logged = metrics.reindex(columns=["mel/written", "mel/leak_rate", "mel/leak_undecided"])
    written, leaking = logged["mel/written"].fillna(1), logged["mel/leak_rate"]
    clean = 1 - leaking - logged["mel/leak_undecided"].fillna(0)
    rates = {}
    for name, analyses in zip(RATES, (written, written, written * leaking, written * clean), strict=True):
        if name in metrics:
            counts = analyses.where(metrics[name].notna())
            passed, total = (each.rolling(WINDOW, min_periods=1).sum() for each in (metrics[name] * counts, counts))
            rates[name] = passed / total
    return metrics.assign(**rates)


def footnote(names: Iterable[str]) -> str:
    return f"Retention and leak rates: pooled over the last {WINDOW} steps." if set(names) & set(RATES) else ""
