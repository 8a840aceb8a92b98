"""Find the files that a user's code reads: its own modules, and its data."""

import importlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any
from unittest.mock import patch

# These open their file in native code, which raises no audit event.
_NATIVE_READERS = (
    ("safetensors", "safe_open"), ("safetensors.torch", "safe_open"), ("torch.jit", "load"),
)  # fmt: skip
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/share")


class Reads:
    """Records the files imported and opened while `watching`, except installed libraries."""

    def __init__(self, with_torch: bool = False) -> None:
        self._native_readers = _NATIVE_READERS if with_torch else ()
        self._read: set[Path] = set()
        self._written: set[Path] = set()
        self._imported: set[str] = set()
        self._watching = self._hooked = False
        self.by_relative_path: set[Path] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._hooked:
            sys.addaudithook(self._audit)  # which cannot be removed
            self._hooked = True
        with ExitStack() as patches:
            for name, function in self._native_readers:
                if not hasattr(module := importlib.import_module(name), function):
                    continue  # PyTorch 2.16 has no TorchScript
                patches.enter_context(
                    patch.object(module, function, self._wrap_reader(module, function))
                )
            before, self._watching = set(sys.modules), True
            try:
                yield
            finally:
                self._watching = False
                self._imported |= sys.modules.keys() - before

    def modules(self) -> list[Path]:
        named = (getattr(sys.modules.get(name), "__dict__", {}) for name in self._imported)
        return not_installed({Path(namespace.get("__file__") or "") for namespace in named})

    def data(self) -> list[Path]:
        """List the data files that the code read and did not write itself."""
        compiled = {path for path in self._read if path.suffix == ".pyc"}
        return not_installed(self._read - self._written - compiled - set(self.modules()))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._watching:
            file, _, flags = arguments
            self._record(file, written=bool(flags & (os.O_WRONLY | os.O_CREAT)))

    def _wrap_reader(self, module: Any, function: str) -> Any:
        original = getattr(module, function)

        def noting(*arguments: Any, **named: Any) -> Any:
            self._record(next(iter([*arguments, *named.values()]), None), written=False)
            return original(*arguments, **named)

        return noting

    def _record(self, file: object, written: bool) -> None:
        if isinstance(file, str | bytes | os.PathLike):
            given = Path(os.fsdecode(file))
            path = Path(os.path.normpath(given.absolute()))
            (self._written if written else self._read).add(path)
            if not given.is_absolute():
                self.by_relative_path.add(path)


def imported_beside(script: Path) -> list[Path]:
    """List the modules of a script's own folder that it imports, also inside its functions."""
    finder = ModuleFinder([str(script.parent)])
    with suppress(SyntaxError):  # running it reports the error, with its line
        finder.run_script(str(script))
    files = {Path(vars(module)["__file__"] or "") for module in finder.modules.values()}
    return not_installed(files)


def in_view(file: Path, folder: Path) -> bool:
    """Return whether a file, and any link target, is under the folder and not hidden."""
    if not file.is_relative_to(folder):
        return False
    real, home = file.resolve(), folder.resolve()
    parts = [*file.relative_to(folder).parts, *real.parts[len(home.parts) :]]
    return real.is_relative_to(home) and not any(part.startswith(".") for part in parts)


def not_installed(paths: set[Path]) -> list[Path]:
    libraries = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    libraries += [Path(__file__).parents[1], *map(Path, _SYSTEM)]
    return sorted(
        path
        for path in paths
        if path.is_absolute()
        and not any(map(path.is_relative_to, libraries))
        and "site-packages" not in path.parts
        and os.access(path, os.R_OK)
        and path.is_file()
    )
