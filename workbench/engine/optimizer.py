"""Keeps an optimiser in step with an edited model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Adagrad, Optimizer

from workbench.catalog.registry import kind_of
from workbench.engine.change import Write
from workbench.engine.weights import resized
from workbench.rows.row import join

# Lays a tensor of a parameter's old shape out like its new one, with a value for the new units.
Relayout = Callable[[Tensor, float], Tensor]
# A model's parameters in order, by their module and their name in it, with their paths.
Slots = dict[tuple[nn.Module, str], tuple[str, nn.Parameter]]


def slots(model: nn.Module) -> Slots:
    return {
        (module, name): (join(path, name), parameter)
        for path, module in model.named_modules()
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


@dataclass(frozen=True)
class _Member:
    parameter: Tensor
    group: int
    position: int
    name: str
    state: dict[str, Any]


class Regroup(Write):
    """Takes some parameters out of an optimiser and puts others in, each with its state.

    It looks the groups up each time, since `load_state_dict` replaces them.
    """

    def __init__(
        self, optimizer: Optimizer, leaving: Collection[Tensor], coming: list[_Member]
    ) -> None:
        self._optimizer, self._leaving, self._coming = optimizer, set(leaving), coming

    def __bool__(self) -> bool:
        return bool(self._leaving or self._coming)

    def __call__(self) -> None:
        optimizer, left = self._optimizer, []
        if isinstance(optimizer, LBFGS):  # Its history is of all parameters as one vector.
            optimizer.state.clear()
            optimizer._numel_cache = None
        for number, group in enumerate(optimizer.param_groups):
            parameters = group["params"]
            names = group.get("param_names", [""] * len(parameters))
            for at in reversed([at for at, p in enumerate(parameters) if p in self._leaving]):
                state = optimizer.state.pop(parameters[at], {})
                left.append(_Member(parameters.pop(at), number, at, names.pop(at), state))
            for member in sorted(self._coming, key=lambda member: member.position):
                if member.group == number:
                    parameters.insert(member.position, member.parameter)
                    names.insert(member.position, member.name)
                    if member.state:
                        optimizer.state[member.parameter] = _beside(member)
        self._leaving, self._coming = {member.parameter for member in self._coming}, left

    def held(self) -> Iterator[Any]:
        return (value for member in self._coming for value in member.state.values())


def _beside(member: _Member) -> dict[str, Any]:
    """Its state where the parameter is now, which may have moved while it was in the history."""
    return {
        key: value.to(member.parameter) if isinstance(value, Tensor) and value.ndim else value
        for key, value in member.state.items()
    }


def regroup(
    optimizer: Optimizer,
    before: Slots,
    after: Slots,
    relayouts: Mapping[Tensor, Relayout],
    restarted: Collection[Tensor] = (),
    joining: Collection[Tensor] = (),
) -> Regroup:
    """What the optimiser must do about an edit. `restarted` parameters lose their state."""
    groups = _Groups(optimizer)
    old, new = (set[Tensor](p for _, p in side.values()) for side in (before, after))
    gone, by_path, joining = old - new, dict(before.values()), set(joining)
    leaving = (gone | set(restarted)) & groups.homes.keys()
    coming: dict[Tensor, tuple[str, dict[str, Any]]] = {}
    for slot, (path, parameter) in after.items():
        former = before[slot][1] if slot in before else by_path.get(path)
        is_heir = parameter not in old and former is not None and former in gone
        state = None
        if parameter in groups.homes:
            is_coming = parameter in leaving and parameter not in coming
        elif is_heir and former in groups.homes:
            assert former is not None
            is_coming = True
            groups.add(parameter, beside=former)
            if slot in before and former.shape != parameter.shape:
                relayout = relayouts.get(former) or partial(_overlap, *slot, former)
                state = _carried(optimizer, groups.homes[former], former, relayout)
        else:
            # A resized parameter that the user had left out stays out.
            is_new = parameter not in old and not (is_heir and slot in before)
            if is_coming := is_new or parameter in joining:
                groups.add(parameter)
        if is_coming:
            coming[parameter] = path, state or _fresh_state(optimizer, parameter)
        groups.note(parameter)
    members = [
        _Member(parameter, number, at, *coming[parameter])
        for number, group in enumerate(groups.lists())
        for at, parameter in enumerate(p for p in group if p in coming or p not in leaving)
        if parameter in coming
    ]
    return Regroup(optimizer, leaving, members)


class _Groups:
    """The optimiser's lists as they are to be, in the order that a new optimiser would have."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._lists: list[list[Tensor]] = [group["params"] for group in optimizer.param_groups]
        self.homes = {p: number for number, group in enumerate(self._lists) for p in group}
        # Weights and biases are often in different groups, so a new one joins the last of its sort.
        self._sorts = {p.ndim > 1: number for p, number in reversed(self.homes.items())}
        self._latest: dict[int, Tensor] = {}
        # By group and parameter, those that were added right after it, or else at the start.
        self._added: dict[tuple[int, Tensor | None], list[Tensor]] = defaultdict(list)

    def note(self, parameter: Tensor) -> None:
        """Call this for each of the model's parameters in turn."""
        if (number := self.homes.get(parameter)) is not None:
            self._sorts[parameter.ndim > 1], self._latest[number] = number, parameter

    def add(self, parameter: Tensor, beside: Tensor | None = None) -> None:
        number = self._sorts.get(parameter.ndim > 1, 0) if beside is None else self.homes[beside]
        self._added[number, self._latest.get(number) if beside is None else beside].append(
            parameter
        )
        self.homes[parameter] = number

    def lists(self) -> Iterator[list[Tensor]]:
        for number, old in enumerate(self._lists):
            group, waiting = [], [*reversed(old), *self._added.pop((number, None), ())]
            while waiting:
                group.append(parameter := waiting.pop())
                waiting += self._added.pop((number, parameter), ())
            yield group


def _fresh_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """Adagrad alone makes its state in its constructor, and not at the first step."""
    if not isinstance(optimizer, Adagrad):
        return {}
    start = optimizer.defaults["initial_accumulator_value"]
    return dict(Adagrad([parameter], initial_accumulator_value=start).state[parameter])


def _carried(optimizer: Optimizer, group: int, old: Tensor, relayout: Relayout) -> dict[str, Any]:
    """Nothing, if a part of the state is not laid out like the parameter."""
    state = {}
    for key, value in optimizer.state.get(old, {}).items():
        if isinstance(value, Tensor) and value.ndim:
            if value.ndim != old.ndim or value.is_sparse:
                return {}
            # Rprop only ever scales its step sizes, so one of zero would stay zero.
            start = float(optimizer.param_groups[group]["lr"]) if key == "step_size" else 0.0
            value = relayout(value, start)
        state[key] = value.clone() if isinstance(value, Tensor) else value
    return state


def _overlap(module: nn.Module, name: str, old: Tensor, state: Tensor, value: float) -> Tensor:
    kind = kind_of(type(module))
    sizes: Sequence[int] = getattr(module, name).shape
    shape = [
        new if has == was else has
        for has, was, new in zip(state.shape, old.shape, sizes, strict=False)
    ]
    return resized(
        state, state.new_full(shape, value), kind.blocks(name) if kind else 1, border=value
    )
