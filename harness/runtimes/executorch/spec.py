"""ExecuTorch, on its XNNPACK delegate."""

from pathlib import Path

from harness.formats.pte.spec import PACKAGES, TORCH
from harness.protocol import quantization
from harness.protocol.failures import UnsupportedError
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec, Option, Runtime, SearchFacts, SearchSpace


class ExecuTorchSpec(Runtime):
    title = "ExecuTorch"
    package = "executorch"
    colour = "#8c5bd6"
    backend = "harness.runtimes.executorch.backend:ExecuTorch"
    packages = converter_packages = PACKAGES
    deploy_packages = (TORCH,)
    converter = "harness.runtimes.executorch.convert:convert"
    converts_module = True
    converted_format = "pte"
    deploy_template = Path(__file__).with_name("deploy.py.j2")
    formats = ("pte",)
    precisions = ("fp32", "int8")
    sets_threads = True

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        option = quantization.check_option(key, value, quantization=("static", "dynamic"))
        if not option or option[0] != "quantization":
            raise ValueError("ExecuTorch's one option is quantization")
        return option

    def resolve(self, cell: CellSpec) -> RuntimeSettings:
        if cell.stateful_module:
            raise UnsupportedError("a run changes this module, and an export cannot put it back")
        conversion = quantization.split(cell)[0]
        return {"device": cell.device, "num_threads": cell.threads, "conversion": conversion}

    def search_space(self, facts: SearchFacts) -> SearchSpace:
        return SearchSpace(quantization.static_and_dynamic(facts), [facts.threads])

    def notes(self, clients: int) -> list[str]:
        return ["ExecuTorch holds Python's GIL, so its clients run one at a time"] * (clients > 1)
