"""Define the commands that prepare for measuring: `devices`, `export`, `cache` and `init`."""

from collections import defaultdict
from contextlib import nullcontext
from enum import StrEnum
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import BatchSizes, Dims, Shapes, Targets, Weights, select
from harness.errors import BadInputError, suggest

SCHEMA_FILE = "matrix.schema.json"


def devices() -> None:
    """List the targets that this machine can run, and for the rest why not."""
    from rich.console import Console

    from harness.commands.devices import take_inventory
    from harness.report.devices import print_devices
    from harness.system.progress import shown

    with shown() as progress:
        inventory = take_inventory(progress)
    print_devices(*inventory, Console())


def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|MATRIX",
            help="A YAML matrix, a model file, or a torchvision, timm or Hugging Face name.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    precision: Annotated[
        list[str] | None, typer.Option(metavar="fp16,int8", help="Lower precisions to write too.")
    ] = None,
    weights: Weights = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset; 18 unless given.")] = None,
    batch_sizes: BatchSizes = None,
    targets: Targets = None,
    shapes: Shapes = None,
    dims: Dims = None,
) -> None:
    """Write a model as ONNX and OpenVINO IR, or as the file that another target runs."""
    from harness.commands.export import export_models
    from harness.matrix.naming import is_matrix_file, one_model
    from harness.registry import EXPORT_RUNTIMES
    from harness.system.progress import shown

    named = (one_model(Path(source)) or {}).get("models")
    matrix = select(
        Path(source) if is_matrix_file(Path(source)) else {"models": named or [source]},
        batch_sizes=batch_sizes,
        shapes=shapes,
        dims=dims,
        weights=weights,
        model={"opset": opset},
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
                remedy = f"; {error.remedy}" if error.remedy else ""
                progress.notice(f"error: {written.what}: {error}{remedy}")
            for note in written.notes:
                progress.notice(f"note: {written.what}: {note}")
    raise typer.Exit(1 if failed else 0)


class Action(StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
    kinds: Annotated[
        list[str] | None,
        typer.Argument(help="Only these kinds, as listed: environment, host, ..."),
    ] = None,
) -> None:
    """List or clear the stored exports, inputs, environments and hosts."""
    from harness.system.lock import machine_reserved
    from harness.system.progress import shown

    # A running command uses its entries until it ends.
    with (
        shown() as progress,
        machine_reserved(progress) if action is Action.CLEAR else nullcontext(),
    ):
        _perform(action, kinds)


def _perform(action: Action, kinds: list[str] | None) -> None:
    from rich.filesize import decimal

    from harness.system.cache import default_root, remove, stored

    root = default_root()
    entries = stored(root)
    present = sorted({entry.kind for entry in entries})
    if unknown := [kind for kind in kinds or [] if kind not in present]:
        raise BadInputError(*(f"the cache has no '{k}'; {suggest(k, present)}" for k in unknown))
    entries = [entry for entry in entries if not kinds or entry.kind in kinds]

    if action is Action.CLEAR:
        kept = [entry for entry in entries if not remove(entry)]
        freed = sum(entry.size_bytes for entry in entries if entry not in kept)
        print(f"removed {_entries(len(entries) - len(kept))}, {decimal(freed)}, from {root}")
        for entry in kept:
            typer.echo(f"error: {entry.folder} is in use, or cannot be deleted", err=True)
        raise typer.Exit(1 if kept else 0)

    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for entry in entries:
        rows[entry.kind, entry.about].append(entry.size_bytes)
    for (kind, about), sizes in sorted(rows.items()):
        print(f"{kind:<16}{_entries(len(sizes)):>12}{decimal(sum(sizes)):>12}  {about}".rstrip())
    total = sum(entry.size_bytes for entry in entries)
    print(f"{_entries(len(entries))}, {decimal(total)}, in {root}")


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"


def init(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("matrix.yaml"),
) -> None:
    """Write a commented starter matrix, and its JSON Schema for editors."""
    from harness.matrix.schema import json_schema

    path = path / "matrix.yaml" if path.is_dir() else path
    starter = files("harness.matrix").joinpath("starter.yaml").read_text(encoding="utf-8")
    if path.exists():
        raise BadInputError(f"{path}: exists already, and is left as it is; name another file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(starter, encoding="utf-8")
        if not path.with_name(SCHEMA_FILE).exists():
            path.with_name(SCHEMA_FILE).write_text(json_schema(), encoding="utf-8")
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}") from None
    print(f"wrote {path}; edit it, then: harness run {path}")
