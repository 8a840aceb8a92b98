"""Convert an ONNX file to fp16, apart from the operators that overflow or lose positions in it.

The CPU computes most of such a file in fp32, so only an accelerator would show their errors.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from harness.formats.onnx import files, graphs
from harness.protocol.runtime import Conversion, Converted

_LONGEST_NORM = 8  # operators, from the square to the scaling
_IN_A_NORM = {
    "Add", "Clip", "Div", "Expand", "Max", "Pow", "Reciprocal", "ReduceMean", "ReduceSum", "Sqrt",
}  # fmt: skip
_MAKES_ANGLES = {
    "Cast", "Concat", "Constant", "Div", "Einsum", "Expand", "MatMul", "Mul", "Range", "Reshape",
    "Transpose", "Unsqueeze",
}  # fmt: skip


def to_fp16(task: Conversion, to: Path) -> Converted:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # Inferring types serialises the model, which is possible only before large weights are in it.
    typed = onnx.shape_inference.infer_shapes(files.read(task.path))
    onnx.load_external_data_for_model(typed, str(task.path.parent))
    ports = [port.name for port in (*typed.graph.input, *typed.graph.output)]
    # A cache goes from one step to the next, and would be cast twice each time.
    kept = [name for name in ports if not (task.generates and "." in name)]
    for number, node in enumerate(graphs.nodes(typed)):
        node.name = node.name or f"{node.op_type}_{number}"
    in_fp32 = [node.name for node in _Graph(typed).in_fp32()]
    model = OnnxModel(
        convert_float_to_float16(
            typed, keep_io_types=kept, disable_shape_infer=True, node_block_list=in_fp32
        )
    )
    model.remove_cascaded_cast_nodes()
    model.remove_useless_cast_nodes()
    model.save_model_to_file(str(to), use_external_data_format=files.is_large(task.path))
    return Converted(to)


class _Graph:
    def __init__(self, model: Any) -> None:
        self._nodes = graphs.nodes(model)
        self._sources = {name: node for node in self._nodes for name in node.output}
        self._readers = defaultdict[str, list[Any]](list)
        for node in self._nodes:
            for name in dict.fromkeys(node.input):
                self._readers[name].append(node)

    def in_fp32(self) -> Iterator[Any]:
        for node in self._nodes:
            if node.doc_string == graphs.KEEP_IN_FP32:
                yield node
            elif node.op_type == "Pow" or (node.op_type == "Mul" and len(set(node.input)) == 1):
                yield from self._norm_from(node)
            elif node.op_type in ("Sin", "Cos"):
                yield from self._angles_of(node)

    def _norm_from(self, square: Any) -> list[Any]:
        """List the operators from a square, which overflows above 256, to the scaling."""
        chain = [square]
        while (
            len(chain) < _LONGEST_NORM and len(readers := self._readers[chain[-1].output[0]]) == 1
        ):
            chain += readers
            if chain[-1].op_type in ("Mul", "Div") and square.input[0] in chain[-1].input:
                break
            if chain[-1].op_type not in _IN_A_NORM:
                chain.pop()
                break
        if not (chain[1:] and chain[1].op_type.startswith("Reduce")):
            return []
        # The sum of all earlier layers, which in T5 exceeds fp16's range.
        residual = self._sources.get(square.input[0])
        return chain + [residual] * bool(residual and residual.op_type == "Add")

    def _angles_of(self, wave: Any) -> list[Any]:
        """List the operators that turn positions into the angles of a rotary embedding."""
        found, waiting = {wave.name: wave}, list(wave.input)
        while waiting:
            node = self._sources.get(waiting.pop())
            if node and node.op_type in _MAKES_ANGLES and node.name not in found:
                found[node.name] = node
                waiting += [] if node.op_type in ("Cast", "Range") else node.input
        return list(found.values())
