"""Keep some samples as requests: they check a deployment, and a served cell is sent them."""

import json
from pathlib import Path
from typing import Any

from harness.build.requests import Requests
from harness.data.parts import FittedRow
from harness.tensors import Tensor, as_bytes
from harness.worker import tensors

_FILE = Path("requests.jsonl")
_MOST_REQUESTS, _MOST_BYTES = 256, 2**24
_MOST_EXAMPLES, _MOST_EXAMPLE_ROWS = 4, 8


class RequestWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._examples: list[list[list[Tensor]]] = []
        self._count = self._bytes = self._value_count = 0

    @property
    def is_full(self) -> bool:
        enough = self._bytes >= _MOST_BYTES and self._count >= _MOST_EXAMPLES
        return enough or self._count >= _MOST_REQUESTS

    @property
    def needs_example(self) -> bool:
        has_room = sum(map(len, self._examples)) < _MOST_EXAMPLE_ROWS
        return has_room and self._count < _MOST_EXAMPLES

    def add(self, request: Any, value_count: int, rows: list[FittedRow]) -> None:
        if self.needs_example:
            first_rows = enumerate(rows[:_MOST_EXAMPLE_ROWS])
            self._examples.append([self._saved(number, row) for number, row in first_rows])
        size = sum(array.size for row in rows for array in row.inputs.values())
        with (self._folder / _FILE).open("a", encoding="ascii") as file:
            self._bytes += file.write(json.dumps({"input": request, "size": size}) + "\n")
        self._count, self._value_count = self._count + 1, value_count

    def written(self) -> Requests:
        file = as_bytes(_FILE)
        return Requests(file=file, examples=self._examples, value_count=self._value_count)

    def _saved(self, number: int, row: FittedRow) -> list[Tensor]:
        stem = f"example-{self._count}-{number}"
        return [
            Tensor(**tensors.write(name, array[None], self._folder / f"{stem}-{at}.bin"))
            for at, (name, array) in enumerate(row.inputs.items())
        ]
