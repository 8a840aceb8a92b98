"""Paced requests: the queue's arithmetic on a scripted clock, intervals, and real runs."""

import heapq
import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from journals import Synthetic
from support import harness, run_matrix, tiny_onnx

import harness as api
from harness.errors import BadInputError
from harness.loads.poisson.capacity import find_capacity, p99, replay
from harness.loads.poisson.serving import Served, arrivals, is_overloaded, serve
from harness.matrix.reading import load_matrix
from harness.matrix.saving import as_yaml
from harness.results.records import Pacing
from harness.stats.percentiles import percentiles
from harness.worker.loop import ENDED

MS = 10**6


class ScriptedClock:
    """Time passes only when every worker sleeps, and then to the earliest waking."""

    def __init__(self, workers, late=0):
        self.now, self._late, self._awake, self._alarms = 0, late, workers, []
        self._changed = threading.Condition()

    def spend(self, ns):
        with self._changed:
            heapq.heappush(self._alarms, alarm := (self.now + ns, threading.get_ident()))
            self.leave()
            assert self._changed.wait_for(lambda: alarm not in self._alarms, 60)

    def sleep(self, seconds):
        self.spend(round(seconds * 1e9) + self._late)

    def leave(self):
        with self._changed:
            self._awake -= 1
            if not self._awake and self._alarms:
                self.now, self._awake = heapq.heappop(self._alarms)[0], 1
                self._changed.notify_all()


def served_on_a_script(due, services, workers=1, late=0):
    clock = ScriptedClock(workers, late)

    class Pool(ThreadPoolExecutor):
        def submit(self, work, *arguments):
            return super().submit(lambda: (work(*arguments), clock.leave())[0])

    with Pool(workers) as pool:
        answer = [lambda number: clock.spend(services[number]) or ()] * workers
        return serve(answer, due, pool, lambda: clock.now, clock.sleep)


@pytest.mark.parametrize("workers", [1, 3])
def test_latencies_are_those_of_a_replay_of_the_same_arrivals(workers):
    due = arrivals(80 * workers, 600, "seed")
    services = np.random.default_rng(0).integers(5 * MS, 15 * MS, 600).tolist()
    served = served_on_a_script(due, services, workers)
    assert list(served.latencies) == replay(due, services, workers)
    assert list(served.services) == services
    assert max(served.latencies) > 2 * max(services)
    assert not is_overloaded(served, 80 * workers, workers)


def test_a_wait_and_a_late_start_both_count():
    served = served_on_a_script([10 * MS, 12 * MS, 50 * MS], [5 * MS] * 3, late=MS)
    assert list(served.latencies) == [6 * MS, 9 * MS, 6 * MS]
    assert served.rows[-1, ENDED] == 56 * MS


def test_arrivals_are_poisson_and_seeded():
    gaps = np.diff(arrivals(50, 20_000, "a")) / MS
    assert (gaps.mean(), gaps.std()) == pytest.approx((20, 20), rel=0.03)
    assert arrivals(50, 9, "a") == arrivals(50, 9, "a") != arrivals(50, 9, "b")


@pytest.mark.parametrize(("rate", "gives_up"), [(103, False), (1000, True)])
def test_too_high_a_rate_is_overloaded_and_ends(rate, gives_up):
    served = served_on_a_script(arrivals(rate, 5 * rate, "seed"), [10 * MS] * 5 * rate)
    assert served.gave_up == gives_up
    assert is_overloaded(served, rate, 1)
    assert served.rows[-1, ENDED] < 8000 * MS


@pytest.mark.parametrize(
    ("keys", "rate", "count"),
    [
        ({}, 10, 1000),
        ({}, 1, 120),
        ({}, 900, 4500),
        ({"duration": 2}, 10, 20),
        ({"percentile": "p95"}, 10, 200),
    ],
)
def test_a_trial_is_long_enough_for_its_percentile(tmp_path, keys, rate, count):
    first = load_matrix(
        {"models": ["resnet18"], "targets": [{"runtime": "ort", "rate": rate}], **keys}
    )
    (tmp_path / "saved.yaml").write_text(as_yaml(first, tmp_path))
    for matrix in (first, load_matrix(tmp_path / "saved.yaml")):
        assert matrix.targets[0].load.requests(matrix.settings, rate) == count


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rate": 0}, "requests a second"),
        ({"rate": "fast"}, "expected max"),
        ({"rate": "max"}, "go together"),
        ({"rate": 5, "max_p99": "9ms"}, "pick --max-p99"),
        ({"rate": "max", "max_p99": 50.0}, "with its unit"),
        ({"generate": True}, "generate"),
    ],
)
def test_a_bad_rate_is_refused(keys, message):
    with pytest.raises(BadInputError, match=message):
        load_matrix({"models": ["resnet18"], "targets": [{"runtime": "ort", **keys}]})


