"""Read a model's task from its own files and, where they leave a choice, from its data."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from harness.build.requests import Description
from harness.data.labels import LabelColumn
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError
from harness.sources.hub import Repository
from harness.sources.preprocessors import own_tokenizer
from harness.tasks.catalog import TaskSpec
from harness.tasks.embedding import ACTIVATIONS, POOLINGS

_ARCHITECTURES = {
    r"For(Sequence|Image|Audio)Classification": "classification",
    r"ForTokenClassification": "token_classification",
    r"ForQuestionAnswering": "question_answering",
    r"ForObjectDetection": "detection",
    r"ForSemanticSegmentation": "segmentation",
    r"ForCTC|^WhisperFor": "speech_recognition",
}
_PROBLEM_TYPES = {"regression": "regression", "multi_label_classification": "multi_label"}
_ULTRALYTICS = {"detect": "detection", "classify": "classification"}
_OLD_POOLINGS = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}  # fmt: skip
_FROM_LABELS = "from its labels"


def declared(
    model: ModelSpec, description: Description, files: Repository | None
) -> TaskSpec | None:
    """Return the task that is given, or that the model states, or else None."""
    task = _declared(model, description, files)
    return task and task.replace(stated=True)


def _declared(
    model: ModelSpec, description: Description, files: Repository | None
) -> TaskSpec | None:
    if name := model.workload.task(description.plan):
        if model.task not in (None, name):
            raise InvalidError(f"with `generate`, this model's task is {name}", "task")
        return TaskSpec(name=name, origin="since it generates")
    if model.task:
        return TaskSpec(name=model.task, origin="as given")
    if name := _ULTRALYTICS.get(description.metadata.get("task", "")):
        return TaskSpec(name=name, origin="from its metadata")
    if "classes" in description.metadata and "task" not in description.metadata:
        return TaskSpec(name="classification", origin="from its classifier's labels")
    if model.torchvision or model.timm:
        return TaskSpec(name=_of_vision_model(model, description), origin="from its kind")
    config = files.json("config.json") if files else {}
    architecture = " ".join(config.get("architectures") or [])
    name = next(
        (task for pattern, task in _ARCHITECTURES.items() if re.search(pattern, architecture)), None
    )
    if name == "classification" and (
        problem := _PROBLEM_TYPES.get(config.get("problem_type") or "")
    ):
        return TaskSpec(name=problem, origin="from its problem_type")
    if name == "speech_recognition" and "Whisper" in architecture:
        raise InvalidError(
            "Whisper's text takes a whole generation; give `generate` (or --generate)", "data"
        )
    if name:
        return TaskSpec(name=name, origin="from its architecture")
    if files and files.is_sentence_model():
        return TaskSpec(name="embedding", origin="from its modules.json")
    return None


def _of_vision_model(model: ModelSpec, description: Description) -> str:
    if not (model.torchvision and description.recipe):
        return "classification"
    import torchvision

    module = torchvision.models.get_model_builder(str(description.recipe.name)).__module__
    return next(
        (task for task in ("detection", "segmentation") if task in module), "classification"
    )


def with_data(
    task: TaskSpec | None,
    of_layout: str | None,
    labels: LabelColumn,
    queries_repeat: bool,
    class_count: int | None,
) -> TaskSpec | None:
    """Settle what the model left open. None leaves it to the model's outputs."""
    of_layout = "segmentation" if labels.mask_files else of_layout
    if task and of_layout not in (None, task.name):
        problem = (
            f"the data are laid out for {of_layout}, and the task is {task.name} ({task.origin})"
        )
        raise InvalidError(f"{problem}; give other data, or set `task`", "data")
    if of_layout:
        return task or TaskSpec(name=of_layout, origin="from the data's layout")
    may_rank = task and task.name == "regression" and queries_repeat and not labels.holds_fractions
    if task and (task.name == "classification" or may_rank) and task.origin != "as given":
        if class_count != 1:
            return task
        # A single score may tell a class, a relevance or a quantity.
        if queries_repeat:
            return task.replace(
                name="reranking", origin="from its single score and the repeated queries"
            )
        is_binary = labels.places and labels.values <= {"0", "1"}
        return (
            task if is_binary else task.replace(name="regression", origin="from its single score")
        )
    if task and task.name == "reranking" and not queries_repeat and task.origin == "as given":
        raise InvalidError(
            "reranking needs several passages for a query, and few queries repeat", "data"
        )
    if task or labels.holds_arrays or not (labels.places or labels.lengths):
        return task
    if labels.lengths:
        return (
            None
            if labels.values <= {"0", "1"} and len(labels.lengths) == 1
            else TaskSpec(name="multi_label", origin=_FROM_LABELS)
        )
    return TaskSpec(
        name="regression" if labels.holds_fractions else "classification", origin=_FROM_LABELS
    )


