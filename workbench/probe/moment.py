"""A model as a pass found it, so that the pass can be made again after edits or training."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.engine.contents import Contents
from workbench.engine.sandbox import devices_of, random_state, sandbox
from workbench.engine.turns import turn


class Moment(Contents):
    """Make it inside a sandbox, whose copies of the weights it then keeps."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__(modules)
        # The pass is about to update running statistics and the like in place.
        copies = {
            id(value): value.detach().clone()
            for value in self._values
            if isinstance(value, Tensor) and not (isinstance(value, nn.Parameter) or is_lazy(value))
        }
        self._values = [copies.get(id(value), value) for value in self._values]
        self._devices = devices_of(modules)
        self._rewind = random_state(self._devices)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside, the modules and the random state are as they were then."""
        with turn(), ExitStack() as stack:
            stack.callback(random_state(self._devices))
            stack.callback(Contents(self._modules, *self._empty, *self._filled).restore)
            self.restore()
            self._rewind()
            # This takes out again what the user's hooks collect.
            with sandbox(self._modules, "keep"):
                yield
