"""A cell's settings for onert."""

from harness.protocol.failures import UnsupportedError
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec


def resolve(cell: CellSpec) -> RuntimeSettings:
    if cell.clients > 1:  # it holds the interpreter's lock while it runs
        raise UnsupportedError("onert's Python binding runs one request at a time")
    return {
        "backends": cell.device,  # only one, so that there is no fallback
        # This limits matrix products only: convolutions always use one thread per CPU.
        "environment": {"NUM_THREADS": str(cell.threads)} if cell.threads else {},
    }
