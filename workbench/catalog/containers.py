from torch import nn

from workbench.catalog.registry import register


def _no_options() -> None:
    """A container's constructor takes its children, which are rows and not options."""


register("sequential", nn.Sequential, "container", signature=_no_options, container=True)

for name, cls in {"modulelist": nn.ModuleList, "moduledict": nn.ModuleDict}.items():
    register(name, cls, "container", signature=_no_options, container=True, input_shape=None)
