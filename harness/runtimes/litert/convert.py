"""Quantise a TFLite file with AI Edge Quantizer."""

from typing import Any

from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, calibrator, qtyping, recipe, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from harness.formats.tflite.describe import precision
from harness.formats.tflite.ports import ports_of
from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import Conversion, Converted


def convert(task: Conversion) -> Converted:
    file, interpreter = task.out / "model.tflite", Interpreter(str(task.path))
    if task.options.get("quantization") == "dynamic":
        result = Quantizer(str(task.path), recipe.dynamic_wi8_afp32()).quantize()
        note = "int8 is dynamic: nothing is calibrated"
    else:
        quantiser = Quantizer(str(task.path), recipe.static_wi8_ai8())
        for side in (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT):
            quantiser.update_quantization_recipe(".*", side, algorithm_key="no_quantize")
        if not (signatures := [*interpreter.get_signature_list()]):
            raise UnsupportedError(
                "a file with no signature is not calibrated", "use `quantization: dynamic`"
            )
        names = [*ports_of(interpreter)[0]]
        batches = [dict(zip(names, batch.values(), strict=True)) for batch in task.calibration]
        result = quantiser.quantize(_calibrate(task, quantiser, {signatures[0]: batches}))
        note = task.calibration.note
    result.export_model(str(file))
    if precision(Interpreter(str(file))) != "int8":
        raise UnsupportedError("AI Edge Quantizer finds nothing to quantise in this model")
    return Converted(file, [note])


def _calibrate(task: Conversion, quantiser: Any, batches: dict[str, Any]) -> Any:
    """Calibrate with the min and max of all batches. The default moving average would clip."""
    rules = recipe_manager.RecipeManager()
    rules.load_quantization_recipe(quantiser.get_quantization_recipe())
    observer = calibrator.Calibrator(str(task.path), qsv_update_func=qsv_utils.min_max_update)
    observer.calibrate(batches, rules)
    return observer.get_model_qsvs()
