"""Define what a deployment's command line, check and server need of its model."""

import json
from abc import ABC, abstractmethod
from typing import Any

from harness.protocol.tensors import Inputs
from harness.worker.sketches import Sketch

Sample = tuple[Any, ...]  # texts, a file, or arrays


class Answerer(ABC):
    medium: Any  # the module that reads its kind of sample
    value_count: int | None  # of a sample; None where any number will do

    @abstractmethod
    def __call__(self, *sample: Any) -> tuple[Any, dict[str, Any]]:
        """Return a sample's answer, and what `--json` adds to it."""

    @abstractmethod
    def batches_of(self, sample: Sample, size: int) -> list[Inputs]:
        """Preprocess a sample, and fill a batch of this size with each of its rows."""

    @abstractmethod
    def sketch(self, inputs: Inputs) -> Sketch:
        """Run a batch, and sketch its outputs as the measured cell did."""

    def from_arguments(self, arguments: list[str]) -> Sample:
        return self.counted(tuple(arguments), "; quote a text with spaces, or use --file")

    def from_request(self, given: Any) -> Sample:
        return self.counted(self.medium.from_request(given))

    def show(self, sample: Sample) -> None:
        print(self(*sample)[0])

    def counted(self, sample: Sample, advice: str = "") -> Sample:
        if self.value_count not in (None, len(sample)):
            wanted = "one value" if self.value_count == 1 else f"{self.value_count} texts"
            advice = advice if len(sample) > (self.value_count or 0) else ""
            raise ValueError(f"a sample is {wanted}, and this has {len(sample)}{advice}")
        return sample


def as_json(answer: Any, details: dict[str, Any]) -> str:
    return json.dumps({"answer": answer, **details}, default=lambda array: array.tolist())
