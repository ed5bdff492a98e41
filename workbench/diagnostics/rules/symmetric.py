"""`symmetric`: units that are copies of each other, and stay so."""

import torch
from torch import Tensor, nn

from workbench._torch import ConvBase, ConvTransposeBase
from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, and_others
from workbench.diagnostics.pass_analysis import PassAnalysis
from workbench.diagnostics.trial_training import TrainingResult
from workbench.rows.row import parent_path

_SHARE = 0.1
# Relative distances within which weights, and their gradients, have stayed alike.
_WEIGHTS, _GRADIENTS = 1e-3, 1e-2


def symmetric(exam: PassAnalysis, course: TrainingResult) -> Finding | None:
    modules, alike = exam.trial.modules, []
    found: dict[str, tuple[int, int]] = {}
    for path, start in exam.weights.items():
        row, end = parent_path(path), course.weights[path]
        if start.ndim < 2 or end.grad is None or _is_table(modules[row]):
            continue
        for axis in _unit_axes(modules[row]):
            if not (twins := _twins(_by_unit(start, axis))).any():
                continue
            alike.append(row)
            # The units of a last layer are classes, some of which no batch may have had.
            if row == exam.last_layer and isinstance(modules[row], nn.Linear | ConvBase):
                continue
            weights, gradients = _by_unit(end, axis), _by_unit(end.grad, axis)
            # Units that were pruned to 0 are no fault, unless they are all that there is.
            twins &= weights.any(1) | ~weights.any()
            count = _still_alike(weights[twins], gradients[twins])
            if count >= _SHARE * len(twins):
                found.setdefault(row, (count, len(twins)))
    if not found:
        return None
    (count, units), paths = next(iter(found.values())), list(found)
    said = f"{count:,} of its {units:,} units start as copies of each other, and after "
    said += f"{len(course.losses)} steps still are, so they all learn the same.{and_others(paths)}"
    return Finding(paths[0], "symmetric", "error", said, fixes.reset(modules, alike))


def _is_table(module: nn.Module) -> bool:
    """Its rows are no units, and stay as they are until their tokens come up."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _unit_axes(module: nn.Module) -> tuple[int, ...]:
    if type(module).__module__.startswith("torch.nn") and type(module) is not nn.ParameterList:
        return (int(isinstance(module, ConvTransposeBase)),)
    return 0, 1


def _by_unit(tensor: Tensor, axis: int) -> Tensor:
    return tensor.detach().to_dense().movedim(axis, 0).flatten(1).float()


def _twins(units: Tensor) -> Tensor:
    """Which have an exact copy. Their first few values rule out most layers cheaply."""
    for part in (units[:, :4], units):
        _, groups, sizes = part.unique(dim=0, return_inverse=True, return_counts=True)
        if sizes.amax() == 1:
            break
    return torch.gt(sizes[groups], 1)


def _still_alike(weights: Tensor, gradients: Tensor) -> int:
    """Sorted along a random direction, copies are neighbours."""
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(weights.shape[1], generator=generator, device="cpu")
    order = (weights @ direction.to(weights)).argsort()
    is_near = torch.ones(max(len(order) - 1, 0), dtype=torch.bool, device=weights.device)
    for values, tolerance in ((weights[order], _WEIGHTS), (gradients[order], _GRADIENTS)):
        is_near &= values.diff(dim=0).norm(dim=1) <= tolerance * values[1:].norm(dim=1)
    return len({*order[:-1][is_near].tolist(), *order[1:][is_near].tolist()})
