"""What torchvision and timm have in common."""

from pathlib import Path

from harness.formats.torch.checkpoints import bare_key
from harness.formats.torch.weights import checked_state
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import ModelSpec

PRETRAINED = ("pretrained", "default")


def classes_in(path: Path) -> dict[str, int]:
    """A fine-tuned classifier ends in a layer with a row for each of its own classes."""
    state = checked_state(path)
    heads = ("fc.", "head.", "heads.", "classifier.")
    layers = [key for key in state if bare_key(key).startswith(heads) and "weight" in key]
    return {"num_classes": len(state[max(layers)])} if layers else {}


def picture(model: ModelSpec, size: list[int]) -> DeclaredInput:
    """An image model's one input, under the name that the matrix gives it."""
    name = next(iter(model.inputs)) if len(model.inputs) == 1 else "input"
    return DeclaredInput(name=name, dtype="float32", shape=["batch", *size], fill="normal")
