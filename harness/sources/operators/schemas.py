"""Hold an `op:` model's name, inputs and attributes against ONNX's definition of the operator."""

from typing import Any, NoReturn

import numpy as np
import onnx
from onnx.defs import OpSchema

from harness.errors import suggest
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError

_DEFAULT_OPSET = 20  # the newest that DirectML takes
_OPTION = OpSchema.FormalParameterOption
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_PREFERRED = ("float32", "int64", "bool")
_ATTRIBUTE_TYPES = {"INT": int, "FLOAT": float, "STRING": str}
# Other spellings of what the standard calls one thing.
_ALIASES = {"attention": "Attention"}


class Signature:
    def __init__(self, model: ModelSpec) -> None:
        self.name = _ALIASES.get(str(model.op), str(model.op))
        versions = [
            schema.since_version
            for schema in onnx.defs.get_all_schemas_with_history()
            if schema.name == self.name and not schema.domain and not schema.deprecated
        ]
        if not versions:
            _refuse_name(self.name)
        self.opset = model.opset or max(_DEFAULT_OPSET, min(versions))
        if not min(versions) <= self.opset <= (newest := onnx.defs.onnx_opset_version()):
            raise InvalidError(f"{self.name} is in opsets {min(versions)} to {newest}", "opset")
        self.schema = onnx.defs.get_schema(self.name, self.opset)

    def refuse(self, problem: str, *key: str) -> NoReturn:
        raise InvalidError(
            f"{problem.rstrip('.')}; the signature is {_format_signature(self.schema)}", *key
        )

    def ordered(self, given: list[str]) -> list[str]:
        """Order the inputs by ONNX's names if they all have one, and otherwise by position."""
        formal = self.schema.inputs
        names = [parameter.name for parameter in formal]
        if not set(given) <= set(names):
            names = [name.lower() for name in names]
        by_name = {name if name in names else name.lower(): name for name in given}
        ordered = list(given)
        if len(by_name) == len(given) and by_name.keys() <= set(names):
            ordered = [by_name.get(name, "") for name in names]
            while ordered and not ordered[-1]:
                ordered.pop()
        if len(ordered) > self.schema.max_input:
            self.refuse(f"{self.name} has no place for {len(ordered)} inputs", "inputs")
        for position, parameter in enumerate(formal):
            if parameter.option != _OPTION.Optional and not any(ordered[position : position + 1]):
                self.refuse(f"{self.name} needs the input {parameter.name}", "inputs")
        if not ordered:
            self.refuse(f"{self.name} takes no input, so there is nothing to measure", "op")
        return ordered

    def formal(self, position: int) -> Any:
        return self.schema.inputs[min(position, len(self.schema.inputs) - 1)]

    def dtypes(self, position: int) -> list[str]:
        """List the types that an input may have, the most common first."""
        names = [
            spelling[7:-1]
            for spelling in self.formal(position).types
            if spelling.startswith("tensor(")
        ]
        if not names:
            self.refuse(f"the input {self.formal(position).name} is no tensor", "inputs")
        allowed = sorted(_NUMPY_NAMES.get(name, name) for name in names)
        return [*(name for name in _PREFERRED if name in allowed), *allowed]

    def outputs(self, parts: int | None) -> list[str]:
        """List the required outputs, or else the first. Only Split has `parts`."""
        first, *others = self.schema.outputs
        if parts:
            return [f"output_{number}" for number in range(parts)]
        return [first.name, *(output.name for output in others if output.option == _OPTION.Single)]

    def attributes(self, given: dict[str, Any]) -> dict[str, Any]:
        known = self.schema.attributes
        for name in given.keys() - known.keys():
            problem = f"{self.name} has no attribute {name}; {suggest(name, known)}"
            self.refuse(problem, "attributes", name)
        for name in known.keys() - given.keys():
            if known[name].required:
                self.refuse(f"{self.name} needs the attribute {name}", "attributes")
        return {name: self._convert_attribute(name, value) for name, value in given.items()}

    def _convert_attribute(self, name: str, value: Any) -> Any:
        kind = self.schema.attributes[name].type.name
        convert = _ATTRIBUTE_TYPES.get(kind.removesuffix("S"))
        if convert is None and kind != "TENSOR":
            self.refuse(f"{name} is a {kind.lower()}: give the model as a file", "attributes", name)
        is_list = kind.endswith("S")
        try:
            if convert is None:
                return np.array(value, np.float32, ndmin=1).tolist()
            items = value if isinstance(value, list) and is_list else [value]
            typed = [convert(item) for item in items]  # YAML reads 1e-5 as text
            if convert is not float and typed != items:
                raise ValueError(value)
        except (TypeError, ValueError, OverflowError):
            self.refuse(f"{name} takes {kind.lower()}, not {value}", "attributes", name)
        return typed if is_list else typed[0]


def _refuse_name(name: str) -> NoReturn:
    known = {op.name: op for op in onnx.defs.get_all_schemas() if not op.domain}
    hint = suggest(name, sorted(known))
    if nearest := next((op for op in known if f"'{op}'" in hint), None):
        hint += f" Its signature is {_format_signature(known[nearest])}"
    raise InvalidError(f"ONNX has no operator {name}; {hint}", "op")


def _format_signature(schema: Any) -> str:
    """Format a schema, as in `TopK(X, K; axis: int, largest: int) -> Values, Indices`."""
    forms = {_OPTION.Single: "{}", _OPTION.Optional: "[{}]", _OPTION.Variadic: "{}..."}
    inputs, outputs = (
        ", ".join(forms[parameter.option].format(parameter.name) for parameter in side)
        for side in (schema.inputs, schema.outputs)
    )
    attributes = ", ".join(
        f"{name}: {parameter.type.name.lower()}"
        for name, parameter in sorted(schema.attributes.items())
    )
    return f"{schema.name}({'; '.join(filter(None, (inputs, attributes)))}) -> {outputs}"
