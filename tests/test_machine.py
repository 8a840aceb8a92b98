"""Reading the machine: quotas, power, other programs' load."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from journals import Synthetic

from harness.build import exporter
from harness.system.hardware import cgroups, conditions, machine
from harness.system.processes.process import child_environment


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """A folder that stands for the control groups, of which ours is the root, as in Docker."""
    (tmp_path / "membership").write_text("4:cpu,cpuacct:/\n0::/\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    cgroups.cpu_quota.cache_clear()
    yield tmp_path
    cgroups.cpu_quota.cache_clear()


@pytest.fixture
def now(monkeypatch):
    seconds = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: seconds[0])
    return seconds


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_threads_are_held_to_a_quota(cgroup, monkeypatch, files, limit):
    write_tree(cgroup, files)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(16)))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    assert machine.thread_limit() == limit


def test_a_memory_cap_counts_less_what_is_used(cgroup):
    write_tree(cgroup, {"memory.max": "1000", "memory.stat": "anon 300\nfile 500\n"})
    assert machine.available_memory() == 700


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs affinity")
def test_threads_are_held_to_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
    code += "from harness.system.hardware.machine import thread_limit; print(thread_limit())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"1"


@pytest.mark.parametrize(
    ("driver", "governor", "saving"),
    [("intel_pstate", "powersave", False), ("acpi-cpufreq", "powersave", True), ("", "", False)],
)
def test_only_a_real_power_saving_governor_counts(tmp_path, driver, governor, saving):
    policy = tmp_path / "devices/system/cpu/cpu0/cpufreq"
    write_tree(policy, {"scaling_driver": driver, "scaling_governor": governor})
    assert bool(conditions._linux_power_saving(tmp_path)) == saving


def test_other_load_leaves_out_our_own_processes(cgroup, now, monkeypatch):
    for module in (conditions, machine):
        monkeypatch.setattr(module, "allowed_cpus", lambda: [0, 1])
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=now[0])] * 4)
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda self: (now[0] * 0.75, 0, 0, 0))
    meter = conditions.LoadMeter([os.getpid()])
    now[0] = 10
    assert meter.other_load() == 2 - 2 * 0.75


def quota_files(version, used=0, stopped=0):
    """A quota of two CPUs, with its counters at these seconds."""
    if version == 2:
        counters = f"usage_usec {used * 10**6}\nthrottled_usec {stopped * 10**6}\n"
        return {"cpu.max": "200000 100000", "cpu.stat": counters}
    return {
        "cpu/cpu.cfs_quota_us": "200000",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/cpu.stat": f"nr_periods 5\nthrottled_time {stopped * 10**9}\n",
        "cpuacct/cpuacct.usage": str(used * 10**9),
    }


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("on_the_host", "in_the_container", "expected"), [(1, 0, 0), (40, 0, 0), (63, 0, 1), (1, 1, 1)]
)
def test_under_a_quota_others_count_only_where_they_take_from_it(
    cgroup, now, monkeypatch, version, on_the_host, in_the_container, expected
):
    write_tree(cgroup, quota_files(version))
    for module in (conditions, machine):
        monkeypatch.setattr(module, "allowed_cpus", lambda: list(range(64)))
    busy = (on_the_host + 1) / 64  # we keep one CPU busy
    monkeypatch.setattr(
        psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=now[0] * busy)] * 64
    )
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda self: (now[0], 0, 0, 0))
    meter = conditions.LoadMeter([])
    now[0] = 10
    write_tree(cgroup, quota_files(version, used=10 * (1 + in_the_container)))
    assert meter.other_load() == expected


@pytest.mark.parametrize("version", [1, 2])
def test_throttling_is_read_and_warned_of(cgroup, now, version):
    write_tree(cgroup, quota_files(version, stopped=7))
    meter = conditions.ThrottleMeter()
    with meter.watching():  # four threads wanted 10 s each, and got half of that
        now[0] = 10
        write_tree(cgroup, quota_files(version, stopped=27))
    assert meter.share == 0.5
    run = Synthetic()
    run.cell("ort-cpu", 10, throttled=meter.share)
    run.cell("torch-cpu", 10, throttled=0.01)
    assert [[w.code for w in cell.warnings] for cell in run.results().cells] == [["throttled"], []]


def test_the_exporters_sessions_are_held_to_a_quota(monkeypatch):
    monkeypatch.setattr(exporter, "thread_limit", lambda: 5)
    code = """
import onnxruntime, psutil
from harness.formats.onnx.spec import PROBE_MODEL
before = psutil.Process().num_threads()
session = onnxruntime.InferenceSession(PROBE_MODEL, providers=["CPUExecutionProvider"])
print(psutil.Process().num_threads() - before + 1)
"""
    variables = child_environment(exporter._within_quota())
    assert variables["OMP_NUM_THREADS"] == "5"
    assert int(subprocess.check_output([sys.executable, "-c", code], env=variables)) == 5


@pytest.mark.parametrize(
    ("cores", "cpus", "capacities", "expected"),
    [
        (14, 20, [], 6),
        (8, 16, [], None),
        (8, 8, [1024, 1024, 980, 980, *[400] * 4], 4),
        (4, 4, [1024] * 4, None),
    ],
)
def test_efficiency_cores_are_told_apart(cgroup, monkeypatch, cores, cpus, capacities, expected):
    write_tree(cgroup, {f"cpu{n}/cpu_capacity": str(size) for n, size in enumerate(capacities)})
    monkeypatch.setattr(machine, "_CPUS", cgroup)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(cpus)))
    monkeypatch.setattr(os, "cpu_count", lambda: cpus)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    assert machine.performance_cores() == expected


@pytest.mark.parametrize(
    ("listed", "named"),
    [
        ("AMD EPYC", "AMD EPYC, family 26 model 2"),
        ("Intel(R) Xeon(R) CPU @ 2.20GHz", "Intel(R) Xeon(R) CPU @ 2.20GHz, family 26 model 2"),
        ("AMD EPYC 9575F 64-Core Processor", "AMD EPYC 9575F 64-Core Processor"),
    ],
)
def test_a_processor_whose_number_is_hidden_is_told_by_its_generation(listed, named):
    assert machine._cpu_model(f"cpu family\t: 26\nmodel\t\t: 2\nmodel name\t: {listed}\n") == named
