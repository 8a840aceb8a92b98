"""Samsung's onert, through its native binding."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onert.native import libnnfw_api_pybind as nnfw  # onert.infer prepares inside the first run

from harness.protocol.backend import Backend, Device, ReadBack
from harness.protocol.failures import CellError, UnavailableError, UnsupportedError
from harness.protocol.job import Job, Model
from harness.protocol.runtime import CellSpec
from harness.protocol.tensors import Array, Inputs
from harness.runtimes.onert.config import resolve
from harness.worker.tensors import read_group

# One fully connected layer, which every backend implements.
_PROBE_MODEL, _PROBE_SHAPE = Path(__file__).with_name("probe.circle"), (1, 4)
_LIBRARIES = Path(nnfw.__file__).parent / "nnfw" / "backend"
_NOT_IMPLEMENTED = re.compile(r"\bNYI\b|unsupported|not supported|not implemented", re.IGNORECASE)


class Onert(Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._shapes: list[tuple[int, ...]] = []

    @staticmethod
    def version() -> str:
        from importlib import metadata

        return metadata.version("onert")

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        if not (_LIBRARIES / f"libbackend_{kind}.so").exists():
            remedy = "build onert with it, and name that environment in the target's `python`"
            raise UnavailableError(f"this onert wheel has no {kind} backend", remedy)
        return [Device()]

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        job = Job(Path(), settings=resolve(CellSpec(kind)), model=Model(str(_PROBE_MODEL)))
        cls(job)._run_once([{"x": np.ones(_PROBE_SHAPE, np.float32)}])

    def load(self) -> None:
        self._session = nnfw.infer.nnfw_session(self.job.model.path, self.job.settings["backends"])
        self._outputs = range(self._session.output_size())

    def prepare(self) -> None:
        for group in self.job.groups[:1]:
            self._resize([tuple(tensor["shape"]) for tensor in group])
        self._session.set_prepare_config(nnfw.prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
        self._session.prepare()

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        for number, shape in enumerate(shapes):
            info = self._session.input_tensorinfo(number)
            info.dims = list(shape)
            self._session.set_input_tensorinfo(number, info)
        self._shapes = shapes

    def set_inputs(self, inputs: Inputs) -> None:
        if self.job.groups[1:]:
            shapes = [array.shape for array in inputs.values()]
            if shapes != self._shapes:
                self._resize(shapes)
        for number, array in enumerate(inputs.values()):
            self._session.set_input(number, array)  # it keeps a pointer, and copies nothing

    def execute(self) -> None:
        self._session.run()

    def get_outputs(self) -> Any:
        return [self._session.get_output(number) for number in self._outputs]

    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        return [(f"output_{number}", array) for number, array in enumerate(outputs)]

    def read_back(self) -> ReadBack:
        """Report the file's precision. onert does not expose which backend ran."""
        return ReadBack(precision=self.job.model.precision)

    def explain(self, error: Exception) -> CellError | None:
        """Repeat the failure to capture its cause, which onert prints instead of raising."""
        if not isinstance(error, nnfw.exception.OnertError):
            return None
        with tempfile.TemporaryFile() as printed:
            log = os.dup(2)
            os.dup2(printed.fileno(), 2)
            try:
                with suppress(nnfw.exception.OnertError):
                    self._run_once([read_group(group) for group in self.job.groups])
            finally:
                os.dup2(log, 2)
                os.close(log)
            printed.seek(0)
            cause = " ".join(printed.read().decode(errors="replace").split())
        if not cause:
            return None
        kind = UnsupportedError if _NOT_IMPLEMENTED.search(cause) else CellError
        return kind(cause)

    def _run_once(self, groups: list[Inputs]) -> None:
        self.load()
        self.prepare()
        for inputs in groups:
            self.set_inputs(inputs)
            self.execute()
            self.get_outputs()
