"""`harness export`"""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.selection import BatchSizes, Dims, Shapes, Targets, select


def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|MATRIX",
            help="A torchvision name, file.py:function, a model file, or a YAML matrix.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    precision: Annotated[
        list[str] | None, typer.Option(metavar="fp16,int8", help="Lower precisions to write too.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="pretrained, or a state-dict or safetensors file.")
    ] = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset; 18 unless given.")] = None,
    batch_sizes: BatchSizes = None,
    targets: Targets = None,
    shapes: Shapes = None,
    dims: Dims = None,
) -> None:
    """Write a model as ONNX and OpenVINO IR, or as the file that another target runs."""
    from harness.matrix.naming import is_matrix_file
    from harness.orchestrator.exporting import export_models
    from harness.registry import EXPORT_RUNTIMES
    from harness.system.progress import shown

    matrix = select(
        Path(source) if is_matrix_file(Path(source)) else {"models": [source]},
        batch_sizes=batch_sizes,
        shapes=shapes,
        dims=dims,
        model={"weights": weights, "opset": opset},
        precision=precision,
        targets=targets or ([f"{name}-cpu" for name in EXPORT_RUNTIMES] if precision else None),
    )
    failed = False
    with shown() as progress:
        for written in export_models(matrix, out, progress, targets_named=bool(targets)):
            progress.clear()
            if written.file:
                print(written.file)
            if error := written.error:
                failed = True
                remedy = f"; {error.failure.remedy}" if error.failure.remedy else ""
                progress.notice(f"error: {written.what}: {error}{remedy}")
            for note in written.notes:
                progress.notice(f"note: {written.what}: {note}")
    raise typer.Exit(1 if failed else 0)
