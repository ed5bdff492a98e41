"""Lists a model's rows and parameters. Each record makes a new list, which so follows edits."""

from torch import Tensor, nn

from workbench.catalog.registry import kind_of
from workbench.execution.calls import Paths, module_paths
from workbench.model.distributed import is_fsdp
from workbench.model.read import is_compiled
from workbench.rows.row import join

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class ModuleIndex:
    """The paths, kinds and parameters of a model. It keeps no module alive."""

    def __init__(self, model: nn.Module) -> None:
        rows = module_paths(model)
        self.paths = Paths(rows)
        # By path, each row's kind or class.
        self.modules: dict[str, str] = {}
        self.compiled: list[str] = []
        # The paths of the parameters that are looked up by row.
        self.embeddings: set[str] = set()
        firsts: dict[int, tuple[str, Tensor]] = {}
        for path, module in rows:
            cls = type(module)
            if cls.__name__.startswith("FSDP") and is_fsdp(module):
                cls = cls.__bases__[-1]
            kind = kind_of(cls)
            self.modules[path] = kind.name if kind else cls.__name__
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in firsts:
                    firsts[id(parameter)] = join(path, name), parameter
            if isinstance(module, _EMBEDDINGS):
                self.embeddings.update(firsts[id(p)][0] for p in module.parameters(recurse=False))
            if module._compiled_call_impl is not None:
                self.compiled.append(path)
            for name, child in module._modules.items():
                if child is not None and is_compiled(child):
                    self.compiled.append(join(path, name))
        # A tied parameter is listed once, under its first path.
        self.parameters = dict(firsts.values())
