"""Input tensors: the user's data where there is any, and otherwise valid seeded values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness import digests
from harness.build.requests import MadeInputs, MakeInputs
from harness.data import values as data
from harness.matrix import limits
from harness.matrix.axes import BATCH, DeclaredInput, Input, StoredRows
from harness.protocol.tensors import Array, Inputs
from harness.tensors import Batch, Tensor
from harness.worker import tensors

_CHUNK = 2**20  # elements made at a time, so that memory does not grow with the tensor
_PROMPT_STEP = 17  # tokens between the starts of two prompts of a batch
_WORDS = np.array(["the", "a", "model", "runs", "fast", "slow", "on", "this", "machine"], object)


@dataclass(frozen=True)
class Values:
    chunks: Iterator[Array]  # together, the tensor's elements in row-major order
    origin: str


def make(task: MakeInputs, out: Path) -> MadeInputs:
    """Write the timed batch, from the sample's first rows, and batches of the whole sample."""
    feed, dims = Feed(task.inputs, task.seed), task.dims
    sample, step = feed.sample(dims), feed.rows_at_once(dims)
    timed, origins = _write_batch(feed, dims, sorted(sample)[:step], out, "input")
    size = sum((out / tensor.file).stat().st_size for tensor in timed.inputs)
    count = len(sample) if task.checked and sample[1:] else 0
    others = [
        _write_batch(feed, dims, sample[start : start + step], out, f"rows_{start}")[0]
        for start in range(0, count, step)[: max(1, limits.CHECKED_BYTES // max(1, size))]
    ]
    return MadeInputs(timed=timed, others=others, origins=origins)


def _write_batch(
    feed: "Feed", dims: dict[str, int], rows: list[int], out: Path, stem: str
) -> tuple[Batch, dict[str, str]]:
    written, origins = [], {}
    for number, item in enumerate(feed.inputs):
        name, dtype, file = item.declared.name, item.declared.dtype, Path(f"{stem}_{number}.bin")
        values = feed.values(item, dims, rows)
        if dtype == "string":
            tensors.write(name, _join_chunks(values, item, dims), out / file)
        else:
            with (out / file).open("wb") as stream:
                for chunk in values.chunks:
                    stream.write(chunk.tobytes())
        written.append(Tensor(name=name, dtype=dtype, shape=item.shape(dims), file=file))
        origins[name] = values.origin
    return Batch(inputs=written, rows=rows), origins


def arrays(inputs: list[Input], dims: dict[str, int], seed: int) -> Inputs:
    """Make one batch in memory."""
    feed = Feed(inputs, seed)
    return feed.arrays(dims, feed.sample(dims))


class Feed:
    """Makes batches of a model's inputs. `rows` are indices into the user's data."""

    def __init__(self, inputs: list[Input], seed: int) -> None:
        self.inputs, self._seed = inputs, seed
        self._by_row = [item for item in inputs if item.declared.row_axis is not None]
        self._data: dict[str, Any] = {}  # by input: its array, or its folder of images

    def sample(self, dims: dict[str, int] | None = None) -> list[int]:
        """Return the sampled rows. With `dims`, prefer the pictures that have those sizes."""
        rows = self._by_row[0].declared.rows if self._by_row else []
        for item in self._by_row:
            if dims and item.declared.timed:
                stored = _find_stored_rows(item, dims)
                return rows[: stored.shape[0]] if stored else []
            if dims and item.declared.layout:
                sides = slice(2, 4) if item.declared.layout == "nchw" else slice(1, 3)
                size = tuple(item.shape(dims)[sides])
                if all(isinstance(axis, str) for axis in item.axes[sides]):
                    pairs = zip(rows, item.declared.image_sizes, strict=True)
                    return [row for row, image_size in pairs if image_size == size] or rows
        return rows

    def rows_at_once(self, dims: dict[str, int]) -> int:
        sizes = (item.shape(dims)[item.declared.row_axis or 0] for item in self._by_row)
        return max(1, min(sizes, default=dims.get(BATCH, 1)))

    def arrays(self, dims: dict[str, int], rows: list[int], turn: int = 0) -> Inputs:
        """Make one batch. Each `turn` gives different random values."""
        return {
            item.declared.name: _join_chunks(self.values(item, dims, rows, turn), item, dims)
            for item in self.inputs
        }

    def values(self, item: Input, dims: dict[str, int], rows: list[int], turn: int = 0) -> Values:
        declared, spec, shape = item.declared, item.spec, item.shape(dims)
        if stored := _find_stored_rows(item, dims):
            chosen = np.resize(rows, shape[0])
            return Values(iter([stored_rows(stored, declared.dtype, chosen)]), str(declared.origin))
        if declared.name not in self._data:
            self._data[declared.name] = _open_data(item)
        given = self._data[declared.name]
        if spec.images:
            return _images(item, given, shape, rows)
        if given is not None and (spec.file or given.ndim):
            return _rows(item, given, shape, rows)
        if given is not None:
            value = data.cast(given, declared.dtype, declared.name, "value")
            return _constant(value, shape, f"the value {spec.value}")
        dtype = data.numpy_type(declared.dtype)
        if not spec.range and declared.fill in ("ones", "zeros") and declared.dtype != "string":
            return _constant(np.array(declared.fill == "ones").astype(dtype), shape, declared.fill)
        if not spec.range and declared.fill == "length" and declared.length is not None:
            length = dims[declared.length] if isinstance(declared.length, str) else declared.length
            length = min(length, (declared.index_bound or length + 1) - 1)
            value = data.cast(np.array(length), declared.dtype, declared.name, "value")
            return _constant(value, shape, f"the full length, {declared.length}")
        if declared.text and not spec.range:
            has_room = shape[1] > sum(map(len, declared.around_text))
            origin = "a short story" if has_room else "the end of the chat template, cut short"
            return Values(iter([_prompts(declared, *shape).astype(dtype)]), origin)
        # Seeded by name, so that adding an input leaves the others as they were.
        entropy = int(digests.of_values(self._seed, turn, declared.name), 16)
        return _random(item, shape, np.random.Generator(np.random.PCG64(entropy)))


def _prompts(declared: DeclaredInput, count: int, length: int) -> Array:
    """Cut prompts from the text. One that is too short for its chat template keeps the end."""
    before, after = (np.tile(np.array(part, int), (count, 1)) for part in declared.around_text)
    room = max(0, length - before.shape[1] - after.shape[1])
    positions = np.add.outer(np.arange(count) * _PROMPT_STEP, np.arange(room))
    return np.hstack([before, np.take(declared.text, positions, mode="wrap"), after])[:, -length:]


def stored_rows(stored: StoredRows, dtype: str, rows: Array) -> Array:
    mapped = np.memmap(stored.file, data.numpy_type(dtype), "r", shape=tuple(stored.shape))
    return np.array(mapped[rows])


def _find_stored_rows(item: Input, dims: dict[str, int]) -> StoredRows | None:
    """Find the preprocessed samples of the model's `data` that have these sizes."""
    timed = item.declared.timed
    return next(
        (s for s in timed if all(dims.get(n, size) == size for n, size in s.dims.items())), None
    )


def _open_data(item: Input) -> Any:
    if not item.spec.images:
        return data.given(item.declared.name, item.spec)
    from harness.data.images import Folder  # only pictures pay for importing Pillow

    return Folder(item.declared.name, item.spec.images)


def _join_chunks(values: Values, item: Input, dims: dict[str, int]) -> Array:
    nothing = np.empty(0, data.numpy_type(item.declared.dtype))
    return np.concatenate([nothing, *map(np.ravel, values.chunks)]).reshape(item.shape(dims))


def _chunk_sizes(shape: list[int]) -> Iterator[int]:
    total = math.prod(shape)
    return (min(_CHUNK, total - start) for start in range(0, total, _CHUNK))


def _constant(value: Array, shape: list[int], origin: str) -> Values:
    return Values((np.repeat(value, count) for count in _chunk_sizes(shape)), origin)


def _random(item: Input, shape: list[int], random: np.random.Generator) -> Values:
    declared, bounds, counts = item.declared, item.spec.range, _chunk_sizes(shape)
    dtype = data.numpy_type(declared.dtype)
    match data.kind(dtype):
        case "string":
            return Values((random.choice(_WORDS, count) for count in counts), "random words")
        case "bool":
            return Values((random.random(count) < 0.5 for count in counts), "random booleans")
        case "integer":
            rows = min(declared.index_bound or 2, np.iinfo(dtype).max + 1)
            first, end = map(int, bounds or (0, rows))
            integers = (random.integers(first, end, count, dtype) for count in counts)
            return Values(integers, f"uniform integers in [{first}, {end})")
    if declared.fill == "normal" and not bounds:
        normal = (random.standard_normal(count).astype(dtype) for count in counts)
        return Values(normal, "standard normal")
    low, high = bounds or (0, 1)
    top = np.nextafter(dtype.type(high), dtype.type(low))  # rounding must not reach `high`
    uniform = (np.minimum(random.uniform(low, high, count).astype(dtype), top) for count in counts)
    return Values(uniform, f"uniform in [{low:g}, {high:g})")


def _rows(item: Input, given: Array, shape: list[int], rows: list[int]) -> Values:
    """Repeat the given rows until they fill the batch."""
    name, spec = item.declared.name, item.spec
    axis = item.declared.row_axis or (item.axes.index(BATCH) if BATCH in item.axes else 0)
    array = data.as_rows(given, name, spec, shape, axis)
    if shape and array.shape[axis]:
        numbers = range(shape[axis]) if item.declared.row_axis is None else rows
        array = data.take(array, np.resize(numbers, shape[axis]) % array.shape[axis], axis)
    array = data.cast(array, item.declared.dtype, name, "file" if spec.file else "value")
    return Values(iter([array]), f"from {spec.file.name}" if spec.file else "the given values")


def _images(item: Input, folder: Any, shape: list[int], rows: list[int]) -> Values:
    from harness.data import images

    declared, spec = item.declared, item.spec
    assert declared.layout and spec.images
    layout, sides = declared.layout, images.AXES[declared.layout][1:]

    def row(number: int) -> Array:
        pixels = images.pixels(folder.picture(number), spec, layout, shape)
        if "int" in declared.dtype:
            pixels = pixels.round().astype(np.int64)
        return data.cast(pixels, declared.dtype, declared.name, "images")

    origin, size = f"images from {spec.images.name}", tuple(shape[axis] for axis in sides)
    free = all(isinstance(item.axes[axis], str) for axis in sides) and size in declared.image_sizes
    if not free and set(declared.image_sizes) != {size}:
        origin += ", resized"
    if not spec.mean and not spec.scale:
        origin += ", with pixels from 0 to 255"
    return Values(map(row, np.resize(rows, shape[0])), origin)
