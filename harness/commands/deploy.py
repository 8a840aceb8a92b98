"""Write the winners' deployments, check them, and only then put them in place."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from harness.build.models import Described, Models
from harness.build.workers import is_installed, launchers_for
from harness.deploy.deployment import Deployment
from harness.deploy.folder import has_stored_outputs, run_check, write_folder
from harness.deploy.guide import write_guide
from harness.deploy.rebuild import rebuild
from harness.engine.probe import probe
from harness.errors import BadInputError, FailedCheckError
from harness.protocol.failures import CellError
from harness.report import wording
from harness.results import journal
from harness.results.cells import Cell, Results
from harness.results.journal import replay
from harness.shipped.check import CHECK_FILE
from harness.system.cache import Cache
from harness.system.lock import machine_reserved
from harness.system.progress import Progress


def deploy_winners(
    folders: list[Path],
    results: Results,
    winners: list[Cell],
    out: Path,
    one_each: bool,
    progress: Progress,
    models: Models | None = None,
    replaces: bool = False,
) -> None:
    """Write the winners' deployments, each in a subfolder of `out` if `one_each` is set.

    `models` are those that this command has read already. With `replaces`, `out` may hold earlier
    deployments, which are set aside.
    """
    if out.exists() and not replaces and (not out.is_dir() or any(out.iterdir())):
        raise BadInputError(f"{out}: is not empty; give --out a new folder")
    # The journal has a cell's names as its matrix had them; results may have numbered them.
    origins = {
        trial.id: (folder, run, trial)
        for folder in folders
        for run in replay(journal.read(folder))
        for cell in run.cells.values()
        for trial in cell.trials.values()
    }
    notices = []
    with _staged(out) as stage:
        for cell in winners:
            name = _new_name(stage, results, cell) if one_each else "."
            known = (models or {}).get(cell.model)
            model = known if isinstance(known, Described) else None
            deployment = _with_figures(rebuild(*origins[cell.trials[-1].id], progress, model), cell)
            write_folder(stage / name, deployment)
            cautions = write_guide(stage / name, results, cell, deployment)
            if why := _check(stage / name, deployment, progress):
                notices.append(f"wrote {out / name}, which is unchecked, since {why}")
            else:
                notices.append(f"wrote {out / name}, which answers as the measured cell did")
            notices += cautions
        if replaces:
            set_aside(out, progress)
    for notice in notices:
        progress.notice(notice)


def holds(out: Path, winners: list[Cell]) -> bool:
    """Say whether a folder holds the deployments of just these cells, as they stand now."""
    with suppress(OSError, ValueError, KeyError):
        files = [*out.glob(CHECK_FILE), *out.glob(f"*/{CHECK_FILE}")]
        ids = {json.loads(file.read_bytes())["id"] for file in files}
        return bool(ids) and ids == {cell.trials[-1].id for cell in winners}
    return False


def set_aside(out: Path, progress: Progress) -> None:
    """Rename an earlier deployment, to which the user may have added."""
    if out.exists():
        names = (out.with_name(f"{out.name}-earlier-{number}") for number in count(1))
        out.rename(earlier := next(name for name in names if not name.exists()))
        progress.notice(f"the earlier deployment is no longer the winner's, and is now {earlier}")


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Give a folder to write in, which becomes `out` unless anything fails."""
    real = out.resolve()
    # These cannot be replaced, so they are filled instead.
    stays = real.exists() and (
        real == Path.cwd() or os.path.ismount(real) or not os.access(real.parent, os.W_OK)
    )
    stage = real / ".partial" if stays else real.with_name(f".{real.name}.partial")
    try:
        shutil.rmtree(stage, ignore_errors=True)  # of a command that was killed
        stage.mkdir(parents=True)
        yield stage
        for entry in list(stage.iterdir()) if stays else []:
            entry.rename(real / entry.name)
        if not stays:
            with suppress(FileNotFoundError):
                real.rmdir()
            stage.rename(real)
    except OSError as error:
        raise BadInputError(f"{out}: cannot write there: {error.strerror}") from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _new_name(stage: Path, results: Results, cell: Cell) -> str:
    machine = f"-{results.machine_of(cell).name}" if len(results.machines) > 1 else ""
    name = re.sub(r"[^\w-]+", "_", cell.model + machine)[:60]
    while (stage / name).exists():
        name += "_"
    return name


def _with_figures(deployment: Deployment, cell: Cell) -> Deployment:
    load = cell.spec.load
    figure = f"{wording.headline(cell)[0]} {wording.unit(load)}{' as served' * load.served}"
    return replace(
        deployment,
        figure=f"{figure}, {wording.batch(cell.batch_size)}",
        rate=cell.capacity_per_s or load.fixed_rate,
    )


def _check(folder: Path, deployment: Deployment, progress: Progress) -> str | None:
    """Run the deployment's own check. Return why that is not possible here, if it is not."""
    target, cache = deployment.cell.target.replace(host="python"), Cache(progress)
    if not has_stored_outputs(deployment):
        return "the results hold no outputs of this cell to check it against"
    later = "; `python run.py --check` checks it"
    if not is_installed(target, cache):
        return f"the environment of {target.label} is not installed here{later}"
    with ExitStack() as held:
        try:
            held.enter_context(machine_reserved(progress, waits=False))
        except BlockingIOError:
            return f"another command is measuring on this machine{later}"
        progress.stage("checking the deployment")
        try:
            python = launchers_for(target, cache, progress).probe
            run_check(folder, python, deployment.column.settings.timeout)
        except CellError as error:
            recipe = deployment.cell.artifact.recipe
            if recipe and recipe.kind == "python" and "No such file" in error.reason:
                return f"its factory opens a file that may be private, and is not copied{later}"
            lacks = [probed.failure for probed in probe([target], cache, progress)]
            if all(lacks) or (target.python and "No module named" in error.reason):
                reason = (lacks[0] or error).reason
                return f"this machine cannot run {target.label} ({reason}){later}"
            raise FailedCheckError(
                f"the deployment of {target.label} fails its check, and is not written: {error}"
            ) from None
    return None
