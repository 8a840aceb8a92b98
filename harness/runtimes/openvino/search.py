"""What `tune` tries in OpenVINO."""

from harness.protocol.quantization import for_generation, int8
from harness.protocol.runtime import SearchFacts, SearchSpace, Variant


def search_space(facts: SearchFacts) -> SearchSpace:
    precisions = [
        int8({}, 4.5, "percentile"),
        Variant("bf16", gain=3),
        Variant("fp16", gain=3),
        # Convolutions get their weights back in floats, and gain nothing.
        Variant("int8", {"quantization": "weights"}, gain=1.5 if facts.images else 3.5),
    ]
    precisions = [variant for variant in precisions if facts.computes_in(str(variant.precision))]
    if facts.generates:
        precisions = [
            variant for variant in precisions if variant.precision != "int8"
        ] + for_generation(facts)
    # With `concurrency` the hint is THROUGHPUT, which chooses the streams unless they are given.
    loads = [Variant(concurrency=count, gain=2) for count in facts.clients]
    loads += [Variant(options={"NUM_STREAMS": n}, concurrency=n, gain=2) for n in facts.clients]
    hyperthreaded = facts.on_cpu and facts.cpus > facts.cores
    return SearchSpace(
        precisions,
        [
            [variant for variant in facts.threads if variant.threads != facts.cpus] + loads,
            [Variant(options={"ENABLE_HYPER_THREADING": True})] if hyperthreaded else [],
        ],
    )
