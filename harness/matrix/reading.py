"""Turn a document into a Matrix: expand the axes, and report every problem at once."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from harness import registry
from harness.datamodel import DataModel
from harness.errors import BadInputError, option, suggest
from harness.matrix import limits
from harness.matrix.document import Document, Key, parse_document, read_document
from harness.matrix.field_types import Counts, listed, locate
from harness.matrix.matrix import Exclusion, Matrix, facts_of, matches
from harness.matrix.models import DataSpec, GenerateSpec, InputSpec, ModelSpec, as_keys
from harness.matrix.naming import one_model, usual_targets
from harness.matrix.settings import Settings
from harness.matrix.targets import (
    AXES,
    SERVER_KEYS,
    Target,
    is_archive,
    parse_shorthand,
    precision_name,
)
from harness.protocol.load import LIMITS
from harness.registry import DEFAULT_TARGETS

M = TypeVar("M", bound=BaseModel)

_SECTIONS = ("models", "targets", "batch_sizes", "exclude")
_MOST_PROBLEMS = 50
_NESTED: dict[Any, type[BaseModel]] = {("data",): DataSpec, ("generate",): GenerateSpec}


class _Batches(DataModel):
    model_config = ConfigDict(extra="ignore")
    batch_sizes: Counts | None = None


def load_matrix(
    source: Path | Mapping[str, Any] | Document,
    *,
    settings: Mapping[str, Any] | None = None,
    model: Mapping[str, Any] | None = None,
    target: Mapping[str, Any] | None = None,
    only: list[str] | None = None,
    precisions: list[str] | None = None,
    usual: Sequence[str] | None = None,
) -> Matrix:
    """Read a matrix file or mapping, or make the matrix that measures one model.

    `settings` replace top-level keys, `model` and `target` set keys of every model and target,
    and `precisions` replace every target's. `usual` are the targets where none is named.
    """
    folder = Path.cwd()
    if isinstance(source, Document):
        document, folder = source, Path(source.name).parent.resolve()
    elif isinstance(source, Mapping):
        document = Document("matrix", dict(source))
    elif single := one_model(source):
        document = Document(source.name, {"models": single["models"]} if usual else single)
    else:
        document, folder = read_document(source), source.absolute().parent
    if not isinstance(document.data, dict):
        raise BadInputError(f"{document.name}: expected a matrix, such as `models: [resnet18]`")
    if "targets" not in document.data:
        entries = listed(document.data.get("models"))  # a file may need a runtime of its own
        needed = (name for entry in entries for name in usual_targets(entry).get("targets", []))
        document.data["targets"] = list(dict.fromkeys([*(usual or DEFAULT_TARGETS), *needed]))
    reader = _Reader(document, folder, settings or {}, model or {}, target or {}, precisions)
    return reader.matrix(only or [])


def load_saved_matrix(text: str, folder: Path, model: str, runtime: str) -> Matrix:
    """Load one model and one runtime from a matrix that was saved with its results.

    The other targets may name a plug-in, and any may name an environment, that is not here.
    """
    document = parse_document(text, str(folder / "matrix.yaml"))
    chosen = [entry for entry in document.data["models"] if entry["name"] == model]
    targets = [
        {
            key: value
            for key, value in entry.items()
            if key not in ("python", "packages", "index", "release")
        }
        for saved in document.data["targets"]
        for entry in [saved if isinstance(saved, dict) else _usual_target(saved)]
        if entry["runtime"] == runtime
    ]
    document.data |= {"models": chosen, "targets": targets, "exclude": None}
    return _Reader(document, folder.resolve(), {}, {}, {}).matrix([])


def saved_packages(text: str, folder: Path, target: str) -> tuple[list[str | Path], str | None]:
    """Return a saved target's `packages`, with archives as paths, and its `index`."""
    saved = parse_document(text, "matrix.yaml").data["targets"]
    entry = next((item for item in saved if isinstance(item, dict) and item["name"] == target), {})
    packages = [
        locate(p, folder.resolve()) if is_archive(p) else p for p in entry.get("packages", [])
    ]
    index = entry.get("index")
    return packages, index if not index or "://" in index else locate(
        index, folder.resolve()
    ).as_uri()


