"""Pictures as input tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from harness.data.media.image import IMAGE_FORMATS, decode_image
from harness.data.sampling import RowSource
from harness.data.values import spell
from harness.digests import file_digest, visible_files
from harness.matrix.axes import Axis
from harness.matrix.models import InputSpec, Layout
from harness.protocol.failures import InvalidError
from harness.protocol.tensors import Array

AXES = {"nchw": (1, 2, 3), "nhwc": (3, 1, 2)}  # where channels, height and width lie
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_QUARTER_TURNS = (5, 6, 7, 8)  # in EXIF's numbering of orientations


@dataclass(frozen=True)
class Picture:
    path: Path
    size: tuple[int, int]  # height and width, once upright


class Folder:
    """The pictures in a folder, or one picture, in order of name. Hidden files do not count."""

    def __init__(self, name: str, path: Path) -> None:
        self.pictures: list[Picture] = []
        self.passed_over: list[str] = []
        for entry in visible_files(path) if path.is_dir() else [path]:
            try:
                self.pictures.append(_read_header(entry))
            except Exception:  # each format has its own ways to be damaged
                self.passed_over.append(entry.name)
        if not self.pictures:
            problem = f"{path.name} holds no image; these formats work: {', '.join(IMAGE_FORMATS)}"
            raise InvalidError(problem, "inputs", name, "images")

    @cached_property
    def digests(self) -> list[str]:
        return [file_digest(picture.path) for picture in self.pictures]

    def picture(self, row: int) -> Picture:
        return self.pictures[row % len(self.pictures)]

    def rows(self) -> RowSource:
        return RowSource(len(self.pictures), 1, np.array(self.digests).take)

    def decodes(self, row: int) -> bool:
        """Return whether a picture decodes. A truncated one fails only here, and is skipped."""
        try:
            decode_image(self.picture(row).path)
        except Exception:
            self.passed_over.append(self.picture(row).path.name)
            return False
        return True


def _read_header(path: Path) -> Picture:
    with Image.open(path, formats=IMAGE_FORMATS) as image:
        if image.format == "PPM":  # any text may start as one does
            image.load()
        rotated = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return Picture(path, image.size if rotated else image.size[::-1])


def layout_of(name: str, spec: InputSpec, shape: Sequence[Axis] | None) -> Layout:
    """Return the given layout, or the only one in which the shape has 1, 3 or 4 channels."""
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


def pixels(picture: Picture, spec: InputSpec, layout: Layout, shape: Sequence[int]) -> Array:
    """Make one row of a tensor of `shape`: (pixel - mean) / scale, for pixels of 0 to 255."""
    channels, height, width = (shape[axis] for axis in AXES[layout])
    image = decode_image(picture.path)
    image = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    values = np.asarray(image, np.float64).reshape(height, width, channels)
    scaled: Array = (values - np.array(spec.mean or 0)) / np.array(spec.scale or 1)
    return np.moveaxis(scaled, 2, AXES[layout][0] - 1)
