"""The functions that turn models into tables and back, and look at either."""

from collections.abc import Collection
from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.api.capture import Capture
from workbench.catalog.registry import KINDS, kind_named, unknown_kind
from workbench.engine import shapes as shape_pass
from workbench.engine.build import Builder
from workbench.engine.classes import Trust
from workbench.engine.devices import Device, Placement, usable_device
from workbench.engine.read import read, unwrap
from workbench.engine.resolve import resolve
from workbench.probe.batch import run_batch
from workbench.probe.losses import Loss
from workbench.rows.cells import Options
from workbench.rows.errors import TableError
from workbench.rows.frame import Spec, from_spec, to_frame


def table(model: nn.Module, *, state: bool = True, defaults: bool = False) -> pd.DataFrame:
    """Read a model as a DataFrame with one row for each module, indexed by path.

    The columns are depth, module, name and options, then, with `state`, parms and buffers, which
    share the model's tensors. With `defaults`, options that have their default are listed too.

    >>> table(nn.Linear(4, 3)).at["", "options"]
    {'in_features': 4, 'out_features': 3}
    """
    return to_frame(read(model, defaults=defaults), state=state)


def build(
    spec: Spec,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    strict: bool = True,
    trust: Collection[str] = (),
) -> nn.Module:
    """Build a DataFrame, or a list of rows `(depth, module[, name[, options]])`, into a module.

    Tensors are copied, and stay on their device unless `device` is given. One that does not fit
    its row's options is an error, or with `strict=False` is resized. `trust` lists the packages
    that may be imported for classes named in text.

    >>> build([(0, "sequential"), (1, "linear", "fc", "4, 3")]).fc
    Linear(in_features=4, out_features=3, bias=True)
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TableError(f"dtype must be a floating-point dtype like torch.float16, not {dtype!r}.")
    placement = Placement(None if device is None else usable_device(device), dtype)
    return Builder(Trust(trust), placement, strict=strict).build(resolve(from_spec(spec)))


def kinds(name: str | None = None) -> pd.DataFrame:
    """The catalogue: one row for each kind or, given a kind's name, one for each of its options.

    >>> kinds("linear").at["bias", "default"]
    True
    """
    if name is None:
        catalogue = {
            kind.name: {
                "family": kind.family,
                "torch": f"torch.nn.{kind.cls.__name__}",
                "options": list(kind.options),
                "defaults": Options(kind.defaults),
                "example": Options(kind.example),
            }
            for kind in KINDS.values()
        }
        return pd.DataFrame.from_dict(catalogue, orient="index").rename_axis("kind")
    kind = kind_named(name)
    if kind is None:
        raise unknown_kind(name)
    rows = [
        (option in kind.required, kind.defaults.get(option), kind.example.get(option))
        for option in kind.options
    ]
    index = pd.Index(list(kind.options), name="option")
    frame = pd.DataFrame(rows, index, ["required", "default", "example"], dtype=object)
    return frame.astype({"required": bool}).rename_axis(columns=f"torch.nn.{kind.cls.__name__}")


def shapes(model_or_table: nn.Module | Spec, example: Any) -> pd.DataFrame:
    """By path: input, output, parameters, flops, memory and problem. The model does not change.

    A pass that fails raises nothing: the row where it failed has the cause as its `problem`.

    >>> shapes(nn.Linear(4, 3), torch.ones(2, 4)).at["", "output"]
    (2, 3)
    """
    with torch.random.fork_rng(devices=[]):
        model = model_or_table if isinstance(model_or_table, nn.Module) else build(model_or_table)
    return shape_pass.shapes(unwrap(model), example)


def capture(
    model: nn.Module, example: Any, *, target: Any = None, loss: Loss | None = None
) -> Capture:
    """Run one batch forwards and backwards and keep what every row saw. The model does not change.

    >>> capture(nn.ReLU(), torch.tensor([-1.0, 2.0]), loss=torch.sum).activations[""]
    tensor([0., 2.])
    """
    return Capture(run_batch(model, example, target, loss))
