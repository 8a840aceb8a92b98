"""Find a model's own tokenizer or preprocessor, and the names of its classes."""

import json
import math
import re
import shutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.build.requests import Description, Preprocessing
from harness.data.media import image
from harness.data.samples import Kind
from harness.matrix.models import ModelSpec, split_revision
from harness.protocol.failures import InvalidError, UnavailableError, one_line
from harness.sources.hub import Repository

_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model",
    "tokenizer.model",
)  # fmt: skip
_EXAMPLES = {
    "text": "google-bert/bert-base-uncased",
    "image": "timm/resnet50.a1_in1k",
    "audio": "openai/whisper-tiny",
}
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# These models count positions from their pad token's number, and so take fewer tokens.
_POSITIONS_AFTER_PADDING = (
    "roberta",
    "camembert",
    "mpnet",
    "longformer",
    "data2vec-text",
    "ibert",
    "luke",
    "xmod",
)
_USUAL_CROP = 0.875  # of the shorter side


def files_of(model: ModelSpec, description: Description) -> Repository | None:
    """Find the Hugging Face files that tell a model's preprocessor, classes and task."""
    given = model.data and model.data.preprocessor
    if given and not isinstance(given, tuple):
        return Repository(str(given), "data")
    if model.huggingface or (model.timm and description.recipe and description.recipe.path):
        return _own_repository(model, description)
    if description.recipe or model.op:
        return None
    home = description.files[0].absolute().parent  # as Optimum exports a model
    home = (
        home.parent if home.name == model.source and not (home / "config.json").is_file() else home
    )
    config = home / "config.json"
    return (
        Repository(str(home), "data")
        if config.is_file() and b'"model_type"' in config.read_bytes()
        else None
    )


def find(
    model: ModelSpec,
    found: Description,
    takes: Kind,
    sides: list[int],
    folder: Path,
    task: str | None = None,
) -> Preprocessing:
    """Find how a model's samples are preprocessed, and put the files for that into `folder`.

    `sides` are the sizes, if any, that the user or a file fixes. With no `task`, the
    preprocessing stays as release 0.2 had it, so that stored results keep their identity.
    """
    given, files = model.data and model.data.preprocessor, files_of(model, found)
    if isinstance(given, tuple) or takes == "arrays":
        plan = (
            _function(*given, takes, folder)
            if isinstance(given, tuple)
            else Preprocessing(kind="arrays", takes=takes)
        )
        return plan.replace(classes=classes_of(found, files)) if task else plan
    recipe = found.recipe
    if not given and takes == "image" and recipe and model.torchvision:
        return _torchvision(str(recipe.name), recipe.arguments or {}, found, sides, task)
    if not given and takes == "image" and recipe and model.timm and not recipe.path:
        import timm

        config = timm.get_pretrained_cfg(str(recipe.name)).to_dict()
        return _timm({"pretrained_cfg": config}, sides).replace(classes=[])
    if not files and takes == "image" and (task == "detection" or "task" in found.metadata):
        return _yolo(found, sides)
    if not files:
        raise InvalidError(
            f"this model has no preprocessor of its own for {takes}; name one in a matrix, as in "
            f"`data: {{file: ..., preprocessor: {_EXAMPLES[takes]}}}`, or give file.py:function",
            "data",
        )
    config = json.loads(files.required("config.json").read_bytes())
    if "pretrained_cfg" in config and takes == "image":
        return _timm(config, sides)
    plan = _transformers(files, config, takes, sides, folder, task)
    plan.settings |= model.workload.preprocessor_settings(takes)
    if (own := found.preprocessing) and own.takes == takes == "text":  # it has any chat template
        plan = plan.replace(settings=own.settings, libraries=own.libraries)
    return plan.replace(classes=classes_of(found, files))


def classes_of(description: Description, files: Repository | None) -> list[list[str]]:
    """List the names of each class, with the one that a deployment answers first."""
    by_number = (files.json("config.json").get("id2label") if files else None) or {}
    named = {int(number): str(name) for number, name in by_number.items()}
    names = [named.get(number, f"LABEL_{number}") for number in range(1 + max(named, default=-1))]
    names = [str(name) for name in description.metadata.get("classes", names)]
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return []
    if len(names) != 1000 or not names[0].startswith("tench"):
        return [[name] for name in names]
    # ImageNet's names list synonyms, and its folders are named by WordNet ids.
    ids = [known[-1:] for known in _imagenet()] or [[]] * 1000
    return [[*name.split(", "), name, *synset] for name, synset in zip(names, ids, strict=True)]


def _yolo(description: Description, sides: list[int]) -> Preprocessing:
    size, classes = (
        sides or description.metadata.get("size") or [640, 640],
        classes_of(description, None),
    )
    if description.metadata.get("task") == "classify":
        return _transform(
            classes, resize=[max(size)], crop=size, resampling="bilinear", mean=[0] * 3, std=[1] * 3
        )
    return Preprocessing(
        kind="letterbox",
        takes="image",
        settings={"size": size},
        libraries=["pillow"],
        classes=classes,
    )


