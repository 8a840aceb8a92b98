"""OpenVINO: its devices, hosts and options."""

from pathlib import Path

from harness.errors import canonical
from harness.protocol import quantization
from harness.protocol.runtime import WITH_INT4, Option, Runtime
from harness.runtimes.openvino import config, search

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
    search_space = staticmethod(search.search_space)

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
