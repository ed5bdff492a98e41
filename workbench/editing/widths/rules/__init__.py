"""For each aten operation, a rule that says how the axes of its inputs and outputs are tied.

An operation without a rule pins its axes, and an edit that reaches it is refused with "widths
cannot be followed through its NAME". To add a rule, write a function for NAME in the file that
suits it, and a model that uses the operation in `tests/support/handwritten.py`:

    @rule("outer")
    def _outer(graph: AxisGraph, op: Op) -> Axes:
        (rows,), (columns,) = graph[op.args[0]], graph[op.args[1]]
        return rows, columns

`graph[value]` gives the axes of an input, and the rule returns those of the output, or a list of
them if its outputs differ. Returning an input's axis passes its units through. The methods of
`AxisGraph` state everything else: `tie` for axes that must match, `sum` for a concatenation,
`product` for a reshape, `pin` for a size that cannot change, and `mark_mixed` where each output
depends on all units of an axis.
"""

from workbench.editing.widths.rules import (  # noqa: F401 (importing them registers the rules)
    elementwise,
    layers,
    layouts,
    losses,
    products,
    recurrent,
    slices,
)
