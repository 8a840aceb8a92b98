"""Export a PyTorch model to ONNX, and check the export's outputs against PyTorch's."""

import math
import re
import shutil
import traceback
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import torch

from harness.build.requests import Export, Exported
from harness.data import generate
from harness.data import values as data
from harness.formats.onnx import files as onnx_files
from harness.formats.onnx.graphs import KEEP_IN_FP32
from harness.formats.torch.flattened import Flattened, as_tensors, selections
from harness.formats.torch.placement import overflowing_layers
from harness.matrix.axes import Input
from harness.protocol.failures import UnsupportedError, in_words, is_out_of_memory, one_line
from harness.protocol.tensors import Array
from harness.quality.outputs import OutputCheck, unrepeatable
from harness.quality.records import TOLERANCES
from harness.quality.ties import rankings
from harness.tensors import Ranking, Tensor
from harness.worker import tensors

OPSET = 18
IR_VERSION = 10  # the newest that ONNX Runtime 1.20 reads
_EXAMPLE_BATCH = 2  # an axis of size 1 would be treated as constant, or broadcast
_OTHER_BATCH = 3
_REPEATS = 4  # for small random outputs, which may repeat by chance
_SMALL = 100  # elements
_SCOPES = "pkg.torch.onnx.name_scopes"
_QUICKLY_TRACED = ("torchvision", "timm", "python")
_SCRATCH, _QUICK = "outputs", "quick"
_FILE = "model.onnx"


@dataclass(frozen=True)
class _Case:
    dims: dict[str, int]
    feed: dict[str, Array]
    outputs: list[Tensor]
    rankings: list[Ranking]
    random: set[int]  # the outputs that differ between two PyTorch runs


def export(task: Export, out: Path) -> Exported:
    (out / _SCRATCH).mkdir()
    try:
        return _export(task, out)
    finally:
        for folder in (_SCRATCH, _QUICK, *_EXPORTERS):
            shutil.rmtree(out / folder, ignore_errors=True)


def _export(task: Export, out: Path) -> Exported:
    ort.disable_telemetry_events()
    module = Flattened(task.recipe)
    free = {axis for item in task.inputs for axis in item.axes if isinstance(axis, str)}
    example_dims, *checks = _sizes(task.checks, free)
    try:
        example = _case(module, task, example_dims, out / _SCRATCH)
    except Exception as error:
        if "batch" not in free or is_out_of_memory(error):
            raise
        return Exported(file=None, problem=f"PyTorch fails on a batch of 2: {one_line(error)}")
    cases = _cases(module, task, checks, out / _SCRATCH, example.random) or [example]
    if any(len(case.outputs) != len(example.outputs) for case in cases):
        return Exported(file=None, problem="its number of outputs depends on the input's size")

    if not task.recipe.traced and (quick := _quick_export(module, example, cases, task, out)):
        return quick
    problems, mismatched = [], None
    for name in ["torchscript"] if task.recipe.traced else _EXPORTERS:
        path = out / name / _FILE
        path.parent.mkdir()
        module.state.restore()
        try:
            _EXPORTERS[name](module, example, task, path)
            notes = _finish(path, task, module)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            traceback.print_exc()
            problems.append(cause_of(error))
            continue
        if problems:
            notes.append(
                f"exported with TorchScript, as torch.export's result failed: {problems[0]}"
            )
        if (problem := _find_mismatch(path, cases, out / _SCRATCH)) is None:
            return _keep(path, out, notes)
        problems.append(problem)
        mismatched = mismatched or (path, notes, problem)
    path, notes, problem = mismatched or (out, [], problems[0])
    if free:
        return Exported(file=None, problem=problem)
    if not mismatched:
        raise UnsupportedError(f"it does not export to ONNX: {problem}")
    # Its cells will be measured, and judged by their own outputs.
    return _keep(path, out, [*notes, f"the ONNX export is in doubt: {problem}"])


def _quick_export(
    module: Flattened, example: _Case, cases: list[_Case], task: Export, out: Path
) -> Exported | None:
    """Trace with TorchScript, which takes a tenth of torch.export's time, if nothing is in doubt.

    The tracer warns wherever Python reads a tensor's value or size, which the trace would freeze.
    """
    if task.recipe.kind not in _QUICKLY_TRACED:
        return None
    path = out / _QUICK / _FILE
    path.parent.mkdir()
    module.state.restore()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", torch.jit.TracerWarning)
            _export_with_torchscript(module, example, task, path)
        notes = _finish(path, task, module)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
    return None if _find_mismatch(path, cases, out / _SCRATCH) else _keep(path, out, notes)


def _sizes(checks: list[dict[str, int]], free: set[str]) -> list[dict[str, int]]:
    """Return the axis sizes of the export's example, followed by the sizes to check at."""
    wanted = [{axis: dims.get(axis, _OTHER_BATCH) for axis in free} for dims in checks or [{}]]
    example = max(wanted, key=lambda dims: sum(dims.values()) - dims.get("batch", 0))
    if "batch" in free:
        example = example | {"batch": _EXAMPLE_BATCH}
        if all(dims["batch"] <= _EXAMPLE_BATCH for dims in wanted):
            wanted.append(example | {"batch": _OTHER_BATCH})
    return [example, *wanted]


def _save_outputs(outputs: list[tuple[str, Array]], scratch: Path) -> list[Tensor]:
    written = (tensors.write(*output, scratch / uuid.uuid4().hex) for output in outputs)
    return [Tensor.model_validate(output).within(scratch) for output in written]