def _own_repository(model: ModelSpec, found: Description) -> Repository:
    name = str(model.huggingface)
    if model.timm or Path(name).is_absolute():
        return Repository(str(found.files[0].absolute().parent), "data")
    owner_and_name = split_revision(name)[0].split("/")[:2]
    return Repository(f"{'/'.join(owner_and_name)}@{found.commit}", "data")


def _function(file: Path, name: str, takes: Kind, folder: Path) -> Preprocessing:
    shutil.copyfile(file, folder / file.name)
    libraries = {"image": ["pillow"], "audio": ["soundfile"]}.get(takes, [])
    settings = {"file": file.name, "name": name}
    return Preprocessing(kind="function", takes=takes, settings=settings, libraries=libraries)


def _transform(classes: list[list[str]], **settings: Any) -> Preprocessing:
    return Preprocessing(
        kind="transform", takes="image", settings=settings, libraries=["pillow"], classes=classes
    )


def _torchvision(
    name: str,
    arguments: dict[str, Any],
    found: Description,
    sides: list[int],
    task: str | None = None,
) -> Preprocessing:
    import torchvision

    weights = torchvision.models.get_model_weights(name)[arguments.get("weights", "DEFAULT")]
    preset, names = weights.transforms(), weights.meta["categories"]
    classes = [[name] for name in names] if "weights" in arguments else []
    if len(classes) == 1000:
        classes = [
            own + known[-1:] for own, known in zip(classes, _imagenet() or [[]] * 1000, strict=True)
        ]
    if not hasattr(preset, "mean"):  # a detector resizes and normalises a picture itself
        size = sides or ([] if task else (found.inputs[0].shape or [])[2:])
        return _transform(
            [[name] for name in names],
            resize=size,
            crop=[],
            resampling="bilinear",
            mean=[0] * 3,
            std=[1] * 3,
        )
    crop, resize = list(getattr(preset, "crop_size", [])) * 2, list(preset.resize_size)
    if sides and sides != crop:
        crop, resize = sides, [int(max(sides) / _USUAL_CROP)]
    normalised = {"mean": preset.mean, "std": preset.std}
    return _transform(
        classes, resize=resize, crop=crop, resampling=preset.interpolation.value, **normalised
    )


def _timm(stored: dict[str, Any], sides: list[int]) -> Preprocessing:
    config = _IMAGENET | stored["pretrained_cfg"]
    crop = sides or list(config["input_size"][1:])
    resize = [math.floor(side / (config.get("crop_pct") or _USUAL_CROP)) for side in crop]
    squashed = config.get("crop_mode") == "squash"
    names = stored.get("label_names") or config.get("label_names") or []
    classes = [[str(name)] for name in (names.values() if isinstance(names, dict) else names)]
    if not classes and stored.get("num_classes", config.get("num_classes")) == 1000:
        classes = _imagenet()
    return _transform(
        classes,
        resize=resize if squashed else [max(resize)],
        crop=crop,
        resampling=config.get("interpolation", "bilinear"),
        mean=list(config["mean"]),
        std=list(config["std"]),
    )


def _imagenet() -> list[list[str]]:
    try:
        from timm.data import ImageNetInfo
    except ModuleNotFoundError:
        return []
    info = ImageNetInfo()
    pairs = zip(info.label_descriptions(), info.label_names(), strict=True)
    return [[*description.split(", "), description, synset] for description, synset in pairs]


def own_tokenizer(files: Repository) -> Any:
    if not files.any_of(_TOKENIZER_FILES):
        raise InvalidError("the model has no tokenizer.json, so it cannot take text", "data")
    home, transformers = files.required("config.json").parent, library("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InvalidError(
            f"cannot load the model's tokenizer: {one_line(error)}", "data"
        ) from error
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)) + 2:
        problem = "the model's tokenizer has no vocabulary, so every word would be unknown"
        raise InvalidError(f"{problem}; save its tokenizer.json beside it", "data")
    return tokenizer


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{name} is not installed", f"pip install {name}") from error


