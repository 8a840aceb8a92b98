"""Define `operator.json`, the exporter's extra facts about an `op:` model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.datamodel import DataModel
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import ModelSpec
from harness.results.recording import Operand

NAME = "operator.json"


class SingleOperator(DataModel):
    type: str
    attributes: dict[str, Any]
    inputs: list[str]  # in the operator's order, with "" for one that is left out
    constants: dict[str, Operand]
    half_files: dict[str, Path]  # by precision: the same node, with its tensors in that type
    half_inputs: list[str]  # the inputs whose type differs in those files


def fed_part(spec: ModelSpec, declared: list[DeclaredInput]) -> ModelSpec:
    """Return the entry without its constants, and without the `dims` that only they use."""
    names = {operand.name for operand in declared}
    fed = {name: operand for name, operand in spec.inputs.items() if name in names}
    constants = [operand for name, operand in spec.inputs.items() if name not in names]
    constant_dims = set(_names([[constant.shape, constant.value] for constant in constants]))
    constant_dims -= set(_names([operand.shape for operand in fed.values()]))
    dims = {name: sizes for name, sizes in spec.dims.items() if name not in constant_dims}
    return spec.replace(inputs=fed, dims=dims)


def _names(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names(item)
