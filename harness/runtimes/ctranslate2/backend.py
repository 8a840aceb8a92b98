"""CTranslate2 on the CPU and CUDA."""

from dataclasses import asdict
from pathlib import Path

import ctranslate2

from harness.protocol.backend import Device, EngineBackend, ReadBack
from harness.protocol.engine import Engine
from harness.protocol.failures import UnavailableError
from harness.runtimes.ctranslate2.engine import load_engine

_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8"}


class CTranslate2(EngineBackend):
    combined = ("prepare",)

    @staticmethod
    def version() -> str:
        return str(ctranslate2.__version__)

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        indices = [None] if kind == "cpu" else range(ctranslate2.get_cuda_device_count())
        if not indices:
            raise UnavailableError("CTranslate2 finds no CUDA device", "check the NVIDIA driver")
        return [Device(index, precisions=_precisions(kind, index or 0)) for index in indices]

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        """It computes nothing without a model."""

    def load(self) -> None:
        assert self.job.model.generation
        folder, plan = Path(self.job.model.path).parent, asdict(self.job.model.generation)
        self._engine = load_engine(folder, plan, self.job.settings["arguments"])

    def prepare_decoder(self, batch: int) -> Engine:
        return self._engine

    def read_back(self) -> ReadBack:
        model = self._engine.model
        return ReadBack(
            device="cpu" if model.device == "cpu" else f"cuda:{model.device_index[0]}",
            precision=_PRECISIONS.get(model.compute_type.partition("_")[0]),
        )


def _precisions(kind: str, index: int) -> list[str]:
    supported = ctranslate2.get_supported_compute_types(kind, index)
    return [name for compute_type, name in _PRECISIONS.items() if compute_type in supported]
