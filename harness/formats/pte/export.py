"""Export a PyTorch module to an ExecuTorch program for XNNPACK, at fixed sizes."""

from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from harness.build.requests import Export, Exported
from harness.data import generate
from harness.formats.torch.flattened import Flattened, as_tensors, converting


def export(task: Export, out: Path) -> Exported:
    example = as_tensors(generate.arrays(task.inputs, task.checks[0], task.recipe.seed))
    return Exported(file=Path(write(Flattened(task.recipe), example, out).name))


def write(module: Any, example: tuple[Any, ...], out: Path) -> Path:
    with converting("ExecuTorch"), torch.no_grad():
        exported = torch.export.export(module, example)
        lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        program = lowered.to_executorch()
    with (out / "model.pte").open("wb") as file:
        program.write_to_file(file)
    return out / "model.pte"
