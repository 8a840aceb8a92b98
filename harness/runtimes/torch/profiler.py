"""Profile PyTorch: times come from its profiler, and shapes from one execution trace."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile, record_function

from harness.protocol.job import Job
from harness.runtimes.torch.backend import Torch
from harness.worker.profile import NodeData, OperatorTimes, Profiler, SpanData, Steps

_RUN = "harness run"
_COMPILED = "compiled kernels"
_MAX_RUNS_PER_SESSION = 50  # the profiler keeps every event until it stops
_ALLOCATIONS = ("aten::empty", "aten::empty_strided", "aten::resize_")
# Whole layers that only call other operators.
_LAYERS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
_ACTIVATED = {"aten::_addmm_activation": ["activation"]}
_ATTRIBUTES = ("groups", "transposed", "kernel_size")
_KERNEL_DEVICES = ("cuda", "xpu")

Key = tuple[str, int]  # a type, and which of its calls in the run


@dataclass
class _Call:
    name: str
    start_ns: int = 0
    duration_ns: int = 0
    kernel_ns: int = 0  # of the accelerator's kernels that it launched itself
    children: list["_Call"] = field(default_factory=list)
    traced: Any = None

    def tree(self) -> Iterator["_Call"]:
        yield self
        for child in self.children:
            yield from child.tree()

    def operators(self) -> Iterator["_Call"]:
        """Yield the outermost operators, whose times include those of their callees."""
        for child in self.children:
            if "::" in child.name and child.name not in _LAYERS:
                yield child
                continue
            if "CompiledFxGraph" in child.name:
                yield child.generated_code()
            yield from child.operators()

    def generated_code(self) -> "_Call":
        """Return the time that a compiled graph spends outside the operators it calls."""
        called = list(self.operators())
        kernel_ns = self.all_kernels_ns() - sum(call.all_kernels_ns() for call in called)
        own_ns = self.duration_ns - sum(call.duration_ns for call in called)
        return _Call(_COMPILED, self.start_ns, own_ns, kernel_ns)

    def all_kernels_ns(self) -> int:
        return sum(call.kernel_ns for call in self.tree())

    def allocating_ns(self) -> int:
        if self.name in _ALLOCATIONS:
            return self.duration_ns
        return sum(child.allocating_ns() for child in self.children)

    def numbered(self) -> Iterator[tuple[Key, "_Call"]]:
        counts: Counter[str] = Counter()
        for call in self.operators():
            counts[call.name] += 1
            yield (call.name, counts[call.name]), call


class TorchProfiler(Profiler, Torch):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._recording = OperatorTimes()
        self._times_kernels = self._device.type in _KERNEL_DEVICES
        self._activities = [ProfilerActivity.CPU]
        if self._times_kernels:
            self._activities.append(getattr(ProfilerActivity, self._device.type.upper()))

    def load(self) -> None:
        super().load()
        with profile(activities=self._activities), record_function(_RUN):
            pass  # the profiler has a warm-up of its own

    def execute(self) -> None:
        with record_function(_RUN):
            super().execute()

    def watch(self, run: Callable[[], Steps], count: int) -> list[Steps]:
        steps: list[Steps] = []
        while left := min(count - len(steps), _MAX_RUNS_PER_SESSION):
            # Starting the profiler lets threads fall asleep, which a short run would pay for.
            # Only short runs come several at a time.
            warmups = int(count > 1)
            with profile(activities=self._activities) as session:
                steps += super().watch(run, warmups + left)[warmups:]
            for recorded in _runs(session.profiler.kineto_results.events())[warmups:]:
                self._add(recorded)
        return steps

    def _add(self, run: _Call) -> None:
        recording = self._recording
        recording.runs += 1
        timeline: list[SpanData] = [("run", "run", run.start_ns, run.duration_ns)]
        for key, call in run.numbered():
            node = recording.nodes.setdefault(
                key, {"name": _label(key), "type": call.name, "device": self._device.type}
            )
            if self._times_kernels:  # the host allocates while the device computes
                recording.add(key, call.all_kernels_ns())
            else:
                if allocating_ns := call.allocating_ns():  # some allocations are not traced
                    recording.outside_ns["allocate_memory"] += allocating_ns
                recording.add(key, call.duration_ns - allocating_ns)
            if call.name != _COMPILED:  # it has no start of its own
                timeline.append((node["name"], call.name, call.start_ns, call.duration_ns))
        recording.timelines.append(timeline)

    def finish(self, runs: int) -> OperatorTimes:
        recording = self._recording
        run, parameters = self._traced_run()
        for key, call in run.numbered():
            if key in recording.nodes and call.traced:
                recording.nodes[key] |= _details(call.traced, _label(key), parameters)
        if self._device.type == "mps":
            recording.notes.append("on MPS, PyTorch times only the launch of an operator")
        return recording

    def _traced_run(self) -> tuple[_Call, dict[int, str]]:
        """Trace one more run. Return its call tree, and the weights' names by storage id."""
        weights = [*self._module.named_parameters(), *self._module.named_buffers()]
        file = self.job.folder / "execution.json"
        observer = ExecutionTraceObserver().register_callback(str(file))
        observer.start()
        for number, (_, tensor) in enumerate(weights):
            with record_function(f"weight {number}"):
                torch.ops.aten.alias(tensor)  # the trace numbers storages its own way
        self.execute()
        observer.stop()
        observer.unregister_callback()
        traced = json.loads(file.read_text(encoding="utf-8", errors="replace"))["nodes"]
        calls = {node["id"]: _Call(node["name"], traced=node) for node in traced}
        for number, call in sorted(calls.items()):
            parent = call.traced["ctrl_deps"]
            if parent != number and parent in calls:
                calls[parent].children.append(call)
        by_name = {call.name: call for call in calls.values()}
        parameters = {
            alias.traced["inputs"]["values"][0][1]: name
            for number, (name, _) in enumerate(weights)
            for alias in by_name[f"weight {number}"].children[:1]
        }
        return by_name[_RUN], parameters


