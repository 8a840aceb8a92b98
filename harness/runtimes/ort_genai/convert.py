"""Build a model for onnxruntime-genai with its own model builder."""

import shutil
from collections.abc import Iterator
from typing import Any

import onnx_ir

from harness.formats.inspection import stored_types
from harness.formats.torch.vendor_tools import run_tool
from harness.protocol.runtime import Conversion, Converted

_ROTARY_TABLES = ("cos_cache", "sin_cache")


def convert(task: Conversion) -> Converted:
    assert task.recipe
    folder, scratch = task.out / "model", task.out / "scratch"
    options = ["hf_token=false", "hf_remote=false"]
    if (scheme := task.options.get("quantization", "default")) != "default":
        options.append(f"algo_config={scheme}")
    run_tool(
        "onnxruntime-genai", "onnxruntime_genai.models.builder", "-i", task.recipe.path,
        "-o", folder, "-c", scratch, "-p", task.precision, "-e", task.options["provider"],
        "--extra_options", *options,
    )  # fmt: skip
    shutil.rmtree(scratch, ignore_errors=True)
    graphs = [onnx_ir.load(file).graph for file in folder.glob("*.onnx")]
    weights = [
        value
        for graph in graphs
        for name, value in graph.initializers.items()
        if not name.startswith(_ROTARY_TABLES)
    ]
    return Converted(
        folder / "genai_config.json",
        [stored_types(pair for value in weights for pair in _type_and_count(value))],
        sum(value.const_value.nbytes for value in weights),
    )


def _type_and_count(value: Any) -> Iterator[tuple[str, int]]:
    """Count the weights in a tensor. Quantised ones are packed, and their scales are no weights."""
    tensor = value.const_value
    for node, position in value.uses():
        if "bits" not in node.attributes:
            yield tensor.dtype.short_name(), tensor.size
        elif position == (node.op_type == "MatMulNBits"):
            bits, block = (node.attributes[name].value for name in ("bits", "block_size"))
            yield f"int{bits} in blocks of {block}", tensor.nbytes * 8 // bits
        return