def _case(
    module: Flattened,
    task: Export,
    dims: dict[str, int],
    scratch: Path,
    random: set[int] | None = None,
) -> _Case:
    """Run PyTorch at these sizes. Unless they are known, find the random outputs too."""
    feed = generate.arrays(task.inputs, dims, task.recipe.seed)
    outputs = _save_outputs(module.run(feed), scratch)
    if random is None:
        random, is_small = set(), any(math.prod(output.shape) < _SMALL for output in outputs)
        for _ in range(_REPEATS if is_small else 1):
            random |= unrepeatable(outputs, _save_outputs(module.run(feed), scratch))
    calls = selections(module, feed) if any("int" in output.dtype for output in outputs) else []
    return _Case(dims, feed, outputs, rankings(calls, outputs, scratch), random)


def _cases(
    module: Flattened, task: Export, checks: list[dict[str, int]], scratch: Path, random: set[int]
) -> list[_Case]:
    cases = []
    for dims in checks:
        try:
            cases.append(_case(module, task, dims, scratch, random))
        except Exception:  # a size that PyTorch itself refuses says nothing about the export
            traceback.print_exc()
    return cases


def _arguments(example: _Case, task: Export, path: Path) -> dict[str, Any]:
    outputs = [
        f"output_{name}" if name[0].isdigit() or name in example.feed else name
        for name in (output.name for output in example.outputs)
    ]
    return {
        "args": as_tensors(example.feed),
        "f": str(path),
        "input_names": list(example.feed),
        "output_names": outputs,
        "opset_version": task.opset or OPSET,
    }


def _free_axes(item: Input) -> dict[int, str]:
    return {index: axis for index, axis in enumerate(item.axes) if isinstance(axis, str)}


def _export_with_dynamo(module: Flattened, example: _Case, task: Export, path: Path) -> None:
    shapes = tuple(_free_axes(item) or None for item in task.inputs)
    torch.onnx.export(
        module,
        **_arguments(example, task, path),
        dynamo=True,
        dynamic_shapes=(shapes,) if any(shapes) else None,
        external_data=False,  # past protobuf's 2 GB, the weights go into a second file anyway
    )


def _export_with_torchscript(module: Flattened, example: _Case, task: Export, path: Path) -> None:
    axes = {item.declared.name: _free_axes(item) for item in task.inputs}
    torch.onnx.export(module, **_arguments(example, task, path), dynamo=False, dynamic_axes=axes)


_EXPORTERS: dict[str, Callable[[Flattened, _Case, Export, Path], None]] = {
    "dynamo": _export_with_dynamo,
    "torchscript": _export_with_torchscript,
}


def _finish(path: Path, task: Export, module: Flattened) -> list[str]:
    """Declare the inputs exactly as asked, and read the opset back."""
    model = onnx_files.read(path)
    model.ir_version = min(model.ir_version, IR_VERSION)
    values = {value.name: value for value in model.graph.input}
    for item in task.inputs:
        name = item.declared.name
        if name not in values:  # TorchScript drops an input that nothing uses
            dtype = onnx.helper.np_dtype_to_tensor_dtype(data.numpy_type(item.declared.dtype))
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, item.axes))
            continue
        for index, axis in _free_axes(item).items():
            if size := values[name].type.tensor_type.shape.dim[index].dim_value:
                raise ValueError(f"the export fixes {axis} at {size}")
    onnx_files.declare(model, task.inputs)
    layers = overflowing_layers(module)
    for node in model.graph.node:
        mark_fp32(node, {entry.key: entry.value for entry in node.metadata_props}, layers)
        del node.metadata_props[:]  # stack traces, with this machine's paths
    path.write_bytes(model.SerializeToString())
    wanted = task.opset or OPSET
    opset = next((entry.version for entry in model.opset_import if not entry.domain), wanted)
    if opset == wanted:
        return []
    return [f"exported at opset {opset}: it does not convert to {wanted}"]


def mark_fp32(node: Any, metadata: dict[str, str], layers: set[str]) -> None:
    """Mark a node that comes from one of these layers. TorchScript tells that in its name."""
    if layers.intersection(re.split(r"[./']", metadata.get(_SCOPES) or node.name or "")):
        node.doc_string = KEEP_IN_FP32


def cause_of(error: BaseException) -> str:
    while error.__cause__:  # the exporter wraps it in a page of advice
        error = error.__cause__
    first, *rest = str(error).strip().splitlines() or [in_words(error)]
    return one_line(Exception(" ".join([first, *rest[: first.endswith(":")]])))


def _find_mismatch(path: Path, cases: list[_Case], scratch: Path) -> str | None:
    where = ""
    try:
        session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        for case in cases:
            where = "".join(f" at {axis} {size}" for axis, size in sorted(case.dims.items()))
            arrays = session.run(None, case.feed)
            outputs = _save_outputs([("", array) for array in arrays], scratch)
            half = any(output.dtype == "float16" for output in outputs)
            check = OutputCheck(dict.fromkeys(case.random, "is random"))
            check.add(outputs, case.outputs, case.rankings)
            if wrong := check.result(TOLERANCES["fp16" if half else "fp32"], not half).mismatch:
                return f"it differs from PyTorch{where}: {wrong}"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"ONNX Runtime fails{where}: {one_line(error)}"
    return None


def _keep(path: Path, out: Path, notes: list[str]) -> Exported:
    for file in list(path.parent.iterdir()):
        file.rename(out / file.name)
    return Exported(file=Path(_FILE), notes=notes)
