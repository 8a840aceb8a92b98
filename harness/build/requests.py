"""What the orchestrator asks of the exporter, and what it answers.

A task is the `job.json` of an exporter process. It writes its files and its answer,
`answer.json`, into the folder `out`, which is then renamed into the cache: so an answer names
the files that the task made relative to `out`.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from harness.datamodel import DataModel
from harness.matrix.axes import DeclaredInput, Input
from harness.matrix.models import DataSpec, ModelSpec
from harness.protocol.job import Recipe
from harness.protocol.runtime import Option
from harness.protocol.workload import Plan
from harness.registry import formats
from harness.tasks.catalog import TaskSpec
from harness.tensors import Batch, Part, Ranking, Split, Tensor

RUN_CODE = ("python", "pt2")  # the sources that may leave anything behind in a process


class Preprocessing(DataModel):
    """Says how a sample becomes inputs (data/media/). Files are in `preprocessor/`."""

    kind: Literal["arrays", "tokenizer", "transform", "letterbox", "processor", "function"]
    takes: Literal["arrays", "text", "image", "audio"]
    settings: dict[str, Any] = {}
    libraries: list[str] = []  # that it needs
    classes: list[list[str]] = []  # the names of each class, the usual one first


class Description(DataModel):
    """Describes a model, in answer to Describe."""

    inputs: list[DeclaredInput]
    precision: str = "fp32"  # the model's own: fp16, bf16 or int8 where it is stored so
    content: str  # changes with anything that changes the model: the cache key
    identity: str  # the same, but seeded weights count by recipe: equal across machines
    code_identity: str | None = None  # without a factory's data, as the first release had it
    weights: str  # in words: "seeded random", "pretrained", a file's name
    random_weights: bool = False
    size_bytes: int | None = None
    weight_count: int | None = None
    files: list[Path] = []  # every file of the user's that the model is read from
    recipe: Recipe | None = None  # of a PyTorch module
    needs_weights: bool = False  # MakeWeights must provide the recipe's weights
    training: bool = False  # dropout is on
    commit: str | None = None  # of a hub model
    plan: Plan = {}
    metadata: dict[str, Any] = {}  # what a model file says of its task, classes and picture size
    preprocessing: Preprocessing | None = None  # that its workload needs, whatever the data
    own_tokenizer: str | None = None  # "module:Class" of one that is inside the model's file
    samples: Path | None = None  # built-in ones that suit it, to be scored where it has no data
    notes: list[str] = []


class Request(DataModel, ABC):
    """Describes one preparation step for the exporter."""

    task: str

    @property
    @abstractmethod
    def function(self) -> str:
        """Name the "module:function" that performs the task. It takes the task and `out`."""

    @property
    def kind(self) -> str:
        """Return the task's name in the cache, which is also the phase of its failures."""
        return self.task

    @property
    def code(self) -> str:
        """Name the code that does the task's work, which may be in a plug-in."""
        return self.function

    @property
    def can_share(self) -> bool:
        """Say whether the task may share a process: it runs no user or plug-in code."""
        return False


class Describe(Request):
    """Read a model, and the data files that its inputs name. Bad input is found here."""

    task: Literal["describe"] = "describe"
    model: ModelSpec
    seed: int
    batch_size: int  # the smallest that will be measured

    @property
    def function(self) -> str:
        return self.model.origin.describe

    @property
    def can_share(self) -> bool:
        return self.model.source not in RUN_CODE


class CheckData(Request):
    """Look through a model's `data` before the model is loaded. Answers CheckedData."""

    task: Literal["check"] = "check"
    data: DataSpec
    model_task: str | None

    @property
    def function(self) -> str:
        return "harness.data.layouts:check"

    @property
    def can_share(self) -> bool:
        return True


class CheckedData(DataModel):
    constants: dict[str, Any] = {}  # arrays that hold for every sample, by name


class ReadData(Request):
    """Choose samples from a model's `data`, and preprocess them. Answers Dataset."""

    task: Literal["data"] = "data"
    model: ModelSpec
    description: Description
    calibrate: bool  # a target may need samples to calibrate on
    as_in_0_2: bool = False  # choose and identify the samples as that release did
    scored: bool = True  # not so for an input's `images`

    @property
    def function(self) -> str:
        return "harness.sources.dataset:read"

    @property
    def can_share(self) -> bool:
        data = self.model.data
        return not (data and (data.metric or isinstance(data.preprocessor, tuple)))


class Requests(DataModel):
    """Holds some of a model's samples as a deployment takes them."""

    file: Tensor  # has a line of JSON for each: its `input`, and the `size` of its model inputs
    examples: list[list[list[Tensor]]]  # the model inputs of each row of the first few
    value_count: int  # of a sample, such as 2 for a pair of texts

    def within(self, folder: Path) -> "Requests":
        examples = [[[t.within(folder) for t in row] for row in rows] for rows in self.examples]
        return self.replace(file=self.file.within(folder), examples=examples)


