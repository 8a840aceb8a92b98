"""LiteRT, on its XNNPACK delegate."""

from pathlib import Path

from harness.formats.tflite.spec import RUNTIME_PACKAGES
from harness.protocol import quantization
from harness.protocol.failures import UnsupportedError
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec, Option, Runtime, SearchFacts, SearchSpace


class LiteRtSpec(Runtime):
    title = "LiteRT"
    package = "ai_edge_litert"
    aliases = ("tflite",)
    colour = "#e69f00"
    backend = "harness.runtimes.litert.backend:LiteRt"
    packages = converter_packages = RUNTIME_PACKAGES
    converter = "harness.runtimes.litert.convert:convert"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    formats = ("tflite",)
    precisions = ("fp32", "int8")
    sets_threads = True
    default_options = {"xnnpack": True}

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        if key.lower() == "xnnpack" and isinstance(value, bool):
            return "xnnpack", value
        option = quantization.check_option(key, value, quantization=("static", "dynamic"))
        if not option or option[0] != "quantization":
            raise ValueError(
                "LiteRT's options are xnnpack, which is true or false, and quantization"
            )
        return option

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        if cell.stateful_module:
            raise UnsupportedError("a run changes this module, and an export cannot put it back")
        return {
            "device": cell.device,
            "num_threads": cell.threads or cell.cores,  # LiteRT defaults to one
            "xnnpack": cell.options.get("xnnpack", True),
            "conversion": quantization.split(cell)[0],
        }

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        return SearchSpace(quantization.static_and_dynamic(facts), [facts.sharing])
