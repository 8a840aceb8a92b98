"""What the timing loop counts, shown with a clock that only the backend advances."""

import weakref
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from jobs import backend_of

from harness.loads.closed_loop import driver
from harness.protocol.job import Job, Model, Recipe
from harness.worker import loop
from harness.workloads.forward import client


class Backend:
    """Setting inputs takes 1 ns, executing takes the input's value, getting outputs takes 2."""

    def __init__(self, monkeypatch, releasing=0, **job):
        self.releasing = releasing
        self.job = Job(Path(), **job)
        self.now = self.executions = self.fills = 0
        for module in (loop, driver, client):
            monkeypatch.setattr(module, "perf_counter_ns", lambda: self.now)

    def set_inputs(self, inputs):
        self.now, self.cost, self.fills = self.now + 1, inputs["x"], self.fills + 1

    def execute(self):
        self.now, self.executions = self.now + self.cost, self.executions + 1

    def get_outputs(self):
        self.now += 2
        return self.cost

    def release_outputs(self):
        self.now += self.releasing

    reset_state = release_outputs

    def named(self, outputs):
        return outputs

    def client(self):
        return self

    def thread_context(self):
        return nullcontext()


def loop_of(backend, groups):
    return loop.Loop(client.ForwardClient(backend), groups)


def times(owner):
    """Return each request's whole time, and the part of it that is not I/O."""
    rows = np.reshape(owner.rows, (-1, loop.FIRST_PART + 1))
    return (rows[:, loop.ENDED] - rows[:, loop.DUE]).tolist(), rows[:, loop.FIRST_PART].tolist()


@pytest.mark.parametrize(("mode", "total", "fills"), [("full", 103, 3), ("inference_only", 100, 1)])
def test_the_timed_span(monkeypatch, mode, total, fills):
    backend = Backend(monkeypatch, releasing=50, runs=3, mode=mode)
    timer = loop_of(backend, [{"x": 100}])
    timer.run(1, 0)
    timer.run(2, 0)
    assert times(timer) == ([total] * 3, [100] * 3)
    assert (backend.fills, backend.executions) == (fills, 3)


@pytest.mark.parametrize(("mode", "io"), [("full", 3), ("inference_only", 0)])
def test_groups_cycle_and_each_keeps_its_own_output(monkeypatch, mode, io):
    timer = loop_of(Backend(monkeypatch, runs=2, mode=mode), [{"x": 100}, {"x": 500}])
    timer.run(2, 0)
    assert times(timer)[0] == [100 + io, 500 + io] * 2
    assert dict(timer.outputs()) == {0: 100, 1: 500}


def test_warm_up_runs_are_extra_and_untimed(monkeypatch):
    backend = Backend(monkeypatch, runs=2)
    timer = loop_of(backend, [{"x": 97}])
    timer.run(1, 0)
    timer.run(1, 1000)
    assert (backend.executions, times(timer)[0]) == (2 + 10, [100, 100])


def test_a_short_run_is_warmed_up_past_the_deadline(monkeypatch):
    backend = Backend(monkeypatch, runs=1)
    loop_of(backend, [{"x": 97}]).run(1, 100_000)
    assert backend.executions == 1000 + 32 + 1


def test_a_closed_loop_counts_only_requests_after_the_warm_up(monkeypatch):
    backend, groups = Backend(monkeypatch, scenario={"concurrency": 1}), [{"x": 97}]
    clients = driver.ClosedLoopDriver(loop_of(backend, groups))
    clients.run(2000, 1000)
    assert times(clients)[0] == [100] * 20
    assert clients.facts["requests_per_s"] == pytest.approx(1e7)


@pytest.mark.parametrize("mode", ["full", "inference_only"])
def test_pytorch_holds_no_earlier_output_during_a_run(tmp_path, mode):
    """Holding one made glibc trim its heap at every run, and layer norm 7 times slower."""
    (tmp_path / "tanh.py").write_text("from torch.nn import Tanh")
    model = Model(recipe=Recipe("python", "Tanh", path=str(tmp_path / "tanh.py")))
    backend, made, alive = backend_of("torch", model=model, mode=mode, runs=3), [], []
    backend.load()
    backend.prepare()

    def note(module, inputs, output):
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(output))

    backend._module.register_forward_hook(note)
    timer = loop_of(backend, [{"x": np.ones(4, np.float32)}])
    timer.run(1, 0)
    timer.run(2, 0)
    assert alive == [0, 0, 0]
