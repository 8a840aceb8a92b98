"""What holds for a model file of any format."""

from pathlib import Path

from harness import digests
from harness.build.requests import Description
from harness.matrix.axes import DeclaredInput
from harness.protocol.failures import InvalidError


def check_present(path: Path, key: str) -> bytes:
    """Check that a model file is readable and not a placeholder, and return its first bytes."""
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


def description_of(
    files: list[Path], weights: Path, inputs: list[DeclaredInput], precision: str, notes: list[str]
) -> Description:
    """Describe a model that is identified by the content of its files."""
    content = digests.of_files(files)
    return Description(
        inputs=inputs,
        precision=precision,
        content=content,
        identity=content,
        weights=weights.name,
        size_bytes=sum(file.stat().st_size for file in files),
        files=files,
        notes=notes,
    )
