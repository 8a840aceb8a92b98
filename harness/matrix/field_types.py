"""Define pydantic field types that accept the usual ways of writing a value."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from harness.errors import canonical, suggest
from harness.matrix import limits

T = TypeVar("T")


def listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _split(value: Any) -> Any:
    """Split `1, 4`, which YAML reads as one string. "1,024" may be a number, so it is kept."""
    if isinstance(value, str) and not re.fullmatch(r"\d{1,3}(,0\d\d)+", value):
        return [part.strip() for part in value.split(",")]
    return listed(value)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _printable(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError("expected one line of text with no control characters")
    return text


def choice(literal: Any, what: str, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    """Accept a Literal's values in any letter case, and under their usual other names."""
    return BeforeValidator(lambda value: canonical(value, get_args(literal), aliases or {}, what))


def _shape(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip("[]() ")
        # In 1x3x224x224 and batchx3, x separates; in max_length it does not.
        separator = r"\s*[,×*]\s*|\s+x\s+|(?<=\d)[xX]|[xX](?=\d)"
        value = re.split("," if "," in text else separator, text) if text else []
    axes = [_axis(axis) for axis in listed(value)]
    if axes[:1] == [0]:
        raise ValueError("the first axis is a positive whole number or a name such as batch, not 0")
    return axes


def _axis(axis: Any) -> int | str:
    text = str(axis).strip()
    if text.isdecimal():
        return int(text)
    if isinstance(axis, str) and re.match(r"[^\W\d]|\d+\s*[+*]|\(", text):
        return "batch" if text.lower() in ("batch", "batch_size") else text
    raise ValueError(f"an axis is a whole number or a name such as batch, not '{axis}'")


def locate(value: Any, folder: Path) -> Path:
    """Make a path absolute, relative to `folder`, expanding `~` and accepting either slash."""
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError("expected a path")
    path = folder / Path(str(value).replace("\\", "/")).expanduser()
    return Path(os.path.normpath(path.absolute()))


def folder_of(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."))


def existing(value: Any, folder: Path) -> Path:
    path = locate(value, folder)
    try:
        # Systems differ in how they store accents, and a file keeps its form when it is copied.
        forms = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))
        if match := next((candidate for candidate in (path, *forms) if candidate.exists()), None):
            return match
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    except OSError as error:
        raise ValueError(f"cannot read {value}: {error.strerror}") from None
    hint = suggest(path.name, neighbours)
    raise ValueError(f"no such file: {value}" + (f"; {hint}" if hint.endswith("?") else ""))


def _existing(value: Any, info: ValidationInfo) -> Path:
    return existing(value, folder_of(info))


def function_in(value: Any, info: ValidationInfo) -> tuple[Path, str]:
    if isinstance(value, list | tuple):
        value = ":".join(map(str, value))
    file, _, function = str(value).rpartition(":")
    if not file or not function.isidentifier():
        raise ValueError(f"expected file.py:function, not '{value}'")
    return existing(file, folder_of(info)), function


def _share(value: Any) -> Any:
    """Parse a fraction or a percentage. A bare 5 is ambiguous, so it is rejected."""
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", str(value).strip()):
        return float(match[1]) / 100
    if isinstance(value, str | bool) or (isinstance(value, int | float) and value >= 1):
        raise ValueError(f"expected a percentage, such as 5%, not '{value}'")
    return value


def _deduplicate(values: list[int]) -> list[int]:
    return list(dict.fromkeys(values))


Listed = Annotated[list[T], BeforeValidator(listed), Field(min_length=1)]
Text = Annotated[
    str, BeforeValidator(_text), Field(min_length=1, max_length=500), AfterValidator(_printable)
]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1, le=2**31)]
Counts = Annotated[
    list[Count], BeforeValidator(_split), Field(min_length=1), AfterValidator(_deduplicate)
]
Size = Annotated[int, BeforeValidator(_number), Field(ge=0, le=2**31)]  # a cache starts empty
Sizes = Annotated[
    list[Size], BeforeValidator(_split), Field(min_length=1), AfterValidator(_deduplicate)
]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Share = Annotated[float, BeforeValidator(_share), Field(ge=0, lt=1)]
Seconds = Annotated[Real, Field(gt=0, le=1e6)]
Shape = Annotated[list[int | str], BeforeValidator(_shape), Field(max_length=limits.RANK)]
ExistingPath = Annotated[Path, BeforeValidator(_existing)]
Function = Annotated[tuple[Path, str], BeforeValidator(function_in)]

_DtypeName = Literal[
    "float32", "float16", "bfloat16", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool", "string",
]  # fmt: skip
_DTYPES = {
    "float": "float32", "fp32": "float32", "f32": "float32", "half": "float16", "fp16": "float16",
    "f16": "float16", "bf16": "bfloat16", "double": "float64", "fp64": "float64", "long": "int64",
    "i64": "int64", "i32": "int32", "u8": "uint8", "str": "string", "boolean": "bool",
}  # fmt: skip
Dtype = Annotated[_DtypeName, choice(_DtypeName, "dtype", _DTYPES)]
