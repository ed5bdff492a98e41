"""The functions that turn models into tables and back, and inspect either."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import pandas as pd
import torch
from torch import nn

from workbench.analysis import shapes as shape_pass
from workbench.analysis.activation_store import BUDGET, Budget
from workbench.analysis.capture import run_batch
from workbench.analysis.patches import PatchArgument
from workbench.analysis.profiling.advice import CAPTURED_ACTIVATIONS, advising_on_batch
from workbench.analysis.profiling.step import Workload
from workbench.analysis.trace import trace
from workbench.api.arguments import require_module
from workbench.api.capture import Capture
from workbench.catalog.custom import register_class
from workbench.catalog.holders import CALLBACKS
from workbench.catalog.registry import KINDS, kind_named, unknown_kind
from workbench.editing.edits.draft import edit_in_place
from workbench.editing.edits.tables import Append
from workbench.editing.report import Report
from workbench.editing.standalone import build_for_shapes, build_model
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.errors import TableError
from workbench.execution.losses import Loss
from workbench.execution.operations import OperationNames
from workbench.execution.text import Tokenizer, encode_text
from workbench.memory import without_garbage_collection
from workbench.model import progress
from workbench.model.devices import Device, Placement, usable_device
from workbench.model.distributed import require_editable
from workbench.model.lock import model_lock
from workbench.model.read import as_definition, read, unwrap
from workbench.model.spec import Spec, from_spec
from workbench.model.trust import Trust
from workbench.out_of_memory import recovering_memory
from workbench.rows.cells import Options
from workbench.rows.frame import to_frame

Registered = TypeVar("Registered", bound=Callable[..., Any])


@progress.call("wb.table")
@recovering_memory()
@model_lock()
@without_garbage_collection()
def table(model: nn.Module, *, state: bool = True, defaults: bool = False) -> pd.DataFrame:
    """Read a model as a DataFrame with one row for each module.

    Args:
        model: Any module.
        state: Whether to add the columns parms and buffers, which share the model's tensors.
        defaults: Whether to list the options that have their default value too.

    Returns:
        The columns depth, module, name and options, indexed by path.

    Examples:
        >>> wb.table(nn.Linear(4, 3)).at["", "options"]
        {'in_features': 4, 'out_features': 3}
    """
    rows = read(model, defaults=defaults)
    return to_frame(rows if state else as_definition(rows), state=state)


@progress.call("wb.build")
@recovering_memory()
@model_lock()
@without_garbage_collection()
def build(
    spec: Spec,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    strict: bool = True,
    trust: Collection[str] = (),
) -> nn.Module:
    """Build a table into an ordinary module.

    Args:
        spec: A DataFrame, a list of rows `(depth, module[, name[, options]])`, or a nested tree.
        device: Where to build. By default, the table's tensors stay on their device.
        dtype: The floating-point type to build in. By default, the table's tensors keep theirs.
        strict: Whether a tensor that does not fit its row's options is an error. If not, it is
            resized.
        trust: The packages that may be imported for classes that are named in text.

    Returns:
        A new module, with copies of the table's tensors.

    Examples:
        >>> wb.build([(0, "sequential"), (1, "linear", "fc", "4, 3")]).fc
        Linear(in_features=4, out_features=3, bias=True)
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TableError(f"dtype must be a floating-point dtype like torch.float16, not {dtype!r}.")
    placement = Placement(None if device is None else usable_device(device), dtype)
    return build_model(from_spec(spec), Trust.of(trust), placement, strict=strict)


@progress.call("wb.extend")
@recovering_memory()
@model_lock()
def extend(model: nn.Module, spec: Spec | nn.Module, *, depth: int | None = None) -> Report:
    """Append rows to a model's last branch, in place. Its optimisers get the new parameters.

    Args:
        model: The model to extend.
        spec: A table, rows or a tree, which is built, or a module, which is added itself.
        depth: The depth of the new rows. By default, they go into the branch's deepest container.
            Rows that start below depth 0 go at their own depths.

    Returns:
        A report of the tensors that were made.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 3))
        >>> wb.extend(model, ("relu", "act"))
        Appended relu.
    """
    require_module(model)
    require_editable(model)
    return edit_in_place(model, Append(spec, depth))


def register(class_or_function: Registered, *, name: str | None = None) -> Registered:
    """Make a module class a kind, or make a function available to `callback` rows.

    Args:
        class_or_function: A subclass of `nn.Module`, or a function of the row's module and input.
        name: Its name in tables. By default, the function's name, or the class's in lower case.

    Returns:
        The class or function itself, so that this serves as a decorator.

    Examples:
        >>> @wb.register
        ... def double(module, x):
        ...     return 2 * x
        >>> wb.build(("callback", {"fn": "double"}))(torch.ones(1))
        tensor([2.])
    """
    target: Any = class_or_function
    is_class = isinstance(target, type)
    if isinstance(target, nn.Module) or not (
        issubclass(target, nn.Module) if is_class else callable(target)
    ):
        raise TableError(f"Register a subclass of nn.Module or a function, not {target!r}.")
    own_name = getattr(target, "__name__", "")
    name = name or (own_name.lower() if is_class else own_name)
    if not name.isidentifier():
        raise TableError(f"{name!r} cannot serve as its name. Pass a plain word as name=.")
    if is_class:
        register_class(target, name)
    else:
        CALLBACKS[name] = target
    return class_or_function