def _usual_target(shorthand: str) -> dict[str, str]:
    runtime, _, device = shorthand.rpartition("-")
    return {"runtime": runtime, "device": device}


class _Reader:
    def __init__(
        self,
        document: Document,
        folder: Path,
        settings: Mapping[str, Any],
        model: Mapping[str, Any],
        target: Mapping[str, Any],
        precisions: list[str] | None = None,
    ) -> None:
        try:
            precisions = list(dict.fromkeys(map(precision_name, precisions or [])))
        except ValueError as error:
            raise BadInputError(f"{option('precision')}: {error}") from None
        self._document, self._folder = document, folder
        self._overrides, self._model_overrides = settings, model
        self._target_overrides = {**target, **({"precision": precisions} if precisions else {})}
        self._derived: dict[str, list[str]] = {}  # the names that the overrides give a target
        # An `x-` key is a place to keep anchors, and `$schema` is for editors.
        given = {k: v for k, v in document.data.items() if not k.startswith(("x-", "$schema"))}
        self._data = {**given, **settings}
        self._problems = dict(document.problems)  # each with its line
        self._keys: dict[tuple[str, str], Key] = {}

    def matrix(self, only: list[str]) -> Matrix:
        plain = {key: value for key, value in self._data.items() if key not in _SECTIONS}
        settings = self._validate(Settings, plain, [])
        self._check_runs(plain)
        batches = self._validate(_Batches, self._data, [])
        targets = self._named("targets", self._targets(), 1)
        models = self._named("models", self._models(), len(targets))
        exclude = [self._validate(Exclusion, rule, key) for key, rule in self._entries("exclude")]
        self._raise_problems()
        assert settings and batches
        rules = [
            rule.replace(target=rule.target and self._with_derived(rule.target))
            for rule in exclude
            if rule
        ]
        matrix = Matrix(
            settings, models, targets, batches.batch_sizes, rules,
            self._document, self._folder, self._keys, self._with_derived(only),
        )  # fmt: skip
        self._check_cells(matrix)
        self._raise_problems()
        return matrix

    def _with_derived(self, patterns: list[str]) -> list[str]:
        """Extend patterns to the targets that flags such as --precision derive."""
        extended = list(patterns)
        for pattern in patterns:
            path, at, batch = pattern.partition("@")
            model, slash, name = path.rpartition("/")
            for original, labels in self._derived.items():
                if matches(original, [name]):
                    extended += [f"{model}{slash}{label}{at}{batch}" for label in labels]
        return list(dict.fromkeys(extended))

    def _problem(self, key: Key, message: str) -> None:
        if key[:1] == ["targets"] and key[2:] and key[2] in self._target_overrides:
            self._problems[f"{option(str(key[2]))}: {message}"] = 0
        elif key and key[0] in self._overrides:
            self._problems[f"{option(str(key[0]))}: {message}"] = 0
        else:
            self._problems[self._document.locate(key, message)] = self._document.line_of(key)
        if len(self._problems) >= _MOST_PROBLEMS:
            self._raise_problems()

    def _raise_problems(self) -> None:
        if self._problems:
            raise BadInputError(*sorted(self._problems, key=self._problems.__getitem__))

    def _validate(self, kind: type[M], value: Any, key: Key) -> M | None:
        try:
            return kind.model_validate(value, context={"folder": self._folder})
        except ValidationError as invalid:
            for error in invalid.errors():
                # A union adds the name of each alternative to the location.
                where = [p for p in error["loc"] if p not in ("int", "float", "str", "bool")]
                where = [p for p in where if not re.search(r"^(function|constrained)-|\[", str(p))]
                self._problem([*key, *where], _in_words(error, kind))
            return None

    def _check_runs(self, plain: dict[str, Any]) -> None:
        runs, last = str(plain.get("runs", Settings().runs)), str(plain.get("average_last"))
        if runs.isdecimal() and last.isdecimal() and int(last) > int(runs) > 0:
            self._problem(["average_last"], f"{last} is more than the {runs} `runs` that are made")

    def _entries(self, section: str) -> list[tuple[Key, Any]]:
        value = self._data.get(section)
        if isinstance(value, str) and section == "targets":
            value = value.split(",")
        entries = [] if value is None else listed(value)
        if not entries and (
            section == "models" or (section == "targets" and section in self._data)
        ):
            example = {"models": "resnet18", "targets": "ort-cpu"}[section]
            self._problem([section], f"expected at least one, as in `{section}: [{example}]`")
        self._within_limit(len(entries), [section])
        return [([section, number], entry) for number, entry in enumerate(entries)]

    def _named(
        self, section: str, entries: Iterator[tuple[Key, Any]], cells_each: int
    ) -> list[Any]:
        found: dict[str, Any] = {}
        for key, entry in entries:
            if entry.label.lower() in found:
                self._problem(key, f"two {section} are named {entry.label}; set `name` on one")
            found[entry.label.lower()] = entry
            self._keys[section, entry.label] = key
            self._within_limit(len(found) * cells_each, key)
        return list(found.values())

    def _within_limit(self, cells: int, key: Key) -> None:
        if cells > limits.CELLS:
            self._problem(key, f"this makes {cells:,} cells or more; the limit is {limits.CELLS:,}")
            self._raise_problems()

    def _models(self) -> Iterator[tuple[Key, ModelSpec]]:
        for key, entry in self._entries("models"):
            if self._model_overrides:
                with suppress(ValueError):  # validation says the same, with its line
                    entry = _merged(as_keys(entry), self._model_overrides)
            if not (model := self._validate(ModelSpec, entry, key)):
                continue
            self._within_limit(math.prod(map(len, model.axes.values())), [*key, "dims"])
            for sizes in itertools.product(*model.axes.values()):
                yield key, model.at(dict(zip(model.axes, sizes, strict=True)))

    def _targets(self) -> Iterator[tuple[Key, Target]]:
        seen: dict[str, Target] = {}
        for key, entry in self._entries("targets"):
            try:
                entry = parse_shorthand(entry) if isinstance(entry, str) else entry
            except ValueError as error:
                self._problem(key, str(error))
                continue
            targets = self._expanded(entry, key)
            if self._target_overrides and isinstance(entry, dict):
                originals, targets = targets, self._expanded(self._overridden(entry), key)
                for original in originals:
                    self._derived[original.label] = [
                        target.label
                        for target in targets
                        if self._without_overrides(target) == self._without_overrides(original)
                    ]
            for target in targets:
                # Entries that differed only in the overridden keys are now the same.
                if not self._target_overrides or seen.setdefault(target.label, target) is target:
                    yield key, target

    def _overridden(self, entry: dict[str, Any]) -> dict[str, Any]:
        if "rate" in self._target_overrides and "max" not in self._target_overrides["rate"]:
            entry = {key: value for key, value in entry.items() if key != "max_p99"}
        unserved = {"served": False} if entry.get("url") else {}
        return entry | self._target_overrides | unserved

    def _without_overrides(self, target: Target) -> dict[str, Any]:
        return target.model_dump(exclude={"name", *LIMITS, *self._target_overrides})

    def _expanded(self, entry: Any, key: Key) -> list[Target]:
        points = self._points(entry, key) if isinstance(entry, dict) else [entry]
        validated = (self._validate(Target, point, key) for point in points)
        return _with_unique_names([target for target in validated if target])

    def _points(self, entry: dict[str, Any], key: Key) -> list[dict[str, Any]]:
        axes = {name: listed(entry[name]) for name in AXES if name in entry}
        if "options" in entry:
            axes["options"] = [
                point
                for options in listed(entry["options"] or {})
                for point in (
                    self._product(options, [*key, "options"])
                    if isinstance(options, dict)
                    else [options]
                )
            ]
        points = [{**entry, **point} for point in self._product(axes, key)]
        searches = [point for point in points if str(point.get("rate")).lower() == "max"]
        for point in (point for point in points if searches and point not in searches):
            point.pop("max_p99", None)  # as in `rate: [10, max], max_p99: 50ms`
        is_mixed = {bool(point.get("served")) for point in points} == {False, True}
        for point, name in itertools.product(points if is_mixed else [], SERVER_KEYS):
            if not point["served"]:  # as in `served: [false, true], max_batch: 8`
                point.pop(name, None)
        may_repeat = searches or is_mixed
        return [p for at, p in enumerate(points) if not may_repeat or p not in points[:at]]

    def _product(self, axes: dict[str, Any], key: Key) -> list[dict[str, Any]]:
        values = [listed(value) for value in axes.values()]
        for name in (name for name in axes if axes[name] == []):
            self._problem([*key, name], "an empty list gives no target")
        self._within_limit(math.prod(map(len, values)), key)
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*values)]

    def _check_cells(self, matrix: Matrix) -> None:
        columns = sum(len(matrix.batch_sizes_of(model) or [1]) for model in matrix.models)
        self._within_limit(columns * len(matrix.targets), ["models"])
        # A misspelt exclusion would quietly run the very cell that it was to prevent.
        runtimes = registry.runtimes()
        known: dict[str, set[object]] = {"runtime": set(runtimes), "target": set(DEFAULT_TARGETS)}
        known["device"] = {device for runtime in runtimes.values() for device in runtime.devices}
        for target in matrix.targets:
            known["target"].update(facts_of("", None, target)["target"])
        known["model"] = {name for m in matrix.models for name in (m.label, m.label.split("[")[0])}
        for number, rule in enumerate(matrix.exclude):
            for key, names in known.items():
                patterns = [re.sub(r":\d+", "", pattern) for pattern in getattr(rule, key) or []]
                exempt = not patterns or (key == "target" and "targets" in self._overrides)
                if not exempt and not any(matches(name, patterns) for name in names):
                    hint = suggest(patterns[0], sorted(map(str, names)))
                    self._problem(["exclude", number, key], f"'{patterns[0]}' matches none; {hint}")
            if not all(re.fullmatch(r"[\d*?\[\]!-]+", size) for size in rule.batch_size or []):
                self._problem(["exclude", number, "batch_size"], "expected a number or a glob")
        if self._problems:
            return
        if all(matrix.why_skipped(m.label, size, target) for m, size, target in matrix.cells()):
            labels = [model.label for model in matrix.models] + [t.label for t in matrix.targets]
            if matrix.only:
                hint = suggest(matrix.only[0], labels)
                raise BadInputError(f"{option('only')} leaves no cell; {hint}")
            self._problem(["exclude"], "every cell is excluded")


