"""Save the weights that every process loads, and calibrate seeded random ones.

As initialised, many networks give outputs near or at zero, which any runtime would reproduce.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.build.requests import File, MakeWeights
from harness.formats.inspection import check_present
from harness.formats.torch import modules
from harness.formats.torch.checkpoints import read_weights
from harness.protocol.failures import InvalidError

RECIPE = 1  # part of a seeded model's identity: raise it with any change to `calibrate`
_SAMPLES = 4
_RESIDUAL_GAIN = 0.2
_RESIDUAL_BLOCKS = ("BasicBlock", "Bottleneck", "BottleneckTransform", "InvertedResidual", "MBConv")
_NORMS = (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)


def checked_state(path: Path) -> Any:
    """Read the state dict in a user's file, reporting a bad file as invalid input."""
    check_present(path, "weights")
    try:
        return read_weights(path)
    except Exception as error:
        problem = (
            f"{path.name} is neither safetensors nor a state dict (pickled objects are never "
            "loaded); write it with torch.save(model.state_dict(), path)"
        )
        raise InvalidError(problem, "weights") from error


def make(task: MakeWeights, out: Path) -> File:
    module = modules.builder(task.recipe)()
    if shape := task.recipe.calibration_shape:
        with torch.no_grad():
            calibrate(module, torch.randn(_SAMPLES, *shape))
    torch.save(module.state_dict(), out / "weights.pt")
    return File(file=Path("weights.pt"))


def calibrate(module: Any, samples: Any) -> None:
    """Scale random weights so that the signal neither fades nor explodes on these samples."""
    _fill_zero_parameters(module)
    _damp_residuals(module)
    if not any(isinstance(layer, _NORMS) for layer in module.modules()):
        _scale_layers(module, samples)
    _recompute_statistics(module, samples)


def _fill_zero_parameters(module: Any) -> None:
    """Give values to parameters initialised near zero: heads, gains and layer scales."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias") or parameter.abs().max() > 1e-4:
            continue
        if parameter.squeeze().dim() > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        elif "token" not in name:
            parameter.fill_(_RESIDUAL_GAIN)


def _damp_residuals(module: Any) -> None:
    """Scale down residual branches, which amplify rounding errors in an untrained network."""
    for block in module.modules():
        adds = getattr(block, "use_res_connect", getattr(block, "apply_residual", True))
        if type(block).__name__.endswith(_RESIDUAL_BLOCKS) and adds:
            norms = [
                layer
                for name, layer in block.named_modules()
                if isinstance(layer, nn.BatchNorm2d) and "downsample" not in name
            ]
            if norms:
                norms[-1].weight.fill_(_RESIDUAL_GAIN)


def _scale_layers(module: Any, samples: Any) -> None:
    """Scale each layer's output to unit RMS, or the signal vanishes without normalisation."""

    def to_unit_size(layer: Any, inputs: Any, output: Any) -> Any:
        size = output.square().mean().sqrt()
        layer.weight /= size
        return output / size

    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer in layers:
        if layer.bias is not None:
            layer.bias.zero_()
    hooks = [layer.register_forward_hook(to_unit_size) for layer in layers]
    module(samples)
    for hook in hooks:
        hook.remove()


def _recompute_statistics(module: Any, samples: Any) -> None:
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.momentum = 1.0
        layer.train()
    if norms:
        module(samples)
    module.eval()
