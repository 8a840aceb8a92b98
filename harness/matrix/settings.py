"""Define the matrix's top-level settings, which say how every cell is measured."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from harness.datamodel import DataModel
from harness.matrix import limits
from harness.matrix.field_types import Count, Real, Seconds, Share, choice

Mode = Literal["full", "inference_only"]
Schedule = Literal["turns", "solo"]


def _trials(value: Any) -> Any:
    text = str(value).strip().lower()
    if text == "auto":
        return text
    if text.isdecimal() and 1 <= int(text) <= limits.TRIALS:
        return int(text)
    raise ValueError(f"expected auto or a number from 1 to {limits.TRIALS}, not '{value}'")


def _percentile(value: Any) -> Any:
    text = str(value).strip().lower().removeprefix("p")
    return int(text) if text.isdecimal() else value


Percentile = Annotated[Literal[50, 90, 95, 99] | None, BeforeValidator(_percentile)]


class Settings(DataModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    runs: Annotated[Count, Field(le=limits.RUNS)] = 20
    average_last: Count = 10
    trials: Annotated[int | Literal["auto"], BeforeValidator(_trials)] = "auto"
    budget: Annotated[Real, Field(ge=0)] = 60
    close_enough: Share = 0.05  # a target this near to the fastest is as good
    max_drop: Share = 0.01  # of quality, for a cell to be recommended
    timeout: Seconds = 600
    duration: Seconds = 5  # of one trial under load
    # A paced trial goes on until it has enough requests for this: p99, unless `duration` is given.
    percentile: Percentile = None
    # Of a trial that generates: 4, unless `runs` is given.
    generation_runs: Annotated[Count, Field(le=limits.RUNS)] = 4
    # And `percentile` for a generation: p90, unless `percentile` or `duration` is given.
    generation_percentile: Percentile = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    mode: Annotated[Mode, choice(Mode, "mode")] = "full"
    schedule: Annotated[Schedule, choice(Schedule, "schedule")] = "turns"

    @model_validator(mode="after")
    def _follow_what_is_given(self) -> Self:
        given = self.model_fields_set
        is_usual = not given & {"duration", "percentile"}
        if is_usual:
            self.__dict__["percentile"] = 99
        if "generation_percentile" not in given:
            self.__dict__["generation_percentile"] = 90 if is_usual else self.percentile
        if "runs" in given and "generation_runs" not in given:
            self.__dict__["generation_runs"] = self.runs
        return self

    @model_validator(mode="after")
    def _keep_at_most_all(self) -> Self:
        """Default `average_last` to the later half of the runs, if there are fewer than 10."""
        if "average_last" in self.model_fields_set or self.average_last <= self.runs:
            return self
        self.__dict__["average_last"] = max(1, self.runs // 2)
        return self
