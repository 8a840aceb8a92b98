"""Reading the machine: quotas, power, other programs' load."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from harness.system.hardware import conditions, machine


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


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
def test_threads_are_held_to_a_quota(tmp_path, monkeypatch, files, limit):
    write_tree(tmp_path, files)
    monkeypatch.setattr(machine, "_cgroup_folders", lambda controller: [tmp_path / controller])
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(16)))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    assert machine.thread_limit() == limit


def test_a_memory_cap_counts_less_what_is_used(tmp_path, monkeypatch):
    write_tree(tmp_path, {"memory.max": "1000", "memory.stat": "anon 300\nfile 500\n"})
    monkeypatch.setattr(machine, "_cgroup_folders", lambda controller: [tmp_path / controller])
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


def test_other_load_leaves_out_our_own_processes(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(conditions, "allowed_cpus", lambda: [0, 1])
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=now[0])] * 4)
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda self: (now[0] * 0.75, 0, 0, 0))
    meter = conditions.LoadMeter([os.getpid()])
    now[0] = 10
    assert meter.other_load() == 2 - 2 * 0.75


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
