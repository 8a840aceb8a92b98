"""Export a model with Optimum Intel, and compress that export's weights with NNCF."""

import math
import shutil
from pathlib import Path
from typing import Any

import openvino as ov

from harness.formats.inspection import stored_types
from harness.formats.torch.vendor_tools import run_tool
from harness.protocol.runtime import Conversion, Converted

_GROUP_SIZES = (128, 64, 32, 16)  # of int4: the largest that divides every layer is taken


def convert(task: Conversion) -> Converted:
    folder = task.out / "model"
    if task.precision == "fp32":
        _export(task, folder)
    else:
        exported = task.path.parent
        left_out = shutil.ignore_patterns("*_model.xml", "*_model.bin")
        shutil.copytree(exported, folder, ignore=left_out)
        for file in exported.glob("*_model.xml"):
            model = _compressed(ov.Core().read_model(file), task)
            ov.save_model(model, folder / file.name, compress_to_fp16=task.precision == "fp16")
    models = [ov.Core().read_model(file) for file in folder.glob("*_model.xml")]
    return Converted(
        folder / "config.json",
        [stored_types(weights for model in models for weights in _weights(model))],
        sum(file.stat().st_size for file in folder.glob("*_model.bin")),
    )


def _export(task: Conversion, folder: Path) -> None:
    import torch.jit._trace

    # Optimum traces the model, and PyTorch 2.16 has that function under a private name only.
    torch.jit.trace = torch.jit._trace.trace
    assert task.recipe
    is_speech = "Whisper" in str(task.recipe.name)
    kind = "automatic-speech-recognition" if is_speech else "text-generation"
    run_tool(
        "Optimum Intel", "optimum.commands.optimum_cli", "export", "openvino",
        "--model", task.recipe.path, "--task", f"{kind}-with-past", "--weight-format", "fp32",
        "--library", "transformers", *([] if is_speech else ["--disable-convert-tokenizer"]),
        folder,
    )  # fmt: skip


def _compressed(model: Any, task: Conversion) -> Any:
    if task.precision == "fp16":
        return model
    import nncf

    options = {}
    if task.precision == "int4":
        products = (node for node in model.get_ops() if node.get_type_name() == "MatMul")
        weights = (node.input(1).get_partial_shape() for node in products)
        common = math.gcd(*(shape[-1].get_length() for shape in weights if shape.is_static))
        options["group_size"] = next((size for size in _GROUP_SIZES if not common % size), -1)
    mode = nncf.CompressWeightsMode(task.options["quantization"])
    return nncf.compress_weights(model, mode=mode, **options)


def _weights(model: Any) -> list[tuple[str, int]]:
    """List the type and size of each constant, without the scales and zero points."""
    return [
        (node.get_element_type().get_type_name(), math.prod(node.get_output_shape(0)))
        for node in model.get_ops()
        if node.get_type_name() == "Constant"
        and not node.get_friendly_name().endswith(("/scale", "/zero_point"))
    ]
