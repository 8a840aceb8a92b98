"""OpenVINO's intermediate representation: a graph in XML, with its weights beside it."""

from harness.protocol.format import Format, Reference

FORMAT = Format(
    title="OpenVINO IR",
    key="openvino",
    suffix=".xml",
    references=[Reference("OpenVINO on the CPU", "openvino")],
    describe="harness.formats.ir.files:describe",
    usual_files=("openvino_model.xml", "openvino/openvino_model.xml"),
)
