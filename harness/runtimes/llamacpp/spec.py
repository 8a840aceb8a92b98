"""llama.cpp, through the low-level functions of its Python bindings."""

from collections.abc import Sequence
from pathlib import Path

from harness.formats.gguf.spec import llama_cpp
from harness.protocol.job import RuntimeSettings
from harness.protocol.requirements import Requirement
from harness.protocol.runtime import CellSpec, EngineRuntime

_BUILD_FLAGS = {"cuda": "-DGGML_CUDA=ON", "vulkan": "-DGGML_VULKAN=ON"}  # a Mac's build has Metal


class LlamaCppSpec(EngineRuntime):
    title = "llama.cpp"
    package = "llama_cpp"
    aliases = ("llama.cpp", "llama-cpp", "llama_cpp")
    colour = "#cc79a7"
    backend = "harness.runtimes.llamacpp.backend:LlamaCpp"
    packages = converter_packages = llama_cpp()
    converter = "harness.runtimes.llamacpp.convert:convert"
    quantises_own_file = True
    converted_format = "gguf"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    formats = ("gguf", "torch")
    devices = ("cpu", "metal", *_BUILD_FLAGS)
    precisions = ("fp32", "fp16", "bf16", "int8", "int4")
    schemes = {
        "int8": ("q8_0",),
        "int4": ("q4_k_m", "q4_k_s", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_k_m", "q6_k", "q3_k_m"),
    }
    tuned_schemes = ("q5_k_m", "q6_k")

    def packages_for(self, device: str) -> Sequence[Requirement]:
        return llama_cpp(_BUILD_FLAGS[device]) if device in _BUILD_FLAGS else self.packages

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        # By default the cache is fp16, whatever the file's precision.
        cache = "fp32" if cell.precision == "fp32" else "fp16"
        return super().resolve(cell) | {"cache": cache, "flag": _BUILD_FLAGS.get(cell.device)}

    def needs_compiler(self, settings: RuntimeSettings) -> bool:
        return True

    def requirement(self, device: str, version: str, packages: Sequence[str]) -> str:
        return "llama-cpp-python"
