"""LiteRT's interpreter."""

import re
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from harness.formats.tflite.ports import indices_of, ports_of
from harness.protocol.backend import Backend, Device, ReadBack
from harness.protocol.failures import CellError, UnsupportedError, one_line
from harness.protocol.tensors import Array, Inputs

_PROBE_MODEL = Path(__file__).with_name("probe.tflite")  # one addition
_MISSING_OP = re.compile("unresolved custom op|Didn't find op|Select TensorFlow op")


class LiteRt(Backend):
    @staticmethod
    def version() -> str:
        return metadata.version("ai-edge-litert")

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        interpreter = Interpreter(str(_PROBE_MODEL))
        interpreter.allocate_tensors()
        interpreter.invoke()

    def load(self) -> None:
        settings = self.job.settings
        kernels = "AUTO" if settings["xnnpack"] else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        self._interpreter = Interpreter(
            self.job.model.path,
            num_threads=settings["num_threads"],
            experimental_op_resolver_type=OpResolverType[kernels],
        )

    def prepare(self) -> None:
        inputs, self._outputs = ports_of(self._interpreter)
        self._indices = indices_of(inputs, [tensor["name"] for tensor in self.job.groups[0]])
        self._resize([tuple(tensor["shape"]) for tensor in self.job.groups[0]])

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        for index, shape in zip(self._indices, shapes, strict=True):
            self._interpreter.resize_tensor_input(index, shape)
        self._interpreter.allocate_tensors()
        self._shapes = shapes

    def client(self) -> Backend:
        client = type(self)(self.job)  # an interpreter serves one thread
        client.load()
        client.prepare()
        return client

    def set_inputs(self, inputs: Inputs) -> None:
        if (shapes := [array.shape for array in inputs.values()]) != self._shapes:
            self._resize(shapes)
        for index, array in zip(self._indices, inputs.values(), strict=True):
            self._interpreter.set_tensor(index, array)
        self._last_inputs = inputs

    def reset_state(self) -> None:
        """Set the inputs again, since a run may reuse their memory."""
        if self.job.inference_only and hasattr(self, "_last_inputs"):
            self.set_inputs(self._last_inputs)

    def execute(self) -> None:
        self._interpreter.invoke()

    def get_outputs(self) -> Any:
        return [self._interpreter.get_tensor(port["index"]) for port in self._outputs.values()]

    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        """Name the outputs, and dequantise those that are quantised."""
        return [
            (name, (array.astype(np.float32) - zero) * scale if scale else array)
            for (name, port), array in zip(self._outputs.items(), outputs, strict=True)
            for scale, zero in [port["quantization"]]
        ]

    def read_back(self) -> ReadBack:
        """Report the file's precision. LiteRT does not expose its thread count."""
        outside = _count_undelegated(self._interpreter) if self.job.settings["xnnpack"] else None
        return ReadBack(precision=self.job.model.precision, undelegated=outside)

    def explain(self, error: Exception) -> CellError | None:
        return UnsupportedError(one_line(error)) if _MISSING_OP.search(str(error)) else None


def _count_undelegated(interpreter: Any) -> dict[str, int]:
    """Count the operators outside the delegate, walking back from the outputs."""
    # Delegated operators stay in the list, but the delegate's nodes come last and override them.
    operators = interpreter._get_ops_details()
    producers = {tensor: op for op in operators for tensor in op["outputs"].tolist()}
    waiting, running = [port["index"] for port in interpreter.get_output_details()], {}
    while waiting:
        if (producer := producers.get(waiting.pop())) and producer["index"] not in running:
            running[producer["index"]] = producer["op_name"]
            waiting += producer["inputs"].tolist()
    return dict(Counter(name for name in running.values() if name != "DELEGATE"))
