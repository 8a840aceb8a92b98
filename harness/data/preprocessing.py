"""Turn one sample into a model's inputs. A deployment script holds a copy of this code."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.chats import ChatTemplate

# EPS is left out, since decoding it would run a program.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_LONGEST_TEXT = 200_000  # characters; a tokenizer needs about 170 bytes for each
_MOST_ELONGATED = 200  # a picture's long side over its short one, which resizing multiplies


def preprocessor(
    kind: str, takes: str, settings: dict[str, Any], folder: Path
) -> Callable[..., Any]:
    """Return the function that turns texts, a picture, a sound or arrays into inputs."""
    if kind == "tokenizer":
        return Tokenizing(folder, **settings)
    if kind == "transform":
        return lambda picture: _transform(picture, **settings)
    if kind == "letterbox":
        return lambda picture: _letterbox(picture, **settings)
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


class Tokenizing:
    """Tokenize a text or a pair, cut to the model's limit unless it must stay `whole`."""

    def __init__(
        self, folder: Path, whole: bool = False, chat: dict[str, Any] | None = None
    ) -> None:
        from tokenizers import Tokenizer

        @cache
        def cutting(**truncation: Any) -> Any:
            tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
            if truncation:
                tokenizer.enable_truncation(**truncation)
            elif whole:
                tokenizer.no_truncation()
            return tokenizer

        self._tokenizer, self._whole = cutting, whole
        self.chat = ChatTemplate(**chat) if chat else None
        self.limit: int = (cutting().truncation or {}).get("max_length", 2**20)

    def __call__(self, *texts: Any) -> dict[str, Any]:
        if self.chat:
            if texts[1:]:
                raise ValueError("a chat model takes one text; name its column with --text")
            return _as_inputs(self.as_written(self.chat.prompt(texts[0])))
        if isinstance(texts[0], list):
            raise ValueError("it lists messages, which need a model with a chat template")
        if self._whole:
            _check_length(texts)
        return _as_inputs(self._tokenizer().encode(*(text[:_LONGEST_TEXT] for text in texts)))

    def as_written(self, text: str) -> Any:
        """Tokenize a text that holds its special tokens already."""
        _check_length((text,))
        return self._tokenizer().encode(text, add_special_tokens=False)

    def windows(self, *texts: str, length: int = 0, overlap: int = 0) -> list[tuple[Any, Any]]:
        """Cover the last text with windows, and give each one's inputs and its tokens."""
        _check_length(texts)
        strategy = "only_second" if texts[1:] else "only_first"
        first = self._tokenizer(
            max_length=length or self.limit, stride=overlap, strategy=strategy
        ).encode(*texts)
        return [(_as_inputs(tokens), tokens) for tokens in (first, *first.overflowing)]

    def cut(self, text: str, tokens: int) -> str:
        """Return the start of a text that makes at most so many tokens."""
        kept = self._tokenizer(max_length=tokens).encode(
            text[:_LONGEST_TEXT], add_special_tokens=False
        )
        return text[: max(end for _, end in kept.offsets)] if kept.overflowing else text


def _check_length(texts: tuple[str, ...]) -> None:
    if (length := max(map(len, texts))) > _LONGEST_TEXT:
        raise ValueError(f"its text has {length:,} characters, and the limit is {_LONGEST_TEXT:,}")


def _as_inputs(tokens: Any) -> dict[str, Any]:
    return {
        "input_ids": tokens.ids,
        "attention_mask": tokens.attention_mask,
        "token_type_ids": tokens.type_ids,
        "position_ids": range(len(tokens.ids)),
    }


def _in_mode(picture: Any, channels: int) -> Any:
    if max(picture.size) > _MOST_ELONGATED * min(picture.size):
        size = "{:,} x {:,}".format(*picture.size)
        raise ValueError(
            f"the picture is {size}, and one side may be at most {_MOST_ELONGATED} times the other"
        )
    return picture.convert("L" if channels == 1 else "RGB")


def _processor(takes: str, folder: Path, silent_frames: int = 0) -> Callable[..., Any]:
    """Load a transformers processor. `silent_frames` trims the padding after a clip."""
    import transformers

    if takes == "image":
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        mean = getattr(processor, "image_mean", None)
        channels = len(mean) if isinstance(mean, list | tuple) else 3
        return lambda picture: processor(_in_mode(picture, channels))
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
        features = np.asarray(extracted["input_features"])[..., :frames]
        waveform = np.pad(sound, (0, features.shape[-1] * extractor.hop_length - len(sound)))
        return {"input_features": features, "waveform": waveform.reshape(-1, extractor.hop_length)}

    return features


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
    from PIL import Image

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
    from PIL import Image

    scale = min(size[1] / picture.width, size[0] / picture.height)
    inner = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    resized = picture.convert("RGB").transform(
        inner, Image.Transform.EXTENT, (0, 0, *picture.size), Image.Resampling.BILINEAR
    )
    frame = Image.new("RGB", (size[1], size[0]), (114, 114, 114))
    frame.paste(resized, ((size[1] - inner[0]) // 2, (size[0] - inner[1]) // 2))
    return np.asarray(frame, np.float32).transpose(2, 0, 1) / 255
