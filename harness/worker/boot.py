"""Start a worker in any Python environment: `python -I boot.py JOB_FOLDER [MODULE]`."""

import importlib
import sys
import types
from pathlib import Path


def main() -> None:
    # Exposing this one package, and not its parent folder, hides the orchestrator's libraries.
    package = types.ModuleType("harness")
    package.__path__ = [str(Path(__file__).resolve().parent.parent)]
    sys.modules["harness"] = package
    module = sys.argv[2] if len(sys.argv) > 2 else "harness.worker.main"
    importlib.import_module(module).main(Path(sys.argv[1]))


if __name__ == "__main__":
    main()
