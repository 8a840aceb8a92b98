"""The largest relative L2 error that a correct runtime shows at each precision.

Each lies above the errors measured on real weights, which docs/models.md lists.
"""

TOLERANCES = {
    "fp32": 1e-3,  # measured: 1.4e-6, and 3e-5 on a seeded inception_v3
    "tf32": 1e-2,  # not measured: it has fp16's ten bits, and sums in fp32
    "fp16": 2e-2,  # measured: 1.8e-3 on a CPU, which sums in fp32 where a GPU may not
    "bf16": 1e-1,  # measured: 1.5e-2
    "int8": 4e-1,  # measured: 0.32
    "int4": 6e-1,
}
