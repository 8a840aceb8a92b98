"""Convert a Hugging Face model with CTranslate2's own converter."""

from harness.formats.torch.vendor_tools import run_tool
from harness.protocol.runtime import Conversion, Converted

_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8_float32"}


def convert(task: Conversion) -> Converted:
    assert task.recipe
    folder = task.out / "model"
    run_tool(
        "CTranslate2", "ctranslate2.converters.transformers", "--model", task.recipe.path,
        "--output_dir", folder, "--quantization", _TYPES[task.precision],
    )  # fmt: skip
    notes = ["its int8 also rounds the activations"] if task.precision == "int8" else []
    return Converted(file := folder / "model.bin", notes, file.stat().st_size)
