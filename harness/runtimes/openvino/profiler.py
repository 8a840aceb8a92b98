"""Profile OpenVINO with its performance counters, and shapes from the compiled graph."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from harness.runtimes.openvino.backend import OpenVino
from harness.worker.profile import NodeData, OperatorTimes, Profiler, Steps

# Anything under a microsecond reads as not run, but these have arithmetic to count.
_ALWAYS_RUN = ("Convolution", "FullyConnected", "MatMul", "Subgraph", "Eltwise")
_FINEST_ERROR_US = 3
_NO_KERNEL = ("Input", "Const", "Result", "Reshape")  # a Result repeats the time of its source


class OpenVinoProfiler(Profiler, OpenVino):
    def properties(self) -> dict[str, str]:
        return {**super().properties(), "PERF_COUNT": "YES"}

    def prepare(self) -> None:
        # Compiling forgets what a fused node was made of, and the size of a pooling window.
        originals = self._model.get_ops()
        self._original_types = {op.get_friendly_name(): op.get_type_name() for op in originals}
        self._windows = {
            op.get_friendly_name(): op.get_attributes().get("kernel")
            for op in originals
            if op.get_type_name() in ("MaxPool", "AvgPool")
        }
        del originals
        super().prepare()
        on_gpu = self._compiled if self._kind == "gpu" else None
        self._accelerator = (
            None if self._kind == "cpu" else _AcceleratorCounters(self._request, on_gpu)
        )

    def warm(self, run: Callable[[], Steps], count: int) -> None:
        if self._accelerator:
            super().warm(self._accelerator.reading(run, counts=False), count)
        elif not any(self._counts):  # subtracting more warm-ups would add rounding error
            super().warm(run, count)
            self._warm, self._warmups = _times_ns(self._request), len(self._counts)

    def watch(self, run: Callable[[], Steps], count: int) -> list[Steps]:
        read = self._accelerator.reading(run, counts=True) if self._accelerator else run
        return super().watch(read, count)

    def _totals_ns(self, runs: int) -> dict[str, float]:
        """Return each node's total time. CPU counters are running means, so subtract warm-up."""
        return {
            name: max(0, mean * (self._warmups + runs) - self._warm.get(name, 0) * self._warmups)
            for name, mean in _times_ns(self._request).items()
        }

    def finish(self, runs: int) -> OperatorTimes:
        if self._accelerator:
            return self._accelerator.finish(runs, self._kind, self._original_types)
        recording, totals = OperatorTimes(runs), self._totals_ns(runs)
        counters = {counter.node_name: counter for counter in self._request.profiling_info}
        layers, constants = self._layers()
        absorbed = {
            name: counter.node_type for name, counter in counters.items() if name not in layers
        }
        types = self._original_types | absorbed
        for name, counter in counters.items():
            layer = layers.get(name)
            ran = counter.status == counter.Status.EXECUTED
            always_runs = layer and _rt_info(layer, "layerType") in _ALWAYS_RUN
            if name in constants or not (ran or always_runs):
                continue
            recording.nodes[name] = {
                "name": name,
                "type": counter.node_type,
                "kernel": counter.exec_type,
                "device": self._kind,
                **(self._details(layer, counter.node_type, types, constants) if layer else {}),
            }
            recording.add(name, totals.get(name, 0), calls=runs)
        error = (self._warmups + runs) / runs
        if error > _FINEST_ERROR_US:
            recording.notes.append(
                f"OpenVINO rounds its counters, so an operator may be off by {error:.0f} us; "
                "count more of the runs with --average-last"
            )
        return recording

    def _layers(self) -> tuple[dict[str, Any], set[str]]:
        """Return the compiled graph's nodes by name, and the names of the constant ones."""
        self._graph = self._compiled.get_runtime_model()
        layers = {op.get_friendly_name(): op for op in self._graph.get_ordered_ops()}
        constants: set[str] = set()
        for name, layer in layers.items():
            sources = {_source(port) for port in layer.inputs()}
            if _rt_info(layer, "layerType") == "Const" or (sources and sources <= constants):
                constants.add(name)
        return layers, constants

    def _details(
        self, layer: Any, kind: str, types: dict[str, str], constants: set[str]
    ) -> NodeData:
        names = list(filter(None, _rt_info(layer, "originalLayersNames").split(",")))
        parts = [types.get(name, "unknown") for name in names]
        inputs = [_operand(port, _source(port) in constants) for port in layer.inputs()]
        outputs = [_operand(port, False) for port in layer.outputs()]
        window = next(filter(None, map(self._windows.get, names)), None)
        attributes: NodeData = {"kernel_shape": window} if window else {}
        if _rt_info(layer, "layerType") == "Convolution" and inputs[1:]:
            weights, image = inputs[1]["shape"], inputs[0]["shape"]
            if weights and image and len(weights) > len(image):  # groups come first: as in ONNX
                attributes["group"], channels, *rest = weights
                inputs[1]["shape"] = [weights[0] * channels, *rest]
        return {
            "inputs": inputs,
            "outputs": outputs,
            "attributes": attributes,
            "fused": parts if kind == "Subgraph" else parts[1:],
        }


