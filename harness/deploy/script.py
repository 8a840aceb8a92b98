"""Write a deployment's code: `run.py`, `serve.py`, and copies of the modules that they import.

The runtime's template extends run.py.j2, which includes the load's and the workload's.
"""

import re
from pathlib import Path
from typing import Any, NoReturn

import jinja2

from harness import __version__, registry
from harness.build.cells import PreparedColumn
from harness.deploy.deployment import Deployment, NotDeployableError
from harness.loads.single_stream.spec import SingleStream
from harness.matrix.axes import BATCH
from harness.matrix.targets import Target
from harness.protocol.job import Job
from harness.results.figures import items_per_run

# A namespace package, so that several deployments can be loaded in one program, each with its
# own choice of modules. Those of different releases have different names.
PACKAGE = "harness_{}_{}_{}".format(*__version__.split("."))

_SOURCES = Path(__file__).parents[1]
_OWN_IMPORT = re.compile(r"^( *(?:from|import) )harness\.([\w.]+)", re.MULTILINE)


def inputs_file(group: int) -> str:
    return f"inputs-{group}.npz"


def templates() -> jinja2.Environment:
    folders = [_SOURCES / name for name in ("deploy/templates", "loads", "workloads")]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["py"] = ascii  # names and settings enter the code as literals only
    return environment


def write_code(out: Path, deployment: Deployment, job: Job) -> None:
    """Write the two scripts. The paths in `job` are relative to them, or absolute."""
    server = templates().get_template("serve.py.j2")
    settings = server_settings(deployment.column, deployment.cell.target)
    _write(out, "run.py", _script(deployment, job))
    _write(out, "serve.py", server.render(workload=deployment.column.workload, server=settings))


def server_settings(column: PreparedColumn, target: Target) -> dict[str, Any]:
    """Return those that were measured. A cell without a server lends its batch size."""
    if column.workload.uses_decoder:
        clients = None if target.served else target.concurrency
        workers = target.server_workers or clients or target.runtime_spec.generations_at_once
        return {"model": column.model, "workers": workers}
    return {
        "model": column.model,
        "workers": target.server_workers or 1,
        "max_batch": target.max_batch or max(group.info.items for group in column.groups),
        "batch_wait_ms": target.batch_wait or 0.0,
    }


def sample_layout(deployment: Deployment, job: Job) -> dict[str, Any]:
    """Return the arguments of a Predictor that say how samples fill the model's inputs."""
    answering, tensors = deployment.column.answering, job.groups[0]
    shapes = {tensor["name"]: tensor["shape"] for tensor in tensors}
    has_batch_axis = bool(answering.preprocessing) or all(
        axes[:1] == [BATCH] and BATCH not in axes[1:] for axes in answering.axes.values()
    )
    is_fixed = deployment.cell.artifact.fixed_batch or not answering.any_batch
    sizes = [shapes[name][0] for name in answering.axes if has_batch_axis and is_fixed]
    return {
        "value_count": deployment.value_count,
        "axes": {name: axes[has_batch_axis:] for name, axes in answering.axes.items()},
        "types": {t["name"]: "object" if t["dtype"] == "string" else t["dtype"] for t in tensors},
        "constants": answering.constants,
        "shapes": {name: shape for name, shape in shapes.items() if name not in answering.axes},
        "fixed_batch": next(iter(sizes), None if has_batch_axis else 1),
        "has_batch_axis": has_batch_axis,
    }


def _script(deployment: Deployment, job: Job) -> str:
    column, target, task = deployment.column, deployment.cell.target, deployment.task
    dtypes = {tensor["dtype"] for tensor in job.groups[0]}
    if "bfloat16" in dtypes:
        _refuse("bfloat16 inputs")
    template = registry.runtime(job.runtime).deploy_template
    assert template
    groups = [group.info for group in column.groups]
    load = SingleStream() if target.served else target.load
    return (
        templates()
        .from_string(template.read_text(encoding="utf-8"))
        .render(
            # A plug-in's template may use any of these.
            settings=job.settings,
            model=job.model,
            names=[tensor["name"] for tensor in job.groups[0]],
            dtypes=dtypes,
            first_shapes=[tensor["shape"] for tensor in job.groups[0]],
            shapes={tensor["name"]: tensor["shape"] for tensor in job.groups[0]},
            input_types={tensor["name"]: tensor["dtype"] for tensor in job.groups[0]},
            refuse=_refuse,
            code_of=lambda *modules: "".join(f"from {name} import *\n" for name in modules),
            # These serve the load's and the workload's.
            workload=column.workload,
            plan=column.plan,
            answering=column.answering,
            layout=sample_layout(deployment, job),
            task=task if task and task.name != "unknown" else None,
            takes=deployment.takes,
            sample_is=deployment.sample_in_words,
            scenario=load,
            rate=deployment.rate,
            method=column.method,
            comment=f"{deployment.figure}, {column.model!a} on {target.label!a}",
            inputs={inputs_file(number): group.weight for number, group in enumerate(groups)},
            items=items_per_run(groups, load),
        )
    )


def _write(out: Path, name: str, source: str) -> None:
    """Write a source file, and a copy of each of our modules that it imports."""
    (file := out / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(_OWN_IMPORT.sub(rf"\1{PACKAGE}.\2", source), encoding="utf-8")
    for _, module in _OWN_IMPORT.findall(source):
        path = module.replace(".", "/") + ".py"
        if not (out / PACKAGE / path).exists():
            _write(out, f"{PACKAGE}/{path}", (_SOURCES / path).read_text(encoding="utf-8"))


def _refuse(obstacle: str) -> NoReturn:
    raise NotDeployableError(f"no deployment can be written for {obstacle}")
