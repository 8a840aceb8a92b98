"""Implement the command line of a deployment's `run.py`."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.shipped.answerer import Answerer, Sample, as_json

_TABLES = (".csv", ".parquet", ".xlsx", ".json", ".npz", ".npy")


def run_command(
    arguments: Sequence[str],
    sample_is: str,
    load_answerer: Callable[[], Answerer],
    check: Callable[[bool], str],
    measure: Callable[[], None],
) -> None:
    parser = _parser(sample_is)
    options = parser.parse_args(_options_first(arguments))
    checks = options.check or options.record
    if sum(map(bool, (options.sample, options.file, checks))) > 1:
        parser.error("give one of a sample, --file and --check")
    if checks:
        with _reported():
            print(check(options.record))
    elif options.sample or options.file:
        _answer(options, load_answerer)
    elif options.json:
        parser.error("--json needs a sample, or --file")
    else:
        measure()


def _parser(sample_is: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="run.py",
        description="Print the model's answer to a sample. With no arguments, time the model.",
        allow_abbrev=False,
    )
    parser.add_argument("sample", nargs="*", help=sample_is)
    parser.add_argument("--json", action="store_true", help="print JSON, with any scores")
    parser.add_argument(
        "--file",
        help="answer a sample on each line, with tabs between its texts; - is stdin; "
        'a line of a .jsonl file is {"input": ...}',
    )
    parser.add_argument(
        "--check", action="store_true", help="check that it answers here as it did when measured"
    )
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    return parser


def _options_first(arguments: Sequence[str]) -> list[str]:
    """Keep a text that starts with one dash from being taken for an option."""
    options, sample, rest = list[str](), list[str](), iter(arguments)
    for argument in rest:
        if argument == "--":
            sample += rest
        elif argument == "--file":
            options += [argument, next(rest, "--")]
        elif argument == "-h" or (argument.startswith("--") and " " not in argument.split("=")[0]):
            options.append(argument)
        else:
            sample.append(argument)
    return [*options, "--", *sample] if sample else options


def _answer(options: argparse.Namespace, load_answerer: Callable[[], Answerer]) -> None:
    with _reported():
        lines = _lines(options.file) if options.file else []
    answerer = load_answerer()

    def show(sample: Sample) -> None:
        if options.json:
            print(as_json(*answerer(*sample)))
        else:
            answerer.show(sample)

    if options.sample:
        with _reported():
            show(answerer.from_arguments(options.sample))
    for number, line in enumerate(lines, 1):
        if line.strip():
            with _reported(f"{options.file}, line {number}: "):
                show(_sample_in(line, options.file.lower().endswith(".jsonl"), answerer))


def _lines(file: str) -> list[str]:
    if file.lower().endswith(_TABLES):
        raise ValueError(f"{file}: --file takes a text file with a sample on each line, or .jsonl")
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    try:
        return [line.decode("utf-8-sig") for line in data.splitlines()]
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8; save it in that encoding") from None


def _sample_in(line: str, is_json: bool, answerer: Answerer) -> Sample:
    if not is_json:
        return answerer.counted(tuple(line.split("\t")) if answerer.value_count == 2 else (line,))
    if not (isinstance(entry := json.loads(line), dict) and "input" in entry):
        raise ValueError('expected {"input": ...}')
    given = entry["input"]  # here, unlike in a request, a file is named by its path
    return answerer.counted((given,)) if isinstance(given, str) else answerer.from_request(given)


@contextmanager
def _reported(where: str = "") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # its reader has had enough
        os._exit(0)
    except Exception as error:  # each runtime has its own kinds
        sys.exit(f"error: {where}{str(error) or type(error).__name__}")