def _label(key: Key) -> str:
    return f"{key[0].rpartition('::')[2]} #{key[1]}"


def _runs(events: list[Any]) -> list[_Call]:
    """Build the call tree of each run from the events of the thread that ran the model."""
    kernels_ns: Counter[int] = Counter()
    on_host = []
    for event in events:
        if event.device_type() == torch.autograd.DeviceType.CPU:
            on_host.append(event)
        elif not event.is_user_annotation():
            kernels_ns[event.linked_correlation_id()] += event.duration_ns()
    threads = {event.start_thread_id() for event in on_host if event.name() == _RUN}
    calls = [
        _Call(e.name(), e.start_ns(), e.duration_ns(), kernels_ns[e.correlation_id()])
        for e in on_host
        if e.start_thread_id() in threads and not e.linked_correlation_id()
    ]
    top = _Call("")
    open_calls = [top]
    for call in sorted(calls, key=lambda call: (call.start_ns, -call.duration_ns)):
        while (last := open_calls[-1]) is not top and (
            call.start_ns >= last.start_ns + last.duration_ns
        ):
            open_calls.pop()
        last.children.append(call)
        open_calls.append(call)
    return [call for call in top.children if call.name == _RUN]


def _details(traced: NodeData, label: str, parameters: dict[int, str]) -> NodeData:
    name = traced["name"]
    inputs, outputs = _tensors(traced["inputs"]), _tensors(traced["outputs"])
    read = [tensor["storage"] for tensor in inputs if tensor]
    written = [tensor["storage"] for tensor in outputs if tensor]
    in_place = name.endswith("_") or any("!) out" in text for text in _schemas(traced))
    computes = in_place and "dropout" not in name  # which does nothing in inference
    weight = next((parameters[storage] for storage in read if storage in parameters), None)

    def operand(tensor: NodeData) -> NodeData:
        constant = tensor["storage"] in parameters
        return {"shape": tensor["shape"], "bits": tensor["bits"], "constant": constant}

    operands = [tensor and operand(tensor) for tensor in inputs]
    if name.startswith("quantized::"):
        operands.append({"constant": True})  # packed weights are no tensor, so have no known size
    return {
        "name": f"{label} ({weight.rpartition('.')[0] or weight})" if weight else label,
        "inputs": operands,
        "outputs": [operand(tensor) for tensor in outputs if tensor],
        "is_view": bool(written) and set(written) <= set(read) and not computes,
        "attributes": _attributes(traced),
        "fused": _ACTIVATED.get(name, []),
    }


def _schemas(traced: NodeData) -> list[str]:
    return [attribute["value"] for attribute in traced["attrs"] if attribute["name"] == "op_schema"]


def _attributes(traced: NodeData) -> NodeData:
    return {
        argument.name: value
        for schema in filter(None, _schemas(traced))
        for argument, value in zip(
            torch._C.parse_schema(schema).arguments, traced["inputs"]["values"], strict=False
        )
        if argument.name in _ATTRIBUTES
    }


def _tensors(side: NodeData) -> list[NodeData | None]:
    """Parse tensors, each traced as (id, storage, offset, elements, element size, device)."""
    tensors: list[NodeData | None] = []
    for kind, value, shape in zip(side["types"], side["values"], side["shapes"], strict=True):
        if kind.startswith("GenericList[Tensor"):
            pairs = list(zip(value, shape, strict=True))
        else:
            pairs = [(value if kind.startswith("Tensor(") else None, shape)]
        tensors += [
            {"storage": fields[1], "shape": sizes, "bits": 8 * fields[4]}
            if isinstance(fields, list) and fields[4]
            else None
            for fields, sizes in pairs
        ]
    return tensors
