"""Load image models from torchvision and timm."""

from pathlib import Path

from harness.formats.torch.checkpoints import bare_key
from harness.formats.torch.weights import checked_state
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import ModelSpec

PRETRAINED = ("pretrained", "default")


def classes_in(path: Path) -> dict[str, int]:
    """Read a fine-tuned classifier's number of classes from its last layer."""
    state = checked_state(path)
    heads = ("fc.", "head.", "heads.", "classifier.")
    layers = [key for key in state if bare_key(key).startswith(heads) and "weight" in key]
    return {"num_classes": len(state[max(layers)])} if layers else {}


def picture(model: ModelSpec, size: list[int]) -> DeclaredInput:
    """Declare an image model's one input, under the name that the matrix gives it."""
    name = next(iter(model.inputs)) if len(model.inputs) == 1 else "input"
    return DeclaredInput(name=name, dtype="float32", shape=["batch", *size], fill="normal")
