"""`pick --out`: fetch each winner's model, and write all of the deployments or none."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.deploy.folder import write_deployment
from harness.deploy.rebuild import rebuild
from harness.errors import BadInputError
from harness.orchestrator.preparing.describe import Described
from harness.results import journal
from harness.results.cells import Cell, Results
from harness.results.replay import replay
from harness.system.lock import machine_reserved
from harness.system.progress import Progress


def deploy_winners(
    folders: list[Path],
    results: Results,
    winners: list[Cell],
    out: Path,
    one_each: bool,
    progress: Progress,
    models: Mapping[str, Described] | None = None,
) -> None:
    """With `one_each`, every winner gets a folder of its own inside `out`.

    `models` are those that this command has read already.
    """
    existed = out.exists()
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise BadInputError(f"{out}: is not empty; give --out a new folder")
    # The journal has a cell's names as its matrix had them; results may have numbered them.
    origins = {
        trial.id: (folder, run, trial)
        for folder in folders
        for run in replay(journal.read(folder))
        for cell in run.cells.values()
        for trial in cell.trials.values()
    }
    try:
        for cell in winners:
            place = _new_folder(out, results, cell) if one_each else out
            with machine_reserved(progress):  # an export would disturb another command's timing
                deployment = rebuild(
                    *origins[cell.trials[-1].id], progress, (models or {}).get(cell.model)
                )
                cautions = write_deployment(place, results, cell, deployment)
            for line in (f"wrote {place / 'run.py'}, with its model and requirements", *cautions):
                progress.notice(line)
    except BaseException as error:
        shutil.rmtree(out, ignore_errors=True)
        if existed:
            out.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise BadInputError(f"{out}: cannot write there: {error.strerror}") from None
        raise


def _new_folder(out: Path, results: Results, cell: Cell) -> Path:
    machine = f"-{results.machine_of(cell).name}" if len(results.machines) > 1 else ""
    name = re.sub(r"[^\w-]+", "_", cell.model + machine)[:60]
    while (out / name).exists():
        name += "_"
    return out / name
