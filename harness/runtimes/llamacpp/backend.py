"""llama.cpp on the CPU, and on a GPU that it was compiled for."""

import ctypes
import re

import llama_cpp
from numpy._core._multiarray_umath import __cpu_features__

from harness.protocol.backend import Device, EngineBackend, ReadBack
from harness.protocol.engine import Decoder
from harness.protocol.failures import CellError, UnavailableError, UnsupportedError, one_line
from harness.runtimes.llamacpp.decoder import LlamaCppDecoder, load_gguf

# Those that matter most to its speed, with NumPy's name for each.
_INSTRUCTION_SETS = {"AVX": "AVX", "AVX2": "AVX2", "AVX512": "AVX512F", "DOTPROD": "ASIMDDP"}
_FILE_TYPES = {"F32": "fp32", "BF16": "bf16", "F16": "fp16", "Q8_0": "int8", r"Q[1-6]": "int4"}
_GPU_BACKENDS = {"cuda": "CUDA", "vulkan": "Vulkan", "metal": "MTL|Metal"}
_GPU_TYPES = (1, 2)  # ggml's numbers for a discrete and an integrated one


class LlamaCpp(EngineBackend):
    @staticmethod
    def version() -> str:
        return str(llama_cpp.__version__)

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        if kind == "cpu":
            return [Device()]
        gpus = [
            Device(index, description)
            for index, (name, description) in enumerate(_gpus())
            if re.match(_GPU_BACKENDS[kind], name)
        ]
        if not gpus:
            raise UnavailableError(f"llama.cpp finds no {kind} device", "check the GPU's driver")
        return gpus

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        """It computes nothing without a model."""
        llama_cpp.llama_backend_init()

    def load(self) -> None:
        self._model = load_gguf(self.job.model.path, self.job.settings)

    def prepare_decoder(self, batch: int) -> Decoder:
        self._decoder = LlamaCppDecoder(self._model, self.job.settings)
        return self._decoder

    def read_back(self) -> ReadBack:
        description = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_desc(self._model, description, len(description))
        text, on_cpu = description.value.decode(), self.job.settings["device"] == "cpu"
        stored = (name for pattern, name in _FILE_TYPES.items() if re.search(pattern, text))
        system = llama_cpp.llama_print_system_info().decode().partition("CPU :")[2]
        used = re.findall(r"\b((?:S+E|AVX|AMX|F16C|FMA|NEON|DOTPROD|MATMUL|SVE)\w*) = 1", system)
        return ReadBack(
            precision=next(stored, None),
            threads=llama_cpp.llama_n_threads(self._decoder.context),
            cache_precision=self.job.settings["cache"],
            instruction_sets=used,
            unused_instruction_sets=[
                name
                for name, feature in _INSTRUCTION_SETS.items()
                if on_cpu and __cpu_features__.get(feature) and name not in used
            ],
        )

    def explain(self, error: Exception) -> CellError | None:
        return UnsupportedError(one_line(error)) if "cannot load it" in str(error) else None


def _gpus() -> list[tuple[str, str]]:
    """List each GPU's name in ggml, such as CUDA0, and its description."""
    from llama_cpp._ggml import libggml as ggml

    llama_cpp.llama_backend_init()
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    ggml.ggml_backend_dev_name.restype = ggml.ggml_backend_dev_description.restype = ctypes.c_char_p
    numbers = map(ctypes.c_size_t, range(ggml.ggml_backend_dev_count()))
    devices = [ctypes.c_void_p(ggml.ggml_backend_dev_get(number)) for number in numbers]
    return [
        (ggml.ggml_backend_dev_name(gpu).decode(), ggml.ggml_backend_dev_description(gpu).decode())
        for gpu in devices
        if ggml.ggml_backend_dev_type(gpu) in _GPU_TYPES
    ]
