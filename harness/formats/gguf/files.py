"""Read which types a GGUF file really holds. A scheme's name says little about that."""

from typing import Any

from harness.formats.inspection import stored_types

_FLOATS = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


def weight_bytes(reader: Any) -> int:
    return sum(int(tensor.n_bytes) for tensor in reader.tensors)


def weight_count(reader: Any) -> int:
    return sum(int(tensor.n_elements) for tensor in reader.tensors)


def types_note(reader: Any) -> str:
    return stored_types((t.tensor_type.name, int(t.n_elements)) for t in reader.tensors)


def precision(reader: Any) -> str:
    """Name the precision of the layers' matrices. int4 stands for every type below 8 bits."""
    matrices = [t for t in reader.tensors if len(t.shape) > 1 and "embd" not in t.name]
    narrowest = min(matrices, key=lambda tensor: tensor.n_bytes / tensor.n_elements)
    integers = "int8" if narrowest.n_bytes >= narrowest.n_elements else "int4"
    return _FLOATS.get(narrowest.tensor_type.name, integers)