def _source(port: Any) -> str:
    return str(port.get_source_output().get_node().get_friendly_name())


def _operand(port: Any, constant: bool) -> NodeData:
    shape = list(port.get_shape()) if port.get_partial_shape().is_static else None
    bits = 0 if shape == [0] else port.get_element_type().bitwidth or None  # [0] is "no bias"
    return {"shape": shape, "bits": bits, "constant": constant}


def _times_ns(request: Any) -> dict[str, float]:
    counters = request.profiling_info
    return {counter.node_name: counter.real_time.total_seconds() * 1e9 for counter in counters}


def _rt_info(layer: Any, key: str) -> str:
    """Read a field of a node in the compiled graph."""
    facts = layer.get_rt_info()
    return str(facts[key].astype(str)) if key in facts else ""


class _AcceleratorCounters:
    """Sums layer times on a GPU or NPU. A GPU's `profiling_info` is incomplete.

    The graph has running means for the model's own layers. `profiling_info` has the last run's
    times for the reorders that the plugin inserted, and for every layer of an NPU.
    """

    def __init__(self, request: Any, compiled_for_gpu: Any) -> None:
        self._request, self._compiled = request, compiled_for_gpu
        self._runs = 0
        self._layers: dict[int, Any] = {}  # by their place in the graph, since names repeat
        self._so_far: dict[int, float] = {}
        self._layer_ns: dict[int, float] = defaultdict(float)
        self._counter_ns: dict[str, float] = defaultdict(float)

    def reading(self, run: Callable[[], Steps], counts: bool) -> Callable[[], Steps]:
        """Wrap `run` to read the counters exactly once, since a read may affect their means."""

        def run_and_read() -> Steps:
            steps = run()
            self._runs += 1
            for name, time in _times_ns(self._request).items():
                self._counter_ns[name] += time * counts
            if self._compiled:
                self._read_graph(counts)
            return steps

        return run_and_read

    def _read_graph(self, counts: bool) -> None:
        self._graph = self._compiled.get_runtime_model()  # its nodes die with it
        self._layers = {
            position: layer
            for position, layer in enumerate(self._graph.get_ordered_ops())
            if _rt_info(layer, "originalLayersNames")
            and _rt_info(layer, "layerType") not in _NO_KERNEL
        }
        for position, layer in self._layers.items():
            if (mean_us := _rt_info(layer, "execTimeMcs")).isdecimal():
                total = int(mean_us) * 1e3 * self._runs
                self._layer_ns[position] += (total - self._so_far.get(position, 0)) * counts
                self._so_far[position] = total

    def finish(self, runs: int, device: str, original_types: dict[str, str]) -> OperatorTimes:
        recording = OperatorTimes(runs)
        for position, layer in self._layers.items():
            first, *fused = _rt_info(layer, "originalLayersNames").split(",")
            if position not in self._layer_ns:
                if "undef" not in _rt_info(layer, "primitiveType"):
                    recording.untimed.append(first)
                continue
            recording.nodes[position] = {
                "name": first,
                "type": _rt_info(layer, "layerType"),
                "kernel": _rt_info(layer, "primitiveType"),
                "device": device,
                "fused": [original_types.get(name, "unknown") for name in fused],
            }
            recording.add(position, max(0, self._layer_ns[position]), calls=runs)
        in_graph = {layer.get_friendly_name() for layer in self._layers.values()}
        for counter in self._request.profiling_info:
            name, ran = counter.node_name, counter.status == counter.Status.EXECUTED
            if ran and name not in in_graph and counter.node_type not in ("Parameter", "Result"):
                node = {"name": name, "type": counter.node_type, "kernel": counter.exec_type}
                recording.nodes[name] = {**node, "device": device}
                recording.add(name, self._counter_ns[name], calls=runs)
        return recording
