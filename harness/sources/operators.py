"""Build a model of one ONNX node from an `op:` entry, validated against the operator's schema."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from harness import digests
from harness.build import operator_facts as operator
from harness.build.requests import Describe, Description
from harness.data import declarations, generate
from harness.data import values as data
from harness.errors import suggest
from harness.formats.onnx.running import run_once
from harness.formats.torch import operators as torch_operators
from harness.matrix.axes import Axis, DeclaredInput
from harness.matrix.models import InputSpec, ModelSpec
from harness.matrix.shapes import ShapeError, resolve_shapes
from harness.protocol.failures import InvalidError, is_out_of_memory, one_line
from harness.protocol.job import Recipe
from harness.protocol.tensors import Array
from harness.results.recording import Operand

_HALF_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_MAX_TEST_RUN_SIZE = 2**26  # elements
# Others get normal values: with positive ones alone, a Relu that did nothing would pass the check.
_POSITIVE_ONLY = """
    Acos Asin Atanh BatchNormalization Div Log Mod Pow Reciprocal ReduceLogSum ReduceProd Sqrt
"""
_FOLDED = ("Shape", "Size")
_DEFAULT_OPSET = 20  # the newest that DirectML takes
_OPTION = OpSchema.FormalParameterOption
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_PREFERRED = ("float32", "int64", "bool")
_ATTRIBUTE_TYPES = {"INT": int, "FLOAT": float, "STRING": str}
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
        signature = _format_signature(self.schema)
        raise InvalidError(f"{problem.rstrip('.')}; the signature is {signature}", *key)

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
        types = self.formal(position).types
        names = [name[len("tensor(") : -1] for name in types if name.startswith("tensor(")]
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


@dataclass(frozen=True)
class _OneNode:
    signature: Signature
    attributes: dict[str, Any]
    order: list[str]
    declared: list[DeclaredInput]
    constants: dict[str, Array]

    def model(self, shapes: dict[str, list[Axis]], in_half: dict[str, str]) -> Any:
        """Build the ONNX model. Raise if the types or shapes are inconsistent."""
        signature = self.signature
        parts = self.attributes.get("num_outputs")
        if signature.name == "Split" and self.order[-1] in self.constants:
            parts = self.constants[self.order[-1]].size
        outputs = [f"{n}_out" if n in self.order else n for n in signature.outputs(parts)]
        node = helper.make_node(signature.name, self.order, outputs, signature.name)
        for name, value in self.attributes.items():
            kind = signature.schema.attributes[name].type
            stored = numpy_helper.from_array(np.float32(value)) if kind.name == "TENSOR" else value
            node.attribute.append(helper.make_attribute(name, stored, attr_type=int(kind)))
        values = []
        for item in self.declared:
            dtype = data.numpy_type(in_half.get(item.name, item.dtype))
            onnx_type = helper.np_dtype_to_tensor_dtype(dtype)
            values.append(helper.make_tensor_value_info(item.name, onnx_type, shapes[item.name]))
        constants = [
            numpy_helper.from_array(
                array.astype(data.numpy_type(in_half[name])) if name in in_half else array, name
            )
            for name, array in self.constants.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        opsets = [helper.make_opsetid("", signature.opset)]
        model = helper.make_model(
            helper.make_graph([node], signature.name, values, results, constants),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
        )
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def describe(task: Describe, out: Path) -> Description:
    spec = task.model
    node = _parse_node(spec)
    notes = declarations.complete(node.declared, spec)
    shapes = {item.name: _resolve_axes(item, spec) for item in node.declared}
    try:
        model = node.model(shapes, {})
        _test_run(node, task)
    except Exception as error:
        if isinstance(error, InvalidError) or is_out_of_memory(error):
            raise
        node.signature.refuse(f"the inputs and attributes do not fit: {one_line(error)}", "inputs")
    path = out / "model.onnx"
    onnx.save(model, path)
    _write_facts(node, shapes, out)
    if node.signature.name in _FOLDED:
        notes.append(f"runtimes work out {spec.op} while compiling, so this times an empty run")
    content = digests.of_files([path])
    return Description(
        inputs=node.declared,
        precision=_input_precision(node),
        content=content,
        identity=content,
        weights="the given constants" if node.constants else "none",
        size_bytes=path.stat().st_size,
        files=[Path(path.name)],
        recipe=_torch_recipe(node, task.seed, out),
        notes=notes,
    )


def _parse_node(spec: ModelSpec) -> _OneNode:
    signature = Signature(spec)
    attributes = signature.attributes(spec.attributes)
    order = signature.ordered(list(spec.inputs))
    given = {position: name for position, name in enumerate(order) if name}
    # Inputs that must share a type follow the one that names it.
    chosen: dict[str, str] = {
        signature.formal(position).type_str: named
        for position, name in given.items()
        if (named := spec.inputs[name].dtype)
    }
    fed = [name for name in given.values() if spec.inputs[name].value is None]
    fed = fed or [given[min(given)]]  # a node of constants alone would be folded away
    positive = signature.name in _POSITIVE_ONLY.split()
    declared, constants = [], {}
    for position, name in given.items():
        input_spec, allowed = spec.inputs[name], signature.dtypes(position)
        usual = chosen.get(signature.formal(position).type_str, allowed[0])
        dtype = input_spec.dtype or usual
        if dtype not in allowed:
            signature.refuse(f"it takes {', '.join(sorted(set(allowed)))}", "inputs", name, "dtype")
        if name not in fed:
            constants[name] = _constant(name, input_spec, dtype, spec, signature.name)
        elif input_spec.shape is None and input_spec.value is None and not input_spec.file:
            signature.refuse("give it a `shape` or a `value`", "inputs", name)
        else:
            shape = input_spec.shape
            if (values := data.given(name, input_spec)) is not None and shape is None:
                shape = list(values.shape)
            fill = "uniform" if positive else "normal"
            declared.append(DeclaredInput(name=name, dtype=dtype, shape=shape, fill=fill))
    return _OneNode(signature, attributes, order, declared, constants)


def _constant(name: str, input_spec: InputSpec, dtype: str, spec: ModelSpec, op: str) -> Array:
    """Build a constant input. Its value and its shape may use names from `dims`."""

    def sized(value: Any) -> Any:
        if isinstance(value, list):
            return [sized(item) for item in value]
        return spec.sizes.get(value, value) if isinstance(value, str) else value

    array = data.given(name, input_spec.replace(value=sized(input_spec.value)))
    assert array is not None
    array = data.cast(array, dtype, name, "value")
    if input_spec.shape is None:
        return np.atleast_1d(array) if op == "TopK" else array
    shape = sized(list(input_spec.shape))
    if free := [axis for axis in shape if isinstance(axis, str)]:
        problem = f"a constant has one shape, so {free[0]} needs a size in `dims`"
        raise InvalidError(problem, "inputs", name, "shape")
    try:
        return np.broadcast_to(array, shape).copy()
    except ValueError:
        problem = f"it has the shape {data.spell(array.shape)}, not {data.spell(shape)}"
        raise InvalidError(problem, "inputs", name, "value") from None


def _resolve_axes(declared: DeclaredInput, spec: ModelSpec) -> list[Axis]:
    """Replace the axis names that `dims` defines with their sizes, in `declared` too."""
    declared.shape = [
        spec.sizes.get(axis, axis) if isinstance(axis, str) else axis
        for axis in declared.shape or []
    ]
    return declared.shape


def _test_run(node: _OneNode, task: Describe) -> None:
    """Run the node once, since ONNX's static checks miss many errors."""
    try:
        shapes = resolve_shapes(operator.fed_part(task.model, node.declared), node.declared)
    except ShapeError:
        return  # the orchestrator reports it
    for dims in shapes.dims(task.batch_size):
        sized: dict[str, Any] = {item.declared.name: item.shape(dims) for item in shapes.inputs}
        model = node.model(sized, {})
        too_large = sum(map(math.prod, sized.values())) > _MAX_TEST_RUN_SIZE
        if too_large or any(item.dtype == "bfloat16" for item in node.declared):
            continue
        if not run_once(model, generate.arrays(shapes.inputs, dims, task.seed)):
            return  # another runtime may have it


