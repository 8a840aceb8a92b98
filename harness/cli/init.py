"""`harness init`"""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from harness.errors import BadInputError

SCHEMA_FILE = "matrix.schema.json"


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
