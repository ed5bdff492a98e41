"""Keeps optimisers in step with an edited model."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Adagrad, Muon, Optimizer, SparseAdam

from workbench.editing.param_groups import ParamGroups, find_among
from workbench.model.overlap import Overlap
from workbench.model.writes import Write
from workbench.rows.row import ancestors, join

State = dict[str, Any]
# A model's parameters in order, by their module and their name in it, with their paths.
ParameterSlots = dict[tuple[nn.Module, str], tuple[str, nn.Parameter]]


def parameter_slots(model: nn.Module) -> ParameterSlots:
    return {
        (module, name): (join(path, name), parameter)
        for path, module in model.named_modules()
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


@dataclass(frozen=True)
class _Member:
    """A parameter's place in an optimiser."""

    parameter: Tensor
    group: int
    position: int
    name: str


class ParamGroupUpdate(Write):
    """Takes parameters out of an optimiser, puts others in with their state, and renames some.

    It looks the groups up each time, since `load_state_dict` replaces them.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        leaving: Collection[Tensor],
        entering: dict[Tensor, State],
        members: list[_Member],
        names: dict[Tensor, str],
    ) -> None:
        self._optimizer, self._leaving = ref(optimizer), set(leaving)
        self._entering, self._members, self._names = entering, members, names

    @property
    def subject(self) -> None:
        return None

    def __bool__(self) -> bool:
        return bool(self._leaving or self._entering or self._names)

    def __call__(self) -> None:
        if (optimizer := self._optimizer()) is None:
            self._leaving, self._entering, self._members, self._names = set(), {}, [], {}
            return
        # This comes first, since it may run out of memory.
        entering = {p: state_like(p, state, optimizer) for p, state in self._entering.items()}
        if self._leaving or self._entering:
            reset_lbfgs(optimizer)
        states = {parameter: optimizer.state.pop(parameter, {}) for parameter in self._leaving}
        left, present = [], set[Tensor]()
        wanted = [*self._leaving, *self._names, *(member.parameter for member in self._members)]
        for number, group in enumerate(optimizer.param_groups):
            parameters = group["params"]
            names = group.get("param_names", [""] * len(parameters))
            for at, parameter in find_among(parameters, wanted)[::-1]:
                if parameter in self._leaving:
                    left.append(_Member(parameters.pop(at), number, at, names.pop(at)))
                    continue
                present.add(parameter)
                if parameter in self._names:
                    names[at], self._names[parameter] = self._names[parameter], names[at]
        for member in sorted(self._members, key=lambda member: member.position):
            # Two optimisers may share their groups, as SAM does with its base.
            if member.parameter not in present and member.group < len(optimizer.param_groups):
                group = optimizer.param_groups[member.group]
                group["params"].insert(member.position, member.parameter)
                group.get("param_names", []).insert(member.position, member.name)
        optimizer.state.update({parameter: state for parameter, state in entering.items() if state})
        self._leaving, self._entering, self._members = set(self._entering), states, left

    def held(self) -> Iterator[Any]:
        return (value for state in self._entering.values() for value in state.values())


def has_names(optimizer: Optimizer) -> bool:
    return any("param_names" in group for group in optimizer.param_groups)


def reset_lbfgs(optimizer: Optimizer) -> None:
    """L-BFGS keeps one history for all its parameters, so any change of them restarts it."""
    if isinstance(optimizer, LBFGS):
        optimizer.state.clear()
        optimizer._numel_cache = None


@contextmanager
def keeping_lbfgs_state(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """For writes that are taken back at once, which is no reason for L-BFGS to start again."""
    states = [(each.state, dict(each.state)) for each in optimizers if isinstance(each, LBFGS)]
    try:
        yield
    finally:
        for state, saved in states:
            state.update(saved)


def state_like(parameter: Tensor, state: State, optimizer: Optimizer | None = None) -> State:
    """The state on the parameter's device, in its dtype, and with its strides.

    Fused optimisers walk through the memory of a parameter and of its state side by side. They
    and capturable ones also count the steps on its device, which the others do on the host.
    """
    groups = optimizer.param_groups if optimizer and state else []
    counts_on_device = any(group.get("fused") or group.get("capturable") for group in groups)

    def follow(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not value.ndim:
            follows = counts_on_device or (key != "step" and not (value.is_cpu and parameter.ndim))
            return value.to(parameter.device) if follows else value
        value = value.to(parameter if value.is_floating_point() else parameter.device)
        is_alike = value.shape == parameter.shape and value.layout == torch.strided
        if is_alike and value.stride() != parameter.stride():
            return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        return value

    return {key: follow(key, value) for key, value in state.items()}


def param_group_updates(
    optimizers: Sequence[Optimizer],
    before: ParameterSlots,
    after: ParameterSlots,
    overlaps: Mapping[Tensor, Overlap | None],
    *,
    given: Optimizer | None,
    up_to_date: Collection[Optimizer] = (),
    restarted: Collection[Tensor] = (),
    joining: Collection[Tensor] = (),
) -> list[Write]:
    """The writes that let the optimisers follow an edit.

    Args:
        before: The slots before the edit, of the model or of a part around the edit.
        overlaps: By old parameter, the units that its resized successor has kept.
        given: The optimiser that takes `joining`, and the new parameters that no other takes.
        up_to_date: Optimisers that have been given their share of the new parameters already.
        restarted: Parameters that lose their state.
    """
    old, new = (set[Tensor](p for _, p in side.values()) for side in (before, after))
    if old == new and not (restarted or joining or any(map(has_names, optimizers))):
        return []
    gone, by_path, paths = old - new, dict(before.values()), _paths(after)
    # By new parameter: the old one that it replaces.
    predecessors: dict[Tensor, Tensor] = {}
    resized = set[Tensor]()
    for slot, (path, parameter) in after.items():
        predecessor: Tensor | None = before[slot][1] if slot in before else by_path.get(path)
        if parameter not in old and predecessor is not None and predecessor in gone:
            predecessors.setdefault(parameter, predecessor)
            resized.update([parameter] if slot in before else ())
    grouped = [ParamGroups(optimizer, old | new) for optimizer in optimizers]
    members = [set(groups.group_of) for groups in grouped]
    held = set[Tensor]().union(*members)
    # A resized parameter that the user had left out stays out.
    added = {p for p in new - old - resized - held if predecessors.get(p) not in held}
    assigned = {}
    if added:
        # A neighbour that the same edit has resized or replaced counts for its old optimiser.
        trained = [own | {p for p, was in predecessors.items() if was in own} for own in members]
        assigned = _optimizers_for(optimizers, trained, before, after, added)

    writes: list[Write] = []
    for optimizer, groups, own in zip(optimizers, grouped, members, strict=True):
        taken = {p for p, owners in assigned.items() if optimizer in owners}
        if optimizer is given:
            taken |= {*joining, *(p for p, owners in assigned.items() if not owners)}
        leaving = (gone | set(restarted)) & own
        entering: dict[Tensor, State] = {}
        for _, parameter in after.values():
            state, predecessor = None, predecessors.get(parameter)
            if parameter in groups.group_of:
                is_entering = parameter in leaving and parameter not in entering
            elif predecessor is not None and predecessor in own:
                is_entering = True
                groups.add(parameter, after=predecessor)
                if parameter in resized and (overlap := overlaps.get(predecessor)):
                    present = optimizer.state.get(predecessor, {})
                    rate = optimizer.param_groups[groups.group_of[predecessor]]["lr"]
                    state = resized_state(present, {}, overlap, parameter, rate)
            elif is_entering := parameter in taken and optimizer not in up_to_date:
                groups.add(parameter)
            if is_entering:
                entering[parameter] = state or _fresh_state(optimizer, parameter)
            groups.visit(parameter)
        names = _new_names(optimizer, before, after, predecessors)
        places = [
            _Member(parameter, number, at, names.pop(parameter, paths[parameter]))
            for parameter, number, at in groups.places(entering, leaving)
        ]
        names = {} if optimizer in up_to_date else names
        writes += filter(None, [ParamGroupUpdate(optimizer, leaving, entering, places, names)])
    return writes


def _paths(slots: ParameterSlots) -> dict[Tensor, str]:
    """Each parameter's first path."""
    return {parameter: path for path, parameter in reversed(slots.values())}


