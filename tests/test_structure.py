"""Rules of docs/architecture.md that the import contracts cannot hold."""

import ast
import re
from collections import Counter

from support import ROOT

PACKAGE = ROOT / "harness"
SOURCES = {
    file.relative_to(PACKAGE).as_posix(): file.read_text(encoding="utf-8")
    for file in PACKAGE.rglob("*.py")
}


def core_files_that_name(pattern):
    core = (name for name in SOURCES if not name.startswith(("runtimes/", "formats/")))
    return {name for name in core if re.search(pattern, SOURCES[name], re.IGNORECASE)}


def test_the_core_names_runtimes_only_as_defaults_and_examples():
    assert not core_files_that_name("onert")
    assert core_files_that_name(r"openvino|onnx ?runtime|\bort\b") <= {
        "registry.py",
        "protocol/failures.py",  # the prefix that is cut from its messages
        "cli/tools.py",
        "cli/options.py",
        "matrix/targets.py",
        "matrix/reading.py",
    }


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for text in SOURCES.values()
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_a_folder_that_holds_both_sides_imports_nothing_by_itself():
    inits = [
        name for name in SOURCES if re.match(r"(runtimes|formats|scenarios)/.+/__init__", name)
    ]
    assert inits
    assert [name for name in inits if SOURCES[name]] == []
