"""TensorFlow Lite files, which LiteRT runs."""

from harness.protocol.format import Format, Reference

RUNTIME_PACKAGES = ("ai-edge-litert>=2.3", "ai-edge-quantizer>=0.10")

FORMAT = Format(
    title="TFLite",
    key="tflite",
    suffix=".tflite",
    references=[Reference("LiteRT without its delegate", "litert", {"xnnpack": False})],
    describe="harness.formats.tflite.describe:describe",
    describe_packages=RUNTIME_PACKAGES,
    export="harness.formats.tflite.export:export",
    export_packages=("litert-torch==0.10.*", "torch==2.14.*", "torchvision"),
    static=True,
)
