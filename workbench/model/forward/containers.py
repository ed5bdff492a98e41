"""Keeps the children that edits add to a container out of the sequence that its `forward` runs."""

from collections.abc import Collection, Iterator

from torch import nn

from workbench.model.forward.functions import Function

_LISTED = "[(k, m) for k, m in self._modules.items() if k not in {added}]"
_LENGTH = {"__len__(self)": ["return len({listed})"]}
# By class and signature, the bodies of the methods that list children.
_METHODS: dict[type, dict[str, list[str]]] = {
    nn.Sequential: {
        **_LENGTH,
        "__iter__(self)": ["return iter([m for _, m in {listed}])"],
        "__getitem__(self, idx)": [
            "found = {listed}[idx]",
            "if isinstance(idx, slice):",
            "    return type(self).__base__(OrderedDict(found))",
            "return found[1]",
        ],
    },
    nn.ModuleDict: {
        **_LENGTH,
        "__iter__(self)": ["return iter(dict({listed}))"],
        **{
            f"{view}(self)": [f"return dict({{listed}}).{view}()"]
            for view in ("keys", "values", "items")
        },
    },
}
# TorchScript would silently loop over all children, whatever `__iter__` says.
_NO_SCRIPT = (
    "def __prepare_scriptable__(self):\n"
    "    raise RuntimeError('An edited container cannot be scripted. Trace or export it.')\n"
)


def is_container(cls: type) -> bool:
    return issubclass(cls, tuple(_METHODS))


def listing_methods(base: type, added: Collection[str]) -> Iterator[tuple[str, str, Function]]:
    """The name, source and original of each method that must pass over the `added` children."""
    listed = _LISTED.format(added=tuple(sorted(added)))
    for holder in (each for each in _METHODS if added and issubclass(base, each)):
        for signature, body in _METHODS[holder].items():
            name = signature.partition("(")[0]
            if getattr(base, name) is getattr(holder, name):
                text = "\n    ".join([f"def {signature}:", *body]).format(listed=listed)
                yield name, f"{text}\n", Function(holder, name)
        yield "__prepare_scriptable__", _NO_SCRIPT, Function(holder, "__len__")
