"""Parquet, where a column of lists, such as pixels or an embedding, stands for several."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.errors import TableError, first_line
from workbench.training.datafiles.base import require_size
from workbench.training.datafiles.columns import Columns, with_text


def read_parquet(file: Path) -> Columns:
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(file)
        groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        values = sum(g.column(at).num_values for g in groups for at in range(g.num_columns))
        require_size(max(4 * values, sum(group.total_byte_size for group in groups)))
        frame = pd.read_parquet(file).reset_index(drop=True)
    except TableError:
        raise
    except Exception as error:  # A damaged file fails in Thrift, Arrow or pandas.
        raise TableError(f"It is no whole Parquet file: {first_line(error)}") from error
    parts = [_expand_lists(str(name), column) for name, column in frame.items()]
    cells = pd.concat(parts, axis=1) if parts else frame
    header = list(cells.columns)
    cells = with_text(cells.set_axis(range(len(header)), axis=1))
    return Columns(cells, header, "Row {} (counting from 0)")


def _expand_lists(name: str, column: pd.Series) -> pd.DataFrame:
    if pd.api.types.is_any_real_numeric_dtype(column):  # A nullable gap would pass every test.
        return pd.DataFrame({name: column.to_numpy(float, na_value=np.nan)})
    if column.dtype != object or not any(isinstance(cell, np.ndarray) for cell in column):
        return column.astype(object).to_frame(name)
    return pd.DataFrame(map(_flat, column)).rename(columns=lambda at: f"{name}[{at}]")


def _flat(cell: Any) -> list[Any]:
    if not isinstance(cell, np.ndarray):
        return [cell]
    return [v for part in cell for v in _flat(part)] if cell.dtype == object else cell.tolist()
