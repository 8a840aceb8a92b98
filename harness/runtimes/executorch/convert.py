"""Quantise a PyTorch module for ExecuTorch, with its XNNPACK quantiser."""

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from harness.formats.pte.export import write
from harness.formats.pte.program import Program
from harness.formats.torch.flattened import Flattened, as_tensors, converting
from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import Conversion, Converted


def convert(task: Conversion) -> Converted:
    assert task.recipe
    dynamic = task.options.get("quantization") == "dynamic"
    config = xnnpack_quantizer.get_symmetric_quantization_config(
        is_per_channel=True, is_dynamic=dynamic
    )
    quantiser = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    example = as_tensors(task.calibration.example())
    with converting("ExecuTorch's int8"), torch.no_grad():
        observed = prepare_pt2e(
            torch.export.export(Flattened(task.recipe), example).module(), quantiser
        )
        for batch in [example] if dynamic else map(as_tensors, task.calibration):
            observed(*batch)
        file = write(convert_pt2e(observed), example, task.out)
    if not Program(file).is_quantised():
        raise UnsupportedError("ExecuTorch's quantiser finds nothing to quantise in this model")
    return Converted(
        file, ["int8 is dynamic: nothing is calibrated" if dynamic else task.calibration.note]
    )
