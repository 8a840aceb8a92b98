"""The C++ and C# workers, driven over the protocol."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from jobs import job_data
from support import onnx_model, require

from harness.build.workers import launchers_for, start_worker
from harness.matrix.targets import Target
from harness.protocol.failures import CellError, UnsupportedError
from harness.protocol.job import Model
from harness.results.records import Actual
from harness.system.cache import Cache
from harness.system.processes.process import OWN_PYTHON, Launcher
from harness.system.progress import Progress
from harness.worker import tensors

pytestmark = pytest.mark.extended  # each host is compiled

ORT_HOSTS = ["ort-cpp", "ort-csharp"]
HOSTS = [*ORT_HOSTS, "openvino-cpp"]
DOUBLE = "g (float[n] x) => (float[n] y) { y = Add(x, x) }"
X = {"x": np.float32([1, 2, 3])}
ONNX_NAMES = {"float32": "float", "float64": "double"}

every_host = pytest.mark.parametrize("host", HOSTS, indirect=True)
ort_hosts = pytest.mark.parametrize("host", ORT_HOSTS, indirect=True)


@dataclass
class Measured:
    result: dict
    turns: list
    samples: np.ndarray
    outputs: list
    threads: int  # that the process has


@dataclass
class Worker:
    runtime: str
    language: str
    launcher: Launcher
    folder: Path

    def measure(self, graph, *groups, commands=(), dims=None, altered=None, **keys):
        """`keys` go to `job_data`, and `altered` replaces fields of the job that it gives."""
        path = onnx_model(self.folder / "modèle.onnx", graph)
        shapes = {
            name: [-1 if groups[1:] else size for size in array.shape]
            for name, array in groups[0].items()
        }
        job = job_data(
            self.runtime,
            host=self.language,
            model=Model(str(path), dims=dims or {}, shapes=shapes),
            groups=[self._written(number, group) for number, group in enumerate(groups)],
            **keys,
        )
        with start_worker(self.launcher, job | (altered or {}), 120) as process:
            process.wait_for("ready")
            turns = [process.send(command) or process.wait_for("turn") for command in commands]
            process.send("finish")
            result, folder = process.wait_for("result"), process.folder
            outputs = [
                {
                    tensor["name"]: tensors.read(tensor | {"file": folder / tensor["file"]})
                    for tensor in group
                }
                for group in result["outputs"]
            ]
            samples = np.fromfile(folder / "samples.bin", "<i8")
            return Measured(
                result, turns, samples, outputs, psutil.Process(process.pid).num_threads()
            )

    def failure(self, *arguments, **settings):
        with pytest.raises(CellError) as stopped:
            self.measure(*arguments, **settings)
        return stopped.value

    def _written(self, number, group):
        described = []
        for name, array in group.items():
            file = self.folder / f"{number}-{name}.bin"
            dtype = {"dtype": "bfloat16"} if name == "bits" else {}
            described.append(tensors.write(name, array, file) | {"file": file} | dtype)
        return described


def launcher_of(**keys):
    try:
        return launchers_for(Target(**keys), Cache(), Progress()).trial
    except CellError as error:
        no_download = error.reason.startswith("cannot build the environment")
        require(error.status != "unavailable" and not no_download, error.reason)
        raise


def worker_in(tmp_path, runtime, language, **keys):
    folder = tmp_path / "données 测试"
    folder.mkdir(exist_ok=True)
    return Worker(runtime, language, launcher_of(runtime=runtime, host=language, **keys), folder)


@pytest.fixture
def host(request, tmp_path):
    return worker_in(tmp_path, *request.param.split("-"))


@pytest.fixture
def python(host):
    return Worker(host.runtime, "python", OWN_PYTHON, host.folder)


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True, err_msg=name)


@every_host
def test_every_element_type_and_rank_arrives_unchanged(host):
    dtypes = ["bool", "float16", "float32", "float64", "int8", "uint8", "int32", "int64"]
    inputs = {f"x_{dtype}": np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes}
    inputs |= {"x_scalar": np.array(7, np.float32), "x_empty": np.zeros((0, 2), np.float32)}

    def declared(prefix):
        return ", ".join(
            f"{ONNX_NAMES.get(array.dtype.name, array.dtype.name)}"
            f"{list(array.shape) if array.ndim else ''} {prefix}{name}"
            for name, array in inputs.items()
        )

    body = "  ".join(f"y{name} = Identity({name})" for name in inputs)
    [outputs] = host.measure(
        f"g ({declared('')}) => ({declared('y')}) {{ {body} }}", inputs
    ).outputs
    assert_same(dict(enumerate(outputs.values())), dict(enumerate(inputs.values())))


@every_host
def test_bfloat16_travels_as_bits_and_returns_widened(host):
    values = np.float32([1.5, -2, 0.25])
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    graph = "g (bfloat16[3] bits) => (bfloat16[3] y) { y = Identity(bits) }"
    [outputs] = host.measure(graph, {"bits": bits}).outputs
    np.testing.assert_array_equal(*outputs.values(), values, strict=True)


@every_host
def test_strings_keep_every_character(host):
    words = np.array(["", 'a "b" \\ c\n', "é€\U0001f600"], object)
    graph = "g (string[3] x) => (string[3] y) { y = Identity(x) }"
    [outputs] = host.measure(graph, {"x": words}).outputs
    np.testing.assert_array_equal(*outputs.values(), words)


@ort_hosts
def test_sequences_and_maps_are_flattened_as_in_python(host, python):
    graph = """g (float[2,3] x) => (seq(float[3]) rows, seq(map(int64, float)) scores) {
        rows = SplitToSequence<keepdims = 0>(x)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [30, 10, 20]>(x)
    }"""
    inputs = {"x": np.float32([[1, 2, 3], [4, 5, 6]])}
    [expected] = python.measure(graph, inputs).outputs
    assert list(expected) == ["rows.0", "rows.1", "scores"]
    expected["scores"] = expected["scores"].astype(np.float32)
    assert_same(host.measure(graph, inputs).outputs[0], expected)
    assert "cannot bind" in host.failure(graph, inputs, mode="inference_only").reason


@every_host
@pytest.mark.parametrize("mode", ["full", "inference_only"])
def test_turns_fill_each_sample_once_and_read_back_as_python_does(host, python, mode):
    groups = [X, {"x": np.float32([5])}]
    job = {"commands": ["run 1 0", "run 2 3000000"], "runs": 4, "mode": mode, "threads": 1}
    ours, theirs = (worker.measure(DOUBLE, *groups, **job) for worker in (host, python))

    cycles = ours.samples.reshape(4, 2)
    assert (cycles > 0).all()
    assert [turn["cycle_ns"] for turn in ours.turns] == [cycles[1].sum(), cycles[3].sum()]
    for outputs, inputs in zip(ours.outputs, groups, strict=True):
        assert_same(outputs, {"y": 2 * inputs["x"]})
    assert ours.result.keys() - {"requests_per_s"} == theirs.result.keys()
    assert Actual(**ours.result["actual"]) == Actual(
        **theirs.result["actual"] | {"host": host.language}
    )
    assert ours.result["combined"] == theirs.result["combined"]
    for part in ("phases_ns", "rss_bytes"):
        assert ours.result[part].keys() == theirs.result[part].keys()


@every_host
def test_a_closed_loop_keeps_requests_in_flight(host):
    served = host.measure(DOUBLE, X, commands=["run 50000000 0"], concurrency=3)
    assert len(served.samples) >= 3
    # Little's law: three clients can have at most three requests in flight.
    assert 0 < served.result["requests_per_s"] * served.samples.min() / 1e9 <= 3
    assert_same(served.outputs[0], {"y": 2 * X["x"]})


@every_host
def test_memory_does_not_grow_with_runs_or_turns(host):
    turns = host.measure(DOUBLE, X, commands=["run 50 0"] * 1000, runs=50_001, threads=1).turns
    assert turns[-1]["rss"] - turns[200]["rss"] < 1e6


@ort_hosts
def test_onnx_runtime_starts_the_threads_that_it_will_not_tell(host, python):
    for worker in (host, python):
        one, nine = (worker.measure(DOUBLE, X, threads=count) for count in (1, 9))
        assert nine.threads - one.threads in (7, 8, 9)  # its own helpers come and go
        assert nine.result["actual"]["threads"] is None


@ort_hosts
def test_options_and_dims_reach_the_session(host):
    pinned = {"session.intra_op_thread_affinities": "1;2;3"}
    assert "affinities" in host.failure(DOUBLE, X, options=pinned, threads=2).reason
    assert "Got: 3 Expected: 5" in host.failure(DOUBLE, X, dims={"n": 5}).reason

    # Only the optimiser removes this round trip through int8, and with it the rounding.
    graph = """g (float[3] x) => (float[3] y) <float s = {4}, int8 z = {0}> {
        a = Abs(x)  q = QuantizeLinear(a, s, z)  d = DequantizeLinear(q, s, z)  y = Abs(d)
    }"""
    for level, expected in (("all", [1, 2, 3]), ("disable", [0, 0, 4])):
        options = {"session.enable_quant_qdq_cleanup": True, "optimization_level": level}
        assert host.measure(graph, X, options=options).outputs[0]["y"].tolist() == expected


@pytest.mark.parametrize("host", ["openvino-cpp"], indirect=True)
def test_properties_reach_openvino(host, python):
    assert "many" in host.failure(DOUBLE, X, options={"NUM_STREAMS": "many"}).reason
    for precision in ("auto", "bf16", "fp16", "int8"):
        job = {"precision": precision, "options": {"ENABLE_CPU_PINNING": False}}
        ours, theirs = (
            worker.measure(DOUBLE, X, **job).result["actual"] for worker in (host, python)
        )
        assert Actual(**ours) == Actual(**theirs | {"host": "cpp"})


@every_host
@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"altered": {"task": "profile"}}, "profile"),
        ({"altered": {"scenario": {"name": "bursts"}}}, "bursts"),
        ({"mode": "streaming"}, "streaming"),
        ({"altered": {"power_limit": 5}}, "power_limit"),
        ({"altered": {"runtime": "torch"}}, "torch"),
        ({"commands": ["dance 1 0"]}, "dance"),
    ],
)
def test_what_a_host_cannot_do_is_refused_by_name(host, setting, named):
    failure = host.failure(DOUBLE, X, **setting)
    assert failure.status == "unsupported"
    assert named in failure.reason


@ort_hosts
def test_a_provider_that_cannot_start_never_gives_a_cpu_time(host):
    absent = "directml" if sys.platform != "win32" else "cuda"
    assert host.failure(DOUBLE, X, device="cuda", index=99).status in ("unavailable", "failed")
    assert host.failure(DOUBLE, X, device=absent).status == "unavailable"
    with pytest.raises(UnsupportedError, match="tensorrt"):
        host.measure(DOUBLE, X, device="tensorrt")


@every_host
def test_a_missing_operator_is_unsupported_and_named(host):
    operator, shape = {"ort": ("Atanh", "[2,2]"), "openvino": ("Det", "")}[host.runtime]
    graph = f"g (double[2,2] x) => (double{shape} y) {{ y = {operator}(x) }}"
    failure = host.failure(graph, {"x": np.eye(2)})
    assert (failure.status, failure.phase) == ("unsupported", "load")
    assert operator in failure.reason


@ort_hosts
def test_a_failing_run_reports_its_phase_and_cause(host):
    graph = "g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    failure = host.failure(graph, X | {"i": np.int64([9])})
    assert (failure.status, failure.phase) == ("failed", "first_run")
    assert "idx=9" in failure.reason

    graph = "g (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }"
    assert host.failure(graph, {"size": np.int64([2**50])}).status == "out_of_memory"


@pytest.mark.parametrize("language", ["cpp", "csharp"])
def test_an_accelerator_runs_and_is_never_timed_in_doubt(tmp_path, language):
    require(os.environ.get("VK_ICD_FILENAMES"), "it needs a Vulkan driver")
    host = worker_in(tmp_path, "ort", language, device="webgpu", packages=["onnxruntime-webgpu"])
    measured = host.measure(DOUBLE, X, commands=["run 2 0"], runs=3, device="webgpu")
    assert_same(measured.outputs[0], {"y": 2 * X["x"]})
    assert measured.result["actual"]["device"] == "webgpu:0"

    with pytest.raises(UnsupportedError, match="cannot wait"):
        host.measure(DOUBLE, X, device="webgpu", mode="inference_only")
    all_on_cpu = "g (float[2,2] x) => (float d) { d = Det(x) }"
    failure = host.failure(all_on_cpu, {"x": np.eye(2, dtype=np.float32)}, device="webgpu")
    assert failure.status == "unsupported"
    assert failure.reason.endswith("on the CPU are Det")


@pytest.mark.parametrize("language", ["cpp", "csharp"])
def test_one_build_runs_on_an_older_wheel(tmp_path, language):
    require(sys.version_info < (3, 14), "that wheel is for older Pythons")
    host = worker_in(tmp_path, "ort", language, packages=["onnxruntime==1.20.1"])
    assert host.launcher.command == launcher_of(runtime="ort", host=language).command
    measured = host.measure(DOUBLE, X)
    assert measured.result["actual"]["version"] == "1.20.1"
    assert_same(measured.outputs[0], {"y": 2 * X["x"]})


@pytest.mark.parametrize("language", ["cpp", "csharp"])
def test_a_release_replaces_the_wheels_library(tmp_path, language):
    launcher_of(runtime="ort", host="cpp")
    root = Path(os.environ.get("ONNXRUNTIME_ROOT", tmp_path))
    libraries = sorted(root.glob("lib/libonnxruntime.so.*.*"))
    require(libraries, "ONNXRUNTIME_ROOT is not a whole release")
    measured = worker_in(tmp_path, "ort", language, release=root).measure(DOUBLE, X)
    assert measured.result["actual"]["version"] == libraries[0].name.partition(".so.")[2]
    assert_same(measured.outputs[0], {"y": 2 * X["x"]})
