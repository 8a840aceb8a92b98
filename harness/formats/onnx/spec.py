"""ONNX files."""

from harness.protocol.format import Format, Reference

FORMAT = Format(
    title="ONNX",
    key="onnx",
    suffix=".onnx",
    references=[
        Reference("ONNX Runtime on the CPU, unoptimised", "ort", {"optimization_level": "disable"}),
        Reference("OpenVINO on the CPU", "openvino"),
    ],
    describe="harness.formats.onnx.files:describe",
    export="harness.formats.onnx.export:export",
    export_decoder="harness.formats.onnx.decoder:export",
    selections="harness.formats.onnx.running:selections",
    copy="harness.formats.onnx.files:copy",
    reshape="harness.formats.onnx.files:reshape",
)
