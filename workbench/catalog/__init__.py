"""The registry of kinds. Importing a family's file registers its kinds."""

from workbench.catalog import (  # noqa: F401
    activation,
    attention,
    branching,
    containers,
    convolution,
    data,
    dropout,
    elementwise,
    embedding,
    holders,
    join,
    linear,
    normalization,
    padding,
    pooling,
    recurrent,
    resize,
    shape,
    transformer,
)
