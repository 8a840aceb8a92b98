"""Compare machines side by side. They are never pooled, and only equal work is compared."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.results.cells import Cell, Column, Results, work_of
from harness.results.ranking import speed
from harness.stats.comparisons import Comparison, Comparisons

LEGEND = (
    "Each machine's best valid target (or those that it did not beat) with its 95% interval, then "
    "its ratio to the fastest machine: = tied with it, ? undecided. The intervals cover the "
    "trials, not a machine's drift from one hour to the next."
)
_MARKS = {"different": "", "tied": " =", "undecided": " ?"}
_EXPECTED = ("ok", "unavailable", "unsupported", "skipped")
_MOST_TARGETS = 12


@dataclass(frozen=True)
class Entry:
    machine: str  # its name
    column: Column
    against_best: Comparison | None = None  # None for the best, and without a valid figure


@dataclass(frozen=True)
class Contest:
    """Lists machines that did the same work, the fastest first and those with no figure last."""

    where: str
    entries: list[Entry]

    @property
    def conclusion(self) -> str | None:
        first, *others = self.entries
        rivals = [entry for entry in others if entry.against_best]
        if not rivals or not (best := first.column.best):
            return None
        verdicts = [entry.against_best.verdict for entry in rivals if entry.against_best]
        close = [e.machine for e, v in zip(rivals, verdicts, strict=True) if v != "different"]
        names = wording.listing([first.machine, *close])
        if not close:
            return f"{first.machine} is fastest, with {best.target}"
        if len(best.trials) < 2:
            return f"{first.machine} leads, but one trial gives no verdict"
        return f"undecided between {names}" if "undecided" in verdicts else f"{names} are tied"

    @property
    def _unit(self) -> str:
        return wording.unit(self.entries[0].column.load)

    def table(self) -> Table:
        compared = any(entry.against_best for entry in self.entries)
        rows = [[entry.machine, *_best(entry, compared)] for entry in self.entries]
        header = ["machine", "best target", self._unit, "ratio"]
        styles = {(0, at): "bold green" for at in (2, 3)} if compared else {}
        if self._priced:
            header.append("cost of a million")
            for row, entry in zip(rows, self.entries, strict=True):
                best = entry.column.best
                row.append(wording.price(best) if best else wording.UNKNOWN)
        return Table(self.where, header, rows, keys=2, styles=styles)

    @property
    def _priced(self) -> list[tuple[float, str]]:
        """List each priced machine's cost of a million requests, the cheapest first."""
        best = ((entry.column.best, entry.machine) for entry in self.entries)
        return sorted((c.cost_per_million, name) for c, name in best if c and c.cost_per_million)

    @property
    def cheapest(self) -> str | None:
        if len(priced := self._priced) < 2:
            return None
        (least, name), (second, other) = priced[:2]
        return f"{name} is cheapest, and {other} costs {wording.times(second / least)} as much"

    def by_target(self) -> Table | None:
        """Tabulate the targets that ran on more than one machine, with a row per machine."""
        valid = [{c.target: c for c in e.column.cells if c.status == "ok"} for e in self.entries]
        counts = Counter(target for cells in valid for target in cells)
        targets = [target for target, count in counts.most_common(_MOST_TARGETS) if count > 1]
        rows = [
            [entry.machine, *(_figure(cells.get(target)) for target in targets)]
            for entry, cells in zip(self.entries, valid, strict=True)
        ]
        return (
            Table(f"{self.where}, in {self._unit}", ["machine", *targets], rows)
            if targets
            else None
        )


@dataclass
class ModelContests:
    model: str
    contests: list[Contest] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        places: dict[str, list[str]] = {}
        for contest in self.contests:
            first = contest.entries[0]
            if contest.conclusion:
                places.setdefault(contest.conclusion, []).append(contest.where)
            elif best := first.column.best:  # as when identical machines share a matrix
                places.setdefault(f"{best.target} leads", []).append(
                    f"{contest.where}, on {first.machine}"
                )
            if contest.cheapest:
                places.setdefault(contest.cheapest, []).append(contest.where)
        line = "; ".join(f"{text} ({'; '.join(where)})" for text, where in places.items())
        return line or "no target has a valid figure"


def names(results: Results) -> dict[str, str]:
    """Map machine ids to names, adding part of the id where two names are equal."""
    counts = Counter(machine.name for machine in results.machines)
    return {
        machine.id: machine.name
        if counts[machine.name] == 1
        else f"{machine.name} ({machine.id[:6]})"
        for machine in results.machines
    }


