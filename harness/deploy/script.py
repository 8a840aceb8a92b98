"""Write `run.py`, which applies a cell's settings as its worker did, and needs no harness.

The runtime's template extends run.py.j2, which includes the load's and the workload's.
"""

import re
from functools import partial
from pathlib import Path
from typing import NoReturn

import jinja2

from harness import registry
from harness.deploy.rebuild import Deployment
from harness.errors import BadInputError
from harness.report import wording
from harness.results.cells import Cell
from harness.results.figures import items_per_run
from harness.results.records import GroupInfo

_HERE = Path(__file__).parent
_OWN_IMPORT = re.compile(r"^from (harness\.[\w.]+) import (?:\([^)]*\)|.*)\n", re.MULTILINE)


def inputs_file(group: int) -> str:
    return f"inputs-{group}.npz"


def script(deployment: Deployment, cell: Cell, groups: list[GroupInfo]) -> str:
    """Generate the deployment script. The paths in its job are relative to the script."""
    job, model, workload = deployment.job, deployment.model, cell.spec.workload
    data = None if workload.uses_decoder else model.data
    any_batch = not (deployment.column.cells[0].artifact.fixed_batch or model.shapes.own_batch)
    dtypes, scenario = {tensor["dtype"] for tensor in job.groups[0]}, cell.spec.load
    if "bfloat16" in dtypes:
        _refuse("bfloat16 inputs")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(
            [_HERE, _HERE.with_name("loads"), _HERE.with_name("workloads")]
        ),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["py"] = ascii  # names and settings enter the code as literals only
    template = registry.runtime(job.runtime).deploy_template
    assert template
    measured = f"{wording.headline(cell)[0]} {wording.unit(scenario)}"
    return environment.from_string(template.read_text(encoding="utf-8")).render(
        settings=job.settings,
        model=job.model,
        names=[tensor["name"] for tensor in job.groups[0]],
        dtypes=dtypes,
        first_shapes=[tensor["shape"] for tensor in job.groups[0]],
        dataset=data and data.dataset,
        description=model.description,
        workload=workload,
        task=deployment.task if deployment.task and deployment.task.name != "unknown" else None,
        predicted_batch=1
        if any_batch
        else next(
            t["shape"][0] for t in job.groups[0] if not data or t["name"] in data.dataset.shapes
        ),
        constants={
            n: spec.value for n, spec in model.spec.inputs.items() if spec.value is not None
        },
        shapes={tensor["name"]: tensor["shape"] for tensor in job.groups[0]},
        input_types={tensor["name"]: tensor["dtype"] for tensor in job.groups[0]},
        refuse=_refuse,
        code_of=partial(_code_of, set()),
        cell=cell,
        scenario=scenario,
        method=deployment.column.method,
        comment=f"{measured}, {cell.model!a} on {cell.target!a}, {wording.batch(cell.batch_size)}",
        inputs={inputs_file(number): group.weight for number, group in enumerate(groups)},
        items=items_per_run(groups, scenario),
    )


def _code_of(written: set[str], *modules: str) -> str:
    """Return the source of modules and of those they import, unless it is `written` already."""
    sources: dict[str, str] = {}

    def add(module: str) -> None:
        if module in written:
            return
        written.add(module)
        text = _HERE.parents[1].joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
        for imported in _OWN_IMPORT.findall(text):
            add(imported)
        sources[module] = _OWN_IMPORT.sub("", text.split('"""', 2)[2]).strip() + "\n"

    for module in modules:
        add(module)
    return "\n\n".join(sources.values())


def _refuse(obstacle: str) -> NoReturn:
    raise BadInputError(f"--out cannot write a script for {obstacle}; pick without --out")
