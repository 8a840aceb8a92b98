"""The options of an ONNX Runtime target. It accepts many misspellings silently, so we check."""

from harness.errors import canonical, suggest
from harness.protocol import quantization
from harness.protocol.runtime import Option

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


def check_option(device: str, key: str, value: Option) -> tuple[str, Option]:
    if option := quantization.check_option(key, value, **_INT8):
        return option
    if key.lower().replace("isation", "ization").removeprefix("graph_") == "optimization_level":
        return "optimization_level", canonical(value, _LEVELS, _LEVEL_ALIASES, "level")
    known = ["optimization_level", *_SESSION_KEYS.split(), *_PROVIDER_KEYS.get(device, "").split()]
    # TensorRT rejects what it does not know, and gains keys with every release.
    if key in known or (device == "tensorrt" and key.startswith("trt_")):
        return key, _BOOLEANS.get(str(value).lower(), value) if isinstance(value, str) else value
    raise ValueError(
        f"unknown ort-{device} option '{key}'; {suggest(key, [*known, *quantization.KEYS])}"
    )
