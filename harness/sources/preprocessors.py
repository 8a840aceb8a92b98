"""Find a model's own tokenizer or preprocessor, and the names of its classes."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

from harness.build.requests import Description, Preprocessing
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
_USUAL_CROP = 0.875  # of the shorter side


def find(
    model: ModelSpec, found: Description, takes: Kind, sides: list[int], folder: Path
) -> Preprocessing:
    """Its files go into `folder`. `sides` are the sizes, if any, that the user or a file fixes."""
    given = model.data and model.data.preprocessor
    if isinstance(given, tuple):
        return _function(*given, takes, folder)
    if takes == "arrays":
        return Preprocessing(kind="arrays", takes=takes)
    recipe = found.recipe
    if not given and takes == "image" and recipe and model.torchvision:
        return _torchvision(str(recipe.name), recipe.arguments or {}, found, sides)
    if not given and takes == "image" and recipe and model.timm and not recipe.path:
        import timm

        config = timm.get_pretrained_cfg(str(recipe.name)).to_dict()
        return _timm({"pretrained_cfg": config}, sides).replace(classes=[])
    if not (given or model.huggingface or model.timm):
        raise InvalidError(
            f"this model has no preprocessor of its own for {takes}; name one in a matrix, as in "
            f"`data: {{file: ..., preprocessor: {_EXAMPLES[takes]}}}`, or give file.py:function",
            "data",
        )
    repository = Repository(str(given), "data") if given else _own_repository(model, found)
    config = json.loads(repository.required("config.json").read_bytes())
    if "pretrained_cfg" in config and takes == "image":
        return _timm(config, sides)
    plan = _transformers(repository, config, takes, sides, folder)
    plan.settings = model.workload.preprocessor_settings(takes)
    return plan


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
    name: str, arguments: dict[str, Any], found: Description, sides: list[int]
) -> Preprocessing:
    import torchvision

    weights = torchvision.models.get_model_weights(name)[arguments.get("weights", "DEFAULT")]
    preset, names = weights.transforms(), weights.meta["categories"]
    classes = [[name] for name in names] if "weights" in arguments else []
    if not hasattr(preset, "mean"):  # a detector normalises pixels itself
        size = sides or (found.inputs[0].shape or [])[2:]
        return _transform(
            [], resize=size, crop=[], resampling="bilinear", mean=[0] * 3, std=[1] * 3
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


def _transformers(
    repository: Repository, config: dict[str, Any], takes: Kind, sides: list[int], folder: Path
) -> Preprocessing:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UnavailableError(
            "transformers is not installed", "pip install transformers"
        ) from error

    names = [name for _, name in sorted((int(k), v) for k, v in config.get("id2label", {}).items())]
    unnamed = all(re.fullmatch(r"LABEL_\d+", name) for name in names)
    classes = [] if unnamed else [[*name.split(", "), name] for name in names]
    wanted = _TOKENIZER_FILES if takes == "text" else ("preprocessor_config.json",)
    home = repository.required("config.json").parent
    if not repository.any_of(wanted):
        raise InvalidError(f"the model has no {wanted[0]}, so it cannot take {takes}", "data")
    try:
        if takes == "text":
            _save_tokenizer(
                transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False),
                config,
                sides,
                folder,
            )
            return Preprocessing(
                kind="tokenizer", takes=takes, libraries=["tokenizers"], classes=classes
            )
        kind = (
            transformers.AutoImageProcessor
            if takes == "image"
            else transformers.AutoFeatureExtractor
        )
        processor = kind.from_pretrained(home, trust_remote_code=False)
    except (OSError, ValueError, AttributeError) as error:
        problem = f"cannot load the model's preprocessor for {takes}: {one_line(error)}"
        raise InvalidError(problem, "data") from error
    if takes == "image" and len(sides) == 2:
        _hold_to(processor, dict(zip(("height", "width"), sides, strict=True)))
    processor.save_pretrained(folder)
    libraries = ["pillow", "torchvision"] if takes == "image" else ["soundfile", "soxr"]
    return Preprocessing(
        kind="processor", takes=takes, libraries=["transformers", *libraries], classes=classes
    )


def _hold_to(processor: Any, size: dict[str, int]) -> None:
    from PIL import Image

    own = processor(Image.new("RGB", (64, 48)))["pixel_values"][0].shape[1:]
    if list(own) != list(size.values()):
        processor.size, processor.do_center_crop = size, False


def _save_tokenizer(tokenizer: Any, config: dict[str, Any], sides: list[int], folder: Path) -> None:
    """With its truncation and padding, so that it needs nothing of transformers."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 2**20
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(sides[0] if sides else min(tokenizer.model_max_length, positions))
    backend.no_padding()
    if sides:
        token = tokenizer.pad_token or tokenizer.eos_token
        backend.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.convert_tokens_to_ids(token),
            pad_token=token,
            length=sides[0],
        )
    backend.save(str(folder / "tokenizer.json"))
