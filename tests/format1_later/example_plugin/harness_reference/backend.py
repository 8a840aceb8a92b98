"""What runs inside a worker."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from harness.plugin import Backend, Device, ReadBack


class ReferenceBackend(Backend):
    combined = ("io",)  # one call takes the inputs and returns the outputs

    @staticmethod
    def version() -> str:
        return str(onnx.__version__)

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        ReferenceEvaluator(onnx.helper.make_node("Relu", ["x"], ["y"])).run(None, {"x": np.ones(1)})

    def load(self) -> None:
        self._model = onnx.load(self.job.model.path)

    def prepare(self) -> None:
        self._evaluator = ReferenceEvaluator(self._model)

    def set_inputs(self, inputs: dict[str, Any]) -> None:
        self._inputs = inputs

    def execute(self) -> None:
        self._result = self._evaluator.run(None, self._inputs)

    def get_outputs(self) -> Any:
        return self._result

    def named(self, outputs: Any) -> list[tuple[str, Any]]:
        return list(zip(self._evaluator.output_names, map(np.asarray, outputs), strict=True))

    def read_back(self) -> ReadBack:
        """It is NumPy, which computes on the CPU in the file's types."""
        return ReadBack(device="cpu", precision=self.job.model.precision)
