"""A fleet of real Dask processes on loopback."""

import importlib.util
import json
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter

import numpy as np
import psutil
import pytest
from fleets import Fleet
from scripted import echo_model, scripted, steps
from support import (
    HARNESS,
    Done,
    eventually,
    harness,
    is_gone,
    onnx_model,
    require,
    run_matrix,
    tiny_onnx,
    write_matrix,
)


@pytest.fixture(scope="module", autouse=True)
def dask():
    require(importlib.util.find_spec("distributed"), "the fleet extra is not installed")


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two identical machines. One has two workers, and the other a nanny, which sets variables."""
    with Fleet(tmp_path_factory.mktemp("twins")) as fleet:
        fleet.join("a", "a")
        fleet.join("b", nanny=True)
        yield fleet


def journal(out):
    file = out / "journal.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def trials(out):
    return [record for record in journal(out) if record["type"] == "trial"]


def names(done):
    return {machine["id"]: machine["name"] for machine in done.results["machines"]}


def start(matrix, out, fleet):
    command = [*HARNESS, "run", str(matrix), "--out", str(out), "--scheduler", fleet.address]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finished(process, out):
    stdout, stderr = process.communicate(timeout=300)
    assert "Traceback" not in stderr, stderr
    return Done(process.returncode, stdout, stderr, out)


def test_twins_share_the_matrix_column_by_column(twins, tmp_path):
    targets = [scripted(tmp_path, "quick", ms=1, sleep=0.1), scripted(tmp_path, "slow", ms=2)]
    targets.append(scripted(tmp_path, "broken", fault="crash"))
    done = run_matrix(
        tmp_path, "--scheduler", twins.address, models=[echo_model(tmp_path)], targets=targets,
        batch_sizes=[1, 2, 3, 4], exclude=[{"target": "slow", "batch_size": 4}], trials=2,
    )  # fmt: skip

    assert sorted(names(done).values()) == ["a", "b"]
    assert len(done.cells) == 12
    homes = {(cell["batch_size"], cell["machine"]) for cell in done.cells}
    assert len(homes) == 4
    assert {machine for _, machine in homes} == set(names(done))
    assert done.cell("slow", 1)["mean_ms"] == 2
    assert done.cell("slow", 4)["status"] == "skipped"
    assert Counter(trial["target"] for trial in trials(done.out)) == {"quick": 8, "slow": 6}
    assert "last words" in (done.out / done.cell("broken", 1)["log"]).read_text()
    assert [turn["env"] for turn in steps(tmp_path, "turn") if turn["env"]] == []


@pytest.mark.slow
def test_models_travel_by_content(twins, tmp_path):
    import onnx

    weights = np.random.default_rng(0).standard_normal((1024, 2304), np.float32)  # two chunks
    text = "big (float[batch,1024] x) => (float[batch,2304] y) { y = MatMul(x, w) }"
    file = onnx_model(tmp_path / "big.onnx", text, w=weights)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="big.data")
    (tmp_path / "private.txt").write_text("not part of the model")
    matrix = {"models": [file], "targets": ["ort-cpu"], "batch_sizes": [1, 2]}

    first = run_matrix(tmp_path, "--scheduler", twins.address, **matrix)
    assert first.code == 0, first.stderr
    assert all(cell["error"] < 1e-5 for cell in first.cells)
    copies = sorted(twins.folder.glob("*-cache/fleet/*/files/big.data"))
    assert [copy.read_bytes() == weights.tobytes() for copy in copies] == [True, True]
    assert not list(twins.folder.glob("*-cache/**/private.txt"))

    copies[1].write_bytes(b"damaged")
    second = run_matrix(tmp_path, "--scheduler", twins.address, **matrix)
    assert second.code == 0, second.stderr
    assert "b: sending big.data" in second.stderr
    assert "a: sending big.data" not in second.stderr


@pytest.mark.slow
def test_a_pytorch_factory_travels_with_its_modules(twins, tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 4\n")
    factory = "import torch, sizes\ndef net(): return torch.nn.Linear(8, sizes.WIDTH)\n"
    (tmp_path / "factory.py").write_text(factory)
    model = {"python": "factory.py:net", "inputs": {"x": {"shape": ["batch", 8]}}}
    done = run_matrix(tmp_path, "--scheduler", twins.address, models=[model], targets=["torch-cpu"])
    assert done.cell("torch-cpu")["error"] < 1e-6
    assert list(twins.folder.glob("*-cache/fleet/*/files/sizes.py"))


@pytest.mark.slow
def test_data_and_a_metric_travel(twins, tmp_path):
    x = np.random.default_rng(0).standard_normal((20, 8), np.float32)
    np.savez(tmp_path / "test.npz", x=x, y=x.argmax(1))
    (tmp_path / "m.py").write_text("def right(outputs, label): return outputs[0].argmax() == label")
    model = {"onnx": echo_model(tmp_path), "data": {"file": "test.npz", "metric": "m.py:right"}}
    done = run_matrix(tmp_path, "--scheduler", twins.address, models=[model], targets=["ort-cpu"])
    assert done.cell("ort-cpu")["quality"]["score"] == 1
    assert list(twins.folder.glob("*-cache/fleet/*/files/m.py"))


def test_a_machine_that_is_taken_is_waited_for(twins, tmp_path):
    from filelock import FileLock

    matrix = write_matrix(
        tmp_path, models=[echo_model(tmp_path)], targets=[scripted(tmp_path, "t")]
    )
    with FileLock(twins.folder / "a.lock"):
        process = start(matrix, tmp_path / "out", twins)
        assert any("a: waiting for another harness" in line for line in process.stderr)
        assert not steps(tmp_path, "load")
    assert finished(process, tmp_path / "out").code == 0


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_keeps_the_trials_and_stops_the_machines(twins, tmp_path):
    out, target = tmp_path / "out", scripted(tmp_path, "t", sleep=0.1)
    matrix = write_matrix(
        tmp_path, models=[echo_model(tmp_path)], targets=[target], batch_sizes=[1, 2, 3], trials=500
    )
    process = start(matrix, out, twins)
    eventually(lambda: trials(out))
    process.send_signal(signal.SIGINT)
    done = finished(process, out)
    assert done.code == 130
    assert len(done.cells) == 3
    assert {cell["status"] for cell in done.cells} == {"ok", "skipped"}

    from filelock import FileLock

    with FileLock(twins.folder / "a.lock", timeout=60), FileLock(twins.folder / "b.lock", 60):
        assert all(is_gone(step["pid"]) for step in steps(tmp_path, "load"))


@pytest.mark.parametrize("returns", [True, False], ids=["it returns", "a twin takes over"])
@pytest.mark.slow
def test_resume_finishes_what_a_lost_worker_left(tmp_path, returns):
    out, target = tmp_path / "out", scripted(tmp_path, "t", fault="hang", trials=[1])
    matrix = write_matrix(
        tmp_path, models=[echo_model(tmp_path)], targets=[target], batch_sizes=[1, 2], trials=2
    )
    with Fleet(tmp_path / "fleet") as fleet:
        [worker] = fleet.join("a")
        process = start(matrix, out, fleet)
        [streamed] = eventually(lambda: trials(out))
        hung = eventually(lambda: steps(tmp_path, "turn")[2:])[0]["pid"]
        worker.kill()
        done = finished(process, out)
        assert done.code == 1
        assert [(cell["status"], cell["phase"]) for cell in done.cells] == [("failed", "fleet")] * 2
        assert done.cell("t", 1)["reason"] == "the machine lost its Dask worker"
        eventually(lambda: is_gone(hung))

        fleet.join("a" if returns else "b")
        done = harness("run", matrix, "--out", out, "--scheduler", fleet.address, "--resume")
        done.out = out
    assert done.code == 0, done.stderr
    assert [len(cell["trials"]) for cell in done.cells] == [2, 2]
    assert {names(done)[cell["machine"]] for cell in done.cells} == {"a" if returns else "b"}
    assert (streamed["id"] in [each["id"] for each in done.cell("t", 1)["trials"]]) == returns


@pytest.mark.parametrize("how", ["silent", "paused"])
@pytest.mark.slow
def test_a_frozen_or_paused_worker_is_lost_in_time(tmp_path, how):
    target = scripted(tmp_path, "t", sleep=0.5)
    matrix = write_matrix(tmp_path, models=[echo_model(tmp_path)], targets=[target], trials=50)
    impatient = (
        "import harness.cli.main, harness.executors.fleet.cluster as cluster; "
        "cluster._SILENT_SECONDS = 8; harness.cli.main.main()"
    )
    pausing = {"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "0.00001"}
    with Fleet(tmp_path / "fleet") as fleet:
        [worker] = fleet.join("a", env=pausing if how == "paused" else {})
        flags = "--out", tmp_path / "out", "--scheduler", fleet.address
        command = [sys.executable, "-c", impatient, "run", matrix, *flags]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        if how == "silent":
            eventually(lambda: trials(tmp_path / "out"))
            worker.send_signal(signal.SIGSTOP)
        assert f"{how} for 8 s" in process.communicate(timeout=120)[1]
    assert process.returncode == (1 if how == "silent" else 2)


@pytest.mark.slow
def test_a_lost_scheduler_costs_no_trial(tmp_path):
    out, target = tmp_path / "out", scripted(tmp_path, "t", fault="hang", trials=[1])
    matrix = write_matrix(tmp_path, models=[echo_model(tmp_path)], targets=[target], trials=2)
    with Fleet(tmp_path / "fleet") as fleet:
        fleet.join("a")
        process = start(matrix, out, fleet)
        eventually(lambda: trials(out))
        fleet.kill(fleet.scheduler)
        done = finished(process, out)
    assert (done.code, len(trials(out))) == (1, 1)
    assert done.cell("t")["reason"] == "the machine was lost with the scheduler"


@pytest.mark.slow
def test_each_kind_measures_everything_over_tls(tmp_path):
    require(shutil.which("openssl"), "openssl is not installed")
    require(psutil.cpu_count() > 1 and sys.platform == "linux", "needs affinity and two CPUs")
    key, certificate = str(tmp_path / "fleet.key"), str(tmp_path / "fleet.crt")
    make = "openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=fleet"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    role = {"cert": certificate, "key": key}
    tls = {"ca-file": certificate, "scheduler": role, "worker": role, "client": role}
    config = {"distributed": {"comm": {"require-encryption": True, "tls": tls}}}
    (tmp_path / "tls.yaml").write_text(json.dumps(config))
    env = {"DASK_CONFIG": str(tmp_path / "tls.yaml")}
    matrix = {"models": [echo_model(tmp_path)], "targets": [scripted(tmp_path, "t")], "trials": 2}

    with Fleet(tmp_path / "fleet", "tls", env) as fleet:
        _, small = fleet.join("large", "small")
        worker = psutil.Process(small.pid)
        worker.cpu_affinity(worker.cpu_affinity()[:1])
        stranger = run_matrix(tmp_path, "--scheduler", fleet.address, **matrix)
        done = run_matrix(tmp_path, "--scheduler", fleet.address, env=env, **matrix)
    assert fleet.address.startswith("tls://")
    assert stranger.code == 2
    assert done.code == 0, done.stderr
    assert sorted(names(done)[cell["machine"]] for cell in done.cells) == ["large", "small"]
    assert "large and small are tied" in done.stdout


@pytest.mark.slow
def test_tune_names_the_cheapest_machine_and_stack(tmp_path):
    require(psutil.cpu_count() > 1 and sys.platform == "linux", "needs affinity and two CPUs")
    targets = [scripted(tmp_path, "quick", ms=1), scripted(tmp_path, "slow", ms=4)]
    matrix = write_matrix(tmp_path, models=[echo_model(tmp_path)], targets=targets, trials=2)
    with Fleet(tmp_path / "fleet") as fleet:
        fleet.join("large", env={"HARNESS_HOURLY_COST": "3.6"})
        [small] = fleet.join("small", env={"HARNESS_HOURLY_COST": "0.9"})
        worker = psutil.Process(small.pid)
        worker.cpu_affinity(worker.cpu_affinity()[:1])
        done = harness("tune", matrix, "--scheduler", fleet.address, "--out", tmp_path / "out")
    done.out = tmp_path / "out"
    assert done.code == 0, done.stdout + done.stderr
    winners = {names(done)[r["machine"]]: r["target"] for r in done.results["recommendations"]}
    assert winners == {"large": "quick", "small": "quick"}
    cheapest = "small with quick, at 0.250; large with quick costs 4.0x as much."
    assert cheapest in " ".join(done.stdout.split())


@pytest.mark.slow
def test_two_models_are_compared_on_a_fleet(twins, tmp_path):
    text = "net (float[batch,8] x) => (float[batch,8] y) {{ y = {}(x) }}"
    old, new = (onnx_model(tmp_path / f"{op}.onnx", text.format(op)) for op in ("Relu", "Neg"))
    flags = ["-t", "ort-cpu", "--trials", 2, "--json", "--out", tmp_path / "out"]
    done = harness("compare", old, new, "--scheduler", twins.address, *flags)
    assert done.code == 0, done.stdout + done.stderr
    changes = json.loads(done.stdout)
    [cell], [outputs] = changes["cells"], changes["outputs"]
    assert cell["machine"] in ("a", "b")
    assert outputs["error"] > 0.5
    blocks = Counter(trial["block"] for trial in trials(tmp_path / "out"))
    assert sorted(blocks.values()) == [2, 2]  # the two were interleaved


def refused(folder, address):
    matrix = {"models": [echo_model(folder)], "targets": ["ort-cpu"]}
    done = run_matrix(folder, "--scheduler", address, **matrix)
    assert done.code == 2
    assert not done.out.exists()
    return done.stderr


@pytest.mark.slow
def test_a_scheduler_that_does_not_answer(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert f"no Dask scheduler answers at {address}" in refused(tmp_path, address)
    assert "no Dask scheduler answers" in refused(tmp_path, "tpc://127.0.0.1")


@pytest.mark.slow
def test_a_fleet_with_no_workers_or_another_version(tmp_path):
    (tmp_path / "old" / "harness").mkdir(parents=True)
    (tmp_path / "old" / "harness" / "__init__.py").write_text('__version__ = "0.0.1"')
    with Fleet(tmp_path / "fleet") as fleet:
        assert "the fleet has no workers" in refused(tmp_path, fleet.address)
        fleet.join("old", env={"PYTHONPATH": str(tmp_path / "old")})
        assert "has harness 0.0.1, and this is harness" in refused(tmp_path, fleet.address)


@pytest.mark.slow
def test_a_served_cell_takes_its_samples_to_the_worker(twins, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).standard_normal((20, 8), np.float32))
    model = {"onnx": tiny_onnx(tmp_path), "data": "rows.npz"}
    flags = "--scheduler", twins.address, "--served"
    [cell] = run_matrix(tmp_path, *flags, models=[model], targets=["ort-cpu"]).cells
    assert (cell["status"], cell["failed_requests"]) == ("ok", 0), cell["reason"]