def _input_precision(node: _OneNode) -> str:
    dtypes = {item.dtype for item in node.declared}
    return next((name for name, dtype in _HALF_TYPES.items() if dtype in dtypes), "fp32")


def _write_facts(node: _OneNode, shapes: dict[str, list[Axis]], out: Path) -> None:
    dtypes = {item.name: item.dtype for item in node.declared}
    dtypes |= {name: array.dtype.name for name, array in node.constants.items()}
    in_half = [
        name
        for position, name in enumerate(node.order)
        if dtypes.get(name) == "float32" and "float16" in node.signature.dtypes(position)
    ]
    half_files = {}
    for precision, dtype in _HALF_TYPES.items() if in_half else ():
        try:
            model = node.model(shapes, dict.fromkeys(in_half, dtype))
        except onnx.shape_inference.InferenceError:
            continue  # the operator is not defined for this type
        half_files[precision] = Path(f"model-{precision}.onnx")
        onnx.save(model, out / half_files[precision])
    facts = operator.SingleOperator(
        type=node.signature.name,
        attributes=node.attributes,
        inputs=node.order,
        constants={
            name: Operand(shape=list(array.shape), bits=8 * array.itemsize, constant=True)
            for name, array in node.constants.items()
        },
        half_files=half_files,
        half_inputs=in_half,
    )
    (out / operator.NAME).write_text(facts.model_dump_json(), encoding="utf-8")


def _torch_recipe(node: _OneNode, seed: int, out: Path) -> Recipe | None:
    signature = node.signature
    dtypes = {item.dtype for item in node.declared}
    is_plain = all(array.dtype.kind in "fiub" for array in node.constants.values())
    if not is_plain or not torch_operators.has_equivalent(
        signature.name, signature.opset, node.attributes, node.order
    ):
        return None
    positions = {str(node.order.index(name)): array for name, array in node.constants.items()}
    np.savez(out / "constants.npz", allow_pickle=False, **positions)
    fed = [node.order.index(item.name) for item in node.declared]
    arguments = {"attributes": node.attributes, "fed": fed}
    return Recipe(
        "op", signature.name, arguments, "constants.npz", seed=seed, bfloat16="bfloat16" in dtypes
    )
