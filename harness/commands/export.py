"""Implement `harness export`, which copies a matrix's models out of the cache."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness import registry
from harness.build.artifacts import Artifacts
from harness.build.cells import Artifact, PlannedCell
from harness.build.exporter import Exporter, made_files
from harness.build.models import Described, batch_sizes, describe_models
from harness.engine.plan import check_options, plan_columns
from harness.engine.probe import Survey, probe
from harness.engine.recorder import check_usable
from harness.errors import BadInputError
from harness.matrix.matrix import Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.protocol.format import MODULE
from harness.protocol.runtime import CellSpec
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.lock import machine_reserved
from harness.system.processes import signals
from harness.system.progress import Progress

_LOWER = ("fp16", "bf16", "int8", "int4")


@dataclass(frozen=True)
class Written:
    what: str
    file: Path | None = None
    notes: tuple[str, ...] = ()
    error: CellError | None = None


def export_models(
    matrix: Matrix, out: Path, progress: Progress, targets_named: bool
) -> Iterator[Written]:
    """Write every model in fp32, and in each lower precision that the matrix's targets ask for.

    A matrix is written for `run`, so unless the targets were named for this export, the usual
    files are always written, and a target that cannot have its own file is no error.
    """
    check_usable(out)
    usual = [registry.runtime(name) for name in registry.EXPORT_RUNTIMES]
    others = [target for target in matrix.targets if _has_own_file(target)]
    if targets_named and len(others) == len(matrix.targets):
        usual = []
    for spec in matrix.models:
        if not (any(map(spec.format_for, usual)) or any(_converts(t, spec) for t in others)):
            title = registry.formats()[spec.format].title
            raise BadInputError(f"{spec.label}: a {title} file cannot be converted")
    exporter = Exporter(Cache(progress), progress, matrix.settings.timeout)
    lower = {
        (target.runtime, str(target.precision))
        for target in matrix.targets
        if target.precision in _LOWER and target not in others
    }
    taken: set[str] = set()

    def stem_for(label: str, ending: str) -> Path:
        stem = (re.sub(r"[^\w.=-]+", "_", label).strip("._") or "model") + ending
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        return out / stem

    with signals.handled(), machine_reserved(progress):
        survey = Survey(describe_machine(), probe(others, exporter.cache, progress))
        check_options(matrix, survey.probed)
        for label, model in describe_models(matrix, exporter).items():
            if isinstance(model, CellError):
                yield Written(label, error=model)
                continue
            artifacts = Artifacts(exporter, model, matrix.settings.seed)
            alone = replace(matrix, models=[model.spec], targets=others)
            for column in plan_columns(alone, {label: model}, survey):
                for cell in column.cells:
                    stem = stem_for(f"{label}-{cell.key.target}", f"-batch{cell.key.batch_size}")
                    yield from _own_file(artifacts, cell, stem, targets_named)
            if not (name := next(filter(None, map(model.spec.format_for, usual)), None)):
                continue
            try:
                sizes = batch_sizes(matrix, model.spec, model)
                versions = {
                    (exported := artifacts.in_format(name, n)).content: (n, exported) for n in sizes
                }
            except CellError as error:
                yield Written(label, error=error)
                continue
            for size, artifact in versions.values():
                stem = stem_for(label, f"-batch{size}" if artifact.fixed_batch else "")
                yield from _write_all(artifacts, model, artifact, size, sorted(lower), stem)


def _has_own_file(target: Target) -> bool:
    """Say whether the target runs a file other than the two that are always exported."""
    runtime = target.runtime_spec
    if target.runtime in registry.EXPORT_RUNTIMES:
        return False
    if MODULE not in runtime.formats:
        return True
    with suppress(CellError):
        return "conversion" in runtime.resolve(CellSpec(target.kind, options=target.options))
    return False


def _converts(target: Target, model: ModelSpec) -> bool:
    """Say whether the target runs a converted file instead of the user's."""
    given = model.format_for(target.runtime_spec)
    return bool(given) and (model.format == MODULE or target.precision in _LOWER)


def _own_file(
    artifacts: Artifacts, cell: PlannedCell, stem: Path, required: bool
) -> Iterator[Written]:
    try:
        if not cell.failure:
            yield _copied(artifacts.for_cell(cell), stem)
        elif cell.failure.status != "skipped":
            raise CellError(cell.failure.reason, cell.failure.remedy, status=cell.failure.status)
    except CellError as error:
        if required or error.status not in ("unavailable", "unsupported"):
            yield Written(stem.name, error=error)
        else:
            yield Written(stem.name, notes=(f"not written: {error}",))


def _write_all(
    artifacts: Artifacts,
    model: Described,
    artifact: Artifact,
    size: int | None,
    lower: list[tuple[str, str]],
    stem: Path,
) -> Iterator[Written]:
    if artifact.content != model.description.content or model.spec.op:  # not the user's own file
        yield _copied(artifact, stem)
    convert = partial(artifacts.converted, artifact, batch_size=size)
    plain = [(name, "fp32") for name in registry.EXPORT_RUNTIMES]
    for runtime_name, precision in [*plain, *lower]:
        runtime = registry.runtime(runtime_name)
        # At fp32 there is something to write only where the runtime has a format of its own.
        wanted = (
            runtime.converted_format if precision == "fp32" else runtime.converts("cpu", precision)
        )
        if not wanted or artifact.format not in runtime.formats:
            continue
        name = stem.with_name(stem.name + ("" if precision == "fp32" else f"-{precision}"))
        try:
            yield _copied(convert(runtime, precision), name)
        except CellError as error:
            yield Written(f"{name.name} for {runtime_name}", error=error)


def _copied(artifact: Artifact, stem: Path) -> Written:
    assert artifact.path
    in_cache = (artifact.path.parent / "answer.json").exists()
    files = made_files(artifact.path.parent) if in_cache else [artifact.path]
    in_folders = any(file.parent != artifact.path.parent for file in files)  # as an encoder is
    # An ONNX file names its external data, so those keep their names, in a folder of their own.
    keeps_names = len(files) > 1 and (artifact.format == "onnx" or in_folders)
    places = {
        file: stem / file.relative_to(artifact.path.parent)
        if keeps_names
        else stem.with_name(stem.name + file.suffix)
        for file in files
    }
    try:
        for file, place in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            unfinished = place.with_name(f"{place.name}.partial")
            try:
                shutil.copyfile(file, unfinished).replace(place)
            finally:
                unfinished.unlink(missing_ok=True)
    except OSError as error:
        return Written(stem.name, error=CellError(f"cannot write: {error.strerror}"))
    return Written(stem.name, places[artifact.path], tuple(artifact.notes))
