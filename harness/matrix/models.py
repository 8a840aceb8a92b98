"""Define a model entry of the matrix, with the settings of its inputs, data and generation."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from harness import registry
from harness.datamodel import DataModel
from harness.matrix import limits
from harness.matrix.field_types import (
    Count,
    Counts,
    Dtype,
    ExistingPath,
    Function,
    Listed,
    Real,
    Shape,
    Size,
    Sizes,
    Text,
    choice,
    existing,
    folder_of,
    function_in,
    locate,
)
from harness.protocol.format import MODULE
from harness.protocol.runtime import Runtime
from harness.protocol.workload import Workload

TaskName = Literal[
    "classification", "multi_label", "regression", "token_classification", "question_answering",
    "embedding", "reranking", "detection", "segmentation", "speech_recognition",
]  # fmt: skip
WhisperTask = Literal["transcribe", "translate"]


def _task_name(value: Any) -> Any:
    return value.strip().replace("-", "_") if isinstance(value, str) else value


class GenerateSpec(DataModel):
    """Its lists are axes. After expansion, each holds one size."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt_tokens: Counts | None = None
    new_tokens: Counts | None = None  # left out, a text ends where the model ends it
    chat: bool | None = None  # left out, the tokenizer's chat template is applied if it has one
    language: Text | None = None  # of Whisper's speech; left out, its saved one, or it detects it
    task: Annotated[WhisperTask, choice(WhisperTask, "task")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_on(cls, value: Any) -> Any:
        return {} if value is True else value

    @property
    def axes(self) -> dict[str, list[int]]:
        return self.model_dump(include={"prompt_tokens", "new_tokens"}, exclude_none=True)

    def at(self, sizes: dict[str, int]) -> Self:
        return self.replace(**{name: [sizes[name]] for name in self.axes})


def _name_folder_or_function(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, tuple | list) or ".py:" in str(value):
        return function_in(value, info)
    is_folder = isinstance(value, Path) or re.match(r"[.~/\\]|\w:", str(value))
    return existing(value, folder_of(info)) if is_folder else value


class DataSpec(DataModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    file: ExistingPath  # a table, a folder, or an .npz
    text: Annotated[Listed[Text], Field(max_length=2)] | None = None  # a column, or a pair
    image: Text | None = None
    audio: Text | None = None
    label: Text | None = None
    preprocessor: (
        Annotated[Text | Path | tuple[Path, str], BeforeValidator(_name_folder_or_function)] | None
    ) = None
    metric: Function | None = None
    samples: Annotated[Count, Field(le=limits.SCORED_SAMPLES)] = 2000  # the most that are scored
    # The most that are never scored, and may calibrate int8. Left out, it is as int8 needs.
    held_back: Annotated[Count, Field(le=limits.SCORED_SAMPLES)] | None = None
    guide: bool = False  # at most half of those calibrate, and the rest guide `tune`

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(given := [key for key in ("text", "image", "audio") if getattr(self, key)]) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        return self


class Source(NamedTuple):
    """Where a model comes from."""

    format: str  # in which it is first available
    describe: str  # the exporter's function that reads it


SUFFIXES = {format.suffix: format.key for format in registry.formats().values()}
SOURCES = {  # by matrix key
    "torchvision": Source(MODULE, "harness.sources.vision:describe_torchvision"),
    "python": Source(MODULE, "harness.sources.factory:describe"),
    "timm": Source(MODULE, "harness.sources.vision:describe_timm"),
    "huggingface": Source(MODULE, "harness.sources.huggingface:describe"),
    "op": Source("onnx", "harness.sources.operators:describe"),
    **{spec.key: Source(name, spec.describe) for name, spec in registry.formats().items()},
}
_HUB_FILE = Source("onnx", "harness.sources.hub_files:describe_onnx")
_GENERATING_FILES = {spec.key for spec in registry.formats().values() if spec.only_generates}

_GENERATED_SAMPLES = 50  # are scored by default, since each takes seconds

Layout = Literal["nchw", "nhwc"]


class InputSpec(DataModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    shape: Shape | None = None
    dtype: Dtype | None = None
    range: tuple[int | Real, int | Real] | None = None
    value: Any = None
    file: ExistingPath | None = None
    images: ExistingPath | None = None
    mean: Listed[Real] | None = None
    scale: Listed[Real] | None = None
    layout: Annotated[Layout, choice(Layout, "layout")] | None = None

    @property
    def has_values(self) -> bool:
        """Say whether the spec gives the input's values, so that nothing has to be guessed."""
        return bool(self.range or self.file or self.images) or self.value is not None

    @model_validator(mode="before")
    @classmethod
    def _bare_shape(cls, value: Any) -> Any:
        return {"shape": value} if isinstance(value, list | str) else value or {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [
            key for key in ("range", "value", "file", "images") if getattr(self, key) is not None
        ]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError(
                "a range is [low, high) with low below high; for one value use `value`"
            )
        if not self.images and (self.mean or self.scale or self.layout):
            raise ValueError("mean, scale and layout go with `images`")
        if 0 in (self.scale or []):
            raise ValueError("pixels are divided by `scale`, so it cannot be 0")
        if math.prod(n for n in self.shape or [] if isinstance(n, int)) > limits.TENSOR_ELEMENTS:
            raise ValueError(f"a tensor may hold at most {limits.TENSOR_ELEMENTS:,} elements")
        return self


class ShapeGroup(DataModel):
    """One entry of `data_shapes`: sizes by axis name, and its share of the traffic."""

    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, Size]

    weight: Annotated[Real, Field(gt=0)] = 1.0

    @property
    def dims(self) -> dict[str, int]:
        return dict(self.__pydantic_extra__)


def _name_or_folder(value: Any, info: ValidationInfo) -> Any:
    is_folder = isinstance(value, Path) or re.match(r"[.~/\\]|\w:", str(value))
    return existing(value, folder_of(info)) if is_folder else value


NameOrFolder = Annotated[Text | Path, BeforeValidator(_name_or_folder)]


def split_revision(text: str) -> tuple[str, str | None]:
    """Split `name@revision`. In a file's name, the revision may follow the repository."""
    if match := re.fullmatch(r"([^@]+)@(refs/pr/\d+|[^/]+)(/.+\.onnx)", text, re.IGNORECASE):
        return match[1] + match[3], match[2]
    name, _, revision = text.partition("@")
    return name, revision or None


def exported_file(folder: Path) -> Path | None:
    """Find the model in a folder that Optimum exported, unless it has PyTorch's weights too."""
    if any(folder.glob("model*.safetensors*")):
        return None
    formats = sorted(registry.formats().values(), key=lambda spec: not spec.export)
    names = [name for spec in formats for name in spec.usual_files]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def as_keys(value: Any) -> Any:
    """Expand a model that is given only by its name or path into a mapping of keys."""
    if isinstance(value, str):
        if ".py:" in value:
            return {"python": value}
        suffix = Path(value).suffix.lower()
        if suffix and suffix not in SUFFIXES:
            raise ValueError(
                f"'{value}' is not a {', '.join(SUFFIXES)} file; for another source, "
                "name its key, as in {timm: resnet18.a1_in1k} or {python: model.py:build}"
            )
        return {SUFFIXES.get(suffix, "torchvision"): value}
    if isinstance(value, dict) and "name" in value and not SOURCES.keys() & value.keys():
        return {**value, "torchvision": value["name"]}
    return value


if TYPE_CHECKING:
    _ModelFile = DataModel
else:  # each format brings the key that names its files
    _ModelFile = create_model(
        "_ModelFile",
        __base__=DataModel,
        name=(Text | None, None),
        **dict.fromkeys(SUFFIXES.values(), (ExistingPath | None, None)),
    )


class ModelSpec(_ModelFile):
    """One entry of `models`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Text | None = None
    torchvision: Text | None = None
    python: Function | None = None
    args: dict[str, Any] = {}  # for that function or class
    timm: NameOrFolder | None = None
    huggingface: NameOrFolder | None = None
    op: Text | None = None
    reference: NameOrFolder | None = None  # the Hugging Face model that a file was made from
    weights: str | Path | None = (
        None  # "random", "pretrained", a torchvision weights name, or a file
    )
    files: Listed[ExistingPath] | None = None  # that a factory needs, besides those seen opened
    inputs: dict[Text, InputSpec] = {}
    data: DataSpec | None = None
    task: Annotated[TaskName, choice(TaskName, "task"), BeforeValidator(_task_name)] | None = None
    generate: GenerateSpec | None = None
    dims: dict[Text, Sizes] = {}  # after expansion, each list holds one size
    data_shapes: Listed[ShapeGroup] | None = None
    batch_sizes: Counts | None = None
    tolerance: Annotated[Real, Field(ge=0)] | None = None
    opset: Count | None = None
    attributes: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, value: Any, info: ValidationInfo) -> Any:
        keys = as_keys(value)
        name = keys.get("huggingface") if isinstance(keys, dict) else None
        is_folder = isinstance(name, Path) or re.match(r"[.~/\\]|\w:", str(name))
        if is_folder and (file := exported_file(folder := locate(str(name), folder_of(info)))):
            others = {key: keys[key] for key in keys if key != "huggingface"}
            return {"name": folder.name, SUFFIXES[file.suffix]: file, **others}
        if isinstance(keys, dict) and _GENERATING_FILES & {key for key in keys if keys[key]}:
            return {"generate": True, **keys}
        return keys

    @field_validator("weights", mode="before")
    @classmethod
    def _weights(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or (isinstance(value, str) and value.isidentifier()):
            return value
        return existing(value, folder_of(info))

    @field_validator("generate", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any, info: ValidationInfo) -> Any:
        """Treat a bare key, which YAML reads as null, as on."""
        return True if value is None and info.context else None if value is False else value

    @field_validator("data_shapes")
    @classmethod
    def _alike(cls, groups: list[ShapeGroup] | None) -> list[ShapeGroup] | None:
        if groups and len({frozenset(group.dims) for group in groups}) > 1:
            raise ValueError("every group must size the same axes")
        if groups and len({frozenset(group.dims.items()) for group in groups}) < len(groups):
            raise ValueError("a group is listed twice; give it a `weight` instead")
        return groups

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [key for key in SOURCES if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one source, of: {', '.join(given or SOURCES)}")
        if self.attributes and not self.op:
            raise ValueError("`attributes` go with `op`")
        if (self.files or self.args) and not self.python:
            raise ValueError(f"`{'files' if self.files else 'args'}` go with `python`")
        if self.data and (self.op or self.data_shapes):
            raise ValueError(f"`data` does not go with `{'op' if self.op else 'data_shapes'}`")
        if self.data and any(spec.file or spec.images for spec in self.inputs.values()):
            raise ValueError("`data` supplies the inputs, so leave out their `file` and `images`")
        if self.task and not self.data:
            raise ValueError("`task` says how samples are scored and answered, so give `data` too")
        if self.source in _GENERATING_FILES:
            self._check_generating_file()
        elif self.reference:
            raise ValueError(f"`reference` goes with `{'` or `'.join(_GENERATING_FILES)}`")
        if self.generate:
            self._check_generation(self.generate)
        if self.weights and self.source not in ("torchvision", "python", "timm"):
            raise ValueError(f"`weights` do not apply to `{self.source}`")
        if self.opset and self.format != MODULE and not self.op:
            raise ValueError("`opset` applies to exported models, and this one is a file already")
        from_arrays = self.data and self.data.file.suffix.lower() == ".npz" and not self.inputs
        sized = self.inputs and all(map(_is_sized, self.inputs.values()))
        if self.python and not (sized or from_arrays):
            raise ValueError(
                "a factory needs its inputs' shapes: inputs: {x: {shape: [batch, 16]}}"
            )
        if self.data_shapes and (both := self.dims.keys() & self.data_shapes[0].dims.keys()):
            raise ValueError(f"{min(both)} is sized by both `dims` and `data_shapes`")
        return self

    def _check_generating_file(self) -> None:
        if not self.generate:
            raise ValueError(f"a `{self.source}` file can only generate")
        if self.data and not self.reference:
            raise ValueError("`data` is scored against the original model; name it as `reference`")

    def _check_generation(self, generate: GenerateSpec) -> None:
        if self.source not in _GENERATING_FILES and not (
            self.huggingface and self.format == MODULE
        ):
            raise ValueError(
                "`generate` needs a `huggingface` model, and not a file exported from one"
            )
        if self.dims or self.data_shapes:
            raise ValueError("a generation is sized by `prompt_tokens` or `data`, not by its axes")
        if self.data and generate.prompt_tokens:
            raise ValueError("`data` supplies the prompts, so leave out `prompt_tokens`")
        if self.data and "samples" not in self.data.model_fields_set:
            self.__dict__["data"] = self.data.replace(samples=_GENERATED_SAMPLES)

    @property
    def source(self) -> str:
        """Return the key that names the model."""
        return next(key for key in SOURCES if getattr(self, key) is not None)

    @property
    def workload(self) -> Workload:
        return registry.workload_of(self) if self.generate else registry.usual_workload()

    @property
    def axes(self) -> dict[str, list[int]]:
        """Return the lists of sizes that expand this entry into several models."""
        return self.generate.axes if self.generate else self.dims

    def at(self, sizes: dict[str, int]) -> Self:
        """Return the one model that has these sizes of its `axes`."""
        varied = [f"{name}={size}" for name, size in sizes.items() if self.axes[name][1:]]
        return self.replace(
            name=f"{self.label}[{','.join(varied)}]" if varied else self.label,
            dims={name: [sizes[name]] for name in self.dims},
            generate=self.generate and self.generate.at(sizes),
        )

    def as_entry(self) -> dict[str, Any]:
        entry = self.model_dump(exclude_defaults=True)
        if self.generate and self.data:  # whose default is another
            entry["data"]["samples"] = self.data.samples
        return entry

    @property
    def origin(self) -> Source:
        is_hub_file = re.search(r"\.onnx(@.+)?$", str(self.huggingface), re.IGNORECASE)
        return _HUB_FILE if is_hub_file else SOURCES[self.source]

    @property
    def format(self) -> str:
        return self.origin.format

    def format_for(self, runtime: Runtime) -> str | None:
        """Return the format in which a runtime gets this model: its own, or an export's."""
        if self.format in runtime.formats:
            return self.format
        if self.op:  # it may have an equivalent in PyTorch
            return MODULE if MODULE in runtime.formats else None
        exports = [name for name, spec in registry.formats().items() if spec.export]
        return next((f for f in runtime.formats if f in exports and self.format == MODULE), None)

    def without_chat(self) -> Self:
        """Return the model as releases before 0.3 ran it, which applied no chat template."""
        return self.replace(generate=self.generate and self.generate.replace(chat=False))

    def as_original(self) -> Self:
        """Return the same entry for the model that `reference` names."""
        source = {self.source: None, "huggingface": self.reference, "reference": None}
        return self.replace(name=self.label, **source)

    def with_data(self, data: DataSpec) -> Self:
        """Return the model with samples that size its inputs."""
        unsized = self.generate and self.generate.replace(prompt_tokens=None)
        return self.replace(data=data, generate=unsized)

    def at_commit(self, commit: str | None) -> Self:
        """Pin a hub model to the commit that its name resolved to earlier."""
        if commit is None:
            return self
        key = "reference" if self.reference else self.source
        name = split_revision(str(getattr(self, key)))[0]
        return self.replace(**{"name": self.label, key: f"{name}@{commit}"})

    @property
    def file(self) -> Path:
        """Return the path of a model that is given as a file."""
        return Path(getattr(self, self.source))

    @property
    def label(self) -> str:
        value = getattr(self, self.source)
        default = value[1] if self.python else value.stem if isinstance(value, Path) else value
        return self.name or default

    @property
    def sizes(self) -> dict[str, int]:
        return {name: sizes[0] for name, sizes in self.dims.items()}


def _is_sized(spec: InputSpec) -> bool:
    return spec.shape is not None or spec.file is not None or spec.value is not None
