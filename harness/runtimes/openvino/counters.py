"""Read OpenVINO's performance counters, and make sums of a GPU's or an NPU's."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from harness.worker.profile import OperatorTimes, Steps

_NO_KERNEL = ("Input", "Const", "Result", "Reshape")  # a Result repeats the time of its source


def times_ns(request: Any) -> dict[str, float]:
    return {
        counter.node_name: counter.real_time.total_seconds() * 1e9
        for counter in request.profiling_info
    }


def runtime_info(layer: Any, key: str) -> str:
    """Read a field of a node in the compiled graph."""
    facts = layer.get_rt_info()
    return str(facts[key].astype(str)) if key in facts else ""


class AcceleratorCounters:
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
            for name, time in times_ns(self._request).items():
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
            if runtime_info(layer, "originalLayersNames")
            and runtime_info(layer, "layerType") not in _NO_KERNEL
        }
        for position, layer in self._layers.items():
            if (mean_us := runtime_info(layer, "execTimeMcs")).isdecimal():
                total = int(mean_us) * 1e3 * self._runs
                self._layer_ns[position] += (total - self._so_far.get(position, 0)) * counts
                self._so_far[position] = total

    def finish(self, runs: int, device: str, original_types: dict[str, str]) -> OperatorTimes:
        recording = OperatorTimes(runs)
        for position, layer in self._layers.items():
            first, *fused = runtime_info(layer, "originalLayersNames").split(",")
            if position not in self._layer_ns:
                recording.untimed += (
                    [first] if "undef" not in runtime_info(layer, "primitiveType") else []
                )
                continue
            recording.nodes[position] = {
                "name": first,
                "type": runtime_info(layer, "layerType"),
                "kernel": runtime_info(layer, "primitiveType"),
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