def queue(random, load, count):
    """One worker's latencies, where a service takes 1 on average."""
    services = random.uniform(0.8, 1.2, count)
    slack = np.cumsum(np.append(0, services[:-1] - random.exponential(1 / load, count - 1)))
    return slack - np.minimum.accumulate(slack) + services


@pytest.mark.parametrize(("load", "trials"), [(0.5, 3), (0.8, 3), (0.8, 8)])
def test_the_interval_of_p99_covers_the_truth(load, trials):
    random = np.random.default_rng(0)
    truth, covered = p99(queue(random, load, 2_000_000)), 0
    for _ in range(400):
        tables = [queue(random, load, 1000)[:, None] for _ in range(trials)]
        low, high = percentiles(tables, np.ones(1))[1]["p99"]
        covered += low <= truth <= high
    assert covered / 400 >= 0.9


def p99_within(ms):
    return lambda served: p99(served.latencies) <= ms * MS


def test_the_capacity_is_near_the_highest_rate_that_meets_the_limit():
    attempts = []

    def attempt(rate, share):
        attempts.append(count := round(1000 * share))
        due, services = arrivals(rate, count, str(len(attempts))), [10 * MS] * count
        ended = np.add(due, replay(due, services, 1))
        return Served(np.column_stack([due, ended - services, ended]))

    truth = max(rate for rate in range(40, 70) if p99(attempt(rate, 20).latencies) <= 50 * MS)
    pilot = attempt(1e6, 0.02)
    found = [find_capacity(attempt, pilot, p99_within(50), 1) for _ in range(5)]
    assert all(met and p99(served.latencies) <= 50 * MS for _, served, met in found)
    assert np.mean([rate for rate, *_ in found]) == pytest.approx(truth, rel=0.1)
    assert not find_capacity(attempt, pilot, p99_within(9), 1)[2]


def test_the_capacity_is_bisected_where_requests_slow_each_other():
    """Nothing waits, so a replay of the service times would find room for any rate."""

    def attempt(rate, share):
        due = np.array(arrivals(rate, round(200 * share), "seed"))
        return Served(np.column_stack([due, due, due + int((10 + min(rate, 90)) * MS)]))

    pilot, alone = attempt(1e6, 0.2), attempt(0.1, 0.1)
    rate, _, met = find_capacity(attempt, pilot, p99_within(70), 16, alone)
    assert (met, 45 < rate <= 60) == (True, True)
    assert not find_capacity(attempt, pilot, p99_within(9), 16, alone)[2]


@pytest.mark.parametrize("capacity", [20, 29, 38])
def test_a_capacity_far_below_saturation_is_bisected_as_finely(capacity):
    def attempt(rate, share):
        due = np.array(arrivals(rate, round(200 * share), "seed"))
        return Served(np.column_stack([due, due, due + (10 if rate <= capacity else 100) * MS]))

    rate, _, met = find_capacity(attempt, attempt(1e6, 0.2), p99_within(50), 16, attempt(1, 0.1))
    assert (met, 0.85 * capacity < rate <= capacity) == (True, True)


def test_the_capacity_seldom_breaks_the_limit():
    random, seeds = np.random.default_rng(0), itertools.count()

    def attempt(rate, share):
        due = arrivals(rate, count := round(1000 * share), str(next(seeds)))
        services = (10 * MS * random.lognormal(0, 0.15, count)).astype(int)
        ended = np.add(due, replay(due, services.tolist(), 1))
        return Served(np.column_stack([due, ended - services, ended]))

    found = [find_capacity(attempt, attempt(1e6, 0.1), p99_within(50), 1)[0] for _ in range(10)]
    assert sum(p99(attempt(rate, 30).latencies) > 50 * MS for rate in found) <= 1


def paced(run, target, rate, ms, overloaded=False):
    pacing = Pacing(achieved_rate=rate, service_ms=5, cpu_ms=9, overloaded=overloaded)
    run.cell(target, ms, spec={"rate": rate}, solo=True, pacing=pacing, samples_ns=[ms * MS] * 400)


def test_pick_takes_the_heaviest_load_that_fits(tmp_path):
    run = Synthetic()
    run.cell("ort-cpu", 5)
    paced(run, "ort-cpu-r10", 10, 8)
    paced(run, "ort-cpu-r40", 40, 30)
    paced(run, "ort-cpu-r400", 400, 20, overloaded=True)
    results = run.results()
    picked = [api.pick(results, max_p99=limit) for limit in (None, "50ms", "20ms", "5ms")]
    assert [found and found.target for found in picked] == [
        "ort-cpu",
        "ort-cpu-r40",
        "ort-cpu-r10",
        None,
    ]
    assert api.pick(results, rate=10).rate == 10
    assert api.pick(results, rate=400) is None


