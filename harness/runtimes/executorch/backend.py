"""ExecuTorch, through its Python binding."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from harness.formats.pte.program import Program, laid_out
from harness.protocol.backend import Backend, Device, ReadBack
from harness.protocol.failures import CellError, UnavailableError, UnsupportedError, one_line
from harness.protocol.job import Job
from harness.protocol.tensors import Array, Inputs

_MISSING_KERNEL = re.compile(r"0x(14|20)\b|OperatorMissing")  # an operator or a delegate


class ExecuTorch(Backend):
    combined = ("io",)  # `execute` copies its inputs in, and its outputs out

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if threads := job.settings["num_threads"]:  # a model keeps the pool that it is loaded with
            portable_lib._unsafe_reset_threadpool(threads)

    @staticmethod
    def version() -> str:
        return metadata.version("executorch")

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        if "XnnpackBackend" not in portable_lib._get_registered_backend_names():
            raise UnavailableError("this build of ExecuTorch has no XNNPACK")

    def load(self) -> None:
        self._program = Runtime.get().load_program(Path(self.job.model.path))

    def prepare(self) -> None:
        self._method = self._program.load_method("forward")
        self._ports = Program(Path(self.job.model.path)).inputs()

    def client(self) -> Backend:
        client = super().client()  # a method serves one thread
        client.load()
        client.prepare()
        return client

    def set_inputs(self, inputs: Inputs) -> None:
        self._arguments = [
            laid_out(torch.from_numpy(array), port.order)
            for array, port in zip(inputs.values(), self._ports, strict=True)
        ]

    def execute(self) -> None:
        self._result = self._method.execute(self._arguments)

    def get_outputs(self) -> Any:
        return self._result

    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        tensors = filter(torch.is_tensor, outputs)
        return [(f"output_{number}", tensor.numpy()) for number, tensor in enumerate(tensors)]

    def read_back(self) -> ReadBack:
        """Report the file's precision, which ExecuTorch always computes in."""
        return ReadBack(
            precision=self.job.model.precision,
            threads=portable_lib._threadpool_get_thread_count(),
            undelegated=Program(Path(self.job.model.path)).undelegated(),
        )

    def explain(self, error: Exception) -> CellError | None:
        if not _MISSING_KERNEL.search(str(error)):
            return None
        return UnsupportedError(
            f"it needs an operator or a delegate that is missing: {one_line(error)}"
        )
