"""ONNX Runtime's profiler, which writes every run of a session to one file."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from harness.runtimes.ort.backend import OnnxRuntime
from harness.worker.profile import NodeData, OperatorTimes, Profiler, SpanData

_EVENT = re.compile(
    r'"dur" ?: ?(\d+), ?"ts" ?: ?(\d+),.*?"name" ?: ?"(.*)", ?"args" ?: ?(\{.*\})\s*\}', re.DOTALL
)
_INDEX = re.compile(r'"node_index" ?: ?"(\d+)"')
_HOLDS_A_GRAPH = re.compile(r'"op_name" ?: ?"(If|Loop|Scan|\w+Search|Sampling)"')
_COMPILED = re.compile(r"DmlFusedNode|TRTKernel|.*CoreML_")  # a subgraph as one node
_NODE_SUFFIX = "_kernel_time"
_BITS = {"float": 32, "double": 64, "bool": 8}
_SAVES_ITS_GRAPH = ("cpu", "cuda")  # the others compile theirs, and then saving fails


class _Event(NamedTuple):
    name: str
    start_ns: int
    duration_ns: int
    arguments: str  # JSON, which is parsed once per node


class OnnxRuntimeProfiler(Profiler, OnnxRuntime):
    def session_options(self) -> Any:
        options, folder = super().session_options(), self.job.folder
        options.enable_profiling = True
        options.profile_file_prefix = str(folder / "events")
        if self._kind == "directml":  # or it runs the whole graph as one node
            options.add_session_config_entry("ep.dml.disable_graph_fusion", "1")
        if self._kind in _SAVES_ITS_GRAPH:
            # The profile omits attributes and packed weights: optimised_graph.py finds them here.
            options.optimized_model_filepath = str(folder / "optimised.onnx")
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, "optimised.data")
        return options

    def finish(self, runs: int) -> OperatorTimes:
        with Path(self._session.end_profiling()).open(encoding="utf-8", errors="replace") as lines:
            recording = read_events(lines, iter(self._counts))
        if self._kind != "cpu":
            recording.notes.append(
                "on an accelerator, ONNX Runtime may time only the launch of an operator"
            )
        if self._kind == "directml":
            recording.notes.append("DirectML is profiled with its graph fusion off")
        recording.untimed = [
            f"the operators inside {node['name']}"
            for node in recording.nodes.values()
            if _COMPILED.match(node["type"])
        ]
        return recording


def read_events(lines: Iterable[str], counts: Iterator[bool]) -> OperatorTimes:
    """Parse the profile. Events are written as they end, so `model_run` closes a run."""
    recording = OperatorTimes()
    nodes: list[_Event] = []
    executor = None
    for event in _events(lines):
        if event.name.endswith(_NODE_SUFFIX):
            if _HOLDS_A_GRAPH.search(event.arguments):  # its time includes its inner nodes'
                while nodes and nodes[-1].start_ns >= event.start_ns:
                    nodes.pop()
            nodes.append(event)
        elif event.name.endswith("Executor::Execute"):
            executor = event
        elif event.name == "model_run":
            if next(counts):
                _add_run(recording, event, executor, nodes)
            nodes, executor = [], None
    return recording


def _events(lines: Iterable[str]) -> Iterator[_Event]:
    text = ""
    for line in lines:
        text = line if line.startswith('{"cat"') else text + line  # a name may hold a line break
        if match := _EVENT.search(text):
            yield _Event(match[3], int(match[2]) * 1000, int(match[1]) * 1000, match[4])
            text = ""


def _add_run(
    recording: OperatorTimes, run: _Event, executor: _Event | None, nodes: list[_Event]
) -> None:
    recording.runs += 1
    if executor:
        recording.outside_ns["setup"] += executor.start_ns - run.start_ns
    timeline: list[SpanData] = [("run", "run", run.start_ns, run.duration_ns)]
    for event in nodes:
        key = event.name, *_INDEX.findall(event.arguments)
        if key not in recording.nodes:
            recording.nodes[key] = _node(event)
        recording.add(key, event.duration_ns)
        node = recording.nodes[key]
        timeline.append((node["name"], node["type"], event.start_ns, event.duration_ns))
    recording.timelines.append(timeline)


def _node(event: _Event) -> NodeData:
    arguments, name = json.loads(event.arguments), event.name.removesuffix(_NODE_SUFFIX)
    with suppress(ValueError):  # only some releases escape it
        name = json.loads(f'"{name}"')
    provider = arguments.get("provider", "").removesuffix("ExecutionProvider").lower()
    return {
        "name": name,
        "type": arguments["op_name"],
        "device": {"dml": "directml"}.get(provider, provider) or None,
        "inputs": _operands(arguments.get("input_type_shape", []), constant=None),
        "outputs": _operands(arguments.get("output_type_shape", []), constant=False),
    }


def _operands(tensors: list[dict[str, list[int]]], constant: bool | None) -> list[NodeData]:
    return [
        {"shape": shape, "bits": _bits(dtype), "constant": constant}
        for tensor in tensors
        for dtype, shape in tensor.items()
    ]


def _bits(dtype: str) -> int | None:
    match = re.search(r"\d+", dtype)
    return int(match[0]) if match else _BITS.get(dtype)
