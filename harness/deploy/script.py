"""A script that runs a model as a worker did, without the harness.

What is set here and in scripts/ mirrors harness/worker/backends/; tests/test_deployment.py holds
the two together.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from harness.matrix.settings import Settings
from harness.report import wording
from harness.results.cells import Cell
from harness.results.figures import items_a_run
from harness.results.records import GroupInfo

Job = dict[str, Any]  # a worker's job.json

_ORT_PROVIDERS = {
    "cpu": "CPU", "cuda": "CUDA", "tensorrt": "Tensorrt", "directml": "Dml", "coreml": "CoreML",
    "webgpu": "WebGpu",
}  # fmt: skip
_ORT_SESSION_KEYS = ("session.", "optimization.", "mlas.")


def inputs_file(group: int) -> str:
    return f"inputs-{group}.npz"


def script(job: Job, cell: Cell, settings: Settings, groups: list[GroupInfo]) -> str:
    """The paths in `job` are relative to the script."""
    job = {**job, "computed_in": cell.actual.compute_precision}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(
            [Path(__file__).parent, Path(__file__).parents[1] / "runtimes" / job["runtime"]]
        ),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["py"] = ascii  # names and options enter the code as literals only
    measured = f"{wording.figure(cell.mean_ms)} ms"
    if job["concurrency"]:
        measured = f"{wording.figure(cell.items_per_s)} items/s"
    return environment.get_template("deploy.py.j2").render(
        job=job,
        settings=settings,
        comment=f"{measured}, {cell.model!a} on {cell.target!a}, {wording.batch(cell.batch_size)}",
        model=job["model"].get("path"),
        names=[tensor["name"] for tensor in job["groups"][0]],
        inputs={inputs_file(number): group.weight for number, group in enumerate(groups)},
        items=items_a_run(groups, under_load=True),
        **_SETTINGS[job["runtime"]](job),
    )


def _ort(job: Job) -> dict[str, Any]:
    device, index, options = job["device"], job["index"] or 0, dict(job["options"])
    level = options.pop("optimization_level", "all")
    entries = {key: options.pop(key) for key in job["options"] if key.startswith(_ORT_SESSION_KEYS)}
    cuda = {"device_id": index}
    if job["precision"] != "auto":
        cuda["use_tf32"] = int(job["precision"] == "tf32")
    ours: dict[str, dict[str, Any]] = {
        "cuda": cuda,
        "tensorrt": {"device_id": index, "trt_fp16_enable": job["precision"] == "fp16"},
        "directml": {"device_id": index},
        "coreml": {"ModelFormat": "MLProgram"},
    }
    chosen = [(device, ours.get(device, {}) | options)]
    chosen += [("cuda", cuda)] if device == "tensorrt" else []
    return {
        "level": "ORT_DISABLE_ALL" if level == "disable" else f"ORT_ENABLE_{level.upper()}",
        "entries": {k: str(int(v) if isinstance(v, bool) else v) for k, v in entries.items()},
        "providers": [(f"{_ORT_PROVIDERS[kind]}ExecutionProvider", own) for kind, own in chosen],
    }


def _openvino(job: Job) -> dict[str, Any]:
    on_cpu, precision = job["device"] == "cpu", job["precision"]
    properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if (job["concurrency"] or 1) > 1:
        properties["PERFORMANCE_HINT"] = "THROUGHPUT"
        properties["PERFORMANCE_HINT_NUM_REQUESTS"] = str(job["concurrency"])
    if job["threads"] and on_cpu:
        properties["INFERENCE_NUM_THREADS"] = job["threads"]
    if precision != "auto" and (precision != "int8" or on_cpu):
        hint = {"fp16": "f16", "bf16": "bf16"}.get(precision, "f32")
        emulated = on_cpu and job["computed_in"] == "fp32"
        properties["INFERENCE_PRECISION_HINT"] = "f32" if emulated else hint
    for key, value in job["options"].items():
        properties[key] = ("YES" if value else "NO") if isinstance(value, bool) else str(value)
    return {
        "device": job["device"].upper() + (f".{job['index']}" if job["index"] else ""),
        "properties": properties,
        "strings": any(tensor["dtype"] == "string" for tensor in job["groups"][0]),
        "shapes": {
            versions[0]["name"]: [
                sizes[0] if len(set(sizes)) == 1 else -1
                for sizes in zip(*(tensor["shape"] for tensor in versions), strict=True)
            ]
            for versions in zip(*job["groups"], strict=True)
        },
    }


def _torch(job: Job) -> dict[str, Any]:
    source, numbered = job["model"]["source"], job["device"] in ("cuda", "xpu")
    names = [tensor["name"] for tensor in job["groups"][0]]
    return {
        "source": source,
        "device": f"{job['device']}:{job['index'] or 0}" if numbered else job["device"],
        "floats": {"fp16": "torch.float16", "bf16": "torch.bfloat16"}.get(job["precision"]),
        "positional": names[: len(names) - len(source.get("keywords") or [])],
    }


_SETTINGS: dict[str, Callable[[Job], dict[str, Any]]] = {
    "ort": _ort,
    "openvino": _openvino,
    "torch": _torch,
    "onert": lambda job: {},
}
