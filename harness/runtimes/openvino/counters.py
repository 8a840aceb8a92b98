"""Read OpenVINO's performance counters, and make sums of a GPU's or an NPU's."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from harness.worker.profile import OperatorTimes, Steps

_NO_KERNEL = ("Input", "Const", "Result", "Reshape")  # a Result repeats the time of its source


def times_ns(request: Any) -> dict[str, float]:
    return {each.node_name: each.real_time.total_seconds() * 1e9 for each in request.profiling_info}


def told(layer: Any, key: str) -> str:
    """A fact about a node of the graph that is really run."""
    facts = layer.get_rt_info()
    return str(facts[key].astype(str)) if key in facts else ""


class AcceleratorCounters:
    """A GPU's `profiling_info` omits some layers and mistypes others, so its graph is read too.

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
        """A reading may add to the means as a run does, so each run gets exactly one."""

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
            place: layer
            for place, layer in enumerate(self._graph.get_ordered_ops())
            if told(layer, "originalLayersNames") and told(layer, "layerType") not in _NO_KERNEL
        }
        for place, layer in self._layers.items():
            if (mean_us := told(layer, "execTimeMcs")).isdecimal():
                total = int(mean_us) * 1e3 * self._runs
                self._layer_ns[place] += (total - self._so_far.get(place, 0)) * counts
                self._so_far[place] = total

    def finish(self, runs: int, device: str, original_types: dict[str, str]) -> OperatorTimes:
        recording = OperatorTimes(runs)
        for place, layer in self._layers.items():
            first, *fused = told(layer, "originalLayersNames").split(",")
            if place not in self._layer_ns:
                recording.untimed += [first] if "undef" not in told(layer, "primitiveType") else []
                continue
            recording.nodes[place] = {
                "name": first,
                "type": told(layer, "layerType"),
                "kernel": told(layer, "primitiveType"),
                "device": device,
                "fused": [original_types.get(name, "unknown") for name in fused],
            }
            recording.add(place, max(0, self._layer_ns[place]), calls=runs)
        in_graph = {layer.get_friendly_name() for layer in self._layers.values()}
        for each in self._request.profiling_info:
            name, ran = each.node_name, each.status == each.Status.EXECUTED
            if ran and name not in in_graph and each.node_type not in ("Parameter", "Result"):
                node = {"name": name, "type": each.node_type, "kernel": each.exec_type}
                recording.nodes[name] = {**node, "device": device}
                recording.add(name, self._counter_ns[name], calls=runs)
        return recording
