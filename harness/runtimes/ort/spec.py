"""ONNX Runtime: its devices, hosts and options, and what `tune` tries."""

from pathlib import Path

from harness.errors import canonical, suggest
from harness.protocol import quantization
from harness.protocol.quantization import for_generation, int8
from harness.protocol.runtime import WITH_INT4, Option, Runtime, SearchFacts, SearchSpace, Variant
from harness.runtimes.ort import config, wheels

_LEVELS = ("disable", "basic", "extended", "all")
_LEVEL_ALIASES = {
    "none": "disable", "false": "disable", "disabled": "disable", "ort_disable_all": "disable",
    "ort_enable_basic": "basic", "ort_enable_extended": "extended", "ort_enable_all": "all",
}  # fmt: skip
_INT8 = {
    "quantization": ("static", "dynamic", "weights"),
    "calibration": ("minmax", "percentile", "entropy"),
}
_BOOLEANS = {"true": True, "false": False}  # in quotes, some providers would misread them
_SESSION_KEYS = """
    session.disable_cpu_ep_fallback session.disable_double_qdq_remover session.disable_prepacking
    session.disable_quant_qdq session.dynamic_block_base session.enable_quant_qdq_cleanup
    session.force_spinning_stop session.inter_op.allow_spinning session.intra_op.allow_spinning
    session.intra_op_thread_affinities session.qdqisint8allowed session.set_denormal_as_zero
    session.use_device_allocator_for_initializers session.x64quantprecision
    session.qdq_matmulnbits_accuracy_level optimization.disable_specified_optimizers
    optimization.enable_cast_chain_elimination optimization.enable_gelu_approximation
    mlas.enable_gemm_fastmath_arm64_bfloat16
"""
_PROVIDER_KEYS = {
    "cuda": """
        arena_extend_strategy cudnn_conv_algo_search cudnn_conv_use_max_workspace
        cudnn_conv1d_pad_to_nc1d do_copy_in_default_stream enable_cuda_graph fuse_conv_bias
        enable_skip_layer_norm_strict_mode gpu_mem_limit prefer_nhwc sdpa_kernel
        tunable_op_enable tunable_op_tuning_enable use_ep_level_unified_stream
    """,
    "directml": """
        disable_metacommands enable_graph_capture ep.dml.disable_graph_fusion
        ep.dml.disable_memory_arena ep.dml.enable_cpu_sync_spinning
    """,
    "coreml": """
        ModelFormat MLComputeUnits RequireStaticInputShapes EnableOnSubgraphs ModelCacheDirectory
        SpecializationStrategy ProfileComputePlan AllowLowPrecisionAccumulationOnGPU
    """,
    "webgpu": "preferredLayout enableGraphCapture powerPreference validationMode",
}
# Best-case speed-ups. The other providers dequantise, or have no kernel for the type.
_GPU_PRECISION_GAINS = {
    "cuda": {"fp16": 5, "tf32": 3},
    "tensorrt": {"int8": 8, "fp16": 6, "tf32": 3},
    "directml": {"fp16": 3},
    "coreml": {"fp16": 5},  # the Neural Engine takes nothing else
    "webgpu": {"fp16": 3},
}


def _cpu_search_space(facts: SearchFacts) -> SearchSpace:
    # Only static int8 covers convolutions, and its fixed ranges rarely suit a transformer.
    precisions = [
        int8({"quantization": "static"}, 3.5 if facts.images else 2.6, "percentile"),
        int8({"quantization": "dynamic"}, 2 if facts.images else 4),
        Variant("int8", {"quantization": "weights"}, gain=1.5 if facts.images else 3),
    ]
    if facts.generates:
        precisions = for_generation()
    if (facts.architecture or "").lower() in ("arm64", "aarch64"):
        precisions.append(Variant("fp16", gain=2))
    # The last level is the one that changes the memory layout of convolutions.
    levels = [Variant(options={"optimization_level": "extended"}, gain=1.2)] if facts.images else []
    # A session has one pool of `threads` less one, which each client's own thread joins.
    clients = [facts.with_clients(n, facts.cpus - n + 1) for n in facts.clients]
    # Where its threads would only wait for each other, one for each client does better.
    clients += [facts.with_clients(n, 1) for n in facts.clients if facts.cores <= n < facts.cpus]
    return SearchSpace(precisions, [facts.threads + clients, levels])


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
    formats = ("onnx", "ort")
    devices = tuple(config.PROVIDERS)
    device_aliases = {"dml": "directml", "trt": "tensorrt"}
    precisions = WITH_INT4
    sets_threads = generates = True
    environment = {"ORT_DISABLE_TELEMETRY": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    ignored_variables = thread_variables = ("ORT_INTRA_OP_NUM_THREADS",)
    reserved_options = {
        "use_tf32": "precision", "trt_fp16_enable": "precision",
        "intra_op_num_threads": "threads", "device_id": "device",
    }  # fmt: skip
    resolve = staticmethod(config.resolve)
    missing_packages = staticmethod(wheels.missing_packages)
    check_installation = staticmethod(wheels.conflict)
    requirement = staticmethod(wheels.requirement)

    def converts(self, device: str, precision: str) -> bool:
        """Return whether a file is converted. TensorRT converts fp32 to fp16 itself."""
        return precision != "fp32" and (device, precision) != ("tensorrt", "fp16")

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        """Reject unknown options, which ONNX Runtime would silently ignore."""
        if option := quantization.check_option(key, value, **_INT8):
            return option
        if key.lower().replace("isation", "ization").removeprefix("graph_") == "optimization_level":
            return "optimization_level", canonical(value, _LEVELS, _LEVEL_ALIASES, "level")
        known = [
            "optimization_level",
            *_SESSION_KEYS.split(),
            *_PROVIDER_KEYS.get(device, "").split(),
        ]
        # TensorRT rejects what it does not know, and gains keys with every release.
        if key in known or (device == "tensorrt" and key.startswith("trt_")):
            return key, _BOOLEANS.get(str(value).lower(), value) if isinstance(
                value, str
            ) else value
        raise ValueError(
            f"unknown ort-{device} option '{key}'; {suggest(key, [*known, *quantization.KEYS])}"
        )

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        if facts.on_cpu:
            return _cpu_search_space(facts)
        gains = _GPU_PRECISION_GAINS.get(facts.device, {})
        precisions = [Variant(name, gain=gain) for name, gain in gains.items()]
        if facts.generates and facts.device == "cuda":
            precisions += for_generation()
        settings = [facts.sharing] if facts.device in ("cuda", "tensorrt") else []
        if facts.device == "cuda" and facts.images:
            settings.append([Variant(options={"prefer_nhwc": True})])
        return SearchSpace(precisions, settings)
