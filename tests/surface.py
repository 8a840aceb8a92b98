"""What programs can see of a release: flags, matrix keys, fields of JSON and CSV, Python names.

`python tests/surface.py` prints it for the harness that Python finds.
"""

import inspect
import json
import tempfile
from pathlib import Path

import typer
from support import harness

import harness as api
from harness.cli.main import app

STORED = Path(__file__).with_name("format1_wide")


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        yield f"{name} takes {len(arguments)} arguments"
        options = (param for param in command.params if param not in arguments)
        yield from (f"{name} {flag}" for option in options for flag in option.opts)


def matrix_keys(folder):
    harness("init", folder / "matrix.yaml")
    schema = json.loads((folder / "matrix.schema.json").read_bytes())
    parts = {"matrix": schema, **schema["$defs"]}
    return [f"{name}.{key}" for name, part in parts.items() for key in part["properties"]]


def fields(value, path):
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, path)


def outputs(folder):
    run = STORED / "run"
    harness("report", run, "--out", folder)
    yield from fields(json.loads((folder / "results.json").read_bytes()), "results")
    header = (folder / "grid.csv").read_text(encoding="utf-8").splitlines()[0]
    yield from (f"grid.csv column {at} is {name}" for at, name in enumerate(header.split(",")))
    for command in (["pick", run], ["pick", run, "--max-latency", "1ns"], ["compare", run, run]):
        yield from fields(json.loads(harness(*command, "--json").stdout), command[0])


def python_names():
    yield from api.__all__
    for function in (api.measure, api.measure_model, api.load, api.Results.cell):
        for at, parameter in enumerate(inspect.signature(function).parameters.values()):
            place = f" at {at}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{function.__name__}({parameter.name}{place})"


def surface(folder):
    return {*flags(), *matrix_keys(folder / "a"), *outputs(folder / "b"), *python_names()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(surface(Path(scratch))), sep="\n")
