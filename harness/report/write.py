"""Write a results folder's outputs. Each is replaced whole or not at all."""

import os
from collections.abc import Sequence
from pathlib import Path

from harness.report.grid import grid_markdown
from harness.report.spreadsheet import grid_csv
from harness.results.cells import Results
from harness.results.profiles.records import Profile


def write_outputs(results: Results, folder: Path, profiles: Sequence[Profile] = ()) -> None:
    from harness.report import page  # matplotlib takes a while, and only the page needs it

    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "results.json", results.model_dump_json() + "\n")
    write_whole(folder / "grid.md", grid_markdown(results))
    write_whole(folder / "grid.csv", grid_csv(results))
    write_whole(folder / "report.html", page.render(results, profiles))


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(text.encode(errors="replace"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
