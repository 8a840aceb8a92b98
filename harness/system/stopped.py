"""The exception that costs a cell its figure, and nothing more."""

from typing import Any

from harness.results.records import Failure, Status


class StoppedError(Exception):
    def __init__(
        self,
        status: Status,
        reason: str,
        *,
        phase: str | None = None,
        remedy: str | None = None,
        log: str = "",
    ) -> None:
        super().__init__(reason)
        self.failure = Failure(status=status, reason=reason, phase=phase, remedy=remedy)
        self.log = log  # the text itself: the recorder files it under logs/


class InvalidModelError(StoppedError):
    """The exporter found bad input. `key` leads from the model's entry to the setting at fault."""

    def __init__(self, reason: str, *key: str | int) -> None:
        super().__init__("failed", reason, phase="describe")
        self.key = key


class ExternalError(StoppedError):
    """The machine's state is at fault, such as a full disk, so `--resume` tries the cell again."""

    def __init__(self, status: Status, reason: str, **details: Any) -> None:
        super().__init__(status, reason, **details)
        self.failure = self.failure.model_copy(update={"external": True})
