"""Checks a dataflow graph against autograd and against a second input."""

import torch

import workbench as wb
from workbench.analysis.trace import trace
from workbench.execution.observers import Collector, Site
from workbench.execution.operations import OperationNames
from workbench.execution.run import run
from workbench.model.nested import map_tensors, shape_of, tensors_in


def graph_faults(model, inputs):
    """The number of operations, and a sentence for each way in which the graph is incomplete."""
    found = trace(model, inputs, operations=OperationNames())
    flow, faults = found.dataflow, [found.failure.describe()] if found.failure else []
    other = map_tensors(lambda t: t * 0.5 if t.is_floating_point() else t.roll(1, -1), inputs)
    first, second = (wb.capture(model, each, operations=True) for each in (inputs, other))
    plain = tensors_in(model(**inputs))
    if not all(map(torch.equal, tensors_in(first.activations[""]), plain)):
        faults.append("The output differs from a plain pass's.")
    # A forward may branch on autograd, as Mixtral's does. So this pass, like a trace, has none.
    run(model, inputs, observers=[real := Collector(shape_of)], operations=flow.names)
    if {each.call.site for each in real.calls} != set(flow.nodes):
        faults.append("A real pass makes other calls.")

    reaching, pending = set(), [*flow.nodes[Site("")].results]
    while pending:
        if isinstance(site := pending.pop().source, Site) and site not in reaching:
            reaching.add(site)
            pending += flow.nodes[site].results or flow.nodes[site].inputs
    for site, node in flow.nodes.items():
        calls = [each.calls.get(site.path, ())[site.call :] for each in (first, second)]
        if all(calls) and shape_of(calls[0][0].value) != node.span.output:
            faults.append(f"{site.path} has another shape in a capture.")
        if node.computes and all(calls):
            one, two = (tensors_in(each[0].value) for each in calls)
            has_gradient = any(each.any() for each in tensors_in(calls[0][0].gradient))
            # A call that hands a weight on as it is has that weight's whole gradient.
            if has_gradient and node.inputs and site not in reaching:
                faults.append(f"{site.path} has a gradient, but no route to the output.")
            if not node.follows_input and not all(map(torch.equal, one, two)):
                faults.append(f"{site.path} changes with the input, but has no route from it.")
    return len(flow.operations), faults
