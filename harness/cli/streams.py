"""Standard streams that outlive their reader: a closed terminal must not cost the results."""

import errno
import io
import os
import sys
from typing import Any, TextIO


class _Forgiving(io.FileIO):
    """Drops what cannot be written."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)


def make_forgiving() -> None:
    sys.stdout, sys.stderr = _wrapped(sys.stdout), _wrapped(sys.stderr)


def lost_output() -> str | None:
    """Why stdout is incomplete, unless its reader had merely seen enough."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    error = raw.error if isinstance(raw, _Forgiving) else None
    left = (errno.EPIPE, errno.EIO, errno.EINVAL)  # a pipe, a terminal, and a pipe on Windows
    return error.strerror if error and error.errno not in left else None


def _wrapped(stream: TextIO | None) -> TextIO:
    if stream is None:  # closed before we started
        return _wrapped(open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123
    if type(getattr(stream.buffer, "raw", stream.buffer)) is not io.FileIO:
        return stream  # a Windows console, which takes text
    return io.TextIOWrapper(
        io.BufferedWriter(_Forgiving(os.dup(stream.fileno()), "w")),
        # The C locale says ASCII, but what it means is that nobody chose.
        encoding="utf-8" if stream.encoding == "ascii" else stream.encoding,
        errors="backslashreplace",
        line_buffering=True,
    )
