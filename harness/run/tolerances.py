"""The largest relative L2 error that a correct runtime shows at each precision."""

TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1, "int8": 3e-1}
