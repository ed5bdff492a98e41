"""A run's records and metrics as DataFrames."""

import numpy as np
import pandas as pd

from workbench.execution.statistics import FIGURES
from workbench.monitoring.record import StepRecord
from workbench.monitoring.timeline import Timeline


def figures_frame(records: list[StepRecord]) -> pd.DataFrame:
    keys = [(record.step, *key) for record in records for key in record.keys]
    frame = pd.DataFrame(keys, columns=["step", "path", "call", "what"])
    figures = np.concatenate([np.empty((0, len(FIGURES))), *(r.figures for r in records)])
    frame[list(FIGURES)] = figures
    whole = dict.fromkeys(("step", "call", "nonfinite"), "int64")
    return frame.drop(columns="count").astype({**whole, "path": str, "what": str})


def metrics_frame(timeline: Timeline) -> pd.DataFrame:
    columns = {name: pd.Series(dict(series.points)) for name, series in timeline.metrics.items()}
    frame = pd.DataFrame(columns).sort_index().rename_axis("step").reset_index()
    return frame.astype({"step": "int64"})


def units_frame(record: StepRecord) -> pd.DataFrame:
    rows = [
        (record.step, path, call, unit, share)
        for (path, call), shares in record.units.items()
        for unit, share in enumerate(shares.tolist())
    ]
    return pd.DataFrame(rows, columns=["step", "path", "call", "unit", "activity"])
