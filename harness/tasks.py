"""What the orchestrator asks of the exporter, and what it answers.

A task is the `job.json` of an exporter process. It writes its files and its answer,
`answer.json`, into the folder `out`, which is then renamed into the cache: so an answer names
the files that the task made relative to `out`.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from harness.matrix.models import InputSpec, ModelSpec

Axis = int | str | None  # fixed, free and named, or free and unnamed


class DeclaredInput(BaseModel):
    """An input as the model declares it. A PyTorch model declares what the matrix says."""

    name: str
    dtype: str
    shape: list[Axis] | None  # None where even the rank is unknown
    fill: Literal["uniform", "normal", "ones", "zeros"] = "uniform"
    index_bound: int | None = None  # the rows of the smallest table that it looks up
    file_shape: list[int] | None = None  # of its `file`, or of a `value` that is a list
    image_sizes: list[tuple[int, int]] = []  # distinct (height, width) among its `images`
    layout: Literal["nchw", "nhwc"] | None = None  # set where it has `images`


class Description(BaseModel):
    """The answer to Describe."""

    inputs: list[DeclaredInput]
    precision: str = "fp32"  # the model's own: fp16, bf16 or int8 where it is stored so
    content: str  # changes with anything that changes the model: the cache key
    identity: str  # the same, but seeded weights count by recipe: equal across machines
    weights: str  # in words: "seeded random", "pretrained", a file's name
    random_weights: bool = False
    size_bytes: int | None = None
    files: list[Path] = []  # every file of the user's that the model is read from
    source: dict[str, Any] | None = None  # a PyTorch model's recipe: see worker/modules.py
    needs_weights: bool = False  # MakeWeights must provide source["weights"]
    notes: list[str] = []


class Input(BaseModel):
    """An input with every axis settled: a size, or a name that a group of dims sizes."""

    declared: DeclaredInput
    spec: InputSpec
    axes: list[int | str]

    def shape(self, dims: dict[str, int]) -> list[int]:
        return [dims[axis] if isinstance(axis, str) else axis for axis in self.axes]


class Tensor(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    file: Path


class Describe(BaseModel):
    """Read a model, and the data files that its inputs name. Bad input is found here."""

    task: Literal["describe"] = "describe"
    model: ModelSpec
    seed: int
    batch_size: int  # the smallest that will be measured


class MakeWeights(BaseModel):
    """Write weights that every process will load. Answers File."""

    task: Literal["weights"] = "weights"
    source: dict[str, Any]
    inputs: list[Input]
    dims: dict[str, int]


class MakeInputs(BaseModel):
    """Write one group's input tensors. Answers Inputs."""

    task: Literal["inputs"] = "inputs"
    inputs: list[Input]
    dims: dict[str, int]
    seed: int


class Inputs(BaseModel):
    tensors: list[Tensor]
    origins: dict[str, str]  # by input, in words: "uniform integers in [0, 30522)"


class ExportOnnx(BaseModel):
    """Export with every named axis free, and check it against PyTorch. Answers Exported.

    Inputs with no named axis give a static export.
    """

    task: Literal["onnx"] = "onnx"
    source: dict[str, Any]
    inputs: list[Input]
    checks: list[dict[str, int]]  # sizes at which it must agree with PyTorch
    opset: int | None


class Exported(BaseModel):
    file: Path | None  # None where no export with these axes free agrees with PyTorch
    problem: str | None = None  # why not
    notes: list[str] = []


class Reshape(BaseModel):
    """Copy an ONNX file with its inputs declared as `axes`. Answers File."""

    task: Literal["reshape"] = "reshape"
    path: Path
    inputs: list[Input]


class Convert(BaseModel):
    """Make the file that a runtime runs at a precision, with its own tools. Answers Exported."""

    task: Literal["convert"] = "convert"
    path: Path  # ONNX, or OpenVINO IR
    runtime: Literal["ort", "openvino"]
    precision: Literal["fp32", "fp16", "bf16", "int8"]  # fp32 is plain OpenVINO IR
    inputs: list[Input]
    dims: dict[str, int]  # sizes to calibrate at
    seed: int


class ExportCircle(BaseModel):
    """Convert a PyTorch model for onert, at fixed sizes. Answers File."""

    task: Literal["circle"] = "circle"
    source: dict[str, Any]
    inputs: list[Input]
    dims: dict[str, int]


class File(BaseModel):
    file: Path


Task = Describe | MakeWeights | MakeInputs | ExportOnnx | Reshape | Convert | ExportCircle


class ExporterJob(BaseModel):
    task: Annotated[Task, Field(discriminator="task")]
    out: Path
