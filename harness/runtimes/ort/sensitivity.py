"""Find the layers of an ONNX model that are most sensitive to int8.

ONNX Runtime's debugger reports each tensor's noise, which a few huge activations make look small
even when it swamps the rest. So each layer is judged by its effect on the model's output.
"""

from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx.helper import make_node, make_tensor_value_info

from harness.protocol.runtime import Calibration
from harness.quality.calibrated import judged_batches, relative_error

_SWITCH = "harness.rounded_layer"


class Sensitivity:
    """Measures each layer's int8 error. Unnamed nodes in the file are given names."""

    def __init__(self, path: Path, types: list[str], calibration: Calibration) -> None:
        model = onnx.load(path, load_external_data=False)
        for number, node in enumerate(model.graph.node):
            node.name = node.name or f"{node.op_type}_{number}"
        onnx.save(model, path)
        weights = {tensor.name for tensor in model.graph.initializer}
        layers = [n for n in model.graph.node if n.op_type in types and n.input[1] in weights]
        self._inputs = {node.name: list(node.input) for node in model.graph.node}
        self._sources = {name: node.name for node in model.graph.node for name in node.output}

        onnx.save(_add_rounding_switch(model, layers), switched := path.with_name("switched.onnx"))
        session, batches = _session(switched), judged_batches(calibration)

        def outputs(layer: int) -> list[Any]:
            return [
                session.run(None, batch | {_SWITCH: np.array(layer, np.int64)}) for batch in batches
            ]

        self._batches, self._exact = batches, outputs(-1)
        # The error of the model's output when only this layer's input is rounded.
        self.errors = {
            layer.name: relative_error(zip(outputs(number), self._exact, strict=True))
            for number, layer in enumerate(layers)
        }

    def fewest_to_leave(self, limit: float) -> int:
        """Estimate how many layers must stay in floating point, assuming independent errors."""
        totals = accumulate(error**2 for error in sorted(self.errors.values()))
        return sum(total > limit**2 for total in totals)

    def most_sensitive(self, count: int, with_sources: bool) -> list[str]:
        """List the worst layers and, for static int8, the nodes that produce their inputs."""
        chosen = sorted(self.errors, key=self.errors.__getitem__, reverse=True)[:count]
        waiting = [self._inputs[name][0] for name in chosen] if with_sources else []
        while waiting:
            if (source := self._sources.get(waiting.pop())) and source not in chosen:
                chosen.append(source)
                waiting += [] if source in self.errors else self._inputs[source]
        return chosen

    def error_of(self, quantised: Path) -> float:
        session = _session(quantised)
        outputs = (session.run(None, batch) for batch in self._batches)
        return relative_error(zip(outputs, self._exact, strict=True))


def _add_rounding_switch(model: Any, layers: list[Any]) -> Any:
    """Add an input that selects the one layer whose input is rounded to 8 bits."""
    graph, numbers = model.graph, {layer.name: number for number, layer in enumerate(layers)}
    graph.input.append(make_tensor_value_info(_SWITCH, onnx.TensorProto.INT64, []))
    for layer in layers:
        exact, prefix = layer.input[0], f"{_SWITCH}.{numbers[layer.name]}"
        parts = [f"{prefix}.{part}" for part in ("bytes", "scale", "zero")]
        graph.initializer.append(
            onnx.numpy_helper.from_array(np.array(numbers[layer.name], np.int64), prefix)
        )
        layer.input[0] = f"{prefix}.input"
        graph.node.extend(  # ONNX Runtime sorts them
            [
                make_node("DynamicQuantizeLinear", [exact], parts),
                make_node("DequantizeLinear", parts, [f"{prefix}.rounded"]),
                make_node("Equal", [_SWITCH, prefix], [f"{prefix}.on"]),
                make_node("Where", [f"{prefix}.on", f"{prefix}.rounded", exact], [layer.input[0]]),
            ]
        )
    return model


def _session(path: Path) -> Any:
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"])
