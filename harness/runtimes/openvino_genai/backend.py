"""OpenVINO GenAI on the CPU and the GPU."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

from harness.formats.onnx.spec import PROBE_MODEL, PROBE_SHAPE
from harness.protocol.backend import Device, EngineBackend, ReadBack
from harness.protocol.engine import Engine
from harness.protocol.failures import CellError, UnavailableError, UnsupportedError
from harness.runtimes.openvino_genai.engine import load_engine


class OpenVinoGenAi(EngineBackend):
    combined = ("prepare",)

    @staticmethod
    def version() -> str:
        return str(genai.__version__).split("-")[0]

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        if kind == "cpu":
            return [Device()]
        core = ov.Core()
        gpus = [
            Device(int(name.partition(".")[2] or 0), core.get_property(name, "FULL_DEVICE_NAME"))
            for name in core.available_devices
            if name.startswith("GPU")
        ]
        if not gpus:
            remedy = "use an Intel GPU and install its compute driver"
            raise UnavailableError("OpenVINO GenAI finds no GPU device", remedy)
        return gpus

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        name = kind.upper() + (f".{device.index}" if device.index else "")
        ov.Core().compile_model(PROBE_MODEL, name)(np.ones(PROBE_SHAPE, np.float32))

    def load(self) -> None:
        assert self.job.model.generation
        folder, plan = Path(self.job.model.path).parent, asdict(self.job.model.generation)
        self._engine = load_engine(folder, plan, self.job.settings)

    def prepare_decoder(self, batch: int) -> Engine:
        return self._engine

    def read_back(self) -> ReadBack:
        """Its pipelines tell nothing of what they compiled."""
        return ReadBack()

    def explain(self, error: Exception) -> CellError | None:
        is_own_refusal = isinstance(error, ValueError) and str(error).startswith("OpenVINO GenAI")
        return UnsupportedError(str(error)) if is_own_refusal else None
