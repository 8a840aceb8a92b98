"""ONNX Runtime's own format, which only that runtime loads."""

from harness.protocol.format import Format, Reference

FORMAT = Format(
    title="ONNX Runtime's format",
    key="ort",
    suffix=".ort",
    references=[Reference("ONNX Runtime on the CPU", "ort", {"optimization_level": "disable"})],
    describe="harness.formats.ort.describe:describe",
)