def _new_names(
    optimizer: Optimizer,
    before: ParameterSlots,
    after: ParameterSlots,
    predecessors: Mapping[Tensor, Tensor],
) -> dict[Tensor, str]:
    """For an optimiser with `param_names`: the names of parameters that have moved or succeeded.

    Its names may start above the model or below it. A name that is no path is left as it is.
    """
    groups = (group for group in optimizer.param_groups if "param_names" in group)
    names = {
        p: name for g in groups for p, name in zip(g["params"], g["param_names"], strict=False)
    }
    found, old_paths = {}, _paths(before) if names else {}
    for parameter, now in _paths(after).items() if names else ():
        source = predecessors.get(parameter, parameter)
        if source in names and source in old_paths:
            name, was = names[source], old_paths[source]
            if f".{name}".endswith(f".{was}"):
                name = name.removesuffix(was) + now
            elif was.endswith(f".{name}") and now.startswith(scope := was.removesuffix(name)):
                name = now.removeprefix(scope)
            found[parameter] = name
    return found


def _optimizers_for(
    optimizers: Sequence[Optimizer],
    members: Sequence[set[Tensor]],
    before: ParameterSlots,
    after: ParameterSlots,
    added: set[Tensor],
) -> dict[Tensor, list[Optimizer]]:
    """For each added parameter, the optimisers that hold its nearest neighbour in the tree.

    So a layer that is added to a GAN's generator is not trained with its discriminator.
    """
    held = set[Tensor]().union(*members)
    order, present = list(after.values()), {parameter for _, parameter in after.values()}
    # The parameters that a replaced row had, by that row and each row above it.
    replaced: dict[str, list[Tensor]] = defaultdict(list)
    for path, parameter in before.values():
        for row in ancestors(path) if parameter not in present else ():
            replaced[row].append(parameter)
    # By added parameter: others, with the depth of the row that holds both.
    near: dict[Tensor, list[tuple[int, Tensor]]] = defaultdict(list)
    for path, parameter in order:
        for row in ancestors(path) if parameter in added else ():
            if row and row in replaced:
                near[parameter] += [(row.count(".") + 1, other) for other in replaced[row][:2]]
    for direction in (order, order[::-1]):
        # The last matrix and the last vector. A frozen one that no optimiser holds is skipped.
        last: dict[bool, tuple[list[str], Tensor]] = {}
        for path, parameter in direction:
            names = path.split(".")[:-1]
            if parameter in added:
                near[parameter] += [(_shared_depth(names, at), p) for at, p in last.values()]
            elif parameter.requires_grad or parameter in held:
                last[parameter.ndim > 1] = names, parameter

    def owners(parameter: Tensor) -> list[Optimizer]:
        is_matrix, closest = parameter.ndim > 1, None
        ranked = sorted(near[parameter], key=lambda n: (-n[0], (n[1].ndim > 1) != is_matrix))
        for depth, other in ranked:
            if closest is not None and depth < closest:
                break
            holders = [each for each, own in zip(optimizers, members, strict=True) if other in own]
            if able := [each for each in holders if _can_train(each, parameter)]:
                return able
            if not holders and other.requires_grad:  # The user leaves this part of the model out.
                closest = depth
        return []

    return {parameter: owners(parameter) for parameter in added}


