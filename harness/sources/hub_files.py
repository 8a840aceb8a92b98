"""Model files that lie on the Hugging Face hub."""

from pathlib import Path

from harness.build.requests import Describe, Description
from harness.formats.onnx import files as onnx_files
from harness.formats.onnx import graphs as onnx_graphs
from harness.matrix.models import split_revision
from harness.protocol.failures import InvalidError
from harness.sources.hub import Repository


def describe_onnx(task: Describe, out: Path) -> Description:
    """Fetch and describe `owner/repository/path.onnx`, with its external data."""
    key, given = "huggingface", task.model.huggingface
    if isinstance(given, Path) or Path(str(given)).is_absolute():
        return onnx_files.describe_file(task, Path(str(given)))
    name, revision = split_revision(str(given))
    if len(parts := name.split("/", 2)) != 3:
        raise InvalidError(f"expected owner/repository/file.onnx, not '{name}'", key)
    repository, file = Repository(f"{parts[0]}/{parts[1]}@{revision or ''}", key), Path(parts[2])
    path = repository.required(file.as_posix())
    tensors = onnx_graphs.stored_tensors(onnx_files.read(path, key))
    locations = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    for location in map(Path, locations):
        if not location.anchor and ".." not in location.parts:  # any other is refused on reading
            repository.required((file.parent / location).as_posix())
    return onnx_files.describe_file(task, path).replace(commit=repository.commit)
