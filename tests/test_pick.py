import json

import pytest
from journals import MB, Synthetic, rss
from support import harness

from harness.errors import BadInputError
from harness.quality.records import Check
from harness.report import units
from harness.results.choice import choose
from harness.results.metrics import METRICS


@pytest.fixture(scope="module")
def run():
    run = Synthetic()
    run.cell("ort-cpu", [10, 11, 12], rss_bytes=rss(300), spec={"installed_bytes": 40 * MB})
    run.cell("openvino-cpu", [10.1, 11.1, 12.1], rss_bytes=rss(200), cold_start_ms=900)
    run.cell("torch-cpu", [20, 22, 24], rss_bytes=rss(100), cold_start_ms=2000)
    run.cell("ort-cpu-int8", [5, 5.5, 6], check=Check(error=0.05), cold_start_ms=100)
    run.cell("openvino-cpu-int8", 1, check=Check(error=0.9, mismatch="wrong"), rss_bytes=rss(60))
    run.stop("ort-cuda", "unavailable", "no GPU")
    run.cell("ort-cpu", 24, batch_size=8, rss_bytes=rss(400))
    run.cell("ort-cpu-c4", 64, batch_size=8, spec={"concurrency": 4})
    return run


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    return run.write(tmp_path_factory.mktemp("results"))


@pytest.mark.parametrize(
    ("objective", "budgets", "picked"),
    [
        ("latency", {}, ("ort-cpu-int8", 1)),
        ("latency", {"error": 1e-2}, ("ort-cpu", 1)),
        ("latency", {"error": 1e-2, "memory": 250 * MB}, ("openvino-cpu", 1)),
        ("throughput", {}, ("ort-cpu-c4", 8)),
        ("throughput", {"latency": 30}, ("ort-cpu", 8)),
        ("memory", {}, ("torch-cpu", 1)),
        ("memory", {"latency": 23}, ("ort-cpu-int8", 1)),  # torch's mean fits, its interval not
        ("cold-start", {}, ("ort-cpu-int8", 1)),
    ],
)
def test_the_best_within_the_budgets_is_picked(run, objective, budgets, picked):
    [choice] = choose(run.results(), METRICS[objective], budgets)
    assert (choice.winner.target, choice.winner.batch_size) == picked


def test_the_throughput_margin_counts_items(run):
    [choice] = choose(run.results(), METRICS["throughput"], {})
    assert choice.rivals[0][1].ratio == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize(
    ("budgets", "fits"), [({"latency": 11}, False), ({"latency": 21}, True), ({"error": 1}, False)]
)
def test_what_is_not_known_to_fit_is_not_picked(budgets, fits):
    run = Synthetic()
    run.cell("ort-cpu", [10], check=Check(unchecked="no reference"))
    assert bool(choose(run.results(), METRICS["latency"], budgets)[0].winner) is fits


def test_each_machine_gets_its_own_pick():
    run = Synthetic()
    for machine, ms in (("m1", 5), ("m2", 20)):
        run.machine(machine)
        run.cell("ort-cpu", ms)
        run.cell("torch-cpu", 10)
    picks = [
        (each.machine, each.winner.target) for each in choose(run.results(), METRICS["latency"], {})
    ]
    assert picks == [("m1", "ort-cpu"), ("m2", "torch-cpu")]


def test_the_command_explains_its_choice(folder):
    done = harness("pick", folder, "--max-error", "1e-2")
    assert done.code == 0
    assert max(map(len, done.stdout.splitlines())) <= 80
    for expected in (
        "Pick ort-cpu at batch 1: 11.0 ms (8.75-13.8)",
        "the next, openvino-cpu at batch 1, is 1.01x slower (1.01-1.01): tied",
        "ort-cpu 1 picked 300 311 40",
        "openvino-cpu 1 tied 1.01x 200 900",
        "Not torch-cpu at batch 1: 2.0x slower",
        "error 5.0e-02 is above 1.0e-02",
        "mismatch: wrong",
        "unavailable: no GPU",
    ):
        assert expected in " ".join(done.stdout.split())


def test_json_names_the_pick_and_accounts_for_every_other_cell(folder):
    done = harness("pick", folder, "--json", "--batch-size", 1, "--max-error", "1%")
    [pick] = json.loads(done.stdout)["picks"]
    assert (pick["model"], pick["target"], pick["batch_size"]) == ("net", "ort-cpu", 1)
    assert pick["margin"]["ratio"] == pytest.approx(11.1 / 11, rel=1e-3)
    assert (len(pick["level"]), len(pick["ruled_out"])) == (1, 4)


def test_when_nothing_fits_the_nearest_is_shown(folder, tmp_path):
    done = harness("pick", folder, "--max-latency", "2ms", "--out", tmp_path / "out")
    assert done.code == 1
    assert "The nearest is ort-cpu-int8 at batch 1" in done.stdout
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        (["--max-latency", "20"], "such as 20ms"),
        (["--for", "latncy"], "did you mean 'latency'"),
        (["--batch-size", "3"], "1, 8"),
    ],
)
def test_bad_input_gets_what_would_be_right(folder, flags, hint):
    done = harness("pick", folder, *flags)
    assert done.code == 2
    assert hint in done.stderr


def test_units():
    assert [units.milliseconds(text, "") for text in ("20ms", "1.5 s", "500us")] == [20, 1500, 0.5]
    assert [units.size_in_bytes(text, "") for text in ("500MB", "2gib")] == [500 * MB, 2**31]
    for text in ("500", "-1MB", "MB", "1e999MB", "5ms", "nanMB"):
        with pytest.raises(BadInputError, match="such as 500MB"):
            units.size_in_bytes(text, "--max-memory")
