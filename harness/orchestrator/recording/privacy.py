"""Results are shared, so messages and logs lose their paths, user names and credentials."""

import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from harness.matrix.matrix import Matrix
from harness.matrix.saving import as_data

_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_FOLDERS = re.compile(r"(?<![\w.:/\\-])(?:[A-Za-z]:[\\/]+|/)(?:[^\s/\\'\"]+[/\\]+)+")


class Scrubber:
    def __init__(self, folders: Iterable[Path] = ()) -> None:
        usual = [Path.home(), Path.cwd(), Path(sys.prefix), Path(tempfile.gettempdir())]
        # Known by name, since a path with spaces in it cannot be told from the words around it.
        known = {str(folder) for folder in (*folders, *usual) if len(folder.parts) > 1}
        choices = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
        self._known = re.compile(rf"(?<![\w.])(?:{choices})(?![\w-])")

    @classmethod
    def of(cls, matrix: Matrix, cache: Path) -> Self:
        folders = [matrix.folder, cache]

        def collect(path: Path) -> str:
            folders.append(path.parent)
            return path.name

        as_data(matrix, collect)
        return cls(folders)

    def text(self, text: str) -> str:
        text = _TOKEN.sub("hf_...", _CREDENTIALS.sub("", text))
        return _FOLDERS.sub(_shortened, self._known.sub("...", text))

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _shortened(found: re.Match[str]) -> str:
    """ONNX node names, such as /encoder/layer.0/Reshape, look like paths and must stay."""
    is_path = not found[0].startswith("/") or Path("/", found[0].split("/")[1][:255]).is_dir()
    return ".../" if is_path else found[0]
