"""Runs a check on every row, and tabulates what it says."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch
from torch import nn

from workbench.analysis.capture import require_values
from workbench.diagnostics.rowwise.replay import Replay
from workbench.diagnostics.rowwise.visits import Visit, visited
from workbench.errors import describe_row, first_line
from workbench.execution.calls import module_paths
from workbench.execution.run import with_input_gradients
from workbench.memory import is_out_of_memory

# A recurrent cell's first call has a state of zeros, and its later ones are all alike.
_CALLS = 3


class Verdict(NamedTuple):
    status: Literal["pass", "fail", "skip"]
    error: float = math.nan
    reason: str = ""


Check = Callable[[Replay], Verdict]


def skip(reason: str) -> Verdict:
    return Verdict("skip", reason=reason)


def by_row(model: nn.Module, example: Any, device: torch.device, check: Check) -> pd.DataFrame:
    require_values(model)
    found: dict[str, list[Verdict]] = defaultdict(list)

    def check_all(free: Callable[[torch.Tensor], torch.Tensor]) -> None:
        with visited(model, example, device, free) as root:
            for visit in _children_first(root):
                if len(found[visit.path]) < _CALLS:
                    found[visit.path].append(_verdict(visit, check, found))

    with warnings.catch_warnings(action="ignore"):
        with_input_gradients(check_all)
    absent = skip(
        "The forward pass never calls this row. Any row that uses its weights checks them."
    )
    paths = pd.Index([path for path, _ in module_paths(model)], name="path")
    return pd.DataFrame([max(found[path], key=_gravity, default=absent) for path in paths], paths)


def _children_first(visit: Visit) -> list[Visit]:
    return [*(below for callee in visit.callees for below in _children_first(callee)), visit]


def _gravity(verdict: Verdict) -> tuple[int, float]:
    return ("skip", "pass", "fail").index(verdict.status), verdict.error


def _verdict(visit: Visit, check: Check, known: dict[str, list[Verdict]]) -> Verdict:
    """Code that takes derivatives of its rows, or runs them twice, is checked with them."""
    for whole in (False, True) if visit.callees else (False,):
        try:
            verdict = check(Replay(visit, whole=whole))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            verdict = skip(f"It does not run by itself: {first_line(error)}")
            continue
        below = (part.path for part in visit.descendants()) if whole else ()
        guilty = [path for path in below if any(v.status == "fail" for v in known[path])]
        if guilty and verdict.status == "fail":
            return skip(f"It runs only together with {describe_row(guilty[0])}, which fails.")
        break
    return verdict
