"""Compute a Profile from the journal that `harness profile` wrote."""

from typing import Any

from harness.results.cells import Cell, Results
from harness.results.journal import file_stem, is_profile
from harness.results.profiles.operators import operator_figures
from harness.results.profiles.records import Profile, ProfiledCell
from harness.results.recording import Recording
from harness.results.records import CellWarning, Record, Trial
from harness.results.summary import summarise

_RELEVANT = ("busy_machine", "guessed_axis")  # the warnings that bear on a profile
_MOST_NAMED = 8


def summarise_any(records: list[Record]) -> Results | Profile:
    """Return a Profile or Results, depending on the command that wrote the journal."""
    return _profile(records) if is_profile(records) else summarise(records)


def _profile(records: list[Record]) -> Profile:
    """Build the profile. A cell's ordinary figures come from its unprofiled process."""
    results = summarise(records)
    recordings = {r.id: r.recording for r in records if isinstance(r, Trial) and r.recording}
    [run], [machine] = results.runs, results.machines
    cells = [
        ProfiledCell.model_validate(
            cell.model_dump(
                include={"model", "batch_size", "target", "status", "reason", "remedy", "log"}
            )
            | {"runtime": cell.spec.runtime}
            | (_measured(results, cell, recordings[cell.trials[-1].id]) if cell.trials else {})
        )
        for cell in results.cells
    ]
    return Profile(harness=run.harness, machine=machine, mode=run.settings.mode, cells=cells)


def _measured(results: Results, cell: Cell, recording: Recording) -> dict[str, Any]:
    settings = results.run_of(cell).settings
    fields = {
        "actual": cell.actual,
        "warmup_runs": settings.runs - settings.average_last,
        "startup_ms": cell.phases_ms,
        "unprofiled_ms": cell.mean_ms,
        **outcome(recording, settings.average_last),
    }
    if recording.runs:
        # In `full` mode a trial releases its outputs off the clock.
        releasing_ms = fields["outside_ms"]["release_outputs"] if settings.mode == "full" else 0
        fields["slowdown"] = (fields["run_ms"] - releasing_ms) / cell.mean_ms
    if recording.spans:
        name = file_stem(cell.model, cell.batch_size, cell.target)
        fields |= {"trace": f"traces/{name}.json", "spans": recording.spans}
    workload = results.workload_of(cell)
    sizes = [f"{name}={n}" for name, n in workload.groups[0].dims.items()] if workload else []
    fields["notes"] = [
        *fields.get("notes", []),
        *([f"profiled at {' '.join(sizes)} alone"] if sizes else []),
        *(f"{w.message}; {w.remedy}" for w in cell.warnings if w.code in _RELEVANT),
    ]
    return fields


def outcome(recording: Recording, asked: int) -> dict[str, Any]:
    """Return the recording's figures, with a note if it holds fewer runs than were made."""
    if not recording.runs:
        return {
            "status": "failed",
            "reason": "the runtime cut the profile short before any run that counts",
            "remedy": "use fewer --runs",
            "cut_short": True,
        }
    fields = operator_figures(recording)
    if recording.untimed:
        fields["warnings"] = [_incomplete(recording.untimed)]
    if recording.runs < asked:
        fields["cut_short"] = True
        fields["notes"].append(
            f"the runtime cut the profile short: it covers {recording.runs} of {asked} runs"
        )
    return fields


def _incomplete(untimed: list[str]) -> CellWarning:
    more = f" and {len(untimed) - _MOST_NAMED} more" if untimed[_MOST_NAMED:] else ""
    return CellWarning(
        code="incomplete_profile",
        message=f"the runtime has no separate time for {', '.join(untimed[:_MOST_NAMED])}{more}",
        remedy="their time is in another row, so compare whole runs rather than operators",
    )
