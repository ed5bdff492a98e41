"""The Workbench: a live model, the verbs that edit it, and its display."""

import inspect
import os
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

from workbench.api.capture import Capture
from workbench.api.display import html_table, text_table, widgets_can_run
from workbench.api.files import PathLike, load
from workbench.api.functions import build
from workbench.api.report import Report
from workbench.api.session import Batch, Session
from workbench.catalog.registry import KINDS, kind_named, kind_of
from workbench.engine.devices import Device, Placement, best_device
from workbench.engine.forwards import require_order_matters
from workbench.engine.spec import Spec, from_spec, placed_rows
from workbench.engine.trust import Trust, class_name
from workbench.probe.losses import Loss, require_loss
from workbench.rows import edits
from workbench.rows.errors import TableError, blame, describe_row, suggest
from workbench.rows.frame import nest, read_options, to_frame
from workbench.rows.options import format_options
from workbench.rows.row import SHARED, Row, find, join, parent_path
from workbench.training.data import first_batch

if TYPE_CHECKING:
    from workbench.widgets.screen import Screen

# What a new row can be made from.
Source = str | type[nn.Module] | nn.Module | Spec | Row


class Workbench:
    """Edit a model as a table, and see what flows through it.

    A module is edited in place and stays on its device. A table or a file is built first, on CUDA
    if there is one, else MPS, else the CPU. `example` is one batch of input; `target` and `loss`
    say whose gradients to show. `data` supplies the example and the target where they are left out.

    Each verb is one undo step and returns a report. One that is refused raises `TableError` and
    changes nothing.

    >>> bench = Workbench([(0, "sequential"), (1, "linear", "fc", "4, 3"), (1, "relu", "act")])
    >>> bench.replace("act", "gelu")
    Replaced row "act" with gelu.
    >>> bench.model.act
    GELU(approximate='none')
    """

    def __init__(
        self,
        model: nn.Module | Spec | PathLike,
        example: Any = None,
        *,
        target: Any = None,
        data: Any = None,
        target_column: str | None = None,
        loss: Loss | None = None,
        trust: Collection[str] = (),
    ) -> None:
        require_loss(loss)
        batch = Batch(example, target, loss)
        if data is not None and target is None:
            batch = Batch(*first_batch(data, target_column), loss)
        if example is None:
            example = batch.example
        home = Placement()
        if isinstance(model, os.PathLike) or (isinstance(model, str) and not kind_named(model)):
            model = load(model, trust=trust)
        if not isinstance(model, nn.Module):
            home = Placement(best_device())
            model = build(model, device=home.device, trust=trust)
        self._session = Session(model, example, batch, Trust.of(trust), home)
        self._screen: Screen | None = None

    @property
    def model(self) -> nn.Module:
        """The user's own object, edited in place, unless the root row was replaced."""
        return self._session.model

    @property
    def table(self) -> pd.DataFrame:
        """The model as a DataFrame. Assign an edited one to apply it as one edit."""
        return to_frame(self._session.rows())

    @table.setter
    def table(self, spec: Spec) -> None:
        self._session.apply(from_spec(spec), "Applied an edited table.", refill=True)

    @property
    def shapes(self) -> pd.DataFrame:
        """`wb.shapes` of the model as it is now, on the example."""
        return self._session.shapes()

    @property
    def problems(self) -> pd.DataFrame:
        """The rows of `shapes` that have a problem. It is empty if the example runs through."""
        return self.shapes.dropna(subset="problem")[["input", "problem"]]

    def set(self, path: str, /, *, follow: bool = True, **options: Any) -> Report:
        """Change some of a row's options. Tensors that still fit are kept, and others resized.

        Only this row changes, whatever `follow` says: a size that is tied to the edited one and
        no longer matches it shows up in `problems`.
        """
        rows = self._session.rows()
        row = find(rows, path)
        with blame(path, "options"):
            changes = {_option_name(row, key): value for key, value in options.items()}
        edited = replace(row, options={**row.options, **changes})
        summary = f"Set {format_options(changes)} on {describe_row(path)}."
        return self._session.apply(edits.put(rows, path, edited), summary)

    def replace(self, path: str, module: Source, options: Any = None) -> Report:
        """Put another module in a row's place. A container takes over the old row's children."""
        rows = self._session.rows()
        old = find(rows, path)
        with blame(path):
            new = replace(self._new_row(module, options), name=old.name)
        kind = kind_named(new.module)
        if kind and kind.container and not new.children and not new.origin:
            new = replace(new, children=old.children)
        summary = f"Replaced {describe_row(path)} with {kind.name if kind else new.module}."
        return self._session.apply(edits.put(rows, path, _in_mode_of(old, new)), summary)

    def insert(
        self,
        module: Source,
        options: Any = None,
        *,
        name: str | None = None,
        before: str | None = None,
        after: str | None = None,
        into: str | None = None,
    ) -> Report:
        """Add a row before or after another, or at the end of a container: by default, the root.

        `module` is a kind, a class, or a module or table, which is copied with its weights.
        """
        rows = self._session.rows()
        where = edits.place(rows, before=before, after=after, into=into)
        with blame(join(where.parent, name or str(where.position))):
            row = self._new_row(module, options)
        free = edits.free_name(row.name, find(rows, where.parent).children)
        row = replace(row, name=free if name is None else str(name))
        path = join(where.parent, row.name or str(where.position))
        summary = f"Inserted {row.module} as {describe_row(path)}."
        return self._session.apply(edits.insert(rows, row, where), summary)

    def duplicate(self, path: str) -> Report:
        """Insert a copy of a row, with its children and weights, right after it."""
        return self.insert(find(self._session.rows(), path), after=path)

    def wrap(self, path: str, module: str | None = None) -> Report:
        """Put a row inside a new container, which takes its place and name.

        This is how to add rows where a foreign `forward` calls only the children that it knows.
        The default is a sequential, or a seqnest if the row's module takes more than one input.
        """
        rows = self._session.rows()
        row = find(rows, path)
        several = row.live is not None and len(inspect.signature(row.live.forward).parameters) > 1
        module = module or ("seqnest" if several and row.module not in KINDS else "sequential")
        wrapper = Row(module, row.name, parms={}, buffers={}, children=(replace(row, name=""),))
        summary = f"Wrapped {describe_row(path)} in a {module}."
        return self._session.apply(edits.put(rows, path, _in_mode_of(row, wrapper)), summary)

    def remove(self, path: str) -> Report:
        """Take a row out, with all below it."""
        rows = edits.remove(self._session.rows(), path)
        return self._session.apply(rows, f"Removed {describe_row(path)}.")

    def move(
        self,
        path: str,
        *,
        before: str | None = None,
        after: str | None = None,
        into: str | None = None,
    ) -> Report:
        """Move a row, with all below it, before or after another, or to the end of a container."""
        if before is None and after is None and into is None:
            raise TableError("Say where to move it, with before=, after= or into=.", row=path)
        rows = self._session.rows()
        where = edits.place(rows, before=before, after=after, into=into)
        moved = edits.move(rows, path, where)
        if where.parent == parent_path(path):
            require_order_matters(find(rows, where.parent), path)
        return self._session.apply(moved, f"Moved {describe_row(path)}.")

    def rename(self, path: str, name: str) -> Report:
        """Give a row another name in its parent. An empty name means its position."""
        rows, name = self._session.rows(), str(name).strip()
        renamed = edits.rename(rows, path, name)
        if path and name and isinstance(find(rows, parent_path(path)).live, nn.ModuleList):
            cause = "A modulelist names its children by position. Use a moduledict for names."
            raise TableError(cause, row=path, column="name")
        return self._session.apply(renamed, f"Renamed {describe_row(path)} to {name!r}.")

    def undo(self) -> Report:
        """Take the last edit back, with the very tensors that it displaced."""
        return self._session.travel(back=True)

    def redo(self) -> Report:
        return self._session.travel(back=False)

    def to(self, device: Device) -> Report:
        """Move the model to a device, as the toolbar does. Inputs follow it."""
        return self._session.move_to(device)

    def run_batch(self) -> Capture:
        """One forward and backward pass, as the Run batch button makes. The screen shows it."""
        return Capture(self._session.run_batch())

    def close(self) -> None:
        """Remove the widget and free the last batch. Displaying the bench makes a new one."""
        if self._screen:
            self._screen.close()
        self._screen = self._session.snapshot = None

    def __repr__(self) -> str:
        return text_table(self._session.rows())

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        shapes = self.shapes
        bundle = {"text/plain": repr(self), "text/html": html_table(self._session.rows(), shapes)}
        if not widgets_can_run():
            return bundle
        from workbench.widgets.screen import Screen

        self._screen = self._screen or Screen(self, self._session)
        return self._screen.show(shapes) | bundle

    def _new_row(self, source: Source, options: Any) -> Row:
        if isinstance(source, type) and issubclass(source, nn.Module):
            kind = kind_of(source)
            # A class that the user's own code hands over needs no trust.
            self._session.trust.classes[class_name(source)] = source
            source = kind.name if kind else class_name(source)
        if isinstance(source, str):
            with blame(column="options"):
                args, named = read_options(options)
            return Row(source.strip(), options=named, args=args, parms={}, buffers={})
        if options is not None:
            raise TableError("A module or a table brings its own options.")
        if not isinstance(source, Row):
            source, *others = nest(placed_rows(source))
            if others:
                raise TableError("The table has several top rows. Put them under a sequential.")
        return edits.as_copy(source)


def _option_name(row: Row, key: str) -> str:
    if key.startswith("@") or row.module == SHARED:
        return key
    if kind := KINDS.get(row.module):
        try:
            return kind.option_name(key)
        except TableError:
            if not kind.to_columns:  # Options that hold tensors are not in the signature.
                raise
            return key
    if key not in row.options:
        name = row.module.rpartition(".")[2]
        hint = suggest(key, row.plain_options, "Its options are the attributes that it has.")
        raise TableError(f"{name} has no option {key!r}{hint}")
    return key


def _in_mode_of(old: Row, new: Row) -> Row:
    if "@training" not in old.options or new.module == SHARED:
        return new
    return replace(new, options={"@training": old.options["@training"], **new.options})
