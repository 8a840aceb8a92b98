"""Turn one sample into a model's inputs. A deployment script holds a copy of this code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# EPS is left out, since decoding it would run a program.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def preprocessor(
    kind: str, takes: str, settings: dict[str, Any], folder: Path
) -> Callable[..., Any]:
    """Return the function that turns texts, a picture, a sound or arrays into inputs."""
    if kind == "tokenizer":
        return _tokenizer(folder, **settings)
    if kind == "transform":
        return lambda picture: _transform(picture, **settings)
    if kind == "processor":
        return _processor(takes, folder, **settings)
    if kind == "function":
        import runpy
        import sys

        sys.path.insert(0, str(folder))
        namespace = runpy.run_path(str(folder / settings["file"]))
        function: Callable[..., Any] = namespace[settings["name"]]
        return function
    return lambda arrays: arrays


def opened(takes: str, file: Any) -> tuple[Any, ...]:
    """Decode a file into (picture,) or (mono samples, sample rate)."""
    if takes == "audio":
        import soundfile

        sound, rate = soundfile.read(file, dtype="float32", always_2d=True)
        return sound.mean(axis=1), rate
    return (decode_image(file),)


def decode_image(file: Any) -> Any:
    """Decode a picture, upright and with 8 bits per channel."""
    from PIL import Image, ImageOps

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


def by_input(result: Any, ranks: dict[str, int]) -> dict[str, Any]:
    """Map a preprocessor's result to inputs, without the batch axis that `ranks` counts."""
    if not hasattr(result, "keys"):
        result = dict(zip(ranks, result if isinstance(result, tuple) else [result], strict=False))
    elif len(ranks) == len(result) == 1:
        result = dict(zip(ranks, result.values(), strict=True))
    arrays = {name: np.asarray(result[name]) for name in ranks if name in result}
    return {n: a[0] if a.ndim == ranks[n] and len(a) == 1 else a for n, a in arrays.items()}


def _tokenizer(folder: Path, whole: bool = False) -> Callable[..., Any]:
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if whole:
        tokenizer.no_truncation()

    def tokenize(*texts: str) -> dict[str, Any]:
        tokens = tokenizer.encode(*texts)
        return {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
            "position_ids": range(len(tokens.ids)),
        }

    return tokenize


def _processor(takes: str, folder: Path, silent_frames: int = 0) -> Callable[..., Any]:
    """Load a transformers processor. `silent_frames` trims the padding after a clip."""
    import transformers

    if takes == "image":
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        return lambda picture: processor(picture.convert("RGB"))
    import soxr

    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    wanted = extractor.sampling_rate

    def features(sound: Any, rate: int) -> Any:
        sound = sound if rate == wanted else soxr.resample(sound, rate, wanted)
        extracted = extractor(sound, sampling_rate=wanted)
        if not silent_frames:
            return extracted
        if len(sound) > extractor.n_samples:
            most = extractor.chunk_length
            raise ValueError(
                f"it lasts {len(sound) / wanted:.1f} s, and the model's input window is {most} s; "
                "split it"
            )
        frames = -(-len(sound) // extractor.hop_length) + silent_frames
        return {"input_features": np.asarray(extracted["input_features"])[..., :frames]}

    return features


def _transform(
    picture: Any, resize: list[int], crop: list[int], resampling: str, mean: Any, std: Any
) -> Any:
    """Apply torchvision's Resize, CenterCrop and Normalize. One size means the short side."""
    from PIL import Image

    picture = picture.convert("L" if len(mean) == 1 else "RGB")
    shorter = min(picture.size)
    size = (
        resize[::-1] if resize[1:] else [int(resize[0] * side / shorter) for side in picture.size]
    )
    picture = picture.resize(size, Image.Resampling[resampling.upper()])
    height, width = crop or size[::-1]
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    pixels = np.asarray(picture.crop((left, top, left + width, top + height)), np.float32) / 255
    scaled = (pixels.reshape(height, width, -1) - np.float32(mean)) / np.float32(std)
    return scaled.transpose(2, 0, 1)
