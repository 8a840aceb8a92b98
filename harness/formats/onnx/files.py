"""Read, validate, describe and reshape ONNX files."""

import os
import shutil
from pathlib import Path
from typing import Any

import onnx

from harness.build.requests import Copy, Describe, Description, File, Reshape
from harness.formats.inspection import check_present, describe_files, ultralytics_metadata
from harness.formats.onnx import graphs as onnx_graphs
from harness.matrix.axes import Input
from harness.protocol.failures import InvalidError, is_out_of_memory

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, perhaps a PyTorch file: give it as `pt2` or `weights`",
    b"<?xml": "XML, perhaps OpenVINO IR: give it as `openvino`",
    b"<!doctype html": "a web page: download the raw file",
}


def describe(task: Describe, out: Path) -> Description:
    return describe_file(task, task.model.file)


def describe_file(task: Describe, path: Path) -> Description:
    key = task.model.source
    model = read(path, key)
    files = [path, *(path.parent / name for name in external_files(model, path, key))]
    precision = onnx_graphs.precision(model)
    inputs = onnx_graphs.inputs(model)
    training = onnx_graphs.is_training(model)
    onnx_graphs.mark_integers(model, inputs)
    described = describe_files(task, files, path, inputs, precision)
    notes = list(described.notes)
    if any(node.op_type.endswith("NBits") for node in onnx_graphs.nodes(model)):
        notes.append("its weights are quantised in blocks, perhaps to 4 bits; it counts as int8")
    return described.replace(training=training, notes=notes, metadata=_metadata(model))


def _metadata(model: Any) -> dict[str, Any]:
    """Read what Ultralytics, or scikit-learn's converter, says of a model's task and classes."""
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name.startswith("classlabels_"):
            return {"classes": [*attribute.ints] or [name.decode() for name in attribute.strings]}
    return ultralytics_metadata({entry.key: entry.value for entry in model.metadata_props})


def read(path: Path, key: str = "onnx") -> Any:
    """Load a model without its external data."""
    start = check_present(path, key)
    for signature, what in _OTHER_FORMATS.items():
        if start.lower().startswith(signature.lower()):
            raise InvalidError(f"{path.name} is not an ONNX model but {what}", key)
    problem = f"{path.name} is not an ONNX model, or is cut short; export or download it again"
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InvalidError(problem, key) from error
    if not model.graph.output or not model.opset_import:
        raise InvalidError(problem, key)
    return model


def external_files(model: Any, path: Path, key: str = "onnx") -> list[str]:
    """List the model's external data files, checking that each is present and complete."""
    ends: dict[str, int] = {}
    for tensor in onnx_graphs.stored_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            name = os.path.normpath(entries.get("location", ""))
            end = int(entries.get("offset", 0)) + int(entries.get("length", 0))
            ends[name] = max(end, ends.get(name, 0))
    folders = [path.parent.resolve(), path.resolve().parent]
    # In a hub's cache they are links to blobs: the repository's own, or those that all share.
    for parent in path.absolute().parents:
        if parent.name.startswith("models--"):
            folders += [(home / "blobs").resolve() for home in (parent, parent.parent)]
    for name, end in ends.items():
        file = path.parent / name
        escapes = Path(name).anchor or ".." in Path(name).parts
        if escapes or not any(map(file.resolve().is_relative_to, folders)):
            raise InvalidError(f"{path.name} names weights outside its own folder: {name}", key)
        if not file.is_file():
            problem = f"{path.name} keeps its weights in {name}, which is missing; put it beside it"
            raise InvalidError(problem, key)
        check_present(file, key)
        if (size := file.stat().st_size) < end:
            raise InvalidError(f"{name} is cut short: it has {size:,} of {end:,} bytes", key)
    return sorted(ends)


def declare(model: Any, inputs: list[Input]) -> None:
    """Declare each input with its resolved axes."""
    values = {value.name: value for value in model.graph.input}
    for item in inputs:
        shape = onnx_graphs.tensor_type(values[item.declared.name]).shape
        shape.CopyFrom(onnx.helper.make_tensor_type_proto(0, item.axes).tensor_type.shape)


def _save(model: Any, path: Path, out: Path) -> File:
    """Save `model`, which was read from `path`, into `out` with its external data."""
    for name in external_files(model, path):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path.parent / name, out / name)
    (out / "model.onnx").write_bytes(model.SerializeToString())
    return File(file=Path("model.onnx"))


def copy(task: Copy, out: Path) -> File:
    return _save(read(task.path), task.path, out)


def reshape(task: Reshape, out: Path) -> File:
    model = read(task.path)
    declare(model, task.inputs)
    # Runtimes trust recorded shapes, and those were inferred from the old inputs.
    for graph in onnx_graphs.graphs(model.graph):
        del graph.value_info[:]
        for value in graph.output:
            for axis in onnx_graphs.tensor_type(value).shape.dim:
                axis.Clear()
    return _save(model, task.path, out)


def is_large(path: Path) -> bool:
    """Return whether the model needs external data to stay under protobuf's 2 GB limit."""
    names = [path.name, *external_files(read(path), path)]
    return sum((path.parent / name).stat().st_size for name in names) > 3 * 2**29
