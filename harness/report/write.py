"""Write a results folder's outputs. Each is replaced whole or not at all."""

import os
from collections.abc import Sequence
from pathlib import Path

from harness.report import wording
from harness.report.blocks import markdown
from harness.report.grid import grid_markdown
from harness.report.profile import profile_blocks, profile_csv
from harness.report.spreadsheet import grid_csv
from harness.results.cells import Results
from harness.results.profiles import records
from harness.results.profiles.records import Op, Profile, Total
from harness.results.profiles.trace import trace_json


def write_summary(
    summary: Results | Profile, folder: Path, profiles: Sequence[Profile] = ()
) -> None:
    """All that a journal gives. A report shows `profiles` too."""
    if isinstance(summary, Profile):
        write_profile(summary, folder)
    else:
        write_outputs(summary, folder, profiles)


def write_outputs(results: Results, folder: Path, profiles: Sequence[Profile] = ()) -> None:
    """The results as JSON, the grid as Markdown and CSV, and the report."""
    from harness.report import page  # matplotlib takes a while, and only the page needs it

    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "results.json", results.model_dump_json() + "\n")
    write_whole(folder / "grid.md", grid_markdown(results))
    write_whole(folder / "grid.csv", grid_csv(results))
    write_whole(folder / "report.html", page.render(results, profiles))


def write_profile(profile: Profile, folder: Path) -> None:
    write_whole(folder / records.NAME, profile.model_dump_json() + "\n")
    write_whole(folder / "profile.md", markdown(profile_blocks(profile)))
    write_whole(folder / "operators.csv", profile_csv(profile, "ops", Op))
    write_whole(folder / "types.csv", profile_csv(profile, "types", Total))
    write_whole(folder / "families.csv", profile_csv(profile, "families", Total))
    for cell in profile.cells:
        if cell.trace and cell.spans:
            (folder / cell.trace).parent.mkdir(exist_ok=True)
            title = f"{cell.model}, {wording.batch(cell.batch_size)}, {cell.target}"
            write_whole(folder / cell.trace, trace_json(title, cell.spans))


def write_whole(path: Path, text: str) -> None:
    """Replace the file in one step, so that a reader never finds half of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(text.encode(errors="replace"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
