"""What `harness report` reads from its folders, and what it copies so that the output is whole."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from harness.errors import BadInputError
from harness.report.write import write_whole
from harness.results import journal
from harness.results.profiles import records as profile_file
from harness.results.profiles.records import Profile
from harness.results.records import Header, Record, Stopped, Trial
from harness.results.summary import read_results

_MORE_PROFILES = "profiles"  # a merged folder keeps each in profiles/NUMBER/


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
        """A folder may hold only a profile, provided that another holds results."""
        merged = cls()
        runs: dict[str, list[Record]] = {}
        for folder in folders:
            profiles = _profiles(folder)
            merged.profiles += [each for each in profiles if each not in merged.profiles]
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
                record = record.model_copy(update={"log": self._moved(folder, run, record.log)})
            elif isinstance(record, Stopped):
                log = self._moved(folder, run, record.failure.log)
                failure = record.failure.model_copy(update={"log": log})
                record = record.model_copy(update={"failure": failure})
            runs.setdefault(run, []).append(record)
        return runs

    def _moved(self, folder: Path, run: str, log: str | None) -> str | None:
        """Runs name their logs alike, so each gets a folder. A journal may name any path."""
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
    """The first release wrote no journal beside a profile."""
    return not (folder / journal.NAME).exists() or journal.is_profile(journal.read(folder))


def _profiles(folder: Path) -> list[Profile]:
    files = [folder / profile_file.NAME, *sorted(folder.glob(f"{_MORE_PROFILES}/*/*.json"))]
    found = [file for file in files if file.name == profile_file.NAME and file.exists()]
    return [profile_file.read(file.parent) for file in found]
