"""Export a PyTorch module to a TFLite file, at fixed sizes."""

from pathlib import Path

import litert_torch
import torch

from harness.build.requests import Export, Exported
from harness.data import generate
from harness.formats.torch.flattened import Flattened, as_tensors, converting


def export(task: Export, out: Path) -> Exported:
    module, file = Flattened(task.recipe), Path("model.tflite")
    example = as_tensors(generate.arrays(task.inputs, task.checks[0], task.recipe.seed))
    with converting("TFLite"), torch.no_grad():
        converted = litert_torch.convert(module, example)
    converted.export(str(out / file))
    return Exported(file=file)
