"""Send a column's files to a machine, unless its cache has their content already."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.build.cells import PreparedColumn
from harness.digests import digest, file_digest
from harness.executors.fleet import agent
from harness.executors.fleet.agent import Listing
from harness.executors.fleet.cluster import Member, RemoteError
from harness.tensors import Tensor

_CHUNK_BYTES = 8 * 2**20  # it passes through the scheduler's memory


@dataclass
class FileSender:
    """Sends each file to each machine once."""

    _digests: dict[Path, str] = field(default_factory=dict)
    _delivered: dict[tuple[str, str], str] = field(default_factory=dict)  # by machine and content

    def deliver(self, column: PreparedColumn, member: Member) -> dict[str, Any]:
        """Return the column as data, with its paths leading into that machine's cache."""
        model_files = list(map(_absolute, column.model_files))

        @cache
        def sent(path: Path) -> tuple[Path, str]:
            root, files = _companions(path, model_files)
            return root, self._send(root, files, member)

        def there(name: str) -> str:
            path = _absolute(Path(name))
            entry = path.with_name("manifest.json")  # of our cache, which travels whole
            root, folder = sent(entry if path not in model_files and entry.is_file() else path)
            return f"{folder}/{path.relative_to(root).as_posix()}"

        def relocate(value: Any) -> None:
            if isinstance(value, dict) and value.keys() == Tensor.model_fields.keys():
                value["file"] = there(value["file"])
            elif isinstance(value, dict | list):
                for item in value.values() if isinstance(value, dict) else value:
                    relocate(item)

        data = column.model_dump(
            mode="json", exclude={"sources", "model_files"}
        )  # its copies never change
        relocate([data["groups"], data["scoring"], data["answering"]])
        relocate([cell["inputs"] for cell in data["cells"]])
        if metric := column.scoring and column.scoring.user_metric:  # with the files that it reads
            home = metric.file.parent
            folder = self._send(
                home, [metric.file, *(f for f in metric.reads if f.is_relative_to(home))], member
            )
            data["scoring"]["user_metric"]["file"] = f"{folder}/{metric.file.name}"
        for cell, original in zip(data["cells"], column.cells, strict=True):
            cell["target"] = original.target  # its paths are that machine's own
            artifact, recipe = cell["artifact"], cell["artifact"]["recipe"] or {}
            for holder, key in ((artifact, "path"), (recipe, "path"), (recipe, "weights")):
                if holder.get(key):
                    holder[key] = there(holder[key])
        return data

    def _send(self, root: Path, files: Iterable[Path], member: Member) -> str:
        listing = {file.relative_to(root).as_posix(): self._digest(file) for file in files}
        key = member.machine.id, digest(listing)
        if key not in self._delivered:
            find_folder = partial(agent.folder_of, listing)
            if not (folder := member.call(find_folder)):
                _upload(root, listing, member)
                folder = member.call(find_folder)
            if not folder:
                raise RemoteError("got damaged files: they changed while they were sent")
            self._delivered[key] = folder
        return self._delivered[key]

    def _digest(self, file: Path) -> str:
        if file not in self._digests:
            self._digests[file] = file_digest(file)
        return self._digests[file]


def _absolute(path: Path) -> Path:
    """Make a path absolute but keep links, which hold the file names in a Hugging Face cache."""
    return Path(os.path.normpath(path.absolute()))


def _companions(path: Path, own: list[Path]) -> tuple[Path, list[Path]]:
    """Return the folder and the files that must be sent with `path`.

    From the user's folders, only the files that the model was read from are sent.
    """
    if path.is_dir():  # a Hugging Face or timm model
        files = {*(file for file in own if file.is_relative_to(path)), *path.glob("*.json")}
        return path, sorted(files)
    if path in own:
        return Path(os.path.commonpath([file.parent for file in own])), own
    if path.name == "manifest.json":
        return path.parent, [f for f in path.parent.rglob("*") if f.is_file() and f != path]
    return path.parent, [path]


def _upload(root: Path, listing: Listing, member: Member) -> None:
    """Send files to a machine. Small files share a call, and a large one takes several."""
    parts: list[tuple[str, int, bytes]] = []
    for name in listing:
        size = (root / name).stat().st_size
        if size > _CHUNK_BYTES or not parts:
            sent = f"{member.machine.name}: sending {Path(name).name} ({size / 1e6:.1f} MB)"
            member.cluster.progress.stage(sent)
        with (root / name).open("rb") as file:
            for offset in range(0, size or 1, _CHUNK_BYTES):
                parts.append((name, offset, file.read(_CHUNK_BYTES)))
                if sum(len(data) for *_, data in parts) >= _CHUNK_BYTES:
                    member.call(partial(agent.receive, listing, parts))
                    parts = []
    member.call(partial(agent.receive, listing, parts))
