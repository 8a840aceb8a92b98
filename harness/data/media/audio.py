"""Turn a sound into a model's inputs."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from harness.data.preprocessing import from_base64, to_base64

_MOST_VALUES = 2**27  # of a sound, since a small file may unpack into hours of silence

as_request = to_base64


def from_request(given: Any) -> tuple[io.BytesIO]:
    return (from_base64(given, "a sound"),)


def decode(file: Any) -> tuple[Any, int]:
    """Return the samples in mono, and their rate."""
    try:
        with soundfile.SoundFile(file) as sound:
            if sound.frames * sound.channels > _MOST_VALUES:
                raise ValueError(f"the sound has more than {_MOST_VALUES:,} samples")
            if not sound.frames:
                raise ValueError("the sound is empty")
            return sound.read(dtype="float32", always_2d=True).mean(axis=1), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it cannot be read as a sound: {error.error_string}") from None


def preprocessor(kind: str, folder: Path, silent_frames: int = 0) -> Callable[[Any, int], Any]:
    """Load a transformers feature extractor. `silent_frames` trims the padding after a clip."""
    import soxr
    import transformers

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
