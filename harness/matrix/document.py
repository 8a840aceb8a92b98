"""Read YAML into plain values, remembering the line of each.

Built from the parser's events, so that no tag is ever constructed, limits apply before memory is
spent, and YAML 1.1's surprises (`no`, `010`, `1:30`, `1e-3`) do not arise.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.errors import BadInputError
from harness.matrix import limits

Key = Sequence[str | int]

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


@dataclass
class _Node:
    value: Any
    line: int
    children: dict[str | int, "_Node"] = field(default_factory=dict)
    size: int = 1  # values, with aliases expanded
    depth: int = 0
    quoted: bool = False


@dataclass
class Document:
    name: str
    data: Any
    problems: dict[str, int] = field(default_factory=dict)  # each with its line
    _root: _Node | None = None

    def locate(self, key: Key, message: str) -> str:
        """Format `file:line: key: message`, at the deepest part of the key that the file has."""
        node, shown = self._follow(key)
        place = f"{self.name}:{node.line}" if node else self.name
        return ": ".join(filter(None, [place, shown.lstrip("."), message]))

    def line_of(self, key: Key) -> int:
        """Return a key's line, or 0 if the matrix is not a file."""
        node, _ = self._follow(key)
        return node.line if node else 0

    def _follow(self, key: Key) -> tuple[_Node | None, str]:
        node, shown = self._root, ""
        for part in key:
            if node and part in node.children:
                node = node.children[part]
            elif node and isinstance(part, int):
                continue  # one value was given where a list is usual
            shown += f"[{part}]" if isinstance(part, int) else f".{part}"
        return node, shown


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}") from None
    if len(raw) > limits.FILE_BYTES:
        raise BadInputError(f"{path}: a matrix may be at most {limits.FILE_BYTES >> 20} MB")
    return parse_document(_decode(raw, path), str(path))


def parse_document(text: str, name: str) -> Document:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs
    builder = _Builder(name, yaml.parse(text, Loader=_LOADER))
    try:
        root = builder.document()
    except yaml.MarkedYAMLError as error:
        raise BadInputError(_syntax_problem(error, text, name)) from None
    except yaml.YAMLError:
        raise BadInputError(f"{name}: not a YAML file: it holds control characters") from None
    return Document(name, root and root.value, builder.problems, root)


def _decode(raw: bytes, path: Path) -> str:
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInputError(
            f"{path}:{line}: not UTF-8 text; save a matrix as UTF-8, or give a model file its "
            "usual suffix"
        ) from None
    return text.replace("\xa0", " ")  # as pasted from a web page


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    problem = str(error.problem)
    if re.match(r"[ -]*\t", line):
        problem = "a tab; YAML is indented with spaces"
    elif line.startswith("```"):
        problem = "a Markdown fence; remove the lines with backticks"
    elif "\\" in line and ("escape" in problem or "hex" in problem):
        problem = "a backslash inside double quotes; use single quotes or forward slashes"
    elif error.context and error.context_mark:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    return f"{name}:{number + 1}: {problem}"


def _scalar(event: yaml.ScalarEvent) -> Any:
    quoted = event.style or event.tag == "tag:yaml.org,2002:str"
    return event.value if quoted else unquoted(event.value)


def unquoted(text: str) -> Any:
    """Parse an unquoted YAML scalar."""
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


class _Builder:
    def __init__(self, name: str, events: Iterator[Any]) -> None:
        self.problems: dict[str, int] = {}
        self._name = name
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._values = 0

    def document(self) -> _Node | None:
        root = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 0)
                if root and node.value is not None:
                    raise self._error(node.line, "a second document; a matrix is one")
                root = root or node
        return root

    def _error(self, line: int, message: str) -> BadInputError:
        return BadInputError(*self.problems, f"{self._name}:{line}: {message}")

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"*{event.anchor} names no finished anchor; quote a glob")
            node = self._anchors[event.anchor]
            self._check_limits(node.size, depth + node.depth, line)
            return node
        if event.tag and not re.search(r":(str|int|float|bool|map|seq)$", event.tag):
            raise self._error(line, f"tags such as {event.tag} are not read")
        self._check_limits(1, depth, line)
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(_scalar(event), line, quoted=bool(event.style))
        elif isinstance(event, yaml.SequenceStartEvent):
            items = list(self._items(depth))
            node = _parent([item.value for item in items], line, dict(enumerate(items)))
        else:
            entries = self._entries(depth)
            node = _parent({key: item.value for key, item in entries.items()}, line, entries)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _check_limits(self, values: int, depth: int, line: int) -> None:
        self._values += values
        if self._values > limits.VALUES:
            raise self._error(line, f"more than {limits.VALUES:,} values, with aliases expanded")
        if depth > limits.NESTING:
            raise self._error(line, f"nested more than {limits.NESTING} deep")

    def _items(self, depth: int) -> Iterator[_Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _entries(self, depth: int) -> dict[str | int, _Node]:
        entries: dict[str | int, _Node] = {}
        merged: dict[str | int, _Node] = {}
        items = self._items(depth)
        for key in items:
            item, name = next(items), str(key.value)
            if name == "<<" and (item.children or not key.quoted):
                for source in item.children.values() if isinstance(item.value, list) else [item]:
                    if not isinstance(source.value, dict):
                        raise self._error(key.line, "<< merges mappings only")
                    merged = source.children | merged
            elif name in entries:
                first = entries[name].line
                self.problems[f"{self._name}:{key.line}: {name}: repeats line {first}"] = key.line
            else:
                entries[name] = _Node(item.value, key.line, item.children, item.size, item.depth)
        return merged | entries


def _parent(value: Any, line: int, children: dict[str | int, _Node]) -> _Node:
    size = 1 + sum(child.size for child in children.values())
    depth = 1 + max((child.depth for child in children.values()), default=0)
    return _Node(value, line, children, size, depth)
