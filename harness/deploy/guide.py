"""Write the files that tell how to install and ship a deployment: its README and Dockerfile."""

import json
import shlex
from pathlib import Path

from harness import __version__
from harness.deploy.deployment import Deployment
from harness.deploy.requirements import write_requirements
from harness.deploy.script import PACKAGE, server_settings, templates
from harness.report import wording
from harness.report.blocks import Items, escaped, markdown
from harness.results.cells import Cell, Results
from harness.results.metrics import METRICS

_URL = "http://127.0.0.1:8000"
_FILES = {"image": "picture.jpg", "audio": "sound.wav", "arrays": "sample.npz"}
_WITH_PREPROCESSOR = ("torchvision", "timm", "huggingface")
_TEXTS = ["The first text", "The second text"]


def write_guide(out: Path, results: Results, cell: Cell, deployment: Deployment) -> list[str]:
    """Write them with the requirements, and list how the deployment differs from the cell."""
    cpu_torch = write_requirements(out, cell, deployment)

    def install(uv_flags: str, pip_flags: str) -> str:
        with_uv = f"pip install uv && uv pip install {uv_flags} --torch-backend cpu"
        command = with_uv if cpu_torch else f"pip install {pip_flags}"
        return " ".join([*command.split(), "-r requirements.txt"])

    workload = results.workload_of(cell)
    assert workload
    compiles = deployment.cell.target.runtime_spec.needs_compiler(deployment.cell.settings)
    facts = {
        "title": escaped(f"{cell.model} on {cell.target}"),
        "release": __version__,
        "facts": markdown([Items(_facts(results, cell, deployment))]),
        "python": ".".join(results.machine_of(cell).python.split(".")[:2]),
        "install": install,
        "system_packages": ["build-essential"] if compiles else [],
        "has_wheels": (out / "wheels").exists(),
        "cautions": (cautions := _cautions(cell, deployment, workload.source)),
        "sample_is": deployment.sample_in_words,
        "arrays": _arrays(deployment),
        "cpu_torch": cpu_torch,
        "example": _example(deployment),
        "openai_route": _openai_example(deployment),
        "package": PACKAGE,
        "answering": deployment.column.answering,
    }
    for name in ("README.md", "Dockerfile"):
        text = templates().get_template(f"{name}.j2").render(facts)
        (out / name).write_text(text, encoding="utf-8")
    (out / ".dockerignore").write_text(".venv\n**/__pycache__\n", encoding="utf-8")
    return cautions


def _facts(results: Results, cell: Cell, deployment: Deployment) -> list[tuple[str, str]]:
    run, load, workload = results.run_of(cell), cell.spec.load, results.workload_of(cell)
    assert workload
    figures = wording.summary(cell, METRICS[load.metric], hide_wide=True)
    where = ", ".join(filter(None, [wording.batch(cell.batch_size), load.qualifier]))
    covers = "They are those of the model alone, without preprocessing, a queue or HTTP."
    if cell.spec.served:
        keys = server_settings(deployment.column, deployment.cell.target).items()
        settings = ", ".join(f"{key} {value:g}" for key, value in keys if key != "model")
        covers = f"They are those that a caller of serve.py saw, with {settings}."
    runtime = ", ".join(wording.versions([cell]))
    verdict, reason = cell.verdict(run.settings.max_drop)
    scores = (
        f"{wording.quality(cell)} on {cell.quality.samples:,} samples; " if cell.quality else ""
    )
    return [
        ("Runtime:", f"{runtime} on {cell.spec.device}, in {cell.spec.precision}."),
        ("Weights:", f"{workload.weights}."),
        ("Task:", f"{deployment.task.name if deployment.task else 'unknown'}."),
        (
            "Machine:",
            f"{wording.system_in(results, results.machine_of(cell))}; on {run.started[:10]}.",
        ),
        ("Figures:", f"{figures}, at {where}. {covers}"),
        ("Quality:", f"{verdict}: {scores}{reason}."),
        *(("Warning:", f"{warning.message}.") for warning in cell.warnings),
        *(("Note:", f"{note}.") for note in cell.notes if cell.lower_precision),
    ]


def _cautions(cell: Cell, deployment: Deployment, source: str) -> list[str]:
    plan, recipe = deployment.column.answering.preprocessing, deployment.cell.artifact.recipe
    differences = {
        f"the script is Python, and the cell ran from {cell.spec.host}": cell.spec.host != "python",
        "the script's time includes the I/O that `inference_only` left out": (
            deployment.column.settings.mode == "inference_only"
        ),
        "it takes arrays, since it was measured without `data`; measure it with --data and a few "
        "real samples, and its deployment takes such samples and names its answers": (
            deployment.takes == "arrays" and not plan and source in _WITH_PREPROCESSOR
        ),
        "add whatever the preprocessor imports to requirements.txt": plan
        and plan.kind == "function",
        "add the libraries that the factory imports to requirements.txt": (
            recipe and recipe.kind == "python"
        ),
    }
    return [text for text, applies in differences.items() if applies]


def _arrays(deployment: Deployment) -> str:
    """Describe the arrays that the model was timed on, if that is what a sample is."""
    timed = deployment.column.groups[0].inputs if deployment.takes == "arrays" else []
    return escaped("; ".join(f"{t.name}, {t.dtype}, {t.shape}" for t in timed))


def _example(deployment: Deployment) -> dict[str, str]:
    """Give a sample as `run.py` takes it, and the command that sends it to the server."""
    if file := _FILES.get(deployment.takes):
        body = rf"""printf '{{"input": "%s"}}' "$(base64 < {file} | tr -d '\n')" """
        return {"arguments": file, "request": f"{body}| curl {_URL}/predict -d @-"}
    texts = _TEXTS if deployment.value_count == 2 else ["What a fine day"]
    body = json.dumps({"input": texts if texts[1:] else texts[0]})
    return {"arguments": shlex.join(texts), "request": f"curl {_URL}/predict -d '{body}'"}


def _openai_example(deployment: Deployment) -> str | None:
    answering, plan = deployment.column.answering, deployment.column.plan
    has_tokenizer = answering.preprocessing or answering.own_tokenizer
    if not (
        deployment.column.workload.uses_decoder and deployment.takes == "text" and has_tokenizer
    ):
        return None
    if plan.get("chat"):
        chat = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
        return f"/v1/chat/completions -d '{json.dumps(chat)}'"
    return f"/v1/completions -d '{json.dumps({'prompt': 'Once upon a time', 'max_tokens': 32})}'"
