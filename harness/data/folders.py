"""Read samples from a folder: of classes, of annotated pictures, or of queries and a corpus."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from harness import digests
from harness.data import columns, tables
from harness.data.samples import (
    Kind,
    Sample,
    Samples,
    Wanted,
    given,
    is_unreadable_medium,
    kind_of_file,
)
from harness.matrix.models import DataSpec
from harness.protocol.failures import InvalidError

_SPLIT = re.compile(
    r"(val|valid|validation|dev|eval|test|testing|train|training)\d*", re.IGNORECASE
)
_SPLIT_ORDER = ("val", "valid", "validation", "dev", "eval", "test", "testing", "train", "training")
_MASK_FOLDERS = ("masks", "annotations", "labels")
_WORDNET_ID = re.compile(r"n\d{8}(?=_)")


def read(spec: DataSpec, wanted: Wanted) -> Samples:
    path = spec.file
    if (path / "corpus.jsonl").is_file() and (path / "qrels").is_dir():
        return _beir(path)
    for name in ("metadata.csv", "metadata.jsonl", "metadata.parquet"):
        if (path / name).is_file():
            samples = columns.read(spec.replace(file=path / name), wanted)
            return replace(samples, summary=f"in {name}, {samples.summary}")
    documents = [
        file for folder in (path, path / "annotations") for file in sorted(folder.glob("*.json"))
    ]
    # COCO's own folder also has captions and key points, and a file for each split.
    for file in sorted(documents, key=lambda f: ("instances" not in f.name, "val" not in f.name)):
        if is_coco(file):
            return coco(file)
    if annotated := _annotated_pictures(path, wanted.task):
        return annotated
    if split := _split_in(path):
        samples = read(spec.replace(file=split), wanted)
        return replace(samples, summary=f"in {split.name}/, {samples.summary}")
    return _classes(path)


def unlabelled_pictures(path: Path) -> Samples:
    """Give a file, or each file that lies directly in a folder, to be tried as a picture."""
    files = digests.visible_files(path) if path.is_dir() else [path]
    return Samples("image", False, (Sample(f.name, f.name, given(f)) for f in files), "")


def _subfolders(path: Path) -> list[Path]:
    return sorted(
        (f for f in path.iterdir() if f.is_dir() and not _is_hidden(f.name)), key=lambda f: f.name
    )


def _split_in(path: Path) -> Path | None:
    """Choose the split that is meant for evaluation, where the subfolders are splits."""
    names = {folder: _SPLIT.fullmatch(folder.name) for folder in _subfolders(path)}
    splits = {
        folder: _SPLIT_ORDER.index(found[1].lower()) for folder, found in names.items() if found
    }
    # One class among others may be called "train" or "test".
    are_splits = len(splits) == len(names) or (len(splits) > 1 and all(map(_subfolders, splits)))
    return min(splits, key=splits.__getitem__) if splits and are_splits else None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _media(folder: Path, passed_over: Counter[str]) -> list[Path]:
    """List the pictures and sounds beneath a folder, and count those that cannot be decoded."""
    found = []
    for file in sorted(folder.rglob("*")):
        if any(map(_is_hidden, file.relative_to(folder).parts)) or file.is_dir():
            continue
        if kind_of_file(file.name):
            found.append(file)
        elif is_unreadable_medium(file.name):
            passed_over[f"{file.suffix.lower()} files, which cannot be read"] += 1
    return found


def _samples(path: Path, files: list[Path], label: Callable[[Path], Any]) -> Iterator[Sample]:
    for file in files:
        name = file.relative_to(path).as_posix()
        yield Sample(name, name, given(file), label(file))


def _classes(path: Path) -> Samples:
    passed_over, folders = Counter[str](), [folder.name for folder in _subfolders(path)]
    files = _media(path, passed_over)
    kinds = Counter[Kind](kind for file in files if (kind := kind_of_file(file.name)))
    if not files:
        others = "".join(f"; it has {count:,} {what}" for what, count in passed_over.items())
        raise InvalidError(f"{path.name} holds no samples that can be read{others}", "data")
    kind, count = kinds.most_common(1)[0]
    passed_over["files of another kind"] = len(files) - count
    files = [file for file in files if kind_of_file(file.name) == kind]
    what = "pictures" if kind == "image" else "clips"
    if not folders:
        by_name = all(_WORDNET_ID.match(file.name) for file in files)
        stream = _samples(
            path, files, lambda file: file.name.partition("_")[0] if by_name else None
        )
        summary = (
            f"the {what} are labelled by their names" if by_name else f"the {what} have no labels"
        )
        return Samples(kind, by_name, stream, summary, passed_over=passed_over)
    for loose in (file for file in files if file.parent == path):
        problem = f"{loose.name} lies beside the class folders of {path.name}; move it into one"
        raise InvalidError(problem, "data")
    stream = _samples(path, files, lambda file: file.relative_to(path).parts[0])
    summary = f"the {what} are labelled by their {len(folders)} folders"
    return Samples(kind, True, stream, summary, folders=folders, passed_over=passed_over)


def _annotated_pictures(path: Path, task: str | None) -> Samples | None:
    """Read YOLO's labels or masks from a folder beside `images`. Boxes may lie among them too."""
    homes = [folder for folder in (path, *path.parents[:2]) if (folder / "images").is_dir()]
    pictures, places = path, [path] if task == "detection" else []
    if homes and (path == homes[0] or path.is_relative_to(homes[0] / "images")):
        top = homes[0] / "images"
        pictures = (_split_in(top) or top) if path == homes[0] else path
        places += [homes[0] / name / pictures.relative_to(top) for name in _MASK_FOLDERS]
    if not (places := [place for place in places if place.is_dir()]):
        return None
    passed_over = Counter[str]()
    files = [file for file in _media(pictures, passed_over) if kind_of_file(file.name) == "image"]
    for place, suffix in product(places, (".txt", ".png")):
        labels = {f: (place / f.relative_to(pictures)).with_suffix(suffix) for f in files}
        if (place, suffix) == (path, ".png") or not any(map(Path.is_file, labels.values())):
            continue
        summary = f"the pictures are in {pictures.name}/, with their labels in {place.name}/"
        read_label = _yolo_boxes if suffix == ".txt" else _existing_mask
        stream = _samples(pictures, files, lambda file: read_label(labels[file]))  # noqa: B023
        if suffix == ".png":
            return Samples("image", True, stream, summary, "segmentation", passed_over=passed_over)
        names = _yolo_names([place, path, *homes[:1], *(home.parent for home in homes[:1])])
        return Samples(
            "image", True, stream, summary, "detection", class_names=names, passed_over=passed_over
        )
    return None


