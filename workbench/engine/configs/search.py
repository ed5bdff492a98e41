"""Looks for the config that describes an edited model, by building the model from it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations, islice

from workbench import conventions
from workbench.catalog.registry import kind_of
from workbench.engine import interrupts
from workbench.engine.configs.blank import without_weights
from workbench.engine.configs.guesses import Changes, guesses, with_changes
from workbench.engine.configs.libraries import Config, Values
from workbench.engine.configs.outline import Aspect, Difference, Outline, differences, outline

# How many models one search may build, and how many of its guesses it tries in pairs.
_MOST_BUILDS = 60
_MOST_PAIRED = 6


@dataclass
class Candidate:
    """A config, and how the edited model differs from the one that it builds."""

    values: Values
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

    def breaks_nothing_of(self, other: "Candidate") -> bool:
        """Whether it describes every part of the model that `other` describes."""
        own, others = ({d[:3] for d in (*c.faults, *c.training)} for c in (self, other))
        return own <= others


def built_outline(config: Config, values: Values) -> Outline | None:
    """None if the library rejects these values."""
    interrupts.deliver()
    try:
        with without_weights():
            return outline(config.construct(values))
    except Exception:  # Constructors reject a config with any kind of error.
        return None


class Search:
    """`live` is the edited model, and `original` the one that its config built before the edit.

    Differences that no edit caused, such as what the user's own code has set, are `ignored`.
    `needs_check` says whether a forward goes by an attribute of the module at a path.
    """

    def __init__(
        self,
        config: Config,
        live: Outline,
        original: Outline,
        ignored: Iterable[Difference],
        needs_check: Callable[[str, str], bool],
    ) -> None:
        self._config, self._live, self._original = config, live, original
        self._needs_check = needs_check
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
        singles = guesses(current.values, [*current.faults, *current.doubtful, *current.training])
        # A width and a number of heads may only be valid together.
        pairs = ({**a, **b} for a, b in combinations(singles[:_MOST_PAIRED], 2) if not a.keys() & b)
        for options in (singles, pairs if self._may_fit(current) else ()):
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
            if len(found.faults) < len(current.faults) or found.breaks_nothing_of(current):
                yield found

    def _may_fit(self, current: Candidate) -> bool:
        """No two numbers describe a list in which some layers have changed and others have not."""
        faulty = {(d.place, d.path) for d in current.faults if d.aspect is Aspect.SIZE}
        return bool(faulty) and all(
            (place, path) in faulty
            for fault in current.faults[:: max(len(current.faults) // 4, 1)]
            for path in self._live
            if fault.aspect is Aspect.SIZE
            and (place := fault._replace(path=path).place) == fault.place
        )

    def _try(self, values: Values) -> Candidate | None:
        self._builds += 1
        built = built_outline(self._config, values)
        return None if built is None else self._judge(values, built)

    def _differences(self, built: Outline) -> Iterator[Difference]:
        return (d for d in differences(self._live, built) if _identity(d) not in self._ignored)

    def _judge(self, values: Values, built: Outline) -> Candidate:
        found = Candidate(values)
        for difference in self._differences(built):
            if difference.aspect is Aspect.TRAINING:
                found.training.append(difference)
            elif not self._is_outdated(difference):
                found.faults.append(difference)
            else:
                found.outdated.append(difference)
                if self._needs_check(difference.path, difference.name):
                    found.doubtful.append(difference)
        return found

    def _is_outdated(self, difference: Difference) -> bool:
        path, aspect, name, live, _ = difference
        if aspect is not Aspect.ATTRIBUTE or kind_of(self._live[path].cls) or type(live) is float:
            return False
        if conventions.is_width(name) and not self._needs_check(path, name):
            return True
        was = self._original[path].attributes if path in self._original else {}
        return self._has_new_layers and name in was and was[name] == live


def _identity(difference: Difference) -> str:
    return repr((difference.place, difference.live))
