"""The ways in which a file of any format turns out not to hold a model."""

from pathlib import Path

from harness.protocol.failures import InvalidError


def check_present(path: Path, key: str) -> bytes:
    """Returns the file's first bytes."""
    if path.is_dir():
        raise InvalidError(f"{path.name} is a folder; name the file in it", key)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InvalidError(f"cannot read {path.name}: {error.strerror}", key) from error
    if not start:
        raise InvalidError(f"{path.name} is empty; export or download it again", key)
    if start.startswith(b"version https://git-lfs"):
        raise InvalidError(f"{path.name} is a Git LFS pointer; fetch it with `git lfs pull`", key)
    return start
