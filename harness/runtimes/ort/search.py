"""What `tune` tries in ONNX Runtime."""

from harness.protocol.quantization import for_generation, int8
from harness.protocol.runtime import SearchFacts, SearchSpace, Variant

# Best-case speed-ups. The other providers dequantise, or have no kernel for the type.
_GPU_PRECISION_GAINS = {
    "cuda": {"fp16": 5, "tf32": 3},
    "tensorrt": {"int8": 8, "fp16": 6, "tf32": 3},
    "directml": {"fp16": 3},
    "webgpu": {"fp16": 3},
}


def search_space(facts: SearchFacts) -> SearchSpace:
    if facts.on_cpu:
        return _cpu_search_space(facts)
    precisions = [
        Variant(name, gain=gain)
        for name, gain in _GPU_PRECISION_GAINS.get(facts.device, {}).items()
    ]
    settings = [facts.sharing] if facts.device in ("cuda", "tensorrt") else []
    if facts.device == "cuda" and facts.images:
        settings.append([Variant(options={"prefer_nhwc": True})])
    return SearchSpace(precisions, settings)


def _cpu_search_space(facts: SearchFacts) -> SearchSpace:
    # Only static int8 covers convolutions, and its fixed ranges rarely suit a transformer.
    precisions = [
        int8({"quantization": "static"}, 3.5 if facts.images else 2.6, "percentile"),
        int8({"quantization": "dynamic"}, 2 if facts.images else 4),
        Variant("int8", {"quantization": "weights"}, gain=1.5 if facts.images else 3),
    ]
    if facts.generates:
        precisions = for_generation(facts)
    if (facts.architecture or "").lower() in ("arm64", "aarch64"):
        precisions.append(Variant("fp16", gain=2))
    # The last level is the one that changes the memory layout of convolutions.
    levels = [Variant(options={"optimization_level": "extended"}, gain=1.2)] if facts.images else []
    return SearchSpace(precisions, [facts.sharing, levels])