def _existing_mask(file: Path) -> Path:
    if not file.is_file():
        raise InvalidError(f"the mask {file.name} is missing from {file.parent.name}/", "data")
    return file


def _yolo_boxes(file: Path) -> dict[str, Any]:
    """A line is a class with a centre and a size, or with a polygon. No file means no objects."""
    classes, boxes = [], []
    lines = (
        file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        if file.is_file()
        else []
    )
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
        name, *rest = line.split()
        try:
            values = list(map(float, rest))
        except ValueError:
            values = []
        if (
            len(values) < 4
            or len(values) % 2
            or not all(-0.01 <= value <= 1.01 for value in values)
        ):
            problem = "expected a class, then x, y, width and height as shares of the picture"
            raise InvalidError(f"{file.name}, line {number}: {problem}", "data")
        xs, ys = values[::2], values[1::2]
        if len(values) == 4:
            xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
        classes.append(name)
        boxes.append([min(xs), min(ys), max(xs), max(ys), 0])
    return {"classes": classes, "boxes": boxes}


def _yolo_names(folders: list[Path]) -> list[str] | None:
    for folder in folders:
        for file in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
            try:
                settings = yaml.safe_load(file.read_bytes())
            except yaml.YAMLError:
                continue
            if isinstance(settings, dict) and (names := settings.get("names")):
                return [
                    str(name)
                    for name in (
                        [names[k] for k in sorted(names)] if isinstance(names, dict) else names
                    )
                ]
        for file in filter(Path.is_file, (folder / "classes.txt", folder / "obj.names")):
            return file.read_text(encoding="utf-8-sig", errors="replace").strip().splitlines()
    return None


def is_coco(file: Path) -> bool:
    try:
        whole = tables.document(file)
    except UnicodeDecodeError:
        return False
    return isinstance(whole, dict) and {"images", "annotations", "categories"} <= whole.keys()


