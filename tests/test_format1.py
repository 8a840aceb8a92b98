"""A run that the first release stored. Its files are never rewritten, and must always open."""

import json
from pathlib import Path

import pytest
from support import harness

from harness.results import journal

STORED = Path(__file__).with_name("format1")
# What a later release may compute better. The rest is as measured.
JUDGED = {"rank", "standing", "ratio_interval", "interval_ms", "items_per_s_interval"}
WORDED = {"warnings", "notes"}


def assert_holds(found, stored, free=()):
    """Every stored field is there, with its value unless it is `free`. New ones may be too."""
    if isinstance(stored, dict):
        assert stored.keys() <= found.keys()
        for key in stored.keys() - free:
            assert_holds(found[key], stored[key], free)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair, free)
    else:
        assert found == (pytest.approx(stored) if isinstance(stored, float) else stored)


def test_every_record_is_read_whole():
    stored = list(map(json.loads, (STORED / journal.NAME).read_bytes().splitlines()))
    assert len({record["type"] for record in stored}) == 6
    assert_holds([record.model_dump(mode="json") for record in journal.read(STORED)], stored)


def test_its_results_keep_every_field_and_figure(tmp_path):
    assert harness("report", STORED, "--out", tmp_path).code == 0
    found, stored = (
        json.loads((each / "results.json").read_bytes()) for each in (tmp_path, STORED)
    )
    assert_holds(found, stored, JUDGED | WORDED | {"log"})  # a report's folder files logs anew
    assert {cell["status"] for cell in found["cells"]} >= {"ok", "mismatch", "failed", "skipped"}


def test_it_can_be_picked_from_and_compared():
    picks = json.loads(harness("pick", STORED, "--json").stdout)["picks"]
    assert {pick["model"]: pick["target"] for pick in picks}["sum"] == "ort-cpu"
    assert harness("compare", STORED, STORED, "--fail-above", "10%").code == 0
