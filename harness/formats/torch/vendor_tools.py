"""Run an engine's own converter on a Hugging Face folder, inside the exporter's process."""

import logging
import runpy
import sys
import traceback
from logging.handlers import BufferingHandler

from harness.protocol.failures import UnsupportedError, is_out_of_memory, one_line


def run_tool(title: str, module: str, *arguments: object) -> None:
    """Run `python -m module`. A new process would lack the libraries that this one borrows."""
    errors = BufferingHandler(capacity=100)
    errors.setLevel(logging.ERROR)
    logging.basicConfig(handlers=[errors, logging.StreamHandler()])
    sys.argv[1:] = map(str, arguments)
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            cause = errors.buffer[-1].getMessage() if errors.buffer else f"exit code {ending.code}"
            raise UnsupportedError(f"{title} cannot convert it: {cause}") from None
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):
            raise
        traceback.print_exc()
        raise UnsupportedError(f"{title} cannot convert it: {one_line(error)}") from error
