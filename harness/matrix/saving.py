"""Write a matrix back as YAML that repeats the run, with no absolute path or secret in it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from harness.matrix.document import unquoted
from harness.matrix.matrix import Matrix
from harness.matrix.targets import DURATIONS, from_home, is_archive


def as_data(matrix: Matrix, spell: Callable[[Path], str]) -> dict[str, Any]:
    """Return the matrix with its axes expanded, and each path written by `spell`."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "name" else plain(item) for key, item in value.items()}
        if isinstance(value, tuple) and isinstance(value[0], Path):
            return f"{spell(value[0])}:{value[1]}"
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, str):
            return re.sub(r"(?<=://)[^/@\s]+@", "", value)  # credentials in a URL
        return spell(value) if isinstance(value, Path) else value

    targets = [
        {"name": target.label, "device": target.device, **target.model_dump(exclude_defaults=True)}
        for target in matrix.targets
    ]
    for target in (target for target in targets if "packages" in target):
        target["packages"] = [Path(p) if is_archive(p) else p for p in target["packages"]]
    for target in (target for target in targets if "options" in target):
        target["options"] = {key: from_home(value) for key, value in target["options"].items()}
    for target in targets:
        target |= {key: f"{target[key]!r}ms" for key in DURATIONS if key in target}
    data = {
        "models": [model.as_entry() for model in matrix.models],
        "batch_sizes": matrix.batch_sizes,
        "targets": [_shortest(target) for target in targets],
        "exclude": [rule.model_dump(exclude_none=True) for rule in matrix.exclude] or None,
        **matrix.settings.model_dump(),
    }
    return {key: plain(value) for key, value in data.items() if value is not None}


def as_yaml(matrix: Matrix, folder: Path) -> str:
    """Return the matrix as YAML, for a file that will be saved in `folder`."""
    data = as_data(matrix, lambda path: portable(path, folder))
    return yaml.dump(
        data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )


class _Dumper(yaml.SafeDumper):
    """Quotes strings that the matrix reader would parse as something else, such as 1e-4."""

    def represent_text(self, text: str) -> yaml.Node:
        plain = unquoted(text) == text and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = text.isprintable()  # a no-break space is read as a space
        super().write_double_quoted(text, split)
        self.allow_unicode = True


_Dumper.add_representer(str, _Dumper.represent_text)


def portable(path: Path, folder: Path) -> str:
    folder, home = folder.resolve(), Path.home()
    if path.is_relative_to(home) and not folder.is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"  # a relative path would name the user
    try:
        relative = Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # another drive
        relative = path.name
    return relative if "/" in relative else f"./{relative}"


def _shortest(target: dict[str, Any]) -> str | dict[str, Any]:
    shorthand = f"{target['runtime']}-{target['device']}"
    if target.keys() == {"name", "runtime", "device"} and target["name"] == shorthand:
        return shorthand
    return {key: target[key] for key in ("name", "runtime", "device")} | target
