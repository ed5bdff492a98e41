"""A run's records and metrics as DataFrames."""

import numpy as np
import pandas as pd

from workbench.execution.statistics import FIGURES
from workbench.monitoring.record import StepRecord
from workbench.monitoring.timeline import Timeline


def figures_frame(records: list[StepRecord]) -> pd.DataFrame:
    keys = np.array([(r.step, *key) for r in records for key in r.keys], object).reshape(-1, 4)
    figures = np.concatenate([np.empty((0, len(FIGURES))), *(r.figures for r in records)])
    names = ("step", "path", "call", "what", *FIGURES)
    columns = dict(zip(names, (*keys.T, *figures.T), strict=True))
    del columns["count"]
    whole = {name: columns[name].astype(np.int64) for name in ("step", "call", "nonfinite")}
    text = {name: pd.Series(columns[name], dtype=str) for name in ("path", "what")}
    return pd.DataFrame({**columns, **whole, **text})


def metrics_frame(timeline: Timeline) -> pd.DataFrame:
    metrics = {name: dict(series.points) for name, series in timeline.metrics.items()}
    steps = sorted({step for values in metrics.values() for step in values})
    columns = {name: [values.get(s, np.nan) for s in steps] for name, values in metrics.items()}
    return pd.DataFrame({"step": np.array(steps, np.int64), **columns})


def units_frame(record: StepRecord) -> pd.DataFrame:
    rows = [
        (record.step, path, call, unit, share)
        for (path, call), shares in record.units.items()
        for unit, share in enumerate(shares.tolist())
    ]
    return pd.DataFrame(rows, columns=["step", "path", "call", "unit", "activity"])
