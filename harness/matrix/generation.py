"""A model's `generate`: a request is a whole generation, and not one forward pass."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from harness.matrix.field_types import Counts


class GenerateSpec(BaseModel):
    """Its lists are axes. After expansion, each holds one size."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt_tokens: Counts | None = None
    new_tokens: Counts | None = None  # left out, a text ends where the model ends it

    @model_validator(mode="before")
    @classmethod
    def _just_on(cls, value: Any) -> Any:
        return {} if value is True else value

    @property
    def axes(self) -> dict[str, list[int]]:
        return self.model_dump(exclude_none=True)

    def at(self, sizes: dict[str, int]) -> Self:
        return self.model_copy(update={name: [sizes[name]] for name in self.axes})
