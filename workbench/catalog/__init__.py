"""The registry of kinds. Importing a family's file registers its kinds."""

from workbench.catalog import (  # noqa: F401
    activation,
    containers,
    convolution,
    dropout,
    linear,
    normalization,
    pooling,
    recurrent,
    shape,
)
