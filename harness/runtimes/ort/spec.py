"""ONNX Runtime: its devices, hosts and wheels."""

from pathlib import Path

from harness.protocol.runtime import WITH_INT4, Runtime
from harness.runtimes.ort import config, options, search, wheels


class OnnxRuntimeSpec(Runtime):
    title = "ONNX Runtime"
    package = "onnxruntime"
    aliases = ("onnxruntime", "onnx", "onnx runtime", "onnx-runtime")
    colour = "#2b8fd0"
    backend = "harness.runtimes.ort.backend:OnnxRuntime"
    profiler = "harness.runtimes.ort.profiler:OnnxRuntimeProfiler"
    profile_completer = "harness.runtimes.ort.optimised_graph:complete"
    converter = "harness.runtimes.ort.convert:convert"
    hosts = ("python", "cpp", "csharp")
    host_launcher = "harness.runtimes.ort.native.launch:launcher"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    formats = ("onnx",)
    devices = tuple(config.PROVIDERS)
    device_aliases = {"dml": "directml", "trt": "tensorrt"}
    precisions = WITH_INT4
    sets_threads = generates = True
    environment = {"ORT_DISABLE_TELEMETRY": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    ignored_variables = ("ORT_INTRA_OP_NUM_THREADS",)
    reserved_options = {
        "use_tf32": "precision", "trt_fp16_enable": "precision",
        "intra_op_num_threads": "threads", "device_id": "device",
    }  # fmt: skip
    check_option = staticmethod(options.check_option)
    resolve = staticmethod(config.resolve)
    search_space = staticmethod(search.search_space)
    missing_packages = staticmethod(wheels.missing_packages)
    check_installation = staticmethod(wheels.conflict)
    requirement = staticmethod(wheels.requirement)

    def converts(self, device: str, precision: str) -> bool:
        """Return whether a file is converted. TensorRT converts fp32 to fp16 itself."""
        return precision != "fp32" and (device, precision) != ("tensorrt", "fp16")
