"""What the grid shows of each row, as plain data. Every cell without a figure says why."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.catalog.registry import KINDS
from workbench.editing.widths.size_constraints import Fix
from workbench.execution.statistics import Summary
from workbench.rows.options import format_shape
from workbench.rows.row import SHARED, Row, walk
from workbench.session.labels import describe, typeable_options
from workbench.session.session import Snapshot
from workbench.widgets.charts.distributions import bar_heights

_BINS = 16
# The gradient bar is empty at this many powers of ten below the largest gradient.
_DECADES = 6

Figure = dict[str, Any]

_HOLDER = {"text": "no forward", "hint": "This row only holds others.", "absent": True}
_NOT_CALLED = {
    "text": "not called",
    "hint": "The forward pass never calls this row itself.",
    "absent": True,
}


def records(
    root: Row,
    keys: Mapping[str, str],
    shapes: pd.DataFrame,
    snapshot: Snapshot | None,
    fix: Fix | None,
    *,
    has_example: bool,
) -> list[dict[str, Any]]:
    if not has_example:
        no_shape = _why("no example", "Shapes need an example of the input.")
    elif shapes["problem"].notna().any() and shapes.at["", "output"] is None:
        no_shape = _why("stopped", "The pass stops at the marked row, before this one returns.")
    else:
        no_shape = _NOT_CALLED
    figures = _Figures(snapshot)
    result = []
    for (path, depth, row), found in zip(walk(root), shapes.to_dict("records"), strict=True):
        label, kind = describe(row), KINDS.get(row.module)
        holder = getattr(row.cls, "forward", None) is nn.Module.forward
        result.append(
            {
                "key": keys[path],
                "path": path,
                "depth": depth,
                "module": row.module,
                "label": label.module,
                "name": row.name,
                "options": label.options,
                "optionNames": [] if kind else list(typeable_options(row)),
                "foreign": not kind and row.module != SHARED,
                "container": bool(row.children or (kind and kind.container)),
                "parms": _parms(row, label.parms, found["parameters"]),
                "buffers": {"text": _count(row.buffers), "hint": label.buffers},
                **_flow(found, _HOLDER if holder else no_shape),
                "rank": len(shape) if (shape := found["input"]) else 0,
                "problem": found["problem"],
                "fix": _offer(fix, path) if fix and found["problem"] else None,
                **figures.cells(keys[path], holder=holder),
            }
        )
    return result


def total_cells(row: Row, found: Mapping[Any, Any]) -> dict[str, Figure]:
    """Those cells of a row that an edit below it changes, if its shapes stay."""
    cells = {"parms": _parms(row, describe(row).parms, found["parameters"])}
    return cells if found["output"] is None else cells | {"flops": _flow(found, _HOLDER)["flops"]}


def figure_cells(
    shown: Iterable[Mapping[str, Any]], snapshot: Snapshot | None
) -> dict[str, dict[str, Any]]:
    """By key, those cells of `records` that another snapshot changes."""
    figures = _Figures(snapshot)
    return {r["key"]: figures.cells(r["key"], holder=r["gradient"] is _HOLDER) for r in shown}


def format_count(number: float) -> str:
    """`9,408`, `11.7 M`."""
    return f"{number:,.0f}" if number < 1e6 else format_quantity(number, "")


def format_quantity(number: float, unit: str) -> str:
    """`640 B`, `9.41 kB`, `2.37 GFLOP`."""
    for prefix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g} {prefix}{unit}"
        number /= 1000
    return f"{number:,.1f} T{unit}"


def has_parameters(row: Row) -> bool:
    return row.live is not None and next(row.live.parameters(), None) is not None


def _parms(row: Row, own: str, total: int) -> Figure:
    """A row with children counts theirs too, which is what a folded row needs to show."""
    frozen = row.options.get("@frozen", ())
    hint = own + f"\nFrozen: {', '.join(frozen)}" * bool(frozen)
    if not (row.children and total and row.live is not None):
        return {"text": "❄ " * bool(frozen) + _count(row.parms), "hint": hint}
    is_frozen = bool(frozen) or not any(p.requires_grad for p in row.live.parameters())
    hint = f"With all the rows below it.\n{hint}".strip()
    return {"text": "❄ " * is_frozen + format_count(total), "hint": hint, "total": True}


def _count(tensors: Mapping[str, Tensor] | None) -> str:
    if not tensors:
        return ""
    if any(map(is_lazy, tensors.values())):
        return "lazy"
    return format_count(sum(tensor.numel() for tensor in tensors.values()))


def _why(text: str, hint: str) -> Figure:
    return {"text": text, "hint": hint, "absent": True}


def _flow(found: Mapping[Any, Any], why_not: Figure) -> dict[str, Figure]:
    """The four cells of the shapes. Where they are empty, the output's says why for them all."""
    cells = dict.fromkeys(("input", "flops", "memory"), _why("·", why_not["hint"]))
    cells["output"] = why_not
    for column in ("input", "output"):
        if found[column] is not None:
            text = format_shape(found[column])
            cells[column] = {"text": text, "hint": text}
    if found["problem"]:
        cells["output"] = {"text": "⚠ problem", "hint": found["problem"], "alarm": True}
    elif found["output"] is not None:
        flops, memory = found["flops"], found["memory"]
        hint = f"{flops:,} floating-point operations, with those of the rows below it."
        cells["flops"] = {"text": format_quantity(flops, "").strip(), "hint": hint}
        cells["memory"] = {
            "text": format_quantity(memory, "B"),
            "hint": f"{memory:,} bytes of output.",
        }
    return cells


