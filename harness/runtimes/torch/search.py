"""What `tune` tries in PyTorch."""

from harness.protocol.runtime import SearchFacts, SearchSpace, Variant

_SEARCHED_COMPILE_MODES: dict[str, list[bool | str]] = {
    "cpu": [True],
    "cuda": [True, "reduce-overhead"],
}


def search_space(facts: SearchFacts) -> SearchSpace:
    gains = {"bf16": 3, "fp16": 3} if facts.on_cpu else {"fp16": 6, "bf16": 5, "tf32": 3}
    precisions = [Variant(p, gain=gain) for p, gain in gains.items() if facts.computes_in(p)]
    if facts.on_cpu:  # it covers Linear layers only
        precisions.append(Variant("int8", gain=1.5 if facts.images else 3))
    modes = [] if facts.generates else _SEARCHED_COMPILE_MODES.get(facts.device, [])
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
