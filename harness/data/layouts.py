"""Recognise how a model's `data` is laid out, and read its samples."""

import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.build.requests import CheckData, CheckedData
from harness.data import arrays, columns, folders, tables
from harness.data.samples import Sample, Samples, UnclearColumnsError, Wanted
from harness.matrix.models import DataSpec
from harness.protocol.failures import InvalidError

_CHECKING_SECONDS = 1.5


def samples_of(spec: DataSpec, wanted: Wanted, scratch: Path) -> Samples:
    suffix = spec.file.suffix.lower()
    if spec.file.is_dir():
        return folders.read(spec, wanted)
    if suffix == ".npz":
        return arrays.read(spec, wanted, scratch)
    if suffix == ".json" and folders.is_coco(spec.file):
        return folders.coco(spec.file)
    if suffix in tables.SUFFIXES:
        return columns.read(spec, wanted)
    kinds = "a table (.csv, .tsv, .json, .jsonl, .parquet or .conll), an .npz, or a folder"
    raise InvalidError(f"{spec.file.name} is not {kinds}", "data")


def check(task: CheckData, out: Path) -> CheckedData:
    """Find the faults that show without a model, as far as a moment's reading gets."""
    spec, deadline = task.data, time.monotonic() + _CHECKING_SECONDS
    if spec.file.suffix.lower() == ".npz":
        return CheckedData(constants=arrays.constants_in(spec.file))
    with suppress(UnclearColumnsError), TemporaryDirectory(dir=out) as scratch:
        samples = samples_of(spec, Wanted(task=task.model_task), Path(scratch))
        files: list[Sample] = []
        for sample in samples.stream:
            if time.monotonic() > deadline:
                return CheckedData()
            files += [sample] if samples.kind != "text" and len(files) <= spec.samples else []
        # A damaged file matters only if it is chosen, which is certain where all are.
        for sample in files if len(files) <= spec.samples else []:
            if time.monotonic() < deadline:
                sample.decoded(samples.kind)
    return CheckedData()
