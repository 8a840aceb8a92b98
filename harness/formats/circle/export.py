"""Export a PyTorch module to a circle file, at fixed sizes."""

from pathlib import Path
from typing import Any

import torch

from harness.build.requests import Export, Exported
from harness.data import generate
from harness.formats.circle.describe import EXTRA, check_feedable
from harness.formats.torch.flattened import Flattened, converting
from harness.formats.torch.modules import library


def export(task: Export, out: Path) -> Exported:
    tico = library("tico", EXTRA)
    for item in task.inputs:
        check_feedable(item.declared.name, item.declared.dtype)
    module, file = Flattened(task.recipe), Path("model.circle")
    example = generate.arrays(task.inputs, task.checks[0], task.recipe.seed)
    with converting("circle"):
        with torch.no_grad():
            program = torch.export.export(module, tuple(map(torch.tensor, example.values())))
        _work_around_onert_bugs(program)
        converted = tico.convert_from_exported_program(program)
    converted.save(str(out / file))
    return Exported(file=file)


def _work_around_onert_bugs(program: Any) -> None:
    """Rewrite two common patterns that onert 0.1 computes wrongly into equivalent ones."""
    aten, graph = torch.ops.aten, program.graph
    for node in graph.find_nodes(op="call_function", target=aten.mean.dim):
        source, axes, result = node.args[0], node.args[1], node.meta["val"]
        if (source.meta["val"].ndim, result.ndim) == (4, 2):  # it assumes channels come last
            kept = _append_operator(node, aten.reshape.default, list(result.shape))
            kept.args, kept.kwargs = (source, axes, True), {}
            kept.meta["val"] = source.meta["val"].mean(axes, keepdim=True)
    output = graph.output_node()
    for node in output.all_input_nodes:
        readers = [user for user in node.users if user is not output]
        # It reuses the memory of an output that later operators read, so the output is a copy.
        if readers and node.op == "call_function" and node.meta["val"].is_floating_point():
            original = _append_operator(node, aten.mul.Tensor, 1.0)
            for reader in readers:
                reader.replace_input_with(node, original)
    program.graph_module.recompile()


def _append_operator(node: Any, operator: Any, operand: Any) -> Any:
    """Make `node` apply `operator` to a copy of itself, so that it keeps its output name."""
    with node.graph.inserting_before(node):
        moved = node.graph.node_copy(node)
    node.target, node.args, node.kwargs = operator, (moved, operand), {}
    return moved
