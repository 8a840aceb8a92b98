"""Compile a module ahead of time, with AOTInductor, for this machine's processor."""

from typing import Any

import torch

from harness.formats.torch.flattened import Flattened, as_tensors, converting
from harness.formats.torch.placement import place
from harness.protocol.failures import UnavailableError
from harness.protocol.runtime import Conversion, Converted
from harness.system.hardware.machine import processor_name

_CONFIGS = {"freezing": True, "cpp.dynamic_threads": True}


def convert(task: Conversion) -> Converted:
    assert task.recipe
    options = task.options
    device, floats = torch.device(options["device"]), getattr(torch, str(options["dtype"]), None)
    present = device.type == "cuda" and device.index < torch.cuda.device_count()
    here = processor_name(torch.cuda.get_device_name(device) if present else None)
    if (options["version"], options["processor"]) != (torch.__version__, here):
        wanted = f"PyTorch {options['version']} on {options['processor']}"
        reason = f"a package for {wanted} cannot be compiled here"
        raise UnavailableError(reason, "run the matrix on that machine, in that environment")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options["allow_tf32"]
    layout = torch.channels_last if options["channels_last"] else torch.contiguous_format

    def to_device(tensor: Any) -> Any:
        tensor = tensor.to(device, dtype=floats if tensor.is_floating_point() else None)
        return tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor

    module, file = place(Flattened(task.recipe), device, floats), task.out / "model.pt2"
    if options["channels_last"]:
        module.to(memory_format=layout)
    example = tuple(map(to_device, as_tensors(task.calibration.example())))
    with converting("an AOTInductor package"), torch.no_grad():
        exported = torch.export.export(module, example)
        try:
            torch._inductor.aoti_compile_and_package(
                exported, package_path=str(file), inductor_configs=dict(_CONFIGS)
            )
        except Exception as error:
            if "InvalidCxxCompiler" in repr(error) + str(error):
                reason = "AOTInductor finds no C++ compiler"
                raise UnavailableError(reason, "install g++ or MSVC") from error
            if "CUDA_HOME" in str(error):
                reason = "AOTInductor finds no CUDA toolkit"
                raise UnavailableError(reason, "install it, and set CUDA_HOME") from error
            raise
    return Converted(file)
