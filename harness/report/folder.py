"""Write a results folder's outputs, and merge several folders into one."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from harness.errors import BadInputError
from harness.report import wording
from harness.report.blocks import markdown
from harness.report.grid import grid_markdown
from harness.report.profile import profile_blocks, profile_csv
from harness.report.spreadsheet import grid_csv
from harness.results import journal
from harness.results.cells import Results
from harness.results.profiles import records as profile_file
from harness.results.profiles.records import Op, Profile, Total, trace_json
from harness.results.records import Header, Record, Stopped, Trial
from harness.results.summary import read_results

_MORE_PROFILES = "profiles"  # a merged folder keeps each in profiles/NUMBER/


def write_summary(
    summary: Results | Profile, folder: Path, profiles: Sequence[Profile] = ()
) -> None:
    """Write every file that is derived from a journal. The report also shows `profiles`."""
    if isinstance(summary, Profile):
        write_profile(summary, folder)
    else:
        write_outputs(summary, folder, profiles)


def write_outputs(results: Results, folder: Path, profiles: Sequence[Profile] = ()) -> None:
    """Write the results as JSON, the grid as Markdown and CSV, and the report."""
    from harness.report import page  # matplotlib takes a while, and only the page needs it

    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "results.json", results.model_dump_json() + "\n")
    write_whole(folder / "grid.md", grid_markdown(results))
    write_whole(folder / "grid.csv", grid_csv(results))
    write_whole(folder / "report.html", page.render(results, profiles))


def write_profile(profile: Profile, folder: Path) -> None:
    write_whole(folder / profile_file.NAME, profile.model_dump_json() + "\n")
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


@dataclass
class Sources:
    records: list[Record] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    logs: dict[str, Path] = field(default_factory=dict)  # by their names in the merged folder

    @classmethod
    def in_place(cls, folder: Path) -> "Sources":
        return cls(journal.read(folder), _profiles(folder))

    @classmethod
    def merged(cls, folders: Sequence[Path]) -> "Sources":
        """Merge folders. One may hold only a profile, provided that another holds results."""
        merged = cls()
        runs: dict[str, list[Record]] = {}
        for folder in folders:
            profiles = _profiles(folder)
            merged.profiles += [profile for profile in profiles if profile not in merged.profiles]
            if profiles and _holds_only_a_profile(folder):
                continue
            for run, records in merged._by_run(folder).items():
                known = runs.setdefault(run, [])
                # A copy of a run, taken before or after it was resumed, adds only what is new.
                pairs = enumerate(zip(known, records, strict=False))
                shared = next((at for at, (a, b) in pairs if a != b), len(known))
                known += records[shared:]
        merged.records = [record for records in runs.values() for record in records]
        if not runs:
            raise BadInputError(
                f"{folders[0]} holds no results, only a profile; add a folder of `harness run`"
            )
        return merged

    def _by_run(self, folder: Path) -> dict[str, list[Record]]:
        runs: dict[str, list[Record]] = {}
        run = ""
        for record in read_results(folder):
            run = record.run if isinstance(record, Header) else run
            if isinstance(record, Trial):
                record = record.replace(log=self._moved(folder, run, record.log))
            elif isinstance(record, Stopped):
                log = self._moved(folder, run, record.failure.log)
                failure = record.failure.replace(log=log)
                record = record.replace(failure=failure)
            runs.setdefault(run, []).append(record)
        return runs

    def _moved(self, folder: Path, run: str, log: str | None) -> str | None:
        """Return a log's path in the merged folder, or None if the journal's path is unsafe."""
        name = PurePosixPath(log or "").name
        if not log or not name.endswith(".log") or not set(name).isdisjoint("\\:\0"):
            return None
        moved = f"logs/{hashlib.sha256(run.encode()).hexdigest()[:8]}/{name}"
        if "\0" not in log:
            source = Path(os.path.realpath(folder / log))
            if source.is_relative_to(folder.resolve() / "logs") and os.path.isfile(source):  # noqa: PTH113
                self.logs[moved] = source
        return moved

    def write(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        with journal.Journal(out) as file:
            file.append(*self.records)
        for name, source in self.logs.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, out / name)
        for number, profile in enumerate(self.profiles, 1):
            folder = out / _MORE_PROFILES / str(number)
            folder.mkdir(parents=True)
            write_whole(folder / profile_file.NAME, profile.model_dump_json() + "\n")


def _holds_only_a_profile(folder: Path) -> bool:
    """Say whether a folder has a profile and no journal, as the first release wrote it."""
    return not (folder / journal.NAME).exists() or journal.is_profile(journal.read(folder))


def _profiles(folder: Path) -> list[Profile]:
    files = [folder / profile_file.NAME, *sorted(folder.glob(f"{_MORE_PROFILES}/*/*.json"))]
    existing = [file for file in files if file.name == profile_file.NAME and file.exists()]
    return [profile_file.read(file.parent) for file in existing]
