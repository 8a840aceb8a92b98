"""PyTorch: its devices and options, and what `tune` tries."""

from collections.abc import Mapping
from pathlib import Path

from harness.errors import canonical
from harness.protocol.format import MODULE
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import PRECISIONS, Option, Runtime, SearchFacts, SearchSpace, Variant
from harness.runtimes.torch import config

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_TUNED_MODES: dict[str, list[bool | str]] = {"cpu": [True], "cuda": [True, "reduce-overhead"]}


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
    thread_variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    default_options = dict.fromkeys(("compile", "channels_last", "cudnn_benchmark", "aot"), False)
    resolve = staticmethod(config.resolve)

    def converts(self, device: str, precision: str) -> bool:
        """Return False: a module is converted as it is loaded, and only `aot` writes a file."""
        return False

    def backend_for(self, settings: RuntimeSettings) -> str:
        packaged = "harness.runtimes.torch.backend:Packaged"
        return packaged if "conversion" in settings else self.backend

    def needs_compiler(self, settings: RuntimeSettings) -> bool:
        return bool(settings.get("compile_mode"))

    def why_not_profiled(self, options: Mapping[str, Option]) -> str | None:
        return "a compiled package has no operators to time" if options.get("aot") else None

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        names = ["compile", "aot", "channels_last"]
        if device == "cuda":
            names.append("cudnn_benchmark")
        aliases = {"torch_compile": "compile"}
        name = canonical(key.replace(".", "_"), names, aliases, f"torch-{device} option")
        if isinstance(value, bool):
            return name, value
        if name == "compile":
            return name, canonical(value, _COMPILE_MODES, {}, "torch.compile mode")
        raise ValueError(f"{name} is true or false, not '{value}'")

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        gains = {"bf16": 3, "fp16": 3} if facts.on_cpu else {"fp16": 6, "bf16": 5, "tf32": 3}
        precisions = [Variant(p, gain=gain) for p, gain in gains.items() if facts.computes_in(p)]
        if facts.on_cpu:  # it covers Linear layers only
            precisions.append(Variant("int8", gain=1.5 if facts.images else 3))
        modes = [] if facts.generates else _TUNED_MODES.get(facts.device, [])
        settings = [
            facts.sharing if facts.device != "mps" else [],
            [Variant(options={"compile": mode}, gain=1.6 if facts.on_cpu else 4) for mode in modes]
            + [Variant(options={"aot": True}, gain=2.2 if facts.on_cpu else 4)] * bool(modes),
        ]
        if facts.images:
            settings.append([Variant(options={"channels_last": True}, gain=1.6)])
        if facts.images and facts.device == "cuda":
            settings.append([Variant(options={"cudnn_benchmark": True})])
        return SearchSpace(precisions, settings)
