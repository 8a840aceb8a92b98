"""Define `job.json`, all that a worker is told."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from harness.protocol.failures import InvalidError

RuntimeSettings = dict[str, Any]  # what `Runtime.resolve` gave: plain JSON data
ModelKind = Literal["causal", "encoder_decoder", "speech"]  # of a model that generates
FORCED = "reference_tokens"  # an input: the tokens to feed in place of the model's own
NO_TOKEN = -1  # after a sequence's end
SILENT_FRAMES = 3  # that follow a clip in its features


@dataclass(frozen=True)
class Recipe:
    """Says how to build a PyTorch module identically in every process."""

    kind: str  # the matrix key of its source, such as "torchvision"
    name: str | None = None  # of the architecture, factory or operator
    arguments: dict[str, Any] | None = None
    path: str | None = None  # the file or folder that it is read from
    weights: str | None = None  # a state dict to load into it
    seed: int = 0
    keywords: tuple[str, ...] = ()  # its last inputs, which are passed by name
    bfloat16: bool = False  # some inputs are bfloat16, and arrive as their bits
    writes_to_inputs: bool = False
    state: tuple[str, ...] = ()  # the attributes that a run changes, by their dotted names
    calibration_shape: tuple[int, ...] | None = None  # set where its weights are random
    in_own_folder: bool = False  # a factory that opens its files by relative paths
    traced: bool = False  # it is exported by tracing


@dataclass(frozen=True)
class GenerationPlan:
    new_tokens: int  # the most
    context: int | None  # the longest sequence that the decoder takes
    end: list[int]  # the tokens that end a text
    stop: list[int]  # the same, unless exactly `new_tokens` are to be made
    banned: list[int] = field(default_factory=list)
    banned_first: list[int] = field(default_factory=list)
    # With an encoder: the tokens that are allowed at each of the decoder's first positions.
    prefix: list[list[int]] = field(default_factory=list)
    frames: int | None = None  # that an encoder of sound takes
    frame_seconds: float | None = None  # where its inputs are real clips
    chat: bool = False  # its prompts are in a chat template

    @property
    def model_kind(self) -> ModelKind:
        return "speech" if self.frames else "encoder_decoder" if self.prefix else "causal"

    def check_prompt(self, tokens: int, *key: str) -> None:
        """Check that a prompt fits. Text that may stop early needs room for only one new token."""
        new = 0 if self.prefix else 1 if self.stop else self.new_tokens
        if not tokens:
            raise InvalidError("the prompt has no tokens", *key)
        if self.context and tokens + new > self.context:
            problem = f"a prompt of {tokens:,} tokens" + (f", with {new:,} new," if new else "")
            raise InvalidError(f"{problem} is past the context length of {self.context:,}", *key)


@dataclass(frozen=True)
class Model:
    """Describes the model in the form that the runtime loads."""

    path: str = ""  # empty where there is a recipe
    recipe: Recipe | None = None
    precision: str = "fp32"  # as stored
    dims: dict[str, int] = field(default_factory=dict)  # sizes for the file's named axes
    shapes: dict[str, list[int]] = field(default_factory=dict)  # by input; -1 where an axis varies
    generation: GenerationPlan | None = None


@dataclass(frozen=True)
class Job:
    """Says what one worker process is to do."""

    folder: Path
    task: str = "measure"
    runtime: str = ""
    package: str = ""  # the runtime's own Python package
    backend: str = ""  # as "module:Class"
    mount: dict[str, str] = field(default_factory=dict)  # the folder of the backend's package
    settings: RuntimeSettings = field(default_factory=dict)
    scenario: dict[str, Any] = field(default_factory=dict)  # the load: `name`, `driver` and keys
    # The workload's side. A forward pass leaves it out, since a native host refuses any other.
    client: str = "harness.workloads.forward.client:ForwardClient"
    mode: str = "full"
    runs: int = 1
    model: Model = field(default_factory=Model)
    groups: list[list[dict[str, Any]]] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)  # the kinds that a probe looks for

    @classmethod
    def read(cls, folder: Path) -> "Job":
        return cls.from_data(folder, json.loads((folder / "job.json").read_bytes()))

    @classmethod
    def from_data(cls, folder: Path, data: dict[str, Any]) -> "Job":
        model = data.get("model", {})
        recipe = Recipe(**model["recipe"]) if model.get("recipe") else None
        plan = GenerationPlan(**model["generation"]) if model.get("generation") else None
        model = Model(**{**model, "recipe": recipe, "generation": plan})
        return cls(folder, **{**data, "model": model})

    @property
    def inference_only(self) -> bool:
        """Say whether inputs and outputs stay on the device, so that only execution is timed."""
        return self.mode == "inference_only"
