"""Rules of docs/architecture.md that the import contracts cannot hold."""

import io
import re
import tokenize

import pytest
from support import ROOT

from harness import registry

PACKAGE = ROOT / "harness"
SOURCES = {
    file.relative_to(PACKAGE).as_posix(): file.read_text(encoding="utf-8")
    for file in PACKAGE.rglob("*.py")
}


def core_files_that_name(pattern, home=(), flags=re.IGNORECASE, read=lambda source: source):
    core = (name for name in SOURCES if not name.startswith(("runtimes/", "formats/", *home)))
    return {name for name in core if re.search(pattern, read(SOURCES[name]), flags)}


def code_of(source):
    """Leave out comments and sentences, which may use any word."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return " ".join(token.string for token in tokens if " " not in token.string.strip()).replace(
        " . ", "."
    )


def test_the_core_names_runtimes_only_as_defaults_and_examples():
    built_in = {
        name.split("/")[1] for name in SOURCES if name.count("/") > 1 and "runtimes/" in name
    }
    assert built_in <= registry.runtimes().keys()
    for name in built_in - {"torch", "ort", "openvino", "openai"}:  # the last is an API's name too
        assert not core_files_that_name(name), name
    assert core_files_that_name(r"openvino|onnx ?runtime|\bort\b") <= {
        "registry.py",
        "protocol/failures.py",  # the prefix that is cut from its messages
        "cli/tools.py",
        "cli/options.py",
        "matrix/targets.py",
        "matrix/reading.py",
    }


@pytest.mark.parametrize(
    "pattern",
    [r"generation|(?<!data)\.generates?\b", r"paced|pacing|(?<!cpu_)capacity|\.rate\b"],
)
def test_few_files_outside_its_home_know_of_a_workload_or_a_load(pattern):
    home = "workloads/", "loads/"
    assert len(core_files_that_name(pattern, home, 0, code_of)) <= 16


def test_a_folder_that_holds_both_sides_imports_nothing_by_itself():
    inits = [
        name
        for name in SOURCES
        if re.match(r"(runtimes|formats|loads|workloads)/.+/__init__", name)
    ]
    assert inits
    assert [name for name in inits if SOURCES[name]] == []