def _shared_depth(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _can_train(optimizer: Optimizer, parameter: Tensor) -> bool:
    if isinstance(optimizer, Muon):
        return parameter.ndim == 2
    return not isinstance(optimizer, SparseAdam)


def _fresh_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """Adagrad alone makes its state in its constructor, and not at the first step."""
    if not isinstance(optimizer, Adagrad):
        return {}
    start = optimizer.defaults["initial_accumulator_value"]
    return dict(Adagrad([parameter], initial_accumulator_value=start).state[parameter])


def resized_state(
    present: State, earlier: State, overlap: Overlap, parameter: Tensor, rate: Any
) -> State:
    """The state for a resized parameter: `present` for the kept units, and else `earlier`.

    If any part of the state is not laid out like the parameter, it is `earlier` as a whole.
    """
    tensors = {key: v for key, v in present.items() if isinstance(v, Tensor) and v.ndim}
    shapes = {key: overlap.shape_for(value) for key, value in tensors.items()}
    if not present or None in shapes.values():
        return earlier
    state = {}
    for key, value in present.items():
        if (shape := shapes.get(key)) is None:
            state[key] = value.clone() if isinstance(value, Tensor) else value
            continue
        if getattr(base := earlier.get(key), "shape", None) != shape:
            # Rprop only ever scales its step sizes, so one of zero would stay zero.
            base = value.new_full(shape, float(rate) if key == "step_size" else 0.0)
        assert base is not None
        overlap.copy(value, base)
        state[key] = base
    return state_like(parameter, state)
