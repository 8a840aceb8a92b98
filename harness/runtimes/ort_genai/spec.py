"""onnxruntime-genai, on the models that its own builder makes."""

from collections.abc import Sequence
from pathlib import Path

from harness.protocol.failures import UnsupportedError
from harness.protocol.job import RuntimeSettings
from harness.protocol.requirements import Requirement
from harness.protocol.runtime import CellSpec, EngineRuntime

_WHEELS = {
    "cpu": "onnxruntime-genai",
    "cuda": "onnxruntime-genai-cuda",
    "directml": "onnxruntime-genai-directml",
}
_PROVIDERS = {"directml": "dml"}


class OrtGenAiSpec(EngineRuntime):
    title = "onnxruntime-genai"
    package = "onnxruntime_genai"
    aliases = ("onnxruntime-genai", "onnxruntime_genai", "ort-genai")
    colour = "#56b4e9"
    backend = "harness.runtimes.ort_genai.backend:OrtGenAi"
    packages = converter_packages = (f"{_WHEELS['cpu']}>=0.18",)
    converter = "harness.runtimes.ort_genai.convert:convert"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    devices = tuple(_WHEELS)
    precisions = ("fp32", "fp16", "int8", "int4")
    model_kinds = ("causal", "speech")
    schemes = {"int4": ("default", "rtn", "k_quant_mixed", "k_quant_last")}
    tuned_schemes = ("k_quant_mixed",)
    environment = {"ORT_DISABLE_TELEMETRY": "1"}

    def packages_for(self, device: str) -> Sequence[Requirement]:
        return (f"{_WHEELS[device]}>=0.18",)

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        if cell.precision == "fp16" and cell.device == "cpu":
            raise UnsupportedError("onnxruntime-genai has fp16 only on a GPU")
        settings = super().resolve(cell)
        settings["conversion"]["provider"] = _PROVIDERS.get(cell.device, cell.device)
        return settings | {"threads": cell.threads or cell.cores}  # its clients share one pool

    def requirement(self, device: str, version: str, packages: Sequence[str]) -> str:
        return _WHEELS[device]