def coco(file: Path) -> Samples:
    """Read COCO's JSON. Its pictures are looked for beside it, and then in the folder above."""
    whole, passed_over = tables.document(file), Counter[str]()
    try:
        names = {category["id"]: category["name"] for category in whole["categories"]}
        labels: dict[Any, dict[str, Any]] = {
            p["id"]: {"classes": [], "boxes": []} for p in whole["images"]
        }
        sizes = {p["id"]: [p["width"], p["height"]] * 2 for p in whole["images"]}
        for annotation in (a for a in whole["annotations"] if a["image_id"] in labels):
            (x, y, width, height), picture = annotation["bbox"], annotation["image_id"]
            corners = zip([x, y, x + width, y + height], sizes[picture], strict=True)
            labels[picture]["classes"].append(names[annotation["category_id"]])
            labels[picture]["boxes"].append(
                [*(at / side for at, side in corners), int(annotation.get("iscrowd", 0))]
            )
        pictures = {p["id"]: p["file_name"].replace("\\", "/") for p in whole["images"]}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InvalidError(
            f"{file.name} is not laid out as COCO's boxes are: {error!r}", "data"
        ) from None
    near = [file.parent, file.parent.parent]
    homes = [home for top in near for home in (top, *top.glob("*/"), *top.glob("images/*/"))]
    some = list(pictures.values())[:200]
    # Splits may use the same file names, so the annotations' own name and place break a tie.
    fits = {
        home: (
            sum((home / name).is_file() for name in some),
            home.name in file.stem,
            home.is_relative_to(file.parent),
        )
        for home in homes
    }
    home, *tied = [home for home, fit in fits.items() if fit == max(fits.values())]
    if tied and fits[home][0]:
        problem = f"both {home.name}/ and {tied[0].name}/ hold pictures by the names in {file.name}"
        raise InvalidError(f"{problem}; move it into the right one", "data")
    present = {picture: name for picture, name in pictures.items() if (home / name).is_file()}
    if not present:
        raise InvalidError(f"found none of {file.name}'s pictures in or beside its folder", "data")
    passed_over["pictures that are missing"] = len(pictures) - len(present)
    stream = (
        Sample(name, name, given(home / name), labels[picture]) for picture, name in present.items()
    )
    summary = f"the pictures are in {home.name}/, with the boxes of {file.name}"
    ordered = [names[number] for number in sorted(names)]
    return Samples(
        "image", True, stream, summary, "detection", folders=ordered, passed_over=passed_over
    )


def _beir(path: Path) -> Samples:
    """Give a pair for each judgement of the test split, or else of the first that there is."""
    splits = sorted(
        (path / "qrels").glob("*.tsv"), key=lambda file: (file.stem != "test", file.stem)
    )
    if not splits or not (path / "queries.jsonl").is_file():
        raise InvalidError(f"{path.name} needs queries.jsonl, and a .tsv in qrels/", "data")

    def texts(name: str) -> Iterator[tuple[str, str]]:
        for _, row in tables.rows(path / name):
            yield (
                str(row.get("_id", row.get("id"))),
                f"{row.get('title') or ''} {row.get('text') or ''}".strip(),
            )

    def stream() -> Iterator[Sample]:
        judgements = [
            (place, [*row.values()]) for place, row in tables.rows(splits[0], has_header=False)
        ]
        queries = dict(texts("queries.jsonl"))
        judged = {values[-2] for _, values in judgements if values[1:]}
        passages = {name: text for name, text in texts("corpus.jsonl") if name in judged}
        for number, (place, values) in enumerate(judgements):
            if len(values) < 3:
                raise InvalidError(f"{place} does not name a query, a passage and a score", "data")
            if values[0] in queries and values[-2] in passages:
                pair = queries[values[0]], passages[values[-2]]
                yield Sample(place, digests.of_values(*pair), given(*pair), values[-1])
            elif number or values[-1].isdecimal():  # and so it is no header
                passed_over["judgements of a query or a passage that is missing"] += 1

    passed_over = Counter[str]()
    summary = f"the queries are judged in qrels/{splits[0].name}"
    return Samples(
        "text",
        True,
        stream(),
        summary,
        corpus=lambda: (text for _, text in texts("corpus.jsonl")),
        passed_over=passed_over,
    )
