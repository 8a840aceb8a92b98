"""Render `report.html`, one file that needs no network and no JavaScript."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from harness.messages import TITLES, times
from harness.protocol.load import Load
from harness.report import (
    advice,
    charts,
    compare,
    details,
    drawing,
    grid,
    machines,
    screen,
    tuning,
    wording,
)
from harness.report.advice import Advice
from harness.report.blocks import Block, Heading, Items
from harness.report.charts import Chart
from harness.report.profile import column_blocks
from harness.results.cells import Cell, Results, by_model, columns_of
from harness.results.changes import model_changes
from harness.results.metrics import METRICS
from harness.results.profiles.records import Profile

MOST_CHARTS = 48


@dataclass(frozen=True)
class Fact:
    name: str
    value: str
    detail: str


@dataclass(frozen=True)
class Card:
    advice: Advice
    facts: list[Fact]
    doubts: list[str]  # why the run may not be trusted


def card(advice: Advice) -> Card:
    cell, recommendation, load = advice.cell, advice.recommendation, advice.column.load

    def shown(name: str) -> str:
        metric = METRICS[name]
        return f"{wording.adjusted_number(metric, cell)} {wording.unit_of(metric)}"

    bounds = wording.bounds(cell.adjusted_interval_ms).strip("()")
    facts = [
        Fact("Latency", shown("latency"), f"95%: {bounds}" if bounds else ""),
        Fact(
            "Load" if load.fixed_rate else "Capacity",
            shown("throughput"),
            load.qualifier or "one request at a time",
        ),
        Fact("Memory", shown("memory"), "whole process, at its peak"),
        _fidelity(cell),
    ]
    if METRICS["ttft"].value(cell):
        facts[1] = Fact("Generation", shown("token-rate"), f"the first after {shown('ttft')}")
    if load.has_queue:
        p99 = METRICS["p99"].estimate(cell)
        spread = wording.bounds(p99.interval).strip("()") if p99 else "too few requests"
        facts.insert(1, Fact("p99", shown("p99"), spread))
    if cell.cost_per_million:
        facts.append(Fact("Cost", wording.price(cell), "for a million requests"))
    if recommendation.gain and recommendation.baseline:
        titled = (c.spec.title for c in advice.column.cells if c.target == recommendation.baseline)
        over = next(
            (f"Gain over plain {title}" for title in titled), "Gain over the model as given"
        )
        facts.append(Fact(over, f"{times(recommendation.gain)} faster", recommendation.baseline))
    return Card(advice, facts, _doubts(advice))


def _fidelity(cell: Cell) -> Fact:
    if quality := cell.quality:
        misfit = "" if quality.labels_fit else ", so the labels prove nothing"
        detail = wording.against_reference(quality) + misfit
        detail += f"; {quality.changed:.1%} of answers changed"
        return Fact("Quality", wording.quality(cell), detail)
    if cell.error is None:
        return Fact("Fidelity", "not checked", "")
    agreement = cell.top1_agreement
    detail = "" if agreement is None else f"; top-1 agreement {agreement:.0%}"
    return Fact("Fidelity", f"error {wording.error(cell.error)}", f"against the reference{detail}")


def _doubts(advice: Advice) -> list[str]:
    """List reasons to doubt a recommendation, such as a rival that failed or was disturbed."""
    targets: dict[str, list[str]] = {}
    for cell in advice.column.cells:
        broken = cell.status not in ("ok", "skipped", "unavailable", "unsupported")
        for code in [cell.status] if broken else [warning.code for warning in cell.warnings]:
            targets.setdefault(TITLES.get(code, code), []).append(cell.target)
    doubts = [f"{title} ({wording.listing(names)})" for title, names in targets.items()]
    if advice.cell.lower_precision and not advice.cell.quality:
        doubts.append(f"The quality of {advice.cell.lower_precision} was not measured on data")
    return doubts + ([] if advice.recommendation.settled else ["The lead is not settled"])


@dataclass(frozen=True)
class Remark:
    """Holds a warning, or the reason that a cell has no figure."""

    title: str
    text: str
    remedy: str | None = None
    log: str | None = None
    grave: bool = False


@dataclass(frozen=True)
class Grid:
    load: Load
    batches: list[int | None]
    rows: dict[str, dict[int | None, Cell]]  # by target and batch size


@dataclass
class Section:
    """Holds one section of the page: one model on one machine, or one profiled column."""

    title: str
    tables: list[Block]
    charts: list[Chart]
    drawn: list[tuple[Chart, Markup]] = field(default_factory=list)


@dataclass(kw_only=True)
class ModelSection(Section):
    anchor: str
    machine: str  # its id
    cards: list[Card]
    workload: list[Block]
    grids: list[Grid]
    remarks: dict[Remark, list[Cell]]

    def numbers(self, cell: Cell) -> list[int]:
        order = list(self.remarks)
        return [order.index(remark) + 1 for remark in _remarks(cell)]


def render(results: Results, profiles: Sequence[Profile] = ()) -> str:
    """Render the whole page."""
    models, operators = _models(results), _operators(results, profiles)
    searches = [
        Section(
            tuning.title(results, search),
            [Items(tuning.lines(results, search)), tuning.candidates(search)],
            charts.of_search(search),
        )
        for search in results.searches
    ]
    if cheapest := tuning.cheapest(results):
        searches.insert(0, Section(tuning.BY_COST, [Items(cheapest)], []))
    _draw([*searches, *operators, *models])
    runtimes = {cell.spec.runtime: cell.spec.title for cell in results.cells}
    return (
        _environment()
        .get_template("report.html")
        .render(
            results=results,
            models=models,
            operators=operators,
            searches=searches,
            names=machines.names(results),
            contests=machines.side_by_side(results) if len(results.machines) > 1 else [],
            runtimes=runtimes,
            metrics=METRICS,
            methods=list(dict.fromkeys(run.settings for run in results.runs)),
            method_lines=list(dict.fromkeys(wording.method(run.settings) for run in results.runs)),
            recipes=list({(run.command, run.matrix): run for run in results.runs}.values()),
            colour=charts.colour,
            legend=machines.LEGEND,
            harmless=grid.HARMLESS,
            next_step=None if results.gate else advice.next_step(results),
            comparison=_comparison(results),
            wording=wording,
        )
    )


def _comparison(results: Results) -> list[Block]:
    shown = compare.blocks(model_changes(results), interleaved=True) if results.gate else []
    return [block for block in shown if not isinstance(block, Heading)]


def fragment(results: Results) -> str:
    """Render the terminal's summary as HTML for a notebook."""
    shown = [block for block in screen.blocks(results) if not isinstance(block, Heading)]
    template = '{% import "parts.html" as parts %}{{ parts.blocks(shown) }}'
    return _environment().from_string(template).render(shown=shown)


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"plain": wording.plain, "affected": _affected}
    return environment


