"""Tells which of a file's weights were no parameters, such as masks and rotary frequencies.

ONNX stores both alike. Torch's exporter notes what each was, or what it was computed from.
"""

import re
from collections.abc import Collection

from onnx import GraphProto, TensorProto

from workbench.conventions import ONNX_BUFFER_NAME

_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SOURCES = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


def buffer_names(graph: GraphProto, layer_inputs: Collection[str]) -> set[str]:
    """Where the file has no note, the name decides, unless it is among the `layer_inputs`."""
    signature = {entry.key: entry.value for entry in graph.metadata_props}.get(_SIGNATURE, "")
    parameters = tuple(re.findall(r": PARAMETER target='([^']+)'", signature))
    values, found = {value.name: value.metadata_props for value in graph.value_info}, set[str]()
    for weight in graph.initializer:
        entries = *weight.metadata_props, *values.get(weight.name, ())
        notes = {entry.key: entry.value for entry in entries}
        if _KIND in notes:
            is_buffer = notes[_KIND] != "PARAMETER"
        elif _SOURCES in notes and parameters:
            sources = re.findall(r"'([^']+)'", notes[_SOURCES])
            is_buffer = not any(source.startswith(parameters) for source in sources)
        else:
            is_guessed = weight.name not in layer_inputs
            is_buffer = is_guessed and bool(ONNX_BUFFER_NAME.fullmatch(weight.name))
        found.update([weight.name] * is_buffer)
    return found


def mark_as_buffer(weight: TensorProto) -> None:
    weight.metadata_props.add(key=_KIND, value="BUFFER")