def _offer(fix: Fix, path: str) -> str:
    where = "" if fix.path == path else f" on {fix.path or 'the root'}"
    return f"Set {fix.option}={fix.new}{where}"


class _Figures:
    def __init__(self, snapshot: Snapshot | None) -> None:
        self._snapshot = snapshot
        self._summaries = snapshot.result.summaries if snapshot else {}
        sizes = [s.rms for (_, _, what), s in self._summaries.items() if what == "gradient"]
        self._largest = max((size for size in sizes if size > 0), default=1.0)

    def cells(self, key: str, *, holder: bool) -> dict[str, Any]:
        return {
            "activation": _HOLDER if holder else self._activation(key),
            "gradient": _HOLDER if holder else self._gradient(key),
        }

    def _activation(self, key: str) -> Figure:
        summary = self._find(key, "activation")
        if not isinstance(summary, Summary):
            return summary
        bars = bar_heights(summary.histogram(_BINS)[1])
        return {"text": "", "hint": _hint(summary), "bars": bars}

    def _gradient(self, key: str) -> Figure:
        summary = self._find(key, "gradient")
        if not isinstance(summary, Summary):
            return summary
        size = summary.rms
        level = max(0.0, 1 + math.log10(size / self._largest) / _DECADES) if size > 0 else 0.0
        return {
            "text": f"{size:.1e}".replace("e-0", "e-").replace("e+0", "e") if size else "0",
            "hint": f"Root mean square {size:.3g}\n{_hint(summary)}",
            "level": round(level, 2),
        }

    def _find(self, key: str, what: str) -> Summary | Figure:
        if self._snapshot is None or key not in self._snapshot.paths:
            return _why("not run", "Press Run batch.")
        path = self._snapshot.paths[key]
        if path not in self._snapshot.result.calls:
            return _NOT_CALLED
        summary = self._summaries.get((path, 0, what))
        if summary is None or not summary.count:
            return _why("none", f"This row has no {what}: no tensor here leads to the loss.")
        if summary.nonfinite:
            hint = f"{summary.nonfinite:,} of {summary.count:,} values are NaN or infinite."
            return {"text": "⚠ NaN/inf", "hint": hint, "alarm": True}
        return summary


def _hint(summary: Summary) -> str:
    return (
        f"mean {summary.mean:.3g}, std {summary.std:.3g}\n"
        f"{summary.min:.3g} to {summary.max:.3g}, {summary.zeros:.0%} zeros"
    )
