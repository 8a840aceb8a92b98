"""Write a GGUF file with llama.cpp's own converter, and quantise that with its library."""

import ctypes
import os
from pathlib import Path

import gguf
import llama_cpp

from harness.formats.gguf import files
from harness.formats.torch.vendor_tools import run_tool
from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import Conversion, Converted

_FLOATS = {"fp16": "f16", "bf16": "bf16"}


def convert(task: Conversion) -> Converted:
    file = task.out / "model.gguf"
    if task.recipe:
        arguments = task.recipe.path, "--outtype", "f32", "--outfile", file
        # It would name the model after its folder, which is a path of this machine.
        run_tool("llama.cpp", "convert_hf_to_gguf", *arguments, "--model-name", "model")
    else:
        _quantise(task.path, file, _FLOATS.get(task.precision) or str(task.options["quantization"]))
    reader = gguf.GGUFReader(file)
    if (stored := files.precision(reader)) != task.precision:
        raise UnsupportedError(f"llama.cpp leaves it in {stored}, since its layers are too narrow")
    return Converted(file, [files.types_note(reader)], files.weight_bytes(reader))


def _quantise(source: Path, to: Path, scheme: str) -> None:
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{scheme.upper()}")
    if llama_cpp.llama_model_quantize(
        os.fsencode(source), os.fsencode(to), ctypes.byref(parameters)
    ):
        raise UnsupportedError(f"llama.cpp cannot quantise it to {scheme}")
