"""A model's `data`: real samples, which supply its timed inputs, calibration and evaluation."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from harness.matrix import limits
from harness.matrix.field_types import (
    Count,
    ExistingPath,
    Function,
    Listed,
    Text,
    existing,
    folder_of,
    function_in,
)


def _name_folder_or_function(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, tuple | list) or ".py:" in str(value):
        return function_in(value, info)
    is_folder = isinstance(value, Path) or re.match(r"[.~/\\]|\w:", str(value))
    return existing(value, folder_of(info)) if is_folder else value


class DataSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    file: ExistingPath  # a table, a folder of images, or an .npz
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
