"""Define the arguments that say what to measure, for the commands that take a matrix."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.errors import BadInputError

if TYPE_CHECKING:
    from harness.matrix.matrix import Matrix

Source = Annotated[
    Path,
    typer.Argument(
        metavar="MATRIX|MODEL",
        help="A YAML matrix, a model file, or a torchvision, timm or Hugging Face name.",
    ),
]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Only these models, targets or MODEL/TARGET@BATCH cells."),
]
BatchSizes = Annotated[
    list[str] | None,
    typer.Option("--batch-sizes", "--batch-size", "-b", metavar="1,4", help="Batch sizes."),
]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--targets",
        "--target",
        "-t",
        metavar="NAMES",
        help="As ort-cpu,openvino-cpu, or a server's URL.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=SHAPE", help="As x=batch,3,224,224. Repeatable."),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", "--dims", metavar="AXIS=SIZES", help="As length=16,128. Repeatable."),
]
Trials = Annotated[str | None, typer.Option(metavar="N|auto", help="Fresh processes a cell.")]
Runs = Annotated[str | None, typer.Option(metavar="M", help="Timed runs a trial.")]
Data = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Real samples: a table, a folder, or an .npz.")
]
Task = Annotated[
    str | None,
    typer.Option(
        "--task",
        metavar="NAME",
        help="What the model is for, such as embedding; else it is read from the model.",
    ),
]
TextColumns = Annotated[
    list[str] | None,
    typer.Option(
        "--text", metavar="COLUMN", help="The data's column of texts, or two, as query,passage."
    ),
]
LabelColumn = Annotated[
    str | None, typer.Option("--label", metavar="COLUMN", help="The data's column of labels.")
]
MaxDrop = Annotated[
    str | None,
    typer.Option(
        metavar="1%", help="The most quality that a recommendation may lose; 1% by default."
    ),
]
Objective = Annotated[
    str,
    typer.Option(
        "--for",
        metavar="GOAL",
        help="latency, throughput, capacity, ttft, tpot, memory or cold-start.",
    ),
]
MaxLatency = Annotated[str | None, typer.Option(metavar="20ms", help="Limit the mean latency.")]
MaxP99 = Annotated[
    str | None, typer.Option("--max-p99", metavar="50ms", help="Limit the 99th percentile.")
]
MaxTtft = Annotated[
    str | None, typer.Option(metavar="1s", help="Limit the time to a generation's first token.")
]
MaxTpot = Annotated[
    str | None, typer.Option(metavar="100ms", help="Limit the time for each further token.")
]
Generate = Annotated[
    bool, typer.Option("--generate", help="Time whole generations, not one forward pass.")
]
Served = Annotated[
    bool, typer.Option("--served", help="Measure through each deployment's HTTP server.")
]
MaxMemory = Annotated[
    str | None, typer.Option(metavar="500MB", help="Limit the whole process's peak memory.")
]
MaxError = Annotated[
    str | None, typer.Option(metavar="1e-2", help="Limit the output's relative error.")
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="pretrained|FILE", help="For a torchvision, timm or Python model."),
]
Reference = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The Hugging Face model that a GGUF file was made from."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print all that grid.md holds.")]
AverageLast = Annotated[
    str | None, typer.Option(metavar="N", help="How many of the last runs count.")
]
Mode = Annotated[str | None, typer.Option(metavar="full|inference_only", help="What is timed.")]
Resume = Annotated[
    bool, typer.Option("--resume", help="Measure what the run in --out still lacks.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Measure on this Dask scheduler's fleet.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A new or empty folder; else one in results/.")
]


def select(
    source: Path | dict[str, Any],
    *,
    only: list[str] | None = None,
    batch_sizes: list[str] | None = None,
    targets: list[str] | None = None,
    shapes: list[str] | None = None,
    dims: list[str] | None = None,
    precision: list[str] | None = None,
    data: Path | None = None,
    task: str | None = None,
    text: list[str] | None = None,
    label: str | None = None,
    weights: str | None = None,
    reference: str | None = None,
    generate: bool = False,
    model: dict[str, Any] | None = None,
    target: dict[str, list[str] | None] | None = None,
    usual: list[str] | None = None,
    **settings: object,
) -> "Matrix":
    """Load the matrix, with flags overriding its keys, and those of each `model` and `target`."""
    from harness.matrix.reading import load_matrix

    settings |= {"batch_sizes": _split(batch_sizes), "targets": _split(targets)}
    inputs = _pairs("--shape", shapes, "x=batch,3,224,224")
    of_data = {"file": data and data.absolute(), "text": _split(text), "label": label}
    flags = {
        "inputs": {name: {"shape": shape} for name, shape in inputs.items()},
        "dims": _pairs("--dim", dims, "sequence_length=128"),
        "generate": generate,
        "task": task,
        "reference": Path(reference).absolute()
        if reference and Path(reference).is_dir()
        else reference,
        "weights": weights if not weights or weights.isidentifier() else Path(weights).absolute(),
        "data": {key: value for key, value in of_data.items() if value},
    }
    keys = {key: value for key, value in flags.items() if value}
    return load_matrix(
        source,
        settings={key: value for key, value in settings.items() if value is not None},
        model=(model or {}) | keys,
        target={key: _split(value) for key, value in (target or {}).items() if value},
        only=only,
        usual=usual,
        precisions=_split(precision),
    )


def _split(values: list[str] | None) -> list[str] | None:
    return [part.strip() for value in values for part in value.split(",")] if values else None


def _pairs(flag: str, values: list[str] | None, example: str) -> dict[str, str]:
    pairs = [value.rpartition("=") for value in values or []]
    if any(not name or "=" in name for name, _, _ in pairs):
        raise BadInputError(f"{flag}: expected one NAME=VALUE a flag, as in {flag} {example}")
    return {name.strip(): value for name, _, value in pairs}
