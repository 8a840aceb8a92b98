"""OpenVINO GenAI. It brings an OpenVINO of its own, and cannot share the installed one."""

from collections.abc import Sequence
from pathlib import Path

from harness.protocol.job import RuntimeSettings
from harness.protocol.requirements import Borrowed
from harness.protocol.runtime import CellSpec, EngineRuntime

_RUNTIME = "openvino-genai>=2026.4"


class OpenVinoGenAiSpec(EngineRuntime):
    title = "OpenVINO GenAI"
    package = "openvino_genai"
    aliases = ("openvino-genai", "ov-genai", "ov_genai")
    colour = "#006147"
    backend = "harness.runtimes.openvino_genai.backend:OpenVinoGenAi"
    packages = (_RUNTIME,)
    converter = "harness.runtimes.openvino_genai.convert:convert"
    converter_packages = (
        _RUNTIME,
        "optimum-intel>=2.4",
        Borrowed("torch"),
        Borrowed("torchvision"),
    )
    quantises_own_file = True
    generations_at_once = 16  # which it batches continuously
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    devices = ("cpu", "gpu")
    precisions = ("fp32", "fp16", "int8", "int4")
    model_kinds = ("causal", "speech")
    schemes = {"int8": ("int8_asym", "int8_sym"), "int4": ("int4_asym", "int4_sym")}
    environment = {"OPENVINO_TELEMETRY_OPTOUT": "1"}

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        on_cpu, properties = cell.device == "cpu", dict[str, object]()
        # It would compute in bf16 where a CPU has that, and keep its cache in 8 bits.
        if cell.precision != "auto":
            is_exact = cell.precision == "fp32"
            properties["INFERENCE_PRECISION_HINT"] = "f32" if is_exact or on_cpu else "f16"
            properties["KV_CACHE_PRECISION"] = "f32" if is_exact else "f16"
        if cell.threads and on_cpu:
            properties["INFERENCE_NUM_THREADS"] = cell.threads
        return {
            "device": cell.device.upper() + (f".{cell.index}" if cell.index else ""),
            "properties": properties,
            "conversion": super().resolve(cell)["conversion"],
        }

    def requirement(self, device: str, version: str, packages: Sequence[str]) -> str:
        return "openvino-genai"
