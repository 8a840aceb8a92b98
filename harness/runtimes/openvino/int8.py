"""Quantise an OpenVINO model with NNCF."""

from collections.abc import Iterable
from typing import Any

import nncf
import openvino as ov
import openvino.passes
from nncf.quantization.range_estimator import RangeEstimatorParametersSet

from harness.formats.ir import files as ir_files
from harness.formats.ir.ports import input_names
from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import Conversion
from harness.quality.calibrated import judged_batches, relative_error

_COMPRESSIONS = {
    "int8": {"mode": nncf.CompressWeightsMode.INT8_ASYM},
    "int4": {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 32},
}
_RANGES = {
    "minmax": RangeEstimatorParametersSet.MINMAX,
    "percentile": RangeEstimatorParametersSet.MEAN_QUANTILE,
}


def quantise(model: Any, task: Conversion) -> tuple[Any, list[str]]:
    """Return the quantised model, and notes on how it was quantised."""
    if task.generates or task.options.get("quantization") == "weights":
        folding = ov.passes.Manager()  # NNCF overlooks a weight that is transposed on its way
        folding.register_pass(ov.passes.ConstantFolding())
        folding.run_passes(model)
        model = nncf.compress_weights(model, **_COMPRESSIONS[task.precision])
        notes = [f"only the weights are stored in {task.precision}: nothing is calibrated"]
    else:
        model, notes = _quantise_static(model, task)
    if ir_files.precision(model) != "int8":
        limit = task.options.get("int8_error")
        within = f", within an error of {limit}" if limit else ""
        raise UnsupportedError(f"NNCF finds nothing to quantise in this model{within}")
    return model, notes


def _quantise_static(model: Any, task: Conversion) -> tuple[Any, list[str]]:
    names = input_names(model, task.shapes)
    model.reshape({number: ov.PartialShape(task.shapes[name]) for number, name in enumerate(names)})
    keys = [port.get_any_name() for port in model.inputs]

    def by_port(batch: Any) -> dict[str, Any]:
        return {key: batch[name] for key, name in zip(keys, names, strict=True)}

    batches = nncf.Dataset(task.calibration, by_port)
    advanced = nncf.AdvancedQuantizationParameters()
    if ranges := _RANGES.get(str(task.options.get("calibration"))):
        advanced.activations_range_estimator_params = ranges
    settings = {
        "subset_size": len(task.calibration),
        "model_type": nncf.ModelType.TRANSFORMER if ir_files.has_attention(model) else None,
    }
    if not (limit := task.options.get("int8_error")):
        quantised = nncf.quantize(model, batches, advanced_parameters=advanced, **settings)
        return quantised, [task.calibration.note]

    exact = ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    feeds = map(by_port, judged_batches(task.calibration))
    cases = [(feed, exact(feed).to_tuple()) for feed in feeds]

    def closeness(compiled: Any, subset: Iterable[Any]) -> float:
        pairs = ((compiled(feed).to_tuple(), expected) for feed, expected in subset)
        return 1 - relative_error(pairs)

    quantised = nncf.quantize_with_accuracy_control(
        model, batches, nncf.Dataset(cases, lambda case: case[0]),
        lambda compiled, subset: (closeness(compiled, subset), None),
        max_drop=limit, advanced_quantization_parameters=advanced, **settings,
    )  # fmt: skip
    note = f"NNCF left in floating point whatever layers an error of {limit} takes"
    return quantised, [task.calibration.note, note]
