"""Get a model into the form that a runtime loads, at a batch size and a precision."""

from pathlib import Path
from typing import Any

from harness.matrix.models import ModelSpec
from harness.matrix.shapes import BATCH
from harness.matrix.targets import RUNTIMES, Target
from harness.orchestrator.preparing.describe import Described
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.work import Artifact
from harness.system.cache import digest
from harness.system.stopped import StoppedError
from harness.tasks import (
    Convert,
    ExportCircle,
    Exported,
    ExportOnnx,
    File,
    Input,
    MakeWeights,
    Reshape,
)

_FORMAT_TITLES = {"onnx": "ONNX files", "openvino": "OpenVINO IR", "circle": "circle files"}
_CHECKED_GROUPS = 4


def why_unloadable(model: ModelSpec, target: Target) -> str | None:
    runtime = RUNTIMES[target.runtime]
    if model.format in ("torch", *runtime.formats) or (model.op and target.runtime == "torch"):
        return None
    return f"{runtime.title} does not load {_FORMAT_TITLES[model.format]}"


class Artifacts:
    def __init__(self, exporter: Exporter, model: Described, seed: int) -> None:
        self._exporter, self._model, self._seed = exporter, model, seed
        self._description, self._inputs = model.description, model.shapes.inputs

    def for_target(self, target: Target, batch_size: int | None) -> Artifact:
        if target.runtime == "torch":
            return self.torch()
        lowered_already = self._description.precision != "fp32"
        plain = lowered_already or target.precision in ("fp32", "auto", "tf32")
        if target.runtime == "onert":
            if not plain:
                raise StoppedError("unsupported", f"onert has no {target.precision} export")
            return self.circle(batch_size)
        artifact = self.portable(batch_size)
        # These lower the fp32 file themselves.
        itself = (("openvino", "bf16"), ("tensorrt", "fp16"))
        if plain or any((by, target.precision) in itself for by in (target.runtime, target.kind)):
            return artifact
        return self.converted(artifact, target.runtime, str(target.precision), batch_size)

    def torch(self) -> Artifact:
        if self._description.source is None:
            raise StoppedError("unsupported", f"no PyTorch equivalent of {self._model.spec.op}")
        return self._artifact("torch", source=self._source())

    def portable(self, batch_size: int | None) -> Artifact:
        """ONNX, or the user's OpenVINO IR."""
        spec = self._model.spec
        if spec.openvino:
            return self._artifact("openvino", path=spec.openvino)
        if spec.format == "torch":
            return self._exported(batch_size)
        path = self._model.folder / self._description.files[0]
        dims = self._overrides(batch_size)
        if dims is not None:
            return self._artifact("onnx", path=path, dims=dims)
        task = Reshape(path=path, inputs=_shapes_only(self._inputs))
        answer, folder = self._cached(task, File, f"reshaping {spec.label}")
        return self._made("onnx", folder, answer.file, dims=self._constant(batch_size))

    def converted(
        self, artifact: Artifact, runtime: Any, precision: Any, batch_size: int | None
    ) -> Artifact:
        assert artifact.path
        # A free batch axis is calibrated once, at the smallest size that is measured.
        dims = self._model.shapes.dims(
            batch_size if artifact.fixed_batch else self._model.smallest_batch
        )[0]
        task = Convert(
            path=artifact.path, runtime=runtime, precision=precision, inputs=self._inputs,
            dims=dims, seed=self._seed,
        )  # fmt: skip
        stage = f"converting {self._model.label} to {precision} for {RUNTIMES[runtime].title}"
        answer, folder = self._exporter.cached(task, Exported, stage, artifact.content)
        if answer.file is None:
            raise StoppedError("unsupported", str(answer.problem), phase=task.task)
        return self._made(
            "onnx" if runtime == "ort" else "openvino", folder, answer.file,
            precision=precision, dims=artifact.dims, notes=artifact.notes + answer.notes,
        )  # fmt: skip

    def circle(self, batch_size: int | None) -> Artifact:
        if self._model.spec.circle:
            return self._artifact("circle", path=self._model.spec.circle)
        dims, *others = self._model.shapes.dims(batch_size)
        if others:
            raise StoppedError("unsupported", "a circle export has one fixed shape")
        task = ExportCircle(source=self._source(), inputs=self._inputs, dims=dims)
        answer, folder = self._cached(task, File, f"exporting {self._model.label} to circle")
        return self._made("circle", folder, answer.file)

    def _source(self) -> dict[str, Any]:
        source = dict(self._description.source or {})
        if source.get("path"):
            source["path"] = str(self._model.folder / source["path"])
        if self._description.needs_weights:
            task = MakeWeights(
                source=source, inputs=self._inputs, dims=self._model.shapes.dims(1)[0]
            )
            answer, folder = self._cached(task, File, f"making weights for {self._model.label}")
            source["weights"] = str(folder / answer.file)
        return source

    def _exported(self, batch_size: int | None) -> Artifact:
        """One file with a free batch axis where that is right, else one for this batch size."""
        shapes, stage = self._model.shapes, f"exporting {self._model.label} to ONNX"
        checks = [dims for size in (3, 1) for dims in shapes.dims(size)[:_CHECKED_GROUPS]]
        answer, folder = self._export(self._inputs, checks, stage)
        notes = []
        if answer.file is None and batch_size and not shapes.own_batch:
            notes = [f"exported for this batch size alone: {answer.problem}"]
            inputs = [_with_batch(each, batch_size) for each in self._inputs]
            checks = shapes.dims(batch_size)[:_CHECKED_GROUPS]
            answer, folder = self._export(inputs, checks, f"{stage}, batch {batch_size}")
        if answer.file is None:
            reason = f"no export with these axes free is right: {answer.problem}"
            raise StoppedError("unsupported", reason, phase="export", remedy="list sizes in `dims`")
        return self._made(
            "onnx", folder, answer.file, fixed_batch=bool(notes),
            dims={} if notes else self._constant(batch_size), notes=notes + answer.notes,
        )  # fmt: skip

    def _export(
        self, inputs: list[Input], checks: list[dict[str, int]], stage: str
    ) -> tuple[Exported, Path]:
        distinct = list({str(dims): dims for dims in checks}.values())
        opset = self._model.spec.opset
        task = ExportOnnx(source=self._source(), inputs=inputs, checks=distinct, opset=opset)
        return self._cached(task, Exported, stage)

    def _constant(self, batch_size: int | None) -> dict[str, int]:
        """The named axes that have one size throughout the column."""
        first, *others = self._model.shapes.dims(batch_size)
        used = {axis for each in self._inputs for axis in each.axes}
        return {
            name: size
            for name, size in first.items()
            if name in used and all(dims[name] == size for dims in others)
        }

    def _overrides(self, batch_size: int | None) -> dict[str, int] | None:
        """Sizes for the file's own axis names. None where those cannot express the shapes."""
        constant = self._constant(batch_size)
        meaning: dict[str, int | str] = {}
        for each in self._inputs:
            if each.declared.shape is None:
                return None
            for declared, axis in zip(each.declared.shape, each.axes, strict=True):
                wanted = constant.get(axis, axis) if isinstance(axis, str) else axis
                known = (
                    meaning.setdefault(declared, wanted) if isinstance(declared, str) else declared
                )
                if known != wanted:
                    return None
        return {name: size for name, size in meaning.items() if isinstance(size, int)}

    def _cached(self, task: Any, answer: Any, stage: str) -> tuple[Any, Path]:
        # Random weights may come out differently when remade, so what follows is tied to the file.
        weights = getattr(task, "source", {}).get("weights")
        made = self._exporter.by_content(Path(weights)) if weights else None
        return self._exporter.cached(task, answer, stage, digest([self._description.content, made]))

    def _artifact(self, kind: str, **fields: Any) -> Artifact:
        defaults = {"precision": self._description.precision, "content": self._description.content}
        return Artifact(format=kind, **defaults | fields)

    def _made(self, kind: str, folder: Path, file: Path, **fields: Any) -> Artifact:
        return self._artifact(kind, path=folder / file, content=folder.name, **fields)


def _with_batch(each: Input, size: int) -> Input:
    return each.model_copy(update={"axes": [size if axis == BATCH else axis for axis in each.axes]})


def _shapes_only(inputs: list[Input]) -> list[Input]:
    """Without what only affects values, so that changing a `range` does not copy the model anew."""
    return [each.model_copy(update={"spec": type(each.spec)()}) for each in inputs]
