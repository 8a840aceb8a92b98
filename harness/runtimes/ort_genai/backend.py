"""onnxruntime-genai on the CPU, CUDA and DirectML."""

from pathlib import Path

import onnxruntime_genai as og

from harness.protocol.backend import Device, EngineBackend, ReadBack
from harness.protocol.engine import Decoder
from harness.protocol.failures import UnavailableError
from harness.runtimes.ort_genai.decoder import OrtGenAiDecoder, load_built_model

_DEVICES = {"CPU": "cpu", "CUDA": "cuda", "DirectML": "directml"}


class OrtGenAi(EngineBackend):
    combined = ("prepare",)

    @staticmethod
    def version() -> str:
        return str(og.__version__)

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        """It lists no devices, so only the first GPU is offered."""
        if kind == "cpu":
            return [Device()]
        if not (og.is_cuda_available() if kind == "cuda" else og.is_dml_available()):
            raise UnavailableError(f"this wheel of onnxruntime-genai has no {kind}")
        return [Device(0)]

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        """It computes nothing without a model, and a model says where it runs."""

    def load(self) -> None:
        self._model = load_built_model(Path(self.job.model.path), self.job.settings)

    def prepare_decoder(self, batch: int) -> Decoder:
        return OrtGenAiDecoder(self._model)

    def read_back(self) -> ReadBack:
        kind = _DEVICES.get(self._model.device_type, self._model.device_type)
        return ReadBack(device=kind if kind == "cpu" else f"{kind}:0")
