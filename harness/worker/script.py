"""Run a deployment's script as `python SCRIPT ...` would, and report how it ended."""

import json
import runpy
import sys
from pathlib import Path

from harness.protocol.channel import Channel
from harness.protocol.failures import CellError


def main(folder: Path) -> None:
    job, channel = json.loads((folder / "job.json").read_bytes()), Channel()
    sys.argv, sys.dont_write_bytecode = job["command"], True
    sys.path += job["libraries"]
    with channel.reporting_errors():
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise CellError(str(ended.code).removeprefix("error: ")) from None
        channel.send("ended")
