"""Keeps what a model records of itself true through an edit: stored sizes and configs."""

from collections.abc import Iterator, Sequence

from torch import nn

from workbench.catalog.registry import kind_of
from workbench.editing.configs.adapters import AdapterSnapshot, saves_adapters
from workbench.editing.configs.libraries import Config, config_of
from workbench.editing.configs.update import ConfigSnapshot
from workbench.editing.metadata.derived_sizes import DerivedSize, derived_sizes
from workbench.editing.metadata.outer_model import saved_with
from workbench.editing.metadata.writer import MetadataWriter, module_at
from workbench.execution.calls import module_paths
from workbench.rows.row import ancestors, is_within


class MetadataSnapshot:
    """Made before an edit, and updated after it.

    If the edit stays within the rows at the paths `near`, the rest of the model is not walked.
    With `is_edited` the edit has been made already, and the configs stand for the model before it.
    """

    def __init__(
        self, model: nn.Module, near: Sequence[str] | None = None, *, is_edited: bool = False
    ) -> None:
        # The model may be a part of a larger one, whose config describes it.
        self.root, self.path = (model, "") if is_edited else saved_with(model)
        self._near, self._is_edited = None if self.path else near, is_edited
        self._sizes: list[DerivedSize] = []
        self._adapters: list[AdapterSnapshot] = []
        self._configs: list[ConfigSnapshot] = []
        # Models within another that use its config, as `BertForMaskedLM.bert` does.
        self._sharers: dict[ConfigSnapshot, list[Config]] = {}
        for module, path in self._holders(self.root).items():
            if not kind_of(type(module)):
                self._sizes += derived_sizes(module)
            if saves_adapters(module):
                self._adapters.append(AdapterSnapshot(module))
            elif config := config_of(module):
                self._add(config, path)

    def _holders(self, model: nn.Module) -> dict[nn.Module, str]:
        """The modules that may hold records, parents first, each with its first path."""
        if self._near is None:
            rows = module_paths(model)
        else:
            paths = dict.fromkeys([*reversed(list(ancestors(self._near[0]))), *self._near])
            rows = [(p, m) for p in paths if (m := module_at(model, p)) is not None]
        found: dict[nn.Module, str] = {}
        for path, module in rows:
            if module._modules or not kind_of(type(module)):
                found.setdefault(module, path)
        return found

    def _add(self, config: Config, path: str) -> None:
        above = [module_at(self.root, ancestor) for ancestor in ancestors(path)]
        for outer in self._configs if config.objects() else ():
            is_shared = any(part is config.objects()[0] for part in outer.config.objects())
            if is_shared and outer.module in above:
                self._sharers[outer].append(config)
                return
        self._configs.append(snapshot := ConfigSnapshot(config, is_edited=self._is_edited))
        self._sharers[snapshot] = []

    @property
    def is_empty(self) -> bool:
        return not (self._sizes or self._adapters or self._configs)

    def update(self, model: nn.Module, amendments: MetadataWriter) -> None:
        paths = self._holders(model)
        sizes = (size.updated(paths[size.module]) for size in self._sizes if size.module in paths)
        settings = list(filter(None, sizes))
        if not amendments.is_harmless(settings):
            settings = [s for s in settings if not amendments.needs_check(s.path, s.name)]
        amendments.write_attributes(settings)
        for adapters in self._adapters:
            if adapters.module in paths:
                adapters.update(paths[adapters.module], amendments)
        for snapshot in self._configs:
            if (path := paths.get(snapshot.module)) is not None:
                snapshot.update(path, dict(self._sharing(snapshot, path, paths)), amendments)

    def _sharing(
        self, snapshot: ConfigSnapshot, path: str, paths: dict[nn.Module, str]
    ) -> Iterator[tuple[str, Config]]:
        for config in self._sharers[snapshot]:
            if config.module in paths and is_within(paths[config.module], path):
                yield paths[config.module], config
