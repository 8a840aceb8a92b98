"""Start a worker in any Python environment: `python -I boot.py JOB_FOLDER [MODULE]`."""

import importlib
import json
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class Mounts:
    """Imports single packages by path, so that the libraries beside them stay hidden."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def main() -> None:
    folder = Path(sys.argv[1])
    mount = json.loads((folder / "job.json").read_bytes()).get("mount", {})
    sys.meta_path.insert(0, Mounts({**mount, "harness": str(Path(__file__).resolve().parents[2])}))
    module = sys.argv[2] if len(sys.argv) > 2 else "harness.worker.main"
    importlib.import_module(module).main(folder)


if __name__ == "__main__":
    main()
