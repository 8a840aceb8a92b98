"""Build tiny models, and hand tasks to the exporter as the orchestrator would."""

import tempfile
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from harness.build.exporter_process import perform
from harness.build.requests import Describe, ExporterJob, MakeInputs, MakeWeights
from harness.matrix.axes import Input, find_batch
from harness.matrix.models import InputSpec, ModelSpec
from harness.matrix.shapes import resolve_shapes
from harness.worker import tensors

node = helper.make_node


def value(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def constant(name, values, dtype=np.int64):
    return numpy_helper.from_array(np.array(values, dtype), name)


def weight(name, *shape, dtype=np.float32):
    return constant(name, np.random.default_rng(len(name)).standard_normal(shape), dtype)


def save(path, nodes, inputs, outputs, constants=(), opset=18, **options):
    graph = helper.make_graph(nodes, "test", inputs, outputs, list(constants))
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    onnx.save(model, path, **options)
    return path


def identity(folder, shape, dtype=TensorProto.FLOAT, name="x"):
    ends = [value(name, shape, dtype)], [value("y", shape, dtype)]
    return save(folder / "identity.onnx", [node("Identity", [name], ["y"])], *ends)


def linear(path, **options):
    ends = [value("x", ["batch", 64])], [value("y", ["batch", 32])]
    return save(path, [node("MatMul", ["x", "w"], ["y"])], *ends, [weight("w", 64, 32)], **options)


def ask(task, folder):
    """The answer and its folder. The task passes through JSON, as it does between processes."""
    job = ExporterJob(task=task, out=tempfile.mkdtemp(dir=folder))
    job = ExporterJob.model_validate(job.model_dump(mode="json"))
    return perform(job.task, job.out), job.out


class Model:
    """A described model, with its inputs resolved."""

    def __init__(self, folder, seed=0, **entry):
        self.folder, self.seed = folder, seed
        self.spec = ModelSpec.model_validate(entry, context={"folder": folder})
        self.description, _ = ask(Describe(model=self.spec, seed=seed, batch_size=1), folder)
        self.declared = {item.name: item for item in self.description.inputs}

    def inputs(self, **fixed):
        """Axes stay names unless `fixed` sizes them."""
        shapes = find_batch(self.spec, self.description.inputs).shapes
        return [
            Input(
                declared=declared,
                spec=self.spec.inputs.get(declared.name, InputSpec()),
                axes=[fixed.get(axis, axis) for axis in shape],
            )
            for declared, shape in zip(self.description.inputs, shapes, strict=True)
        ]

    def feed(self, batch=2, **dims):
        return self._made(self.inputs(), {"batch": batch, **dims})

    def resolved_feed(self, batch=2):
        """With the axes resolved as in a run."""
        self.shapes = resolve_shapes(self.spec, self.description.inputs)
        return self._made(self.shapes.inputs, self.shapes.dims(batch)[0])

    def _made(self, inputs, dims):
        made, out = ask(MakeInputs(inputs=inputs, dims=dims, seed=self.seed), self.folder)
        self.origins = made.origins
        return tensors.read_group([tensor.within(out).model_dump() for tensor in made.timed.inputs])


def run_onnx(path, feed):
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def outputs(model, feed):
    """What a described PyTorch model gives, by name."""
    from harness.formats.torch.flattened import Flattened

    recipe = model.description.recipe
    if model.description.needs_weights:
        made, out = ask(MakeWeights(recipe=recipe), model.folder)
        recipe = replace(recipe, weights=str(out / made.file))
    return dict(Flattened(recipe).run(feed))
