"""CTranslate2: its generator, its translator and its Whisper."""

from pathlib import Path

from harness.protocol.failures import UnavailableError
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec, EngineRuntime

_COMPUTE_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}


class CTranslate2Spec(EngineRuntime):
    title = "CTranslate2"
    package = "ctranslate2"
    aliases = ("ct2",)
    colour = "#f0e442"
    backend = "harness.runtimes.ctranslate2.backend:CTranslate2"
    packages = converter_packages = ("ctranslate2>=4.9",)
    converter = "harness.runtimes.ctranslate2.convert:convert"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    devices = ("cpu", "cuda")
    precisions = tuple(_COMPUTE_TYPES)
    model_kinds = ("causal", "encoder_decoder", "speech")

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        if cell.precision not in ("auto", *(cell.device_precisions or self.precisions)):
            raise UnavailableError(f"CTranslate2 has no {cell.precision} on this device")
        settings = super().resolve(cell)
        arguments = {
            "device": cell.device,
            "device_index": settings["index"],
            "compute_type": _COMPUTE_TYPES.get(cell.precision, "auto"),
            "intra_threads": settings["threads"],
            "inter_threads": cell.clients,
        }
        return {"device": cell.device, "arguments": arguments, "conversion": {}}
