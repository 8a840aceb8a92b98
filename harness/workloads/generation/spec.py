"""A request is a whole greedy generation, and its first token is timed too."""

from statistics import fmean
from typing import Any

import numpy as np

from harness.build.cells import Group, PreparedColumn
from harness.matrix.settings import Settings
from harness.protocol.failures import UnsupportedError
from harness.protocol.format import Format
from harness.protocol.job import FORCED, SILENT_FRAMES, GenerationPlan
from harness.protocol.load import SAMPLES_FOR
from harness.protocol.runtime import EngineRuntime, Runtime
from harness.protocol.tensors import Array
from harness.protocol.workload import Plan, Workload
from harness.quality.outputs import Limits, OutputCheck
from harness.quality.records import Check
from harness.results.cells import Cell
from harness.results.figures import MeasuredRuns
from harness.results.records import CellWarning, Generated, TargetInfo, Trial
from harness.tasks.text_generation import within_text
from harness.tensors import Tensor, reading_values
from harness.workloads.generation import figures

_FEW_TOKENS = 5
_KINDS = {
    "causal": "causal language models",
    "encoder_decoder": "text models with an encoder",
    "speech": "speech models",
}


class Generating(Workload):
    name = "generation"
    key = "generate"
    client = "harness.workloads.generation.client:GenerationClient"
    parts = ("first_token_ns", "steps", "tokens")
    describe = "harness.workloads.generation.describe:describe"
    uses_decoder = True
    warms_up = False  # a request is many runs of the model, so it warms itself up

    def method(self, settings: Settings) -> Settings:
        runs, last = settings.generation_runs, settings.average_last
        kept = last if runs == settings.runs else max(1, min(last, runs - 1))
        percentile = settings.generation_percentile
        return settings.replace(runs=runs, average_last=kept, percentile=percentile)

    def explain(self, settings: Settings) -> str:
        method = self.method(settings)
        return (
            f"In a generation, a trial makes {method.runs} whole requests, of which "
            f"the last {method.average_last} count. Every target is fed the reference's tokens "
            "or, if it runs its own loop, makes as many."
        )

    def check_target(self, runtime: Runtime, host: str) -> None:
        if not (runtime.generates and host == "python"):
            who = f"the {host} host" if runtime.generates else runtime.title
            raise UnsupportedError(f"{who} is not set up to generate")

    def why_not_run(self, runtime: Runtime, plan: Plan | None) -> str | None:
        if not (plan and isinstance(runtime, EngineRuntime)):
            return None
        kind = GenerationPlan(**plan).model_kind
        return None if kind in runtime.model_kinds else f"{runtime.title} runs no {_KINDS[kind]}"

    def scenario_fields(self, method: Settings) -> dict[str, Any]:
        """Requests are so slow that a closed loop, too, must go on until it has enough."""
        return {"least_in_closed_loop": SAMPLES_FOR.get(f"p{method.percentile}", 0)}

    def caller(self, column: PreparedColumn, is_remote: bool) -> tuple[str, dict[str, Any]]:
        answering, callers = column.answering, "harness.workloads.generation.caller"
        if column.plan["frames"]:
            if not answering.requests:
                raise UnsupportedError("a server is sent real clips", "give the model `data`")
            return f"{callers}:ClipCaller", {}
        tokenizer = next((t.file for t in answering.files if t.name == "tokenizer.json"), None)
        if not (tokenizer or is_remote):
            remedy = "for a GGUF file, name its original as `reference`"
            raise UnsupportedError("a server is sent text, and the model has no tokenizer", remedy)
        return f"{callers}:OpenAiCaller", {
            "tokenizer": tokenizer,
            "chat": answering.preprocessing and answering.preprocessing.settings.get("chat"),
            "model_name": column.model.partition("[")[0],
            "texts": _reference_texts(column) if is_remote else [],
        }

    def exporter(self, model_format: Format) -> str | None:
        return model_format.export_decoder

    def task(self, plan: Plan) -> str | None:
        return "speech_recognition" if plan["frames"] else "text_generation"

    def preprocessor_settings(self, takes: str) -> dict[str, Any]:
        """A prompt or a clip is never cut."""
        return {"silent_frames": SILENT_FRAMES} if takes == "audio" else {"whole": True}

    def check_sample(self, plan: Plan, inputs: dict[str, Array]) -> None:
        if "input_ids" in inputs:
            GenerationPlan(**plan).check_prompt(len(inputs["input_ids"]))

    def model_fields(self, plan: Plan) -> dict[str, Any]:
        return {"generation": GenerationPlan(**plan)}

    def timed_inputs(self, group: Group) -> list[Tensor]:
        """Every cell is fed the reference's tokens, since free text diverges on one near tie."""
        return group.inputs + [tokens.replace(name=FORCED) for tokens in group.reference[:1]]

    def check(
        self, plan: Plan, groups: list[Group], timed: list[list[Tensor]], limits: Limits
    ) -> Check:
        """The error is that of the logits, and the agreement is that of the chosen tokens."""
        logits, agreed = OutputCheck(), []
        for group, outputs in zip(groups, timed, strict=True):
            logits.add(outputs[1:], group.reference[1:])
            chosen, expected = outputs[0].read(), group.reference[0].read()
            agreed.append((chosen == expected)[within_text(expected, plan["end"])])
        return logits.result(*limits).replace(top1_agreement=np.concatenate(agreed).mean())

    def warnings(self, plan: Plan, groups: list[Group]) -> list[CellWarning]:
        texts = [group.reference[0].read() for group in groups if group.reference]
        lengths = [n for tokens in texts for n in within_text(tokens, plan["end"]).sum(axis=1)]
        if not lengths or (usual := np.median(lengths)) >= min(_FEW_TOKENS, plan["new_tokens"]):
            return []
        message = (
            f"the reference ends its text at token {usual:.0f}, so the agreement says little, "
            "and so may the time for each further token"
        )
        remedy = (
            "give `data` with longer answers, as it will really get; for a chat model, check `chat`"
        )
        return [CellWarning(code="short_text", message=message, remedy=remedy)]

    def trial_fields(
        self, parts: dict[str, list[int]], result: dict[str, Any], shares: list[float] | None
    ) -> dict[str, Any]:
        seconds = result["audio_seconds"]
        seconds = [fmean(seconds, shares)] if seconds and shares else seconds
        facts = {name: result[name] for name in ("route", "streamed")}
        return {"generated": Generated(**parts, audio_seconds=seconds, **facts)}

    def trial_figures(self, measured: MeasuredRuns) -> dict[str, Any]:
        return {"generation": figures.of_trial(measured)}

    def cell_figures(self, measured: list[MeasuredRuns], spec: TargetInfo) -> dict[str, Any]:
        goodput = figures.goodput(measured, spec)
        return {"generation": figures.of_cell(measured), "goodput_per_s": goodput}

    def with_ranks(self, column: list[Cell], alpha: float) -> list[Cell]:
        return figures.with_ranks(column, alpha)

    def notes(self, trial: Trial) -> list[str]:
        assert trial.generated
        cache = trial.actual.cache_precision
        return [
            f"the route is {trial.generated.route}" + (f"; the cache is {cache}" if cache else "")
        ]

    def caveats(self, cell: Cell) -> list[str]:
        agreement = cell.generation.agreement if cell.generation else None
        if not cell.lower_precision or agreement is None:
            return []
        return [f"it chooses the reference's token at {agreement:.0%} of steps"]


def _reference_texts(column: PreparedColumn) -> list[tuple[list[int], list[int]]]:
    """List prompts with the reference's answers up to their end: the scored ones, or the timed."""
    pairs = [
        (g.inputs[0].read()[0], g.reference[0].read()[0]) for g in column.groups if g.reference
    ]
    if (scoring := column.scoring) and scoring.expected and not scoring.user_metric:
        with reading_values(scoring.expected.values.file) as read:
            pairs = [
                (part.inputs[0].rows(row, 1)[0], read(start)[0])
                for part, starts in zip(scoring.split.parts, scoring.expected.starts, strict=True)
                for row, start in enumerate(starts)
            ]
    return [(p.tolist(), own[within_text(own, column.plan["end"])].tolist()) for p, own in pairs]


WORKLOAD = Generating()