def _merged(base: Any, extra: Any) -> Any:
    if extra is True and base:  # a flag only turns on what the matrix has not
        return base
    if isinstance(base, str) and isinstance(extra, Mapping) and extra.keys() & {"text", "label"}:
        base = {"file": base}  # `data` as a bare path
    if not isinstance(base, dict) or not isinstance(extra, Mapping):
        return extra
    return base | {key: _merged(base.get(key), value) for key, value in extra.items()}


def _with_unique_names(targets: list[Target]) -> list[Target]:
    """Make targets that share a `name` unique, by appending what differs between them."""
    if len(targets) < 2 or not targets[0].name:
        return targets
    parts = [{"runtime": t.runtime, "device": t.device, **t.differences()} for t in targets]
    shared = set.intersection(*(set(part.items()) for part in parts))
    return [
        target.replace(
            name=(
                "-".join(
                    [target.label, *(v for k, v in differences.items() if (k, v) not in shared)]
                )
            )
        )
        for target, differences in zip(targets, parts, strict=True)
    ]


def _in_words(error: Mapping[str, Any], kind: type[BaseModel]) -> str:
    if error["type"] == "extra_forbidden":
        inner = _NESTED.get(error["loc"][:-1], kind)
        fields = list((InputSpec if error["loc"][:-2] == ("inputs",) else inner).model_fields)
        keys = [*_SECTIONS, *fields] if kind is Settings else fields
        return f"unknown key; {suggest(str(error['loc'][-1]), keys)}"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing":
        return "this is missing"
    if error["input"] is None:
        return "has no value"
    message = error["msg"].replace("Input should be", "expected").replace("a valid ", "")
    message = re.sub(r", unable to parse.*|, got a number.*| or instance of \w+", "", message)
    message = message.replace("expected dictionary", "expected keys and values")
    return f"{message[0].lower()}{message[1:]}, not {str(error['input'])[:60]!r}"