def side_by_side(results: Results) -> list[ModelContests]:
    named, runs = names(results), {run.id: run.settings for run in results.runs}
    places: dict[tuple[str, str], dict[object, list[Column]]] = {}
    for column in results.columns():
        model = column.cells[0].matrix_model
        place = places.setdefault((model, wording.place(column)), {})
        place.setdefault(work_of(results, column.cells[0]), []).append(column)

    by_model: dict[str, ModelContests] = {}
    for (model, where), variants in places.items():
        summary = by_model.setdefault(model, ModelContests(model))
        unprepared = variants.pop(None, [])
        for number, columns in enumerate(variants.values(), 1):
            title = f"{where}, variant {number}" if len(variants) > 1 else where
            entries = _entries(columns + (unprepared if number == 1 else []), named)
            summary.contests.append(Contest(title, entries))
            settings = [runs[column.cells[0].run] for column in columns]
            if len({(setting.runs, setting.average_last) for setting in settings}) > 1:
                summary.cautions.append(
                    f"At {title}, the machines differ in `runs` or `average_last`."
                )
        if len(variants) > 1:
            summary.cautions.append(
                f"At {where}, the variants are not compared with each other: "
                "their model, weights, inputs or mode differ."
            )
    return list(by_model.values())


def _entries(columns: list[Column], named: dict[str, str]) -> list[Entry]:
    def entry(column: Column, against_best: Comparison | None = None) -> Entry:
        variant = "" if column.model == column.cells[0].matrix_model else f" ({column.model})"
        return Entry(named[column.machine] + variant, column, against_best)

    # Machines are not interleaved, so their trials are compared unpaired.
    timed = [(replace(speed(c.best), by_block={}), c) for c in columns if c.best]
    timed.sort(key=lambda pair: pair[0].shown)
    comparisons = Comparisons([series for series, _ in timed])
    return [
        *(entry(column) for _, column in timed[:1]),
        *(entry(column, comparisons.between(times, timed[0][0])) for times, column in timed[1:]),
        *(entry(column) for column in columns if not column.best),
    ]


def _figure(cell: Cell | None) -> str:
    return wording.headline(cell)[0] if cell else wording.UNKNOWN


def _best(entry: Entry, compared: bool) -> list[str]:
    if (cell := entry.column.best) is None:
        statuses = dict.fromkeys(wording.state(cell) for cell in entry.column.cells)
        return [f"none: {', '.join(statuses)}", wording.UNKNOWN, wording.UNKNOWN]
    precision = cell.actual.precision or cell.spec.precision
    cells = entry.column.cells
    close = [
        other.target
        for other in cells
        if other.standing in ("tied", "undecided")
        and cell.standing == "fastest"
        and not other.ruled_out
    ]
    broken = sum(other.status not in _EXPECTED for other in cells)
    remarks = [
        *([precision] if precision != "fp32" and precision not in cell.target else []),
        *([f"or {len(close)} others" if close[1:] else f"or {close[0]}"] if close else []),
        *([f"{broken} failed"] if broken else []),
        *(warning.code for warning in cell.warnings),
    ]
    ratio = "fastest" if compared else wording.UNKNOWN
    if lead := entry.against_best:
        ratio = f"{wording.times(lead.ratio)} {wording.bounds(lead.interval)}".strip()
        ratio += _MARKS[lead.verdict]
    return [
        cell.target + (f" ({', '.join(remarks)})" if remarks else ""),
        " ".join(wording.headline(cell)).strip(),
        ratio,
    ]


def blocks(results: Results) -> Iterator[Block]:
    """Yield the section that compares machines, or nothing for a single machine."""
    if len(results.machines) < 2:
        return
    named, models = names(results), side_by_side(results)
    yield Heading("Machines side by side")
    systems = [
        (f"{named[machine.id]}:", wording.system_in(results, machine))
        for machine in results.machines
    ]
    yield Items([*systems, ("Figures:", LEGEND)])
    for model in models:
        for table in (contest.table() for contest in model.contests):
            yield replace(table, caption=f"{model.model}, {table.caption}")
        if model.cautions:
            yield Items([("Note:", caution) for caution in model.cautions])
    yield Items([(f"{model.model}:", model.verdict) for model in models])
