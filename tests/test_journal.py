import errno
import json
import os

import pytest
from journals import Synthetic, example

from harness.errors import BadInputError
from harness.results import journal
from harness.results.journal import Journal
from harness.results.records import Trial
from harness.results.summary import load


@pytest.fixture
def run():
    run = Synthetic(trials=2, runs=2)
    run.cell("ort-cpu", 5, model="réseau 网络")
    run.stop("ort-cuda", "unavailable", "line one\nline two\u2028three", model="réseau 网络")
    return run


def test_records_come_back_as_written(tmp_path):
    run = example()
    assert journal.read(run.write(tmp_path)) == run.records


def test_a_journal_cut_at_any_byte_keeps_its_whole_lines(run, tmp_path):
    path = run.write(tmp_path) / journal.NAME
    data = path.read_bytes()
    for size in reversed(range(len(data) + 1)):
        os.truncate(path, size)
        whole = run.records[: data[:size].count(b"\n")]
        if whole:
            assert journal.read(tmp_path) == whole
        else:
            with pytest.raises(BadInputError, match="holds no results"):
                journal.read(tmp_path)


def test_every_prefix_loads_and_resumes_to_the_same_journal(run, tmp_path):
    path = run.write(tmp_path) / journal.NAME
    data = path.read_bytes()
    for size in range(data.index(b"\n") + 1, len(data), 97):
        path.write_bytes(data[:size])
        done = journal.read(tmp_path)
        trials = sum(len(cell.trials) for cell in load(tmp_path).cells)
        assert trials == sum(isinstance(record, Trial) for record in done)
        with Journal(tmp_path) as resumed:
            resumed.append(*run.records[len(done) :])
        assert path.read_bytes() == data


def test_a_failed_write_leaves_no_partial_line(run, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Journal(tmp_path) as opened:
        opened.append(*run.records[:2])
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "fsync", full_disk)
            opened.append(*run.records[2:])
        assert journal.read(tmp_path) == run.records[:2]
        opened.append(*run.records[2:])
    assert journal.read(tmp_path) == run.records


@pytest.mark.parametrize("damage", [b"{broken", b"", b'{"type":"trial"}', b"\xff\xfe", b"[1]"])
def test_a_damaged_line_is_named(run, tmp_path, damage):
    path = run.write(tmp_path) / journal.NAME
    lines = path.read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[:3], damage, *lines[4:]]))
    with pytest.raises(BadInputError, match="line 4 is damaged"):
        journal.read(tmp_path)


def test_a_newer_format_is_refused_whatever_else_it_holds(tmp_path):
    (tmp_path / journal.NAME).write_text(json.dumps({"type": "start", "format": 3}) + "\n")
    with pytest.raises(BadInputError, match="newer format 3"):
        journal.read(tmp_path)


def test_a_folder_without_a_journal_holds_no_results(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(BadInputError, match="holds no results"):
            load(folder)


def test_an_undecodable_file_name_does_not_cost_the_record(run, tmp_path):
    run.stop("torch-cpu", "failed", "cannot open caf\udce9.pt")
    assert load(run.write(tmp_path)).cell(target="torch-cpu").reason == "cannot open caf?.pt"


def test_fields_that_a_later_release_adds_are_ignored(tmp_path):
    run = example()
    file = run.write(tmp_path) / journal.NAME
    lines = list(map(json.loads, file.read_bytes().splitlines()))
    for record in lines:
        for key in record.keys() & {"settings", "spec", "actual", "check", "failure"}:
            record[key] = record[key] and record[key] | {"close_enough": 0.05}
        record["hourly_cost"] = 0.34
    file.write_text("".join(json.dumps(record) + "\n" for record in lines))
    assert journal.read(tmp_path) == run.records
