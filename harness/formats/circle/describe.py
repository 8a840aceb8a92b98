"""Describe a circle file."""

import math
from pathlib import Path
from typing import Any

from harness.build.requests import Describe, Description
from harness.formats.inspection import Lookups, check_present, describe_files, float_precision
from harness.matrix.axes import Axis, DeclaredInput
from harness.protocol.failures import (
    InvalidError,
    UnavailableError,
    UnsupportedError,
    is_out_of_memory,
)

EXTRA = "'inference-harness[onert]'"
_INPUT_DTYPES = ("float32", "bool", "int8", "uint8", "int16", "int32", "int64")
# Operators whose outputs hold elements of their first input, unchanged.
_PASS_THROUGH_OPS = (
    "broadcast_to", "cast", "expand_dims", "gather", "reshape", "slice", "split", "split_v",
    "squeeze", "strided_slice", "tile", "transpose",
)  # fmt: skip
_LONG_OPERATOR_CODE = 127  # in the old one-byte field, it means "see the new field"


def describe(task: Describe, out: Path) -> Description:
    path = task.model.file
    graph = _Graph(path)
    declared = graph.inputs()
    described = describe_files(task, [path], path, declared, graph.precision())
    notes = list(described.notes)
    for item in declared:
        spec = task.model.inputs.get(item.name)
        pairs = zip(item.shape or [], spec.shape or [] if spec else [], strict=False)
        if any(isinstance(size, int) and size != wanted for size, wanted in list(pairs)[1:]):
            notes.append(f"{item.name}: onert does not check that the graph can take this shape")
    return described.replace(notes=notes)


class _Graph:
    """A circle file's main graph, whose tensors and operators are identified by index."""

    def __init__(self, path: Path) -> None:
        start = check_present(path, "circle")
        if start[4:8] != b"CIR0":
            hint = "; convert TensorFlow Lite with tflite2circle" if start[4:8] == b"TFL3" else ""
            raise InvalidError(f"{path.name} is not a circle model{hint}", "circle")
        if path.suffix != ".circle":
            raise InvalidError(f"onert needs {path.name} to end in .circle; rename it", "circle")
        try:
            from circle_schema import circle
        except ModuleNotFoundError as error:
            remedy = f"pip install {EXTRA}"
            raise UnavailableError(f"{error.name} is not installed", remedy) from error
        try:
            self._model = circle.Model.ModelT.InitFromPackedBuf(path.read_bytes())
            self._graph = self._model.subgraphs[0]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"{path.name} is damaged or cut short; export or download it again"
            raise InvalidError(problem, "circle") from error
        self._types = _enum_names(circle.TensorType.TensorType)
        self._operators = _enum_names(circle.BuiltinOperator.BuiltinOperator)

    def inputs(self) -> list[DeclaredInput]:
        lookups, inputs = self._lookups(), []
        for position, number in enumerate(self._graph.inputs):
            tensor = self._graph.tensors[number]
            name = (tensor.name or b"").decode(errors="replace") or f"input_{position}"
            dtype = self._dtype(tensor)
            check_feedable(name, dtype)
            inputs.append(DeclaredInput(name=name, dtype=dtype, shape=_shape(tensor)))
            if "int" in dtype:
                lookups.mark(inputs[-1], number)
        return inputs

    def precision(self) -> str:
        tensors = self._graph.tensors
        if any(tensor.quantization and tensor.quantization.scale is not None for tensor in tensors):
            return "int8"
        weights = [t for t in tensors if self._model.buffers[t.buffer].data is not None]
        return float_precision((self._dtype(t), math.prod(_sizes(t))) for t in weights)

    def _dtype(self, tensor: Any) -> str:
        return self._types.get(tensor.type, "unknown")

    def _lookups(self) -> Lookups:
        lookups, tensors = Lookups(), self._graph.tensors
        for operator in self._graph.operators or []:
            code = self._model.operatorCodes[operator.opcodeIndex]
            short = code.deprecatedBuiltinCode
            kind = self._operators.get(code.builtinCode if short == _LONG_OPERATOR_CODE else short)
            if kind in _PASS_THROUGH_OPS:
                for result in operator.outputs:
                    lookups.add_flow(operator.inputs[0], result)
            if kind == "gather":
                table, indices = operator.inputs
                lookups.add_table(indices, _sizes(tensors[table])[operator.builtinOptions.axis])
            elif kind == "embedding_lookup":
                indices, table = operator.inputs
                lookups.add_table(indices, _sizes(tensors[table])[0])
        return lookups


def _enum_names(enumeration: type) -> dict[int, str]:
    return {value: name.lower() for name, value in vars(enumeration).items() if name.isupper()}


def _sizes(tensor: Any) -> list[int]:
    return [] if tensor.shape is None else [int(size) for size in tensor.shape]


def _shape(tensor: Any) -> list[Axis]:
    """Return a tensor's shape. A dynamic axis is stored as 1 and marked in the signature."""
    signature = () if tensor.shapeSignature is None else tensor.shapeSignature
    return [int(size) if size >= 0 else None for size in signature] or [*_sizes(tensor)]


def check_feedable(name: str, dtype: str) -> None:
    """Refuse an input of a type that onert's binding does not take."""
    if dtype not in _INPUT_DTYPES:
        raise UnsupportedError(f"the input '{name}' is {dtype}, which onert cannot be fed")
