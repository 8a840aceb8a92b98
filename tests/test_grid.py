import csv
import io
import json
import re

import pytest
from journals import Synthetic, example
from markdown_it import MarkdownIt
from rich.console import Console

from harness.report import wording
from harness.report.blocks import print_blocks
from harness.report.folder import write_outputs, write_whole
from harness.report.grid import blocks, grid_markdown
from harness.report.spreadsheet import grid_csv


def printed(results, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_blocks(blocks(results), Console(file=stream, width=80))
    stream.seek(0)
    return stream.read()


def named(text):
    run = Synthetic()
    run.machine("m1", name=text)
    run.cell(text, 1, model=text, spec={"device": "cpu"}, notes=[text])
    run.stop("ort-cuda", "failed", text, model=text)
    return run.results()


@pytest.mark.parametrize(
    ("value", "text"),
    [(43.21, "43.2"), (9.996, "10.0"), (1234.5, "1230"), (0.0012345, "0.00123"), (5, "5.00")],
)
def test_three_significant_figures(value, text):
    assert wording.figure(value) == text


def test_the_grid_shows_figures_marks_and_footnotes_in_80_ascii_columns():
    text = printed(example().results())
    assert text.isascii()
    assert max(map(len, text.splitlines())) <= 80
    words = " ".join(text.split())
    for expected in (
        "Example CPU, 4 cores",
        "mean of the last 10 of 20 runs",
        "torch-cpu 87.8 (72.0-107) 2.0x slower",
        "ort-cpu 43.2 (35.4-52.8) fastest",
        "1.02x slower? [1]",
        "tied",
        "WRONG [2]",
        "ort-cuda n/a [3]",
        "[3] unavailable: no GPU was found; install a driver",
        "crashed in load: SIGSEGV (see logs/ort.log)",
        "openvino-cpu-int8 1 20.0 4.0e-01 0.9200 50% int8",
        "ort-cpu: prepare is part of load",
        "ort-cpu 1 length=128 1 10.0",
        "GB/s GFLOP/s ort-cpu 1 0.400 20.0 12.5",
    ):
        assert expected in words
    assert "softmax, batch 1: ort-cpu leads, and" in words


def test_warnings_that_differ_only_in_their_figure_share_a_footnote():
    run = Synthetic()
    run.cell("a-cpu", 1, other_load=1.5)
    run.cell("b-cpu", 2, other_load=1.2)
    run.stop("c-cpu", "crashed", "exit code 3")
    run.stop("d-cpu", "crashed", "exit code 9")
    text = printed(run.results())
    assert "[1] busy_machine: other programs kept 1.2-1.5 CPUs busy" in text
    assert "[2] crashed: exit code 3\n[3] crashed: exit code 9" in text


def test_many_batches_and_long_names_lose_no_figure():
    run = Synthetic()
    for batch in range(1, 8):
        run.cell("ort-cpu-" + "long" * 30, [100 + batch] * 3, batch_size=batch)
    text = printed(run.results())
    assert max(map(len, text.splitlines())) <= 80
    assert all(f"{ms} ({ms}-{ms})" in text for ms in range(101, 108))


def test_names_cannot_steer_the_terminal():
    text = printed(named("[red]é:smile:[/x]\x1b[2J\r\u202e"), "ascii")
    assert "[red]\\xe9:smile:[/x] [2J" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    "name",
    [
        "<script>x</script>", "a|b", "**a** _b_ `c` ~~d~~", "![a](b) [1](b) [1][2]", "&amp; \\",
        "a\n# b", "efficientnet_b4", "# a #", "- a", "[1]: b",
    ],
)  # fmt: skip
def test_names_stay_text_in_markdown(name):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    html, harmless = (parser.render(grid_markdown(named(text))) for text in (name, "x"))
    assert re.findall("<.*?>", html) == re.findall("<.*?>", harmless)
    escaped = name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert f"<h2>{' '.join(escaped.split())}</h2>" in html


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", '=a,"b"\n=c'])
def test_names_are_no_formulas_in_the_csv(name):
    rows = list(csv.DictReader(io.StringIO(grid_csv(named(name)))))
    assert len(rows) == 2
    assert {rows[0][key][0] for key in ("machine", "model", "target")} == {"'"}
    assert rows[1]["reason"].startswith("'")


def test_the_outputs_agree(tmp_path):
    results = example().results()
    write_outputs(results, tmp_path)
    cells = json.loads((tmp_path / "results.json").read_text())["cells"]
    rows = csv.DictReader((tmp_path / "grid.csv").read_text().splitlines())
    markdown = (tmp_path / "grid.md").read_text()
    for cell, row in zip(cells, rows, strict=True):
        assert (row["target"], row["status"]) == (cell["target"], cell["status"])
        assert row["mean_ms"] == str(cell["mean_ms"] or "")
        assert wording.figure(cell["mean_ms"]) in markdown


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    write_whole(tmp_path / "grid.md", "earlier")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "grid.md", "later")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_versions_are_shown_where_one_runtime_ran_in_several():
    run = Synthetic()
    run.cell("ort-cpu", 5, spec={"version": "1.30.0"})
    run.cell("openvino-cpu", 5, spec={"version": "2026.1"})
    assert "version" not in printed(run.results())
    run.cell("ort-cpu-own", 6, spec={"version": "1.20.1"})
    assert re.search(r"^ort-cpu-own .* 1\.20\.1$", printed(run.results()), re.MULTILINE)
