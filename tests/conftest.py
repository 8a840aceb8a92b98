import compileall
import os
import signal
import sys
from pathlib import Path

import forks
import pytest

import harness

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests share the CPUs, which spinning threads would hog
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

try:
    from hypothesis import settings
except ModuleNotFoundError:  # as under Wine, which runs no property tests
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        help="Run the conformance suite on this target alone, such as a plug-in's. Repeatable.",
    )


def pytest_itemcollected(item):
    if item.get_closest_marker("extended"):
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_lock(tmp_path_factory):
    """Tests neither touch the user's cache nor wait for a real measurement, or for each other."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_CACHE", str(shared / "cache"))
        patch.setenv("HARNESS_LOCK", str(base / "machine.lock"))
        patch.setenv("COLUMNS", "80")
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_starts(own_cache_and_lock):
    """Under PYTHONDONTWRITEBYTECODE, each of hundreds of processes would compile the package."""
    if sys.dont_write_bytecode:
        compileall.compile_dir(Path(harness.__file__).parent, quiet=2)
    with forks.servers():
        yield
