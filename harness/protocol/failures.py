"""Turn an exception into a status and a one-line reason."""

import re
import traceback
from pathlib import Path
from typing import Any

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|failed to allocate"
    r"|bad_alloc|bad allocation|not enough memory|E_OUTOFMEMORY|ALLOC_FAILED",
    re.IGNORECASE,
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NOISE = re.compile(
    r"Exception from \S+|Check '.*?' failed at \S+"  # a chain of source locations
    r"|\[ONNXRuntimeError\] : \d+ : \w+ :"
    r"|\S+\.(?:cc|h|cpp|cu):\d+ .*?\)(?: const)? (?=\[with|[A-Za-z(])(?:\[with .*?\] )?"
)
_LONGEST_REASON = 400


class CellError(Exception):
    """Reports a known cause in words for the user. It fails cells, and not the whole run."""

    status = "failed"
    external = False

    def __init__(
        self,
        reason: str,
        remedy: str | None = None,
        *,
        status: str | None = None,
        phase: str | None = None,
        log: str = "",
    ) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.phase = reason, remedy, phase
        self.status = status or self.status
        self.log = log  # the text itself, which the recorder files under logs/


class UnavailableError(CellError):
    """This machine lacks the device, library or precision."""

    status = "unavailable"


class UnsupportedError(CellError):
    """This target cannot take this model, on any machine."""

    status = "unsupported"


class ExternalError(CellError):
    """The machine's state is at fault, such as a full disk, so `--resume` tries the cell again."""

    external = True


class InvalidError(CellError):
    """The user's input is wrong. `key` leads from the model's entry to the setting at fault."""

    def __init__(self, reason: str, *key: str) -> None:
        super().__init__(reason, phase="describe")
        self.key = key


def one_line(error: BaseException) -> str:
    """Return the error's message, without colours, line breaks or source locations."""
    text = " ".join(_NOISE.sub("", _COLOUR.sub("", str(error))).split())
    if len(text) <= _LONGEST_REASON:
        return text
    half = _LONGEST_REASON // 2
    return f"{text[:half]} ... {text[-half:]}"  # the cause is as often last as first


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def describe(error: BaseException) -> dict[str, Any]:
    """Return the fields of an `error` event."""
    if isinstance(error, InvalidError):
        return {"status": "invalid", "reason": str(error), "key": error.key}
    if isinstance(error, CellError):
        return {"status": error.status, "reason": str(error), "remedy": error.remedy}
    status = "out_of_memory" if is_out_of_memory(error) else "failed"
    return {"status": status, "reason": in_words(error)}


def in_words(error: BaseException) -> str:
    """Describe an unexpected error in one line, adding its location if its message says little."""
    kind, message = type(error).__name__, one_line(error)
    if " " in message:
        return f"{kind}: {message}"
    what = "memory ran out" if isinstance(error, MemoryError) else f"{kind} was raised"
    what += f" for {message}" if message else ""
    for frame in traceback.extract_tb(error.__traceback__)[-1:]:
        what += f" in {Path(frame.filename).name}, line {frame.lineno}"
        what += f": {frame.line}" if frame.line else ""
    return what
