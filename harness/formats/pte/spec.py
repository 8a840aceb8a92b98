"""ExecuTorch programs."""

from harness.protocol.format import Format, Reference

# ExecuTorch links one release of PyTorch, and does not declare it.
TORCH = "torch==2.14.*"
PACKAGES = ("executorch==1.5.*", TORCH, "torchvision")

FORMAT = Format(
    title="ExecuTorch",
    key="pte",
    suffix=".pte",
    references=[Reference("ExecuTorch on the CPU", "executorch")],
    describe="harness.formats.pte.describe:describe",
    export="harness.formats.pte.export:export",
    export_packages=PACKAGES,
    static=True,
)