def _models(results: Results) -> list[ModelSection]:
    cells, workloads = by_model(results.cells), by_model(results.workloads)
    cards: dict[tuple[str, str], list[Card]] = {}
    for advised in advice.advice_of(results):
        cards.setdefault((advised.column.machine, advised.column.model), []).append(card(advised))
    return [
        ModelSection(
            title=key[1],
            anchor=f"model-{number}",
            machine=key[0],
            cards=cards.get(key, []),
            workload=[grid.workload_items(workloads[key])] if key in workloads else [],
            grids=_grids(model_cells),
            remarks=_gathered(model_cells),
            charts=charts.of_model(columns_of(model_cells)),
            tables=_tables(model_cells),
        )
        for number, (key, model_cells) in enumerate(cells.items(), 1)
    ]


def _tables(cells: list[Cell]) -> list[Block]:
    measured = [cell for cell in cells if cell.mean_ms is not None]
    notes = grid.notes(cells)
    return [*details.tables(measured), *([Items(notes)] if notes else [])]


def _grids(cells: list[Cell]) -> list[Grid]:
    grids: dict[Load, Grid] = {}
    for cell in cells:
        load_grid = grids.setdefault(cell.spec.load, Grid(cell.spec.load, [], {}))
        load_grid.rows.setdefault(cell.target, {})[cell.batch_size] = cell
        if cell.batch_size not in load_grid.batches:
            load_grid.batches.append(cell.batch_size)
    order = grid.by_speed(cells)
    return [
        replace(
            load_grid,
            rows={target: load_grid.rows[target] for target in order if target in load_grid.rows},
        )
        for load_grid in grids.values()
    ]


def _remarks(cell: Cell) -> list[Remark]:
    remarks = [Remark(TITLES.get(w.code, w.code), w.message, w.remedy) for w in cell.warnings]
    if cell.status == "ok":
        verdict = wording.state(cell).capitalize()
        return (
            [Remark(verdict, cell.ruled_out, grave=True), *remarks] if cell.ruled_out else remarks
        )
    title, reason = TITLES[cell.status], cell.reason or ""
    if cell.status in grid.HARMLESS:
        return [Remark(title, reason, cell.remedy)]
    title += f" in the {cell.phase.replace('_', ' ')} phase" if cell.phase else ""
    return [Remark(title, reason, cell.remedy, cell.log, grave=True), *remarks]


def _gathered(cells: list[Cell]) -> dict[Remark, list[Cell]]:
    remarks: dict[Remark, list[Cell]] = {}
    for cell in cells:
        for remark in _remarks(cell):
            remarks.setdefault(remark, []).append(cell)
    return remarks


def _affected(cells: list[Cell]) -> str:
    """Name cells in words, as in "A and B at batch 1 and batch 4"."""
    batches: dict[str, list[str]] = {}
    for cell in cells:
        batches.setdefault(cell.target, []).append(wording.batch(cell.batch_size))
    targets: dict[str, list[str]] = {}
    for target, sizes in batches.items():
        targets.setdefault(wording.listing(sizes, 8), []).append(target)
    return "; ".join(f"{wording.listing(sizes, 8)} at {where}" for where, sizes in targets.items())


def _operators(results: Results, profiles: Sequence[Profile]) -> list[Section]:
    runtimes = {cell.target: cell.spec.runtime for cell in results.cells}
    return [
        Section(
            f"{cells[0].model}, {wording.batch(cells[0].batch_size)}, on {profile.machine.name}",
            [block for block in column_blocks(cells) if not isinstance(block, Heading)],
            charts.of_profile(cells, runtimes),
        )
        for profile in profiles
        for cells in profile.columns()
    ]


def _draw(sections: list[Section]) -> None:
    """Draw charts from each section in turn, so that each gets its best ones within the limit."""
    turns = zip_longest(*([(section, chart) for chart in section.charts] for section in sections))
    with drawing.styled():
        for section, chart in islice(filter(None, chain.from_iterable(turns)), MOST_CHARTS):
            section.drawn.append((chart, chart.draw()))
