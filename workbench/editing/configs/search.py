"""Looks for the config that describes an edited model, by building the model from it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations, islice
from weakref import WeakKeyDictionary

from torch import nn

from workbench import conventions
from workbench.catalog.registry import kind_of
from workbench.editing.configs.guesses import Changes, guesses, with_changes
from workbench.editing.configs.libraries import Config, Values
from workbench.editing.configs.meta_init import without_weights
from workbench.editing.configs.outline import (
    Aspect,
    Difference,
    Outline,
    differences,
    outline,
    without_positions,
)
from workbench.model import interrupts

# How many models one search may build, and how many of its guesses it tries in pairs.
_MOST_BUILDS = 60
_MOST_PAIRED = 6
# The last few that were built for each model, since the next edit starts from one of them.
_MOST_KEPT = 8
_BUILT: WeakKeyDictionary[nn.Module, dict[str, Outline]] = WeakKeyDictionary()


@dataclass
class Candidate:
    """A config, and how the edited model differs from the one that it builds."""

    values: Values
    built: Outline
    # These would make the checkpoint fail to load, or compute something else.
    faults: list[Difference] = field(default_factory=list)
    # Attributes that still have the value which the constructor derived from the old config.
    outdated: list[Difference] = field(default_factory=list)
    # Those of the outdated ones that a forward reads, so that the new value may not be harmless.
    doubtful: list[Difference] = field(default_factory=list)
    training: list[Difference] = field(default_factory=list)

    @property
    def distance(self) -> tuple[int, int, int]:
        return len(self.faults), len(self.doubtful), len(self.training)

    @property
    def wrong_lengths(self) -> set[str]:
        return {fault.path for fault in self.faults if fault.aspect is Aspect.LENGTH}

    def breaks_nothing_of(self, other: "Candidate") -> bool:
        """Whether it describes every part of the model that `other` describes."""
        own, others = ({d[:3] for d in (*c.faults, *c.training)} for c in (self, other))
        return own <= others


def built_outline(config: Config, values: Values) -> Outline | None:
    """None if the library rejects these values."""
    interrupts.deliver()
    known, key = _BUILT.setdefault(config.module, {}), repr(values)
    if key not in known:
        try:
            with without_weights():
                known[key] = outline(config.construct(values))
        except Exception:  # Constructors reject a config with any kind of error.
            return None
    known[key] = built = known.pop(key)
    if len(known) > _MOST_KEPT:
        del known[next(iter(known))]
    return built


class Search:
    """`live` is the edited model, and `original` the one that its config built before the edit.

    Differences that no edit caused, such as what the user's own code has set, are `ignored`.
    `may_change_outputs` says whether a forward goes by an attribute of the module at a path.
    """

    def __init__(
        self,
        config: Config,
        live: Outline,
        original: Outline,
        ignored: Iterable[Difference],
        may_change_outputs: Callable[[str, str], bool],
    ) -> None:
        self._config, self._live, self._original = config, live, original
        self._may_change_outputs = may_change_outputs
        self._ignored: Collection[str] = set(map(_identity, ignored))
        self._builds = 0
        # Otherwise one attribute that the user has set would spread to all like layers.
        plain = (Aspect.ATTRIBUTE, Aspect.TRAINING)
        self._has_new_layers = any(d.aspect not in plain for d in self._differences(original))

    def run(self, old_values: Values) -> tuple[Candidate, Candidate]:
        """The config to store, and the one that came closest.

        If none describes the model, the first has only the changes that make nothing else untrue.
        """
        values = self._config.values()
        start = None if values == old_values else self._try(values)
        best = safe = start = start or self._judge(old_values, self._original)
        while any(best.distance) and (better := self._improve(best)):
            best = better
            if best.breaks_nothing_of(start):
                safe = best
        return safe if best.faults else best, best

    def _improve(self, current: Candidate) -> Candidate | None:
        found = [*current.faults, *current.doubtful, *current.training]
        general = self._in_all_like_layers(found, current.built)
        singles = guesses(current.values, general)
        if len(general) < len(found):  # A list in the config may have an entry for each layer.
            for changes in guesses(current.values, found):
                if all(type(key[-1]) is int for key in changes) and changes not in singles:
                    singles.append(changes)
        # A width and a number of heads may only be valid together.
        pairs = ({**a, **b} for a, b in combinations(singles[:_MOST_PAIRED], 2) if not a.keys() & b)
        for options in (singles, pairs if current.faults and len(general) == len(found) else ()):
            better = []
            for candidate in self._improvements(current, options):
                if not any(candidate.distance):
                    return candidate
                better.append(candidate)
            if better:
                return min(better, key=lambda c: (not c.breaks_nothing_of(current), c.distance))
        return None

    def _improvements(self, current: Candidate, options: Iterable[Changes]) -> Iterator[Candidate]:
        for changes in islice(options, max(_MOST_BUILDS - self._builds, 0)):
            found = self._try(with_changes(current.values, changes))
            if found is None or found.distance >= current.distance:
                continue
            if found.wrong_lengths - current.wrong_lengths:
                continue  # With fewer layers it has fewer faults, but is no closer.
            if len(found.faults) < len(current.faults) or found.breaks_nothing_of(current):
                yield found

    def _in_all_like_layers(self, found: list[Difference], built: Outline) -> list[Difference]:
        """No single number describes a list in which some layers have changed and others not."""

        def likeness(path: str) -> tuple[object, ...]:
            part, (parent, _, name) = built.get(path), path.rpartition(".")
            return (without_positions(parent), name, part and (part.cls, *part.shapes.values()))

        layers = Counter(map(likeness, built))
        changed = Counter((likeness(d.path), d.name) for d in found)
        return [d for d in found if changed[likeness(d.path), d.name] >= layers[likeness(d.path)]]

    def _try(self, values: Values) -> Candidate | None:
        self._builds += 1
        built = built_outline(self._config, values)
        return None if built is None else self._judge(values, built)

    def _differences(self, built: Outline) -> Iterator[Difference]:
        return (d for d in differences(self._live, built) if _identity(d) not in self._ignored)

    def _judge(self, values: Values, built: Outline) -> Candidate:
        found = Candidate(values, built)
        for difference in self._differences(built):
            if difference.aspect is Aspect.TRAINING:
                found.training.append(difference)
            elif not self._is_outdated(difference):
                found.faults.append(difference)
            else:
                found.outdated.append(difference)
                if self._may_change_outputs(difference.path, difference.name):
                    found.doubtful.append(difference)
        return found

    def _is_outdated(self, difference: Difference) -> bool:
        path, aspect, name, live, _ = difference
        if aspect is not Aspect.ATTRIBUTE or kind_of(self._live[path].cls) or type(live) is float:
            return False
        if conventions.is_width(name) and not self._may_change_outputs(path, name):
            return True
        was = self._original[path].attributes if path in self._original else {}
        return self._has_new_layers and name in was and was[name] == live


def _identity(difference: Difference) -> str:
    return repr((difference.place, difference.live))