def _transformers(
    files: Repository,
    config: dict[str, Any],
    takes: Kind,
    sides: list[int],
    folder: Path,
    task: str | None,
) -> Preprocessing:
    if takes == "text":
        sentence = files.json("sentence_bert_config.json") if task == "embedding" else {}
        _save_tokenizer(own_tokenizer(files), config, sentence, sides, folder)
        return Preprocessing(kind="tokenizer", takes=takes, libraries=["tokenizers"])
    if not files.any_of(["preprocessor_config.json", "processor_config.json"]):
        problem = f"the model has no preprocessor_config.json, so it cannot take {takes}"
        raise InvalidError(problem, "data")
    transformers, home = library("transformers"), files.required("config.json").parent
    kind = (
        transformers.AutoImageProcessor if takes == "image" else transformers.AutoFeatureExtractor
    )
    try:
        processor = kind.from_pretrained(home, trust_remote_code=False)
    except (OSError, ValueError, AttributeError) as error:
        problem = f"cannot load the model's preprocessor for {takes}: {one_line(error)}"
        raise InvalidError(problem, "data") from error
    if takes == "image" and task in ("detection", "segmentation"):
        processor.do_center_crop = False  # an answer covers the whole picture
    if takes == "image" and len(sides) == 2:
        _hold_to(processor, dict(zip(("height", "width"), sides, strict=True)))
    if takes == "image" and task and (plain := _as_transform(processor)):
        return plain
    processor.save_pretrained(folder)
    libraries = ["pillow"] if takes == "image" else ["soundfile", "soxr"]
    if takes == "image" and getattr(image.load_processor(folder), "backend", "pil") != "pil":
        libraries.append("torchvision")
    return Preprocessing(kind="processor", takes=takes, libraries=["transformers", *libraries])


def _probe_pictures(processor: Any) -> list[Any]:
    mean, random = getattr(processor, "image_mean", None), np.random.default_rng(0)
    channels = len(mean) if isinstance(mean, list | tuple) else 3
    sizes = (301, 417), (500, 333), (211, 613), (64, 64)
    return [
        Image.fromarray(random.integers(0, 256, (*size, channels), np.uint8).squeeze())
        for size in sizes
    ]


def _as_transform(processor: Any) -> Preprocessing | None:
    """Return a transform that is shown to give the processor's pixels, and needs no PyTorch."""
    config, pictures = processor.to_dict(), _probe_pictures(processor)
    size, crop = (dict(config.get(name) or {}) for name in ("size", "crop_size"))
    short, share = size.get("shortest_edge"), config.get("crop_pct")
    settings: dict[str, Any] = {
        "resize": [int(short / (share or 1))] if short else [size.get("height"), size.get("width")],
        "crop": [short] * 2
        if short and share
        else [crop.get("height"), crop.get("width")]
        if config.get("do_center_crop")
        else [],
        "longest": size.get("longest_edge") or 0,
        "mean": config.get("image_mean") if config.get("do_normalize") else [0] * 3,
        "std": config.get("image_std") if config.get("do_normalize") else [1] * 3,
    }
    if short and share and short >= 384:  # ConvNeXt then squashes the picture, and crops nothing
        settings |= {"resize": [short] * 2, "crop": []}
    expected = [np.asarray(processor(picture)["pixel_values"][0]) for picture in pictures]
    for rounds_down in (True, False):
        with suppress(TypeError, ValueError):  # its settings are of another kind
            resampling = Image.Resampling(int(config.get("resample", 2))).name.lower()
            plan = _transform([], **settings, resampling=resampling, rounds_down=rounds_down)
            ours = map(image.preprocessor(plan.kind, Path(), **plan.settings), pictures)
            half_a_level = 0.5 / 255 / min(settings["std"])
            if all(
                a.shape == b.shape and abs(a - b).mean() < half_a_level
                for a, b in zip(ours, expected, strict=True)
            ):
                return plan
    return None


def _hold_to(processor: Any, size: dict[str, int]) -> None:
    own = processor(_probe_pictures(processor)[0])["pixel_values"][0].shape[1:]
    if list(own) != list(size.values()):
        processor.size, processor.do_center_crop = size, False


def _save_tokenizer(
    tokenizer: Any, config: dict[str, Any], sentence: dict[str, Any], sides: list[int], folder: Path
) -> None:
    """Save it with its truncation and padding, so that it needs nothing of transformers."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 2**20
    if any(name in config.get("model_type", "") for name in _POSITIONS_AFTER_PADDING):
        positions -= 1 + (config.get("pad_token_id") or 1)
    limit = min(sentence.get("max_seq_length") or tokenizer.model_max_length, positions)
    backend = tokenizer.backend_tokenizer
    if sentence.get("do_lower_case"):
        normalizers = library("tokenizers").normalizers
        backend.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        )
    backend.enable_truncation(sides[0] if sides else limit)
    backend.no_padding()
    if sides:
        reads_last_token = "ForSequenceClassification" in str(config.get("architectures"))
        if reads_last_token and config.get("pad_token_id", tokenizer.pad_token_id) is None:
            raise InvalidError(
                "the model has no pad token, so its texts cannot be padded to one length", "data"
            )
        token = tokenizer.pad_token or tokenizer.eos_token
        backend.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.convert_tokens_to_ids(token),
            pad_token=token,
            length=sides[0],
        )
    backend.save(str(folder / "tokenizer.json"))
