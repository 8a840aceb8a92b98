"""Pictures as input tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from harness.inputs.data import spell
from harness.matrix.inputs import Axis
from harness.matrix.models import InputSpec, Layout
from harness.protocol.failures import InvalidError, one_line
from harness.protocol.tensors import Array

AXES = {"nchw": (1, 2, 3), "nhwc": (3, 1, 2)}  # where channels, height and width lie
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # decoding EPS would run a program
_QUARTER_TURNS = (5, 6, 7, 8)  # in EXIF's numbering of orientations


@dataclass(frozen=True)
class Picture:
    path: Path
    size: tuple[int, int]  # height and width, once upright


def find(name: str, path: Path) -> tuple[list[Picture], list[str]]:
    """The pictures in a file or a folder, and the names of what was passed over."""
    pictures, others = [], []
    for entry in sorted(path.iterdir(), key=lambda entry: entry.name) if path.is_dir() else [path]:
        try:
            with Image.open(entry, formats=_FORMATS) as image:
                turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
                pictures.append(Picture(entry, image.size if turned else image.size[::-1]))
        except (OSError, SyntaxError, Image.DecompressionBombError):
            others.append(entry.name)
    if not pictures:
        problem = f"{path.name} holds no image; these formats work: {', '.join(_FORMATS)}"
        raise InvalidError(problem, "inputs", name, "images")
    return pictures, others


def layout_of(name: str, spec: InputSpec, shape: Sequence[Axis] | None) -> Layout:
    """The given layout, or the only one in which the shape has 1, 3 or 4 channels."""
    if shape is None or len(shape) != 4:
        problem = "images need a `shape` of four axes, such as [batch, 3, 224, 224]"
        raise InvalidError(problem, "inputs", name, "images")
    candidates: list[Layout] = [spec.layout] if spec.layout else ["nchw", "nhwc"]
    fitting = [layout for layout in candidates if shape[AXES[layout][0]] in _MODES]
    if len(fitting) != 1:
        problem = (
            f"{spell(shape)} could be either layout; add `layout: nchw` or `layout: nhwc`"
            if fitting
            else f"{spell(shape)} has no axis of 1, 3 or 4 channels as {' or '.join(candidates)}"
        )
        raise InvalidError(problem, "inputs", name, "layout" if spec.layout else "images")
    channels = shape[AXES[fitting[0]][0]]
    for setting, values in (("mean", spec.mean), ("scale", spec.scale)):
        if values and len(values) not in (1, channels):
            problem = f"give one number, or one for each of the {channels} channels"
            raise InvalidError(problem, "inputs", name, setting)
    return fitting[0]


def pixels(
    name: str, picture: Picture, spec: InputSpec, layout: Layout, shape: Sequence[int]
) -> Array:
    """One row of a tensor of `shape`: (pixel - mean) / scale, with pixels from 0 to 255."""
    channels, height, width = (shape[axis] for axis in AXES[layout])
    try:
        with Image.open(picture.path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError) as error:
        problem = f"cannot decode {picture.path.name}: {one_line(error)}"
        raise InvalidError(problem, "inputs", name, "images") from error
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    values = np.asarray(image, np.float64).reshape(height, width, channels)
    scaled: Array = (values - np.array(spec.mean or 0)) / np.array(spec.scale or 1)
    return np.moveaxis(scaled, 2, AXES[layout][0] - 1)
