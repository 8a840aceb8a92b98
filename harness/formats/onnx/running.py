"""Run a graph that is in memory, to see whether it is sound."""

from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from harness.protocol.tensors import Inputs


def run_once(model: Any, feed: Inputs) -> bool:
    """False where ONNX Runtime lacks an operator or the opset. Any other failure is raised."""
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
