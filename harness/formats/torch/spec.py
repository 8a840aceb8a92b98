"""PyTorch modules. As a file, one is a program that `torch.export.save` wrote."""

from harness.protocol.format import Format, Reference

FORMAT = Format(
    title="PyTorch",
    key="pt2",
    suffix=".pt2",
    references=[Reference("PyTorch on the CPU", "torch")],
    selections="harness.formats.torch.flattened:selections_of_recipe",
    describe="harness.formats.torch.describe:describe_pt2",
)
