"""Turn a picture into a model's inputs."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from harness.data.preprocessing import from_base64, to_base64

# EPS is left out, since decoding it would run a program.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_ELONGATED = 200  # a picture's long side over its short one, which resizing multiplies

as_request = to_base64


def preprocessor(kind: str, folder: Path, **settings: Any) -> Callable[[Any], Any]:
    if kind == "transform":
        return lambda picture: _transform(picture, **settings)
    if kind == "letterbox":
        return lambda picture: _letterbox(picture, **settings)
    processor = load_processor(folder)
    mean = getattr(processor, "image_mean", None)
    channels = len(mean) if isinstance(mean, list | tuple) else 3
    return lambda picture: processor(_in_mode(picture, channels))


def load_processor(folder: Path) -> Any:
    """Load a transformers processor, in the variant that needs no PyTorch where it has one."""
    import transformers

    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")


def from_request(given: Any) -> tuple[io.BytesIO]:
    return (from_base64(given, "a picture"),)


def decode(file: Any) -> tuple[Any]:
    try:
        return (decode_image(file),)
    except UnidentifiedImageError:
        raise ValueError(f"the file is not a picture in {', '.join(IMAGE_FORMATS)}") from None


def decode_image(file: Any) -> Any:
    """Decode a picture, upright and with 8 bits per channel."""
    with Image.open(file, formats=IMAGE_FORMATS) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode[0] not in "IF":
        return image
    # A high bit depth does not say which value is white, and Pillow would clip at 255.
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if low < 0:
        values, white = values - low, high - low or 1
    elif image.mode == "F" and high < 2:
        white = 1
    else:
        white = next((level for level in (255, 65535) if high <= level), high)
    return Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))


def _in_mode(picture: Any, channels: int) -> Any:
    if max(picture.size) > _MOST_ELONGATED * min(picture.size):
        size = "{:,} x {:,}".format(*picture.size)
        raise ValueError(
            f"the picture is {size}, and one side may be at most {_MOST_ELONGATED} times the other"
        )
    return picture.convert("L" if channels == 1 else "RGB")


def _transform(
    picture: Any,
    resize: list[int],
    crop: list[int],
    resampling: str,
    mean: Any,
    std: Any,
    longest: int = 0,
    rounds_down: bool = False,
) -> Any:
    """Resize, crop the centre and normalise. One size is the short side's, within `longest`."""
    picture = _in_mode(picture, len(mean))
    size, shorter = list(resize[::-1] or picture.size), min(picture.size)
    if len(resize) == 1:
        short = min(resize[0], longest * shorter / max(picture.size)) if longest else resize[0]
        size = [
            round(short) if side == shorter else int(short * side / shorter)
            for side in picture.size
        ]
    picture = picture.resize(size, Image.Resampling[resampling.upper()])
    height, width = crop or size[::-1]
    left, top = (
        (int if rounds_down else round)(spare / 2) for spare in (size[0] - width, size[1] - height)
    )
    pixels = np.asarray(picture.crop((left, top, left + width, top + height)), np.float32) / 255
    scaled = (pixels.reshape(height, width, -1) - np.float32(mean)) / np.float32(std)
    return scaled.transpose(2, 0, 1)


def _letterbox(picture: Any, size: list[int]) -> Any:
    """Fit a picture into a grey frame of a height and width, as YOLO does, without antialiasing."""
    scale = min(size[1] / picture.width, size[0] / picture.height)
    inner = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    resized = picture.convert("RGB").transform(
        inner, Image.Transform.EXTENT, (0, 0, *picture.size), Image.Resampling.BILINEAR
    )
    frame = Image.new("RGB", (size[1], size[0]), (114, 114, 114))
    frame.paste(resized, ((size[1] - inner[0]) // 2, (size[0] - inner[1]) // 2))
    return np.asarray(frame, np.float32).transpose(2, 0, 1) / 255
