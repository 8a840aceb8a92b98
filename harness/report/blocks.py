"""Render headings, lists and tables for a terminal or as Markdown, with all text escaped."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.text import Text

from harness.report.wording import UNKNOWN, plain

_GAP = 2
_INDENT = 4
_MARKUP = re.compile(
    r"[\\`*|~$#>]"
    r"|\[(?!\d+\](?![(\[:]))"  # a footnote's number is no link
    r"|(?<![^\W_])_|_(?![^\W_])"  # inside a word it is no emphasis
    r"|:(?=//)|(?<=www)\.|@"  # bare links
)


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Items:
    """Holds short paragraphs, each after its label."""

    items: list[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    keys: int = 1  # the columns that name a row, repeated where a narrow terminal splits the table
    numeric: bool = True
    styles: dict[tuple[int, int], str] = field(default_factory=dict)  # by row and column

    def without_unknown_columns(self) -> "Table":
        kept = [
            number
            for number in range(len(self.header))
            if number < self.keys or any(row[number] != UNKNOWN for row in self.rows)
        ]
        header, *rows = ([row[number] for number in kept] for row in (self.header, *self.rows))
        return Table(self.caption, header, rows, self.keys, self.numeric)


Block = Heading | Items | Table


def print_blocks(blocks: Iterable[Block], console: Console) -> None:
    for number, block in enumerate(blocks):
        if number:
            console.print()
        if isinstance(block, Heading):
            _print_wrapped(_text(block.text, console, "bold underline"), console)
        elif isinstance(block, Items):
            for label, content in block.items:
                _print_item(label, content, console)
        else:
            _print_wrapped(_text(block.caption, console, "italic"), console)
            _print_table(block, console)


def _print_item(label: str, content: str, console: Console) -> None:
    """A command that ends the advice on what is next stays on one line, so it can be pasted."""
    words, marker, command = (
        content.partition(": harness ") if label == "Next:" else (content, "", "")
    )
    bold = _text(label, console, "bold")
    _print_wrapped(Text.assemble(bold, " ", _text(words + marker[:1], console)), console)
    if command:
        console.print(_text(f"{' ' * _INDENT}harness {command}", console), soft_wrap=True)


def _text(content: str, console: Console, style: str = "") -> Text:
    shown = plain(content).encode(console.encoding, "backslashreplace")
    return Text(shown.decode(console.encoding), style)


def _print_wrapped(text: Text, console: Console) -> None:
    lines = [text]
    if text.cell_len > console.width:
        lines = list(text.wrap(console, max(1, console.width - _INDENT), overflow="fold"))
    for number, line in enumerate(lines):
        line.rstrip()
        console.print(Text(" " * _INDENT if number else "") + line, soft_wrap=True)


def _print_table(table: Table, console: Console) -> None:
    rows = [[_text(entry, console, "bold") for entry in table.header]]
    rows += [
        [
            _text(entry, console, table.styles.get((row, index), ""))
            for index, entry in enumerate(entries)
        ]
        for row, entries in enumerate(table.rows)
    ]
    widths = [max(entry.cell_len for entry in column) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], console.width // 2)
    for part, columns in enumerate(_split_columns(widths, table.keys, console.width)):
        if part:
            console.print()
        for entries in rows:
            shown = [entries[index].copy() for index in columns]
            if not any(shown[table.keys :]):
                continue
            if shown[0].cell_len > widths[0]:  # a long name gets a line of its own
                _print_wrapped(shown[0], console)
                shown[0] = Text()
            for index, entry in zip(columns, shown, strict=True):
                is_number = table.numeric and index >= table.keys
                entry.align("right" if is_number else "left", widths[index])
            _print_wrapped(Text(" " * _GAP).join(shown), console)


def _split_columns(widths: list[int], keys: int, room: int) -> Iterator[list[int]]:
    """Split the columns into as many groups as it takes to fit the width."""
    part = list(range(keys))
    for column in range(keys, len(widths)):
        if len(part) > keys and sum(widths[index] + _GAP for index in part) + widths[column] > room:
            yield part
            part = list(range(keys))
        part.append(column)
    yield part


def markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_markdown, blocks)) + "\n"


def _markdown(block: Block) -> str:
    if isinstance(block, Heading):
        return f"## {escaped(block.text)}"
    if isinstance(block, Items):
        return "\n".join(f"- **{escaped(label)}** {escaped(text)}" for label, text in block.items)
    rule = [
        "---:" if block.numeric and index >= block.keys else "---"
        for index in range(len(block.header))
    ]
    rows = [
        [
            f"**{escaped(entry)}**"
            if "bold" in block.styles.get((row, index), "")
            else escaped(entry)
            for index, entry in enumerate(entries)
        ]
        for row, entries in enumerate(block.rows)
    ]
    lines = (f"| {' | '.join(row)} |" for row in ([*map(escaped, block.header)], rule, *rows))
    return "\n".join([escaped(block.caption), "", *lines])


def escaped(text: str) -> str:
    line = " ".join(plain(text).split()).replace("&", "&amp;").replace("<", "&lt;")
    return _MARKUP.sub(r"\\\g<0>", line)
