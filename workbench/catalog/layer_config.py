"""The config of a layer that an edit has made different from the model's other layers."""

from typing import Any


class LayerConfig:
    """A config that all layers share, with some values that are this layer's own.

    Some forwards read a size such as the number of heads from the model's config.
    Every other value still comes from that config, and so follows later changes.
    """

    def __init__(self, shared: Any, **own: Any) -> None:
        vars(self).update(own, shared=shared)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask for attributes before `shared` is there.
        if name.startswith("__") or "shared" not in vars(self):
            raise AttributeError(name)
        return getattr(self.shared, name)
