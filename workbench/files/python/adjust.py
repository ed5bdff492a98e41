"""Statements that turn what a constructor makes into the live module: only the differences."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize, prune

from workbench.catalog.custom import ARGUMENTS
from workbench.catalog.holders import Callback
from workbench.catalog.option import plain
from workbench.catalog.restoring import register_outputs
from workbench.conventions import OUTPUT_HOOKS_INSTALLED
from workbench.errors import blame
from workbench.files.python import helpers
from workbench.files.python.alike import alike
from workbench.files.python.body import Body
from workbench.files.python.constructors import Recipe, recipe_of
from workbench.files.python.hooks import add_hooks
from workbench.files.python.settings import CASTS
from workbench.files.python.syntax import Expr, call, quote
from workbench.files.python.values import Values, holder
from workbench.files.python.wrappers import Wrapper, unwrapped
from workbench.model.dynamic_classes import records_outputs
from workbench.model.read import BASE_ATTRIBUTES, ROOT_NAME, STORES, children_of
from workbench.model.transient import transient
from workbench.model.weights import own_tensors
from workbench.rows.options import is_literal, same

# An fx module compiles these again when it is given its graph.
_COMPILED = ("_graph", "_code", "_lineno_map", "_prologue_start")


@dataclass(frozen=True)
class Job:
    """`made` is what the source has made so far. `bare` is `module` without its `wrappers`."""

    module: nn.Module
    bare: nn.Module
    wrappers: list[Wrapper]
    recipe: Recipe | None
    made: nn.Module


class Adjuster:
    def __init__(self, body: Body, values: Values, new: Callable[[nn.Module], Expr]) -> None:
        self._body, self._values, self._new = body, values, new
        self._jobs: list[Job] = []
        self._unshaped: deque[Job] = deque()
        # For the id of each module and tensor that a constructor makes, the live one that it is.
        self._stands_for: dict[int, Any] = {}

    def plan(self, job: Job) -> None:
        self._stands_for[id(job.made)] = job.module
        self._jobs.append(job)
        self._unshaped.append(job)

    @property
    def modes(self) -> dict[int, bool]:
        """The modes that constructors leave, by the id of the live module."""
        return {id(job.module): job.made.training for job in self._jobs}

    def structure(self) -> None:
        """Make the children, tensors and parametrizations those of the live modules."""
        while self._unshaped:
            job = self._unshaped.popleft()
            with blame(self._body.paths[id(job.module)]):
                self._remove(job)
                self._add(job)
                self._wrap(job.module, job.wrappers)

    def references(self) -> None:
        """Add the hooks and remaining attributes, which may refer to any part of the model."""
        for job in self._jobs:  # It grows when an attribute holds a module of its own.
            with blame(self._body.paths[id(job.module)]):
                add_hooks(job.module, job.made, self._stands_for, self._body, self._values)
                self._set_attributes(job)
        self._revive([job for job in self._jobs if job.recipe is None])

    def _revive(self, restored: list[Job]) -> None:
        """Make up for the constructors that are not called."""
        body, name = self._body, self._values.name
        for job in restored:
            if records_outputs(job.bare):
                body.do(call(name(register_outputs), [body.place(job.module)]))
            if transient(job.bare).needs_setstate:
                body.do(call(name(helpers.set_state), [body.place(job.module)]))

    def _remove(self, job: Job) -> None:
        stored = stored_parts(job.bare)
        for name in (*own_tensors(job.made), *children_of(job.made)):
            if name in stored and stored[name] is None:
                self._body.set(job.module, name, "None")
            elif _store_of(job.made, name) != _store_of(job.bare, name):
                self._body.delete(job.module, name)

    def _add(self, job: Job) -> None:
        made_tensors = own_tensors(job.made)
        for name, tensor in own_tensors(job.bare).items():
            made = made_tensors.get(name)
            if made is not None and (made is tensor or self._will_do(job, name, made, tensor)):
                self._stands_for[id(made)] = tensor
            else:
                self._body.set(job.module, name, self._values.stored(job.bare, name))
        for name, child in children_of(job.bare).items():
            part = job.made._modules.get(name)
            if part is None or not (part is child or self._keep(child, part)):
                self._body.set(job.module, name, self._new(child))

    def _will_do(self, job: Job, name: str, made: Tensor, tensor: Tensor) -> bool:
        unsaved = job.bare._non_persistent_buffers_set | job.made._non_persistent_buffers_set
        if name in unsaved or _store_of(job.made, name) != _store_of(job.bare, name):
            return False
        if is_lazy(made) or is_lazy(tensor):
            return is_lazy(made)
        # The constructor may freeze or tie what the live module no longer does.
        is_thawed = name in job.bare._parameters and tensor.requires_grad > made.requires_grad
        is_untied = self._stands_for.get(id(made), tensor) is not tensor
        will_be_cast = made.dtype == torch.float32 and tensor.dtype in CASTS
        fits = made.shape == tensor.shape and (will_be_cast or made.dtype == tensor.dtype)
        return fits and not (is_thawed or is_untied)

    def _keep(self, module: nn.Module, made: nn.Module) -> bool:
        """Plan to keep a child that its owner's constructor makes, if that is near enough."""
        if id(made) in self._stands_for:
            return self._stands_for[id(made)] is module
        if id(module) in self._body.shared or isinstance(module, Callback):
            return False
        bare, wrappers = unwrapped(module)
        if type(made) is not type(bare) or unwrapped(made)[1]:
            return False
        if list(children_of(made)) != list(children_of(bare)):
            return False
        recipe, theirs = recipe_of(bare), recipe_of(made)
        if recipe and not (theirs and alike(theirs.options, recipe.options, {})):
            return False
        self.plan(Job(module, bare, wrappers, recipe, made))
        return True

    def _wrap(self, module: nn.Module, wrappers: list[Wrapper]) -> None:
        body, values = self._body, self._values
        for wrapper in wrappers:
            args: list[Expr] = [body.place(module)]
            if wrapper.parametrization is not None:
                args += [quote(wrapper.name), self._new(wrapper.parametrization)]
            named = {key: values.write(value) for key, value in wrapper.arguments.items()}
            body.do(call(values.name(wrapper.function), args, named))
        is_pruned = any(wrapper.function is prune.identity for wrapper in wrappers)
        if is_pruned and isinstance(body.parent(module), nn.MultiheadAttention):
            refresh = values.name(helpers.apply_masks)
            body.do(body.method(module, "register_load_state_dict_post_hook", [refresh]))
        if wrappers and parametrize.is_parametrized(module):
            for chain in module.get_submodule("parametrizations").children():
                self._wrap(chain, unwrapped(chain)[1])

    def _set_attributes(self, job: Job) -> None:
        made = attributes(job.made)
        for name, value in attributes(job.bare).items():
            if name not in made or not self._is_made(job.recipe, name, made[name], value):
                with holder(f"Its {name} holds"):
                    expr = self._values.write(value, name)
                registers = isinstance(value, nn.Module | nn.Parameter | nn.Buffer)
                self._body.set_attribute(job.module, name, expr, bare=registers)
        if isinstance(job.module, fx.GraphModule):
            with holder("Its graph holds"):
                self._body.assign(job.module, "graph", self._values.write(job.module.graph))

    def _is_made(self, recipe: Recipe | None, name: str, made: Any, value: Any) -> bool:
        if recipe is None or recipe.kind.unchecked:
            return alike(made, value, self._stands_for)
        # Torch derives what is no literal, such as a recurrent layer's list of its weights.
        is_derived = name in recipe.kind.options or not is_literal(made)
        return is_derived or same(plain(made), plain(value))


def attributes(module: nn.Module) -> dict[str, Any]:
    hidden = {*BASE_ATTRIBUTES, ROOT_NAME, ARGUMENTS, OUTPUT_HOOKS_INSTALLED}
    hidden.update(_COMPILED if isinstance(module, fx.GraphModule) else ())
    shown = {name: value for name, value in vars(module).items() if name not in hidden}
    return transient(module).removed_from(shown)


def stored_parts(module: nn.Module) -> dict[str, Any]:
    return {**module._parameters, **module._buffers, **module._modules}


def _store_of(module: nn.Module, name: str) -> str | None:
    return next((store for store in STORES.values() if name in vars(module)[store]), None)