def kinds(name: str | None = None) -> pd.DataFrame:
    """List the kinds of module that a table can name, or the options of one kind.

    Args:
        name: The name of one kind.

    Returns:
        A row for each kind or, given a name, a row for each of that kind's options.

    Examples:
        >>> wb.kinds("linear").at["bias", "default"]
        True
    """
    if name is None:
        catalogue = {
            kind.name: {
                "family": kind.family,
                "torch": kind.torch_name,
                "options": list(kind.options),
                "defaults": Options(kind.defaults),
                "example": Options(kind.example),
                "deterministic": kind.deterministic,
                "differentiable": kind.differentiable,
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
    return frame.astype({"required": bool}).rename_axis(columns=kind.torch_name or kind.name)


@progress.call("wb.shapes")
@recovering_memory()
@model_lock()
def shapes(
    model_or_table: nn.Module | Spec,
    example: Any,
    *,
    operations: bool = False,
    tokenizer: Tokenizer | None = None,
) -> pd.DataFrame:
    """Find each row's shapes and costs on an example. The model does not change.

    Args:
        model_or_table: A module, or anything that `build` takes.
        example: One batch of input. A tuple or a dict stands for several arguments.
        operations: Whether to list what each `forward` computes itself, such as `layer1.0:add`.
            Siblings are then in the order in which they ran. The column `inputs` has the paths
            that feed a row, with `""` for the model's input, and `source` an operation's line.
        tokenizer: With one, the example may be a string or a list of strings.

    Returns:
        The columns input, output, parameters, flops, memory and problem, indexed by path. A pass
            that fails raises nothing: the row where it failed has the cause as its `problem`.

    Examples:
        >>> wb.shapes(nn.Linear(4, 3), torch.ones(2, 4)).at["", "output"]
        (2, 3)
    """
    model = (
        model_or_table
        if isinstance(model_or_table, nn.Module)
        else build_for_shapes(model_or_table)
    )
    example, _ = encode_text(model, example, None, tokenizer)
    found = trace(unwrap(model), example, operations=OperationNames() if operations else None)
    return shape_pass.shapes(found, mismatch_advice)


@progress.call("wb.capture")
@model_lock()
def capture(
    model: nn.Module,
    example: Any,
    *,
    target: Any = None,
    loss: Loss | None = None,
    budget: float = BUDGET,
    keep: str | Iterable[str] = (),
    operations: bool = False,
    patch: PatchArgument | None = None,
    backward: bool = True,
    tokenizer: Tokenizer | None = None,
) -> Capture:
    """Run one batch forwards and backwards, and keep every row's output and gradient.

    The model's weights, buffers and gradients, and the random state, are the same afterwards.

    Args:
        model: Any module.
        example: One batch of input. A tuple or a dict stands for several arguments.
        target: The example's target, for the loss.
        loss: The name of a loss, or a function of the output and, if there is one, the target.
        budget: The most bytes of tensors to keep. Beyond it, the largest rows keep only their
            statistics.
        keep: The paths of rows whose tensors are kept whatever the budget.
        operations: Whether to keep what each `forward` computes itself too, under paths such as
            `layer1.0:add`.
        patch: By path or pattern, what replaces the output of a row or an operation: a tensor,
            `"zero"`, `"mean"`, or a function of the output. The key `(path, 1)` patches only the
            second call.
        backward: Whether to compute gradients. Without them, nothing is saved for autograd.
        tokenizer: With one, the example and a language model's target may be a string or a list
            of strings, and tokens label the charts.

    Returns:
        The outputs and gradients by path, with methods that chart them.

    Examples:
        >>> wb.capture(nn.ReLU(), torch.tensor([-1.0, 2.0]), loss=torch.sum).activations[""]
        tensor([0., 2.])
        >>> model = nn.Sequential(nn.Linear(4, 2), nn.Sigmoid())
        >>> wb.capture(model, torch.randn(1, 4), patch={"0": "zero"}).activations[""]
        tensor([[0.5000, 0.5000]])
    """
    limits, names = Budget.of(budget, keep), OperationNames() if operations else None
    options: dict[str, Any] = {"patch": patch, "backward": backward, "tokenizer": tokenizer}

    def workload() -> Workload:
        return Workload(*encode_text(model, example, target, tokenizer), loss, None, backward)

    with advising_on_batch(model, workload, activations=CAPTURED_ACTIVATIONS):
        return Capture(run_batch(model, example, target, loss, limits, names, **options))
