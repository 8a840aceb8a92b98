"""PyTorch: its devices and options."""

from collections.abc import Mapping
from pathlib import Path

from harness.errors import canonical
from harness.protocol.format import MODULE
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import PRECISIONS, Option, Runtime
from harness.runtimes.torch import config, search

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class TorchSpec(Runtime):
    title = "PyTorch"
    package = "torch"
    aliases = ("pytorch", "pt")
    colour = "#d55e00"
    backend = "harness.runtimes.torch.backend:Torch"
    profiler = "harness.runtimes.torch.profiler:TorchProfiler"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    converter = "harness.runtimes.torch.aot:convert"
    converts_module = True
    formats = (MODULE,)
    devices = ("cpu", "cuda", "mps", "xpu")
    precisions = PRECISIONS
    sets_threads = generates = True
    environment = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # number GPUs as nvidia-smi does
        "PYTORCH_ENABLE_MPS_FALLBACK": "0",  # or operators would silently move to the CPU
    }
    ignored_variables = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",)
    default_options = {
        "compile": False,
        "channels_last": False,
        "cudnn_benchmark": False,
        "aot": False,
    }
    resolve = staticmethod(config.resolve)
    search_space = staticmethod(search.search_space)

    def converts(self, device: str, precision: str) -> bool:
        """Return False: a module is converted as it is loaded, and only `aot` writes a file."""
        return False

    def backend_for(self, settings: RuntimeSettings) -> str:
        return (
            "harness.runtimes.torch.backend:Packaged" if "conversion" in settings else self.backend
        )

    def why_not_profiled(self, options: Mapping[str, Option]) -> str | None:
        return "a compiled package has no operators to time" if options.get("aot") else None

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        names = (
            "compile",
            "aot",
            "channels_last",
            *(["cudnn_benchmark"] if device == "cuda" else []),
        )
        aliases = {"torch_compile": "compile"}
        name = canonical(key.replace(".", "_"), names, aliases, f"torch-{device} option")
        if isinstance(value, bool):
            return name, value
        if name == "compile":
            return name, canonical(value, _COMPILE_MODES, {}, "torch.compile mode")
        raise ValueError(f"{name} is true or false, not '{value}'")
