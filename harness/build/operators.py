"""Handle what is special to an `op:` model when its cells are planned and prepared."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.build import operator_facts as operator
from harness.build.artifacts import Artifacts
from harness.build.cells import Artifact, Group, PlannedCell, PreparedColumn
from harness.build.exporter import Exporter
from harness.build.models import Described
from harness.protocol.failures import UnsupportedError
from harness.protocol.format import MODULE
from harness.results.profiles.costs import cost_of
from harness.results.recording import Node, Operand
from harness.tensors import Tensor

_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_PIECE = 2**20  # elements


def _facts(model: Described) -> operator.SingleOperator:
    return operator.SingleOperator.model_validate_json((model.folder / operator.NAME).read_bytes())


def in_half_precision(
    exporter: Exporter,
    artifacts: Artifacts,
    model: Described,
    cell: PlannedCell,
    groups: list[Group],
) -> tuple[Artifact, list[list[Tensor]]] | None:
    """Return the node and its inputs in the target's type, so that no cast around it is timed."""
    precision, name = cell.precision, str(model.spec.format_for(cell.target.runtime_spec))
    if not model.spec.op or precision not in _DTYPES or model.description.precision != "fp32":
        return None
    facts = _facts(model)
    if precision not in facts.half_files and not (facts.half_inputs and name == MODULE):
        reason = f"ONNX does not define {facts.type} on these inputs in {precision}"
        raise UnsupportedError(reason, remedy="a later `opset` may")
    artifact = artifacts.in_format(name, cell.key.batch_size)
    if artifact.recipe:
        artifact.recipe = replace(artifact.recipe, bfloat16=precision == "bf16")
    else:
        artifact.path, artifact.precision = model.folder / facts.half_files[precision], precision
        artifact.content += f"-{precision}"
    inputs = [
        [
            _converted(exporter, tensor, _DTYPES[precision])
            if tensor.name in facts.half_inputs
            else tensor
            for tensor in group.inputs
        ]
        for group in groups
    ]
    return artifact, inputs


def _converted(exporter: Exporter, tensor: Tensor, dtype: str) -> Tensor:
    def build(out: Path) -> None:
        with tensor.file.open("rb") as source, (out / "input.bin").open("wb") as copy:
            while (piece := np.fromfile(source, np.float32, _PIECE)).size:
                if dtype == "float16":
                    piece.astype(np.float16).tofile(copy)
                else:  # the upper half, rounded to the nearest even
                    bits = piece.view(np.uint32)
                    ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tofile(copy)

    folder = exporter.entry("inputs", [exporter.by_content(tensor.file), dtype], build)
    return tensor.replace(dtype=dtype, file=folder / "input.bin")


def costs(model: Described, column: PreparedColumn) -> dict[str, int | None]:
    """Return an operator's FLOPs and bytes for one run, as a weighted mean over the groups."""
    if not model.spec.op:
        return {}
    facts = _facts(model)
    totals: dict[str, float | None] = dict.fromkeys(("flops", "moved_bytes", "half_moved_bytes"), 0)
    for group in column.groups:
        given = facts.constants | {tensor.name: _operand(tensor) for tensor in group.inputs}
        node = Node(
            type=facts.type,
            attributes=facts.attributes,
            inputs=[given.get(name) for name in facts.inputs],
            outputs=[_operand(tensor) for tensor in group.reference],
        )
        floats = [tensor.dtype == "float32" for tensor in group.reference]
        half = {
            "inputs": _halved(node.inputs, [name in facts.half_inputs for name in facts.inputs]),
            "outputs": _halved(list(node.outputs), floats),
        }
        group_costs = cost_of(node).flops, _moved(node), _moved(node.replace(**half))
        share = group.info.weight / sum(group.info.weight for group in column.groups)
        for (name, total), cost in zip(list(totals.items()), group_costs, strict=True):
            totals[name] = None if total is None or cost is None else total + share * cost
    if not facts.half_files:
        totals["half_moved_bytes"] = None
    return {name: None if total is None else round(total) for name, total in totals.items()}


def _operand(tensor: Tensor) -> Operand:
    item_bytes = {"bfloat16": 2, "string": 0}.get(tensor.dtype)
    bits = 8 * (np.dtype(tensor.dtype).itemsize if item_bytes is None else item_bytes)
    return Operand(shape=tensor.shape, bits=bits or None)


def _halved(operands: list[Operand | None], chosen: list[bool]) -> list[Operand | None]:
    return [
        operand.replace(bits=16) if operand and halve else operand
        for operand, halve in zip(operands, chosen, strict=True)
    ]


def _moved(node: Node) -> int | None:
    cost = cost_of(node)
    if cost.bytes_read is None or cost.bytes_written is None:
        return None
    return cost.bytes_read + cost.bytes_written