def with_settings(
    task: TaskSpec, files: Repository | None, plan: dict[str, Any], folder: Path
) -> TaskSpec:
    """Add what the model's files say of its task. Further files go into `folder`."""
    if task.name == "embedding" and files and files.is_sentence_model():
        return task.replace(settings=_sentence_settings(files, folder))
    if task.name == "embedding":
        return task.replace(origin=f"{task.origin}; token states are averaged")
    if task.name == "speech_recognition":
        return task.replace(settings=_speech_settings(files, plan, folder))
    if task.kind.is_teacher_forced:
        return task.replace(settings={"end": plan.get("end", [])})
    return task


def _sentence_settings(files: Repository, folder: Path) -> dict[str, Any]:
    """Read the modules of a sentence-transformers model, after its transformer."""
    general = files.json("config_sentence_transformers.json") or {}
    settings: dict[str, Any] = {
        "steps": [],
        "prompts": {name: text for name, text in (general.get("prompts") or {}).items() if text},
        "default_prompt": general.get("default_prompt_name"),
        "by_dot_product": general.get("similarity_fn_name") in ("dot", "dot_product"),
    }
    for module in files.json("modules.json")[1:]:
        kind, path = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            config = files.json(f"{path}/config.json") or {}
            modes = config.get("pooling_mode") or [
                new for old, new in _OLD_POOLINGS.items() if config.get(f"pooling_mode_{old}")
            ]
            settings["pooling"] = [modes] if isinstance(modes, str) else modes
            settings["pools_prompt"] = config.get("include_prompt", True)
            _check_known("pooling", settings["pooling"] or ["none"], POOLINGS)
        elif kind == "Dense":
            settings["steps"].append(
                _dense_layer(files, path, folder / f"dense-{len(settings['steps'])}.npz")
            )
        elif kind != "Dropout":
            _check_known("module", [kind], ["Normalize"])
            settings["steps"].append("normalize")
    return settings


def _dense_layer(files: Repository, path: str, saved: Path) -> list[str]:
    from safetensors.numpy import load_file

    activation = (
        files.json(f"{path}/config.json").get("activation_function", "Tanh").rpartition(".")[2]
    )
    _check_known("activation", [activation], ACTIVATIONS)
    tensors = load_file(files.required(f"{path}/model.safetensors"))
    weight = tensors["linear.weight"].astype(np.float32)
    np.savez(
        saved,
        weight=weight,
        bias=tensors.get("linear.bias", np.zeros(len(weight))).astype(np.float32),
    )
    return [saved.name, activation]


def _check_known(what: str, names: list[str], known: Any) -> None:
    for name in (name for name in names if name not in known):
        raise InvalidError(f"its embedding needs the {what} {name}, which is not supported", "data")


def _speech_settings(
    files: Repository | None, plan: dict[str, Any], folder: Path
) -> dict[str, Any]:
    if files is None:
        raise InvalidError(
            "speech needs the model's vocabulary; name its folder as `preprocessor`", "data"
        )
    tokenizer = own_tokenizer(files)
    if plan:  # it generates
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        chosen = tokenizer.convert_ids_to_tokens([ids[0] for ids in plan["prefix"] if not ids[1:]])
        languages = [token for token in chosen if re.fullmatch(r"<\|[a-z]{2,3}\|>", token or "")]
        return {"english": languages in ([], ["<|en|>"]) or "<|translate|>" in chosen}
    silent = set(tokenizer.all_special_tokens) - {tokenizer.unk_token}
    delimiter = getattr(tokenizer, "word_delimiter_token", None)
    symbols = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    spelt = [
        " " if s == delimiter else "" if s in silent or s is None else s.replace("\u2581", " ")
        for s in symbols
    ]
    return {
        "symbols": [s.lower() for s in spelt]
        if getattr(tokenizer, "do_lower_case", False)
        else spelt
    }
