"""Get a model into the form that a runtime loads, at a batch size and a precision."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.build.cells import Artifact, PlannedCell
from harness.build.exporter import Exporter
from harness.build.models import Described
from harness.build.requests import Convert, Copy, Export, Exported, File, MakeWeights, Reshape
from harness.digests import digest
from harness.matrix.axes import BATCH, DeclaredInput, Input
from harness.matrix.models import InputSpec
from harness.protocol.failures import UnsupportedError
from harness.protocol.format import MODULE
from harness.protocol.job import Recipe
from harness.protocol.runtime import EngineRuntime, Option, Runtime
from harness.registry import formats
from harness.system.stamps import check_unchanged

_CHECKED_GROUPS = 4


class Artifacts:
    """Makes one model's files, each when it is first asked for."""

    def __init__(self, exporter: Exporter, model: Described, seed: int) -> None:
        self._exporter, self._model, self._seed = exporter.reading(model.sources), model, seed
        self._description, self._inputs = model.description, model.shapes.inputs
        self._workload = model.spec.workload

    def for_cell(self, cell: PlannedCell) -> Artifact:
        """Return the model in the cell's runtime's format, converted if the runtime needs that."""
        runtime, options = cell.target.runtime_spec, cell.settings.get("conversion", {})
        batch_size = cell.key.batch_size
        kept = cell.precision in ("auto", "tf32", self._description.precision)
        precision = "fp32" if kept else cell.precision
        name = str(self._model.spec.format_for(runtime))
        if runtime.is_remote:
            return self._artifact(name)
        if isinstance(runtime, EngineRuntime):
            return self._for_engine(runtime, name, precision, options)
        if not (options or runtime.converts(cell.target.kind, precision)):
            return self.in_format(name, batch_size)
        if not runtime.converts_module:
            artifact = self.in_format(name, batch_size)
        elif self._description.recipe:
            self._only_shape(runtime.title, batch_size)
            artifact = self._artifact(MODULE, recipe=self._recipe(), fixed_batch=True)
        else:
            reason = f"{runtime.title} makes this from a PyTorch model, and not from its own file"
            raise UnsupportedError(reason)
        return self.converted(artifact, runtime, precision, batch_size, **options)

    def _for_engine(
        self, runtime: EngineRuntime, name: str, precision: str, options: dict[str, Option]
    ) -> Artifact:
        artifact = self.in_format(name, None)
        if name != MODULE and precision == "fp32":
            return artifact.replace(bits_per_weight=self._bits(self._description.size_bytes))
        if name == MODULE and precision != "fp32" and runtime.quantises_own_file:
            artifact = self.converted(artifact, runtime, "fp32", None).replace(notes=[])
        return self.converted(artifact, runtime, precision, None, **options)

    def _bits(self, weight_bytes: int | None) -> float | None:
        count = self._description.weight_count if self._workload.uses_decoder else None
        return 8 * weight_bytes / count if weight_bytes and count else None

    def in_format(self, name: str, batch_size: int | None) -> Artifact:
        """Return the model's own file, its PyTorch module, or an export of that module."""
        if name == MODULE:
            if self._description.recipe is None:
                raise UnsupportedError(f"no PyTorch equivalent of {self._model.spec.op}")
            return self._artifact(MODULE, recipe=self._recipe())
        if name == self._model.spec.format:
            return self._own_file(name, batch_size)
        if self._workload.uses_decoder:
            answer, folder = self._export(name, [], [])
            return self._from_cache(name, folder, answer.file, notes=answer.notes)
        if formats()[name].static:
            return self._static_export(name, batch_size)
        return self._dynamic_export(name, batch_size)

    def converted(
        self,
        artifact: Artifact,
        runtime: Runtime,
        precision: str,
        batch_size: int | None,
        **options: Option,
    ) -> Artifact:
        """Run the runtime's converter on an artifact. With "fp32", its precision is kept."""
        assert runtime.converter
        # A free batch axis is calibrated once, at the smallest size that is measured.
        size = batch_size if artifact.fixed_batch else self._model.smallest_batch
        task = Convert(
            converter=runtime.converter, path=artifact.path, recipe=artifact.recipe,
            precision=precision,
            inputs=self._inputs, dims=self._model.shapes.dims(size)[0], seed=self._seed,
            options=options,
        )  # fmt: skip
        if self._workload.uses_decoder:  # nothing is calibrated, so one file serves every prompt
            task.inputs, task.dims, task.is_decoder = [], {}, True
        lowering = "" if precision == "fp32" and artifact.recipe else f" to {precision}"
        stage = f"converting {self._model.label}{lowering} for {runtime.title}"
        content = self._content_of(artifact.recipe) if artifact.recipe else artifact.content
        answer, folder = self._exporter.cached(
            task, Exported, stage, content, runtime.converter_packages
        )
        return self._from_cache(
            runtime.converted_format or artifact.format, folder, answer.file,
            precision=artifact.precision if precision == "fp32" else precision,
            dims=artifact.dims, fixed_batch=artifact.fixed_batch,
            calibrated=answer.calibrated, notes=artifact.notes + answer.notes,
            bits_per_weight=self._bits(answer.weight_bytes),
        )  # fmt: skip

    def _own_file(self, name: str, batch_size: int | None) -> Artifact:
        check_unchanged(self._model.sources)
        path = self._model.folder / self._description.files[0]
        dims = self._overrides(batch_size) if formats()[name].reshape else {}
        files = [self._model.folder / file for file in self._description.files]
        if dims is not None and formats()[name].copy and files[1:] and any(map(_is_link, files)):
            stage = f"copying {self._model.label}, since its files are links"
            copy, content = Copy(format=name, path=path), self._description.content
            answer, folder = self._exporter.cached(copy, File, stage, content)
            return self._artifact(name, path=folder / answer.file, dims=dims)
        if dims is not None:
            return self._artifact(name, path=path, dims=dims)
        task = Reshape(format=name, path=path, inputs=_shapes_only(self._inputs))
        stage = f"reshaping {self._model.label}"
        answer, folder = self._exporter.cached(task, File, stage, self._description.content)
        return self._from_cache(name, folder, answer.file, dims=self._constant_dims(batch_size))

    def _recipe(self) -> Recipe:
        recipe = self._description.recipe
        assert recipe
        if recipe.path:
            recipe = replace(recipe, path=str(self._model.folder / recipe.path))
        if self._description.needs_weights:
            task, stage = MakeWeights(recipe=recipe), f"making weights for {self._model.label}"
            answer, folder = self._exporter.cached(task, File, stage, self._description.content)
            recipe = replace(recipe, weights=str(folder / answer.file))
        return recipe

    def _static_export(self, name: str, batch_size: int | None) -> Artifact:
        answer, folder = self._export(name, self._inputs, [self._only_shape(name, batch_size)])
        return self._from_cache(name, folder, answer.file, fixed_batch=True, notes=answer.notes)

    def _only_shape(self, name: str, batch_size: int | None) -> dict[str, int]:
        dims, *others = self._model.shapes.dims(batch_size)
        if others:
            remedy = "fix the sizes with `dims`, to which texts are padded"
            raise UnsupportedError(f"the {name} export has one fixed shape", remedy=remedy)
        return dims

    def _dynamic_export(self, name: str, batch_size: int | None) -> Artifact:
        """Export with a free batch axis, or for this batch size alone if that export is wrong."""
        shapes = self._model.shapes
        checks = [dims for size in (3, 1) for dims in shapes.dims(size)[:_CHECKED_GROUPS]]
        answer, folder = self._export(name, self._inputs, checks)
        notes = []
        if answer.file is None and batch_size and not shapes.own_batch:
            notes = [f"exported for this batch size alone: {answer.problem}"]
            inputs = [_with_batch(model_input, batch_size) for model_input in self._inputs]
            checks = shapes.dims(batch_size)[:_CHECKED_GROUPS]
            answer, folder = self._export(name, inputs, checks, f", batch {batch_size}")
        if answer.file is None:
            reason = f"no export with these axes free is right: {answer.problem}"
            raise UnsupportedError(reason, phase="export", remedy="list sizes in `dims`")
        return self._from_cache(
            name, folder, answer.file, fixed_batch=bool(notes),
            dims={} if notes else self._constant_dims(batch_size), notes=notes + answer.notes,
        )  # fmt: skip

    def _export(
        self, name: str, inputs: list[Input], checks: list[dict[str, int]], detail: str = ""
    ) -> tuple[Exported, Path]:
        recipe, distinct = self._recipe(), list({str(dims): dims for dims in checks}.values())
        opset, spec = self._model.spec.opset, formats()[name]
        task = Export(
            format=name,
            recipe=recipe,
            inputs=inputs,
            checks=distinct,
            opset=opset,
            exporter=self._workload.exporter(spec),
        )
        stage = f"exporting {self._model.label} to {spec.title}{detail}"
        return self._exporter.cached(
            task, Exported, stage, self._content_of(recipe), spec.export_packages
        )

    def _content_of(self, recipe: Recipe) -> str:
        """Digest the model with its weights file, since random weights may differ when remade."""
        weights = recipe.weights and self._exporter.by_content(Path(recipe.weights))
        return digest([self._description.content, weights])

    def _constant_dims(self, batch_size: int | None) -> dict[str, int]:
        """Return the named axes that have one size throughout the column."""
        first, *others = self._model.shapes.dims(batch_size)
        used = {axis for model_input in self._inputs for axis in model_input.axes}
        return {
            name: size
            for name, size in first.items()
            if name in used and all(dims[name] == size for dims in others)
        }

    def _overrides(self, batch_size: int | None) -> dict[str, int] | None:
        """Return sizes for the file's axis names, or None if those cannot express the shapes."""
        constant = self._constant_dims(batch_size)
        meaning: dict[str, int | str] = {}
        for model_input in self._inputs:
            if model_input.declared.shape is None:
                return None
            for declared, axis in zip(model_input.declared.shape, model_input.axes, strict=True):
                wanted = constant.get(axis, axis) if isinstance(axis, str) else axis
                known = (
                    meaning.setdefault(declared, wanted) if isinstance(declared, str) else declared
                )
                if known != wanted:
                    return None
        return {name: size for name, size in meaning.items() if isinstance(size, int)}

    def _artifact(self, kind: str, **fields: Any) -> Artifact:
        defaults = {"precision": self._description.precision, "content": self._description.content}
        return Artifact(format=kind, **defaults | fields)

    def _from_cache(self, kind: str, folder: Path, file: Path | None, **fields: Any) -> Artifact:
        assert file
        return self._artifact(kind, path=folder / file, content=folder.name, **fields)


def _is_link(file: Path) -> bool:
    return file.is_symlink() or file.stat().st_nlink > 1


def _with_batch(model_input: Input, size: int) -> Input:
    return model_input.replace(axes=[size if axis == BATCH else axis for axis in model_input.axes])


def _shapes_only(inputs: list[Input]) -> list[Input]:
    """Drop what only affects values, so that changing a `range` does not copy the model again."""
    return [
        Input(
            declared=DeclaredInput(
                **model_input.declared.model_dump(include={"name", "dtype", "shape"})
            ),
            spec=InputSpec(),
            axes=model_input.axes,
        )
        for model_input in inputs
    ]
