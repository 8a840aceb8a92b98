"""ONNX files."""

from pathlib import Path

from harness.protocol.format import Format, Reference

# Tests that a device works. It has a convolution and a matrix product, to need cuDNN and cuBLAS.
PROBE_MODEL = Path(__file__).with_name("probe.onnx")
PROBE_SHAPE = (1, 1, 4, 4)
FORMAT = Format(
    title="ONNX",
    key="onnx",
    suffix=".onnx",
    references=[
        Reference("ONNX Runtime on the CPU, unoptimised", "ort", {"optimization_level": "disable"}),
        Reference("OpenVINO on the CPU", "openvino"),
    ],
    describe="harness.formats.onnx.files:describe",
    usual_files=("model.onnx", "onnx/model.onnx", "model_quantized.onnx", "model_optimized.onnx"),
    export="harness.formats.onnx.export:export",
    export_decoder="harness.formats.onnx.decoder:export",
    selections="harness.formats.onnx.running:selections",
    copy="harness.formats.onnx.files:copy",
    reshape="harness.formats.onnx.files:reshape",
)