def test_machines_are_compared_by_cost(tmp_path):
    run = Synthetic()
    for name, hourly, ms in (("large", 3.6, 10), ("small", 0.36, 20)):
        run.machine(name, hourly_cost=hourly)
        run.cell("ort-cpu", [ms] * 3)
    assert [cell.cost_per_million for cell in run.results().cells] == pytest.approx([10, 2])
    picked = " ".join(harness("pick", run.write(tmp_path / "run")).stdout.split())
    assert "small 2.00, with ort-cpu; large 10.0, with ort-cpu" in picked
    assert harness("report", tmp_path / "run", "--out", tmp_path / "both").code == 0
    assert "small is cheapest" in (tmp_path / "both/report.html").read_text()


def test_only_equal_work_is_compared_by_cost(tmp_path):
    run = Synthetic()
    for name, identity, rate in (
        ("a", "net", 10),
        ("b", "net", 10),
        ("c", "net", 40),
        ("d", "?", 10),
    ):
        run.machine(name, hourly_cost=0.36)
        run.workload(identity=identity)
        run.cell("ort-cpu", [5] * 3, spec={"rate": rate})
    picked = " ".join(harness("pick", run.write(tmp_path / "run")).stdout.split())
    assert picked.endswith(
        "net, batch 1, 10 requests/s: a 10.0, with ort-cpu; b 10.0, with ort-cpu"
    )


def test_tune_takes_the_rates_that_a_matrix_does(tmp_path):
    refused = harness("tune", tiny_onnx(tmp_path), "--rate", "1e-9")
    assert refused.code == 2
    assert "--rate: expected requests a second from" in refused.stderr


@pytest.mark.slow
def test_a_run_at_three_rates(tmp_path):
    target = {"runtime": "ort", "threads": 1}
    targets = [
        target | {"rate": [100, 200, 1e6, "max"], "max_p99": "500ms"},
        {"runtime": "openvino", "rate": 100, "concurrency": 2},
    ]
    done = run_matrix(
        tmp_path,
        "--hourly-cost",
        "$0.36",
        models=[tiny_onnx(tmp_path)],
        targets=targets,
        duration=0.5,
    )
    assert done.code == 0, done.stdout + done.stderr
    slow, _, flooded, searched, shared = done.cells
    assert len(slow["trials"][0]["samples_ns"]) == len(shared["trials"][0]["samples_ns"]) == 50
    assert 0 < slow["execute_ms"] <= slow["mean_ms"]
    assert slow["cpu_ms"] > 0
    assert slow["items_per_s"] == slow["achieved_rate"]
    assert slow["cost_per_million"] == pytest.approx(1)
    assert "p99" not in slow["percentiles_ms"]
    assert len(searched["trials"][0]["samples_ns"]) >= 1000  # whatever `duration` is
    assert "p99 needs 1,000" in " ".join(slow["notes"])
    assert "overloaded" in [warning["code"] for warning in flooded["warnings"]]
    assert flooded["standing"] is None
    assert [found["rate"] for found in done.results["recommendations"]] == [100, 200, "max", 100]
    assert "Latency against rate" in (done.out / "report.html").read_text()

    flags = ["--for", "capacity", "--max-p99", "500ms", "--json", "--out", tmp_path / "deploy"]
    [picked] = json.loads(harness("pick", done.out, *flags).stdout)["picks"]
    assert picked["value"] == searched["capacity_per_s"] > 0
    script = subprocess.run(
        [sys.executable, tmp_path / "deploy/run.py"], capture_output=True, text=True
    )
    assert "p99" in script.stdout, script.stderr


@pytest.mark.slow
def test_tune_for_capacity(tmp_path):
    target = {"runtime": "ort", "precision": "fp32", "threads": 1}
    keys = {"objective": "capacity", "targets": [target], "duration": 0.2, "trials": 2}
    results = api.tune(tiny_onnx(tmp_path), tmp_path / "tuned", max_p99="500ms", **keys)
    [found] = results.recommendations
    assert results.cell(target=found.target).capacity_per_s > 0
    with pytest.raises(BadInputError, match="max_p99"):
        api.tune(tiny_onnx(tmp_path), tmp_path / "other", **keys)


def test_an_overloaded_cell_has_no_time_to_compare(tmp_path):
    for name, flooded in (("old", False), ("new", True)):
        run = Synthetic()
        paced(run, "ort-cpu-r10", 10, 8, overloaded=flooded)
        paced(run, "ort-cpu-r400", 400, 900, overloaded=True)
        run.write(tmp_path / name)
    done = harness("compare", tmp_path / "old", tmp_path / "new", "--fail-above", "5%", "--json")
    cells = json.loads(done.stdout)["cells"]
    assert [(cell["verdict"], cell["time"]) for cell in cells] == [
        ("broken", None),
        ("unmeasured", None),
    ]
    assert done.code == 1
