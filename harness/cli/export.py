"""`harness export`"""

from pathlib import Path
from typing import Annotated, Any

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
    from harness.orchestrator.exporting import export_models
    from harness.registry import EXPORT_RUNTIMES
    from harness.system.progress import on_stderr

    is_matrix = Path(source).suffix.lower() in (".yaml", ".yml", ".json")
    given: Path | dict[str, Any] = Path(source) if is_matrix else {"models": [source]}
    matrix = select(
        given,
        batch_sizes=batch_sizes,
        shapes=shapes,
        dims=dims,
        model={"weights": weights, "opset": opset},
        precision=precision,
        targets=targets or ([f"{name}-cpu" for name in EXPORT_RUNTIMES] if precision else None),
    )
    progress, failed = on_stderr(), False
    for written in export_models(matrix, out, progress):
        progress.clear()
        if written.error:
            failed = True
            remedy = written.error.failure.remedy
            progress.notice(
                f"error: {written.what}: {written.error}" + (f"; {remedy}" if remedy else "")
            )
        else:
            print(written.file)
        for note in written.notes:
            progress.notice(f"note: {written.what}: {note}")
    raise typer.Exit(1 if failed else 0)
