"""The model with which a device shows that it works."""

from pathlib import Path

# A convolution and a matrix product on ones of this shape: it needs cuDNN as well as cuBLAS.
PROBE_MODEL = Path(__file__).with_name("probe.onnx")
PROBE_SHAPE = (1, 1, 4, 4)
