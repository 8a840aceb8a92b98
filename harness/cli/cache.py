"""`harness cache`"""

from collections import defaultdict
from contextlib import nullcontext
from enum import StrEnum
from typing import Annotated

import typer

from harness.errors import BadInputError, suggest


class Action(StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
    kinds: Annotated[
        list[str] | None,
        typer.Argument(help="Only these kinds, as listed: environment, host, ..."),
    ] = None,
) -> None:
    """List or clear the stored exports, inputs, environments and hosts."""
    from harness.system.lock import machine_reserved
    from harness.system.progress import shown

    # A running command uses its entries until it ends.
    with (
        shown() as progress,
        machine_reserved(progress) if action is Action.CLEAR else nullcontext(),
    ):
        _perform(action, kinds)


def _perform(action: Action, kinds: list[str] | None) -> None:
    from rich.filesize import decimal

    from harness.system.cache import default_root
    from harness.system.cache_entries import remove, stored

    root = default_root()
    entries = stored(root)
    present = sorted({entry.kind for entry in entries})
    if unknown := [kind for kind in kinds or [] if kind not in present]:
        raise BadInputError(*(f"the cache has no '{k}'; {suggest(k, present)}" for k in unknown))
    entries = [entry for entry in entries if not kinds or entry.kind in kinds]

    if action is Action.CLEAR:
        kept = [entry for entry in entries if not remove(entry)]
        freed = sum(entry.size_bytes for entry in entries if entry not in kept)
        print(f"removed {_entries(len(entries) - len(kept))}, {decimal(freed)}, from {root}")
        for entry in kept:
            typer.echo(f"error: {entry.folder} is in use, or cannot be deleted", err=True)
        raise typer.Exit(1 if kept else 0)

    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for entry in entries:
        rows[entry.kind, entry.about].append(entry.size_bytes)
    for (kind, about), sizes in sorted(rows.items()):
        print(f"{kind:<16}{_entries(len(sizes)):>12}{decimal(sum(sizes)):>12}  {about}".rstrip())
    total = sum(entry.size_bytes for entry in entries)
    print(f"{_entries(len(entries))}, {decimal(total)}, in {root}")


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"
