"""Run an ONNX graph in the exporter, to validate it or to record its TopK inputs."""

from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from harness.build.requests import FindRankings
from harness.formats.onnx import files
from harness.formats.onnx.graphs import attribute
from harness.protocol.tensors import Inputs
from harness.quality.ties import Selection


def run_once(model: Any, feed: Inputs) -> bool:
    """Run a model once. Return False if ONNX Runtime lacks an operator or the opset."""
    ort.disable_telemetry_events()
    try:
        session = ort.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
    except (errors.NotImplemented, errors.Fail) as error:
        if isinstance(error, errors.NotImplemented) or "opset" in str(error).lower():
            return False
        raise
    session.run(None, feed)
    return True


def selections(task: FindRankings) -> Callable[[Inputs], list[Selection]] | None:
    """Return a function that runs the model and gives every TopK's scores and indices."""
    assert task.path
    model = files.read(task.path)
    top_k_nodes = [node for node in model.graph.node if node.op_type == "TopK"]
    if not top_k_nodes:
        return None
    names = [name for node in top_k_nodes for name in (node.input[0], node.output[1])]
    model.graph.output.extend(
        onnx.helper.make_empty_tensor_value_info(name)
        for name in set(names) - {output.name for output in model.graph.output}
    )
    ort.disable_telemetry_events()
    options, folder = ort.SessionOptions(), str(task.path.parent)
    # Unoptimised, like the reference.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(inputs: Inputs) -> list[Selection]:
        values = session.run(names, inputs)
        return [
            Selection(
                scores, indices, attribute(node, "axis", -1), attribute(node, "sorted", 1) > 0
            )
            for node, scores, indices in zip(top_k_nodes, values[::2], values[1::2], strict=True)
        ]

    return run
