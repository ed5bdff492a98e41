"""Makes the subclass that holds a module's edited methods.

A pickle carries the text of this file, so that it loads without Workbench. The file therefore
imports only the standard library. Generated source copies parts of it, so their lines end by 88.
"""

import ast
import inspect
import linecache
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import wraps
from types import CellType, CodeType, FunctionType
from typing import Any

# An edited class's attributes: the class that it was made from, its edits, and its methods' names.
BASE, EDITS, METHODS = "_workbench_base", "_workbench_edits", "_workbench_methods"

# A method's name and source, the holder and name of its original, and its further free variables.
Method = tuple[str, str, Any, str, dict[str, Any]]


def layers(member: Any, name: str, outer: Sequence[Any] = ()) -> list[Any]:
    """A method's wrappers, the outermost first, and then the function inside them."""
    inner = getattr(member, "fget", None) or getattr(member, "__wrapped__", None)
    if inner is not None:
        return layers(inner, name, [*outer, member])
    is_wrapper = isinstance(member, FunctionType) and member.__code__.co_name != name
    # A decorator without functools.wraps has the function only in its closure.
    for cell in member.__closure__ or () if is_wrapper else ():
        with suppress(ValueError):
            inner = cell.cell_contents
        if isinstance(inner, FunctionType) and inner not in (*outer, member):
            found = layers(inner, name, [*outer, member])
            if getattr(found[-1], "__name__", "") == name:
                return found
    return [*outer, member]


def layers_of(holder: Any, name: str) -> list[Any]:
    """The `layers` of a class's method, or of the function `holder` itself."""
    is_class = isinstance(holder, type)
    return layers(inspect.getattr_static(holder, name) if is_class else holder, name)


def decorated_like(holder: Any, name: str) -> Callable[[Any], Any]:
    """A decorator that stands for those of another method, without running them."""

    def decorate(function: Any) -> Any:
        *wrappers, original = layers_of(holder, name)
        copies = {id(original): function}

        def copied(cell: CellType) -> CellType:
            with suppress(KeyError, ValueError):
                return CellType(copies[id(cell.cell_contents)])
            return cell

        for wrapper in reversed(wrappers):
            if isinstance(wrapper, property):
                function = wrapper.getter(function)
            elif isinstance(wrapper, FunctionType):
                cells = map(copied, wrapper.__closure__ or ())
                function = function_like(wrapper, wrapper.__code__, cells)
                own = vars(wrapper).items()
                vars(function).update({k: copies.get(id(v), v) for k, v in own})
            copies[id(wrapper)] = function
        return function

    return decorate


def function_like(original: Any, code: CodeType, cells: Iterable[CellType]) -> Any:
    """A function with the globals and defaults of `original`, and this code."""
    function = FunctionType(code, original.__globals__, closure=tuple(cells))
    for name in ("name", "qualname", "doc", "defaults", "kwdefaults", "annotations"):
        setattr(function, f"__{name}__", getattr(original, f"__{name}__"))
    return function


def compiled(definition: ast.stmt, free: Iterable[str], file: str, flags: int = 0) -> CodeType:
    """The code of a `def` with these free variables. Nothing is run."""
    module: Any = ast.parse(f"def scope({', '.join(dict.fromkeys(free))}): pass")
    module.body[0].body = [definition]
    code: CodeType = compile(module, file, "exec", flags, dont_inherit=True)
    for _ in range(2):
        code = [value for value in code.co_consts if isinstance(value, CodeType)][-1]
    return code


def _method(title: str, method: Method) -> Any:
    name, source, holder, original_name, variables = method
    original = layers_of(holder, original_name)[-1]
    # Tracebacks and TorchScript must find this source, and not the original's.
    file = f"<{zlib.crc32(source.encode()):x}>/{title}.{name} (edited)"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    cells |= {key: CellType(value) for key, value in variables.items()}
    code = compiled(ast.parse(source).body[0], cells, file)
    function = function_like(original, code, map(cells.__getitem__, code.co_freevars))
    function.__name__, function.__qualname__ = name, f"{title}.{name}"
    vars(function).update(vars(original))
    return decorated_like(holder, original_name)(function)


def subclass(base: Any, edits: Any, methods: Sequence[Method], this_file: str) -> Any:
    """A subclass with these methods. It has its base's name, by which libraries know a class."""

    @wraps(base.__init__)
    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        self.__class__ = base  # A new instance lacks the children that the edits call.
        base.__init__(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        make, args, *state = base.__reduce_ex__(self, max(protocol, 2))
        return maker, tuple(base if part is cls else part for part in (make, *args)), *state

    names = {key: getattr(base, key) for key in ("__module__", "__qualname__", "__doc__")}
    cls = type(base)(base.__name__, (base,), names)
    maker = _Maker(cls, (base, edits, methods, this_file))
    members = {method[0]: _method(base.__name__, method) for method in methods}
    members |= {BASE: base, EDITS: edits, METHODS: tuple(members), "_workbench_maker": maker}
    members |= {"__init__": construct, "__reduce_ex__": reduce}
    for name, member in members.items():
        setattr(cls, name, member)
    return cls


class _Maker:
    """Makes an instance of an edited class, for `copy` and `pickle`, which cannot name that."""

    def __init__(self, cls: type, arguments: tuple[Any, ...]) -> None:
        self._cls, self._arguments = cls, arguments

    def __call__(self, make: Any, *args: Any) -> Any:
        module = make(*args)
        module.__class__ = self._cls
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        # As in the pickle of an fx graph module, loading compiles source.
        rebuild = "exec(arguments[-1]) or subclass(*arguments)._workbench_maker"
        return eval, (rebuild, {"__name__": "edited_classes", "arguments": self._arguments})
