"""The base of our dispatch modes."""

from torch.utils._python_dispatch import TorchDispatchMode


class Quiet(TorchDispatchMode):
    """A mode that neither imports the compiler, which takes seconds, nor pays to switch it off."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