class Dataset(DataModel):
    """Holds a model's preprocessed data. Its files are relative to the task's folder."""

    identity: str
    origin: str  # in words
    preprocessing: Preprocessing
    task: TaskSpec | None = None  # None where only the model's outputs can tell it
    summary: str = ""  # which columns or files were taken for what
    as_in_0_2: bool = False  # its samples are as that release stored them, and cannot be scored
    shapes: dict[str, list[int | str]]  # by input, with a name where the samples differ
    groups: list[tuple[dict[str, int], float]]  # the sizes that are timed, and their weights
    scored: Split
    scored_if_calibrated: Split  # the first rows of the same parts, without those that calibrate
    guiding: Split  # the search of `tune`
    calibration: list[Part]
    requests: Requests | None = None
    metric_files: list[Path] = []  # that the user's metric reads, besides its own
    preprocessor_files: list[Path] = []  # likewise
    classes_by_order: bool = False  # of their folders
    has_black_and_white_masks: bool = False
    has_negative_label: bool = False  # that may be a class, or may stand for none
    highest_label: tuple[int, str] | None = None  # and where it stands
    notes: list[str] = []


class MakeWeights(Request):
    """Write weights that every process will load. Answers File."""

    task: Literal["weights"] = "weights"
    recipe: Recipe

    @property
    def function(self) -> str:
        return "harness.formats.torch.weights:make"

    @property
    def can_share(self) -> bool:
        return self.recipe.kind not in RUN_CODE


class MakeInputs(Request):
    """Write one group's input tensors. Answers MadeInputs."""

    task: Literal["inputs"] = "inputs"
    inputs: list[Input]
    dims: dict[str, int]
    seed: int
    checked: bool = False  # also write the user's other rows, in batches

    @property
    def function(self) -> str:
        return "harness.data.generate:make"

    @property
    def can_share(self) -> bool:
        return True


class MadeInputs(DataModel):
    timed: Batch
    others: list[Batch] = []
    origins: dict[str, str]  # by input, in words: "uniform integers in [0, 30522)"


class Export(Request):
    """Export a PyTorch module with every named axis free. Answers Exported."""

    task: Literal["export"] = "export"
    format: str
    recipe: Recipe
    inputs: list[Input]
    checks: list[dict[str, int]]  # the sizes at which it must be right; one for a static format
    opset: int | None = None
    exporter: str | None = None  # its function, where that is not the format's usual one

    @property
    def function(self) -> str:
        return str(self.exporter or formats()[self.format].export)

    @property
    def kind(self) -> str:
        return self.format

    @property
    def can_share(self) -> bool:
        return self.recipe.kind not in RUN_CODE


class Exported(DataModel):
    file: Path | None  # None where no export with these axes free agrees with PyTorch
    problem: str | None = None  # why not
    calibrated: bool = False  # the converter read its calibration samples
    weight_bytes: int | None = None  # of a converted model
    notes: list[str] = []


class Reshape(Request):
    """Copy a file with its inputs declared as `axes`. Answers File."""

    task: Literal["reshape"] = "reshape"
    format: str
    path: Path
    inputs: list[Input]

    @property
    def function(self) -> str:
        return str(formats()[self.format].reshape)


class Copy(Request):
    """Copy a model's linked files as plain ones. Answers File."""

    task: Literal["copy"] = "copy"
    format: str
    path: Path

    @property
    def function(self) -> str:
        return str(formats()[self.format].copy)


class FindRankings(Request):
    """Run a model to see which of its outputs are indices into scores. Answers Rankings."""

    task: Literal["rankings"] = "rankings"
    format: str
    path: Path | None
    recipe: Recipe | None
    batches: list[Batch]

    @property
    def function(self) -> str:
        return "harness.build.exporter_process:find_rankings"


class Rankings(DataModel):
    by_batch: list[list[Ranking]]


class Convert(Request):
    """Make the file that a runtime runs at a precision, with its own tools. Answers Exported."""

    task: Literal["convert"] = "convert"
    converter: str
    path: Path | None
    recipe: Recipe | None = None  # where there is no file
    precision: str
    inputs: list[Input]
    dims: dict[str, int]  # sizes to calibrate at
    seed: int
    options: dict[str, Option] = {}
    is_decoder: bool = False  # which may have an encoder

    @property
    def function(self) -> str:
        return "harness.data.calibration:convert"

    @property
    def code(self) -> str:
        return self.converter


class CompleteRecording(Request):
    """Add to a profiler's recording from the files beside it. Answers Recording."""

    task: Literal["complete"] = "complete"
    completer: str
    recording: Path
    inputs: list[Tensor]

    @property
    def function(self) -> str:
        return self.completer


class File(DataModel):
    file: Path


AnyRequest = (
    Describe | MakeWeights | MakeInputs | Export | Reshape | Copy | FindRankings | Convert
    | CompleteRecording | CheckData | ReadData
)  # fmt: skip


class ExporterJob(DataModel):
    task: Annotated[AnyRequest, Field(discriminator="task")]
    out: Path
    mount: dict[str, str] = {}  # as in a worker's job: the folder of a plug-in's package
    libraries: list[str] = []  # where another environment finds what a model's code imports
