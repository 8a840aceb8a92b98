"""OpenVINO: its devices, hosts and options, and what `tune` tries."""

from dataclasses import replace
from pathlib import Path

from harness.errors import canonical
from harness.protocol import quantization
from harness.protocol.quantization import for_generation, int8
from harness.protocol.runtime import WITH_INT4, Option, Runtime, SearchFacts, SearchSpace, Variant
from harness.runtimes.openvino import config

_OPTION_ALIASES = {"HINT": "PERFORMANCE_HINT", "STREAMS": "NUM_STREAMS"}
_INT8 = {"quantization": ("static", "weights"), "calibration": ("minmax", "percentile")}
_HINTS = ("latency", "throughput", "cumulative_throughput")


class OpenVinoSpec(Runtime):
    title = "OpenVINO"
    package = "openvino"
    aliases = ("ov",)
    colour = "#009e73"
    backend = "harness.runtimes.openvino.backend:OpenVino"
    profiler = "harness.runtimes.openvino.profiler:OpenVinoProfiler"
    converter = "harness.runtimes.openvino.convert:convert"
    converted_format = "ir"
    hosts = ("python", "cpp")
    host_launcher = "harness.runtimes.openvino.native.launch:launcher"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    formats = ("onnx", "ir")
    devices = ("cpu", "gpu", "npu")
    precisions = WITH_INT4
    sets_threads = generates = True
    environment = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    reserved_options = {
        "inference_precision_hint": "precision", "inference_num_threads": "threads",
        "device_id": "device",
    }  # fmt: skip
    resolve = staticmethod(config.resolve)

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        """Normalise an option. Its name is checked later, against the probed device's list."""
        if option := quantization.check_option(key, value, **_INT8):
            return option
        name = _OPTION_ALIASES.get(key.upper(), key.upper())
        if name == "PERFORMANCE_HINT":
            return name, canonical(value, _HINTS, {}, "performance hint").upper()
        return name, value

    def converts(self, device: str, precision: str) -> bool:
        """Return whether a file is converted. For bf16 the compiler rounds the weights itself."""
        return precision in ("fp16", "int8", "int4")

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        precisions = [
            int8({}, 4.5, "percentile"),
            Variant("bf16", gain=3),
            Variant("fp16", gain=3),
            # Convolutions get their weights back in floats, and gain nothing.
            Variant("int8", {"quantization": "weights"}, gain=1.5 if facts.images else 3.5),
        ]
        precisions = [
            variant for variant in precisions if facts.computes_in(str(variant.precision))
        ]
        if facts.generates:
            precisions = [variant for variant in precisions if variant.precision != "int8"]
            precisions += for_generation() if facts.on_cpu else []
        # With `concurrency` the hint is THROUGHPUT, which picks the number of streams by default.
        loads = list(map(facts.with_clients, facts.clients))
        loads += [replace(load, options={"NUM_STREAMS": load.concurrency or 1}) for load in loads]
        hyperthreaded = facts.on_cpu and facts.cpus > facts.cores
        threads = [variant for variant in facts.threads if (variant.threads or 0) <= facts.cores]
        siblings = [Variant(options={"ENABLE_HYPER_THREADING": True})] if hyperthreaded else []
        return SearchSpace(precisions, [threads + loads, siblings])
