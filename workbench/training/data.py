"""The first batch of a data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from workbench.rows.errors import TableError, suggest

BATCH_SIZE = 64


def first_batch(data: Any, target_column: str | None = None) -> tuple[Any, Any]:
    """An example and its target, which is None where the data has none."""
    if isinstance(data, pd.DataFrame):
        return _from_frame(data, target_column)
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=BATCH_SIZE)
    if isinstance(data, DataLoader):
        return _from_loader(data)
    if (
        isinstance(data, tuple | list)
        and len(data) == 2
        and all(isinstance(part, torch.Tensor | np.ndarray) for part in data)
    ):
        x, y = data
        if len(x) != len(y):
            raise TableError(f"The data has {len(x)} inputs but {len(y)} targets.")
        return x[:BATCH_SIZE], y[:BATCH_SIZE]
    raise TableError(
        "data is a pair (x, y) of tensors or arrays, a Dataset, a DataLoader, or a DataFrame "
        f"with target_column=, not a {type(data).__name__}."
    )


def _from_loader(loader: DataLoader[Any]) -> tuple[Any, Any]:
    # Starting a loader draws a seed from the global generator.
    with torch.random.fork_rng(devices=[]):
        batch = next(iter(loader), None)
    if batch is None:
        raise TableError("The data is empty.")
    if isinstance(batch, Mapping | torch.Tensor):
        return batch, None
    if len(batch) == 1:
        return batch[0], None
    *inputs, target = batch
    return inputs[0] if len(inputs) == 1 else tuple(inputs), target


def _from_frame(frame: pd.DataFrame, target_column: str | None) -> tuple[Any, Any]:
    if target_column not in frame.columns:
        hint = suggest(str(target_column), map(str, frame.columns), "Pass target_column=.")
        raise TableError(f"The data has no target column {target_column!r}{hint}")
    features = frame.drop(columns=target_column).head(BATCH_SIZE)
    if text := list(features.select_dtypes(exclude=["number", "bool"]).columns):
        raise TableError(f"These columns of the data are not numbers: {text}.")
    target = frame[target_column]
    if not pd.api.types.is_numeric_dtype(target):
        target = target.astype("category").cat.codes
    return features.to_numpy(np.float32), target.head(BATCH_SIZE).to_numpy()
