"""Match OpenVINO's inputs to the model's. A deployment script holds a copy of this code."""

from typing import Any

import openvino as ov


def input_names(model: Any, shapes: dict[str, list[int]]) -> list[str]:
    """Return the name in `shapes` of each input port.

    OpenVINO drops inputs that nothing uses, and renames one whose first node it removes. Such a
    port is the first input that is left over and fits it.
    """
    known = [{*port.get_names(), port.get_node().get_friendly_name()} for port in model.inputs]
    unmatched = [name for name in shapes if not any(name in port_names for port_names in known)]
    names = []
    for port, port_names in zip(model.inputs, known, strict=True):
        fits = port.get_partial_shape().compatible
        matches = [name for name in shapes if name in port_names and name not in names]
        matches += [
            name for name in unmatched if name not in names and fits(ov.PartialShape(shapes[name]))
        ]
        if not matches:
            raise ValueError(
                f"OpenVINO wants an input that the model does not declare: {min(port_names)}"
            )
        names.append(matches[0])
    return names
