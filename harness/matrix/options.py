"""Runtime options. Runtimes accept many misspellings silently, so they are checked here."""

from harness.errors import suggest
from harness.matrix.field_types import canonical

Option = bool | int | float | str

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_TORCH_ALIASES = {"torch_compile": "compile"}

_LEVELS = ("disable", "basic", "extended", "all")
_LEVEL_ALIASES = {
    "none": "disable", "off": "disable", "disabled": "disable", "ort_disable_all": "disable",
    "ort_enable_basic": "basic", "ort_enable_extended": "extended", "ort_enable_all": "all",
}  # fmt: skip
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
    "directml": "disable_metacommands enable_graph_capture",
    "coreml": """
        ModelFormat MLComputeUnits RequireStaticInputShapes EnableOnSubgraphs ModelCacheDirectory
        SpecializationStrategy ProfileComputePlan AllowLowPrecisionAccumulationOnGPU
    """,
    "webgpu": "preferredLayout enableGraphCapture powerPreference validationMode",
}

_OPENVINO_ALIASES = {"HINT": "PERFORMANCE_HINT", "STREAMS": "NUM_STREAMS"}
_OPENVINO_HINTS = ("latency", "throughput", "cumulative_throughput")
# These have keys of their own, which the grid shows and the output check depends on.
_OWN_KEYS = {
    "INFERENCE_PRECISION_HINT": "precision", "use_tf32": "precision",
    "trt_fp16_enable": "precision", "INFERENCE_NUM_THREADS": "threads",
    "intra_op_num_threads": "threads", "device_id": "device", "DEVICE_ID": "device",
}  # fmt: skip


def checked_options(runtime: str, device: str, options: dict[str, Option]) -> dict[str, Option]:
    """The options under the names that workers know."""
    checked = {}
    for key, value in options.items():
        if own := _OWN_KEYS.get(key) or _OWN_KEYS.get(key.upper()):
            raise ValueError(f"set {key} with the target's `{own}`")
        if runtime not in _CHECKS:
            raise ValueError(f"{runtime} takes no options")
        name, value = _CHECKS[runtime](device, key, value)
        if name in checked:
            raise ValueError(f"{name} is given twice")
        checked[name] = value
    return checked


def _torch(device: str, key: str, value: Option) -> tuple[str, Option]:
    names = ("compile", "channels_last", *(["cudnn_benchmark"] if device == "cuda" else []))
    name = canonical(key.replace(".", "_"), names, _TORCH_ALIASES, f"torch-{device} option")
    if str(value).lower() in _TRUTHS:
        return name, _TRUTHS[str(value).lower()]
    if name == "compile":
        return name, canonical(value, _COMPILE_MODES, {}, "torch.compile mode")
    raise ValueError(f"{name} is true or false, not '{value}'")


def _ort(device: str, key: str, value: Option) -> tuple[str, Option]:
    if key.lower().replace("isation", "ization").removeprefix("graph_") == "optimization_level":
        return "optimization_level", canonical(value, _LEVELS, _LEVEL_ALIASES, "level")
    known = ["optimization_level", *_SESSION_KEYS.split(), *_PROVIDER_KEYS.get(device, "").split()]
    # TensorRT rejects what it does not know, and gains keys with every release.
    if key in known or (device == "tensorrt" and key.startswith("trt_")):
        return key, _TRUTHS.get(str(value).lower(), value)
    raise ValueError(f"unknown ort-{device} option '{key}'; {suggest(key, known)}")


def _openvino(device: str, key: str, value: Option) -> tuple[str, Option]:
    """The device itself lists its properties, so names are checked after probing."""
    name = _OPENVINO_ALIASES.get(key.upper(), key.upper())
    if name == "PERFORMANCE_HINT":
        return name, canonical(value, _OPENVINO_HINTS, {}, "performance hint").upper()
    return name, _TRUTHS.get(str(value).lower(), value)


_CHECKS = {"torch": _torch, "ort": _ort, "openvino": _openvino}
