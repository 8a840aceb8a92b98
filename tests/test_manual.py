"""The README's commands work, and the manual's links lead somewhere.

`.ci/run` does the set-up, and `.ci/check-packages` the main job.
"""

import re
import shlex
import shutil

import pytest
from support import ROOT, harness, tiny_onnx

README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
def test_the_other_commands_in_order(tmp_path):
    tiny_onnx(tmp_path, "model.onnx")
    shutil.copytree(ROOT / "results/example", tmp_path / "results/example")
    commands = re.findall(r"^harness (.*)", README, re.MULTILINE)
    assert len(commands) > 4
    for command in commands:
        quick = ["--trials", 2] if command.startswith("run") else []
        done = harness(*shlex.split(command, comments=True), *quick, cwd=tmp_path)
        assert done.code == 0, f"{command}\n{done.stdout}{done.stderr}"


def test_the_readmes_grid_is_the_examples(tmp_path):
    [grid] = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    printed = harness("report", ROOT / "results/example", "--out", tmp_path).stdout
    assert set(grid.splitlines()) <= set(printed.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in README
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
