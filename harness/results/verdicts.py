"""Give the cells of one model their quality and its verdict."""

from harness.quality.intervals import ALPHA
from harness.quality.records import Scores
from harness.quality.verdict import LABELS_MISFIT, candidate_alphas, quality_of
from harness.results.cells import Cell
from harness.results.records import TargetInfo, Trial, WorkloadRecord

_BUILT_IN = ("accuracy", "agreement", "cosine", "wer")


def stored_scores(
    trials: list[Trial], spec: TargetInfo, workload: WorkloadRecord | None
) -> Scores | None:
    """Return a cell's latest scores. Those of release 0.2 get what can be told from their sums."""
    scores = next((trial.scores for trial in reversed(trials) if trial.scores), None)
    if scores is None or scores.by_sample:
        return scores
    sums = scores.reference, scores.lost, scores.gained
    counted = scores.metric in ("accuracy", "agreement") and not spec.workload.uses_decoder
    near_chance = workload is not None and LABELS_MISFIT in workload.notes
    chance = scores.reference / scores.samples if near_chance else 0
    return scores.replace(
        binary=counted and all(total.is_integer() for total in sums),
        custom=scores.metric not in _BUILT_IN,
        chance=chance if scores.metric == "accuracy" else None,
    )


def with_verdicts(
    cells: list[Cell], max_drop: float, has_data: bool, in_turn: bool = False
) -> list[Cell]:
    """Add quality verdicts. With `in_turn`, cells were scored in this order until one passed."""
    candidates = [
        cell for cell in cells if cell.scores and cell.lower_precision and cell.status == "ok"
    ]
    shares = candidate_alphas([cell.scores for cell in candidates if cell.scores], in_turn)
    alphas = {id(cell): alpha for cell, alpha in zip(candidates, shares, strict=True)}
    has_data = has_data or any(cell.scores for cell in cells)

    def judged(cell: Cell) -> Cell:
        if cell.scores:
            alpha = alphas.get(id(cell), ALPHA)
            quality = quality_of(cell.scores, max_drop, _unscored_error(cell), alpha)
            cell = cell.replace(quality=quality)
        return cell.judged(max_drop, required=has_data and bool(cell.lower_precision))

    return list(map(judged, cells))


def _unscored_error(cell: Cell) -> float | None:
    """Return the error of the unscored outputs. Release 0.2 stored only the worst of all."""
    assert cell.scores
    if cell.scores.by_sample or cell.tolerance is not None or cell.spec.workload.uses_decoder:
        return cell.unscored_error
    partly_scored = len(cell.output_shapes or []) > 1 or cell.scores.metric == "cosine"
    return cell.error if partly_scored else None
