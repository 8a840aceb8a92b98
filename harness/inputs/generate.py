"""Input tensors: the user's data where there is any, and otherwise valid seeded values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import digests
from harness.inputs import data
from harness.matrix.inputs import Input
from harness.protocol.tensors import Array
from harness.tasks import MadeInputs, MakeInputs, Tensor
from harness.worker import tensors

_CHUNK = 2**20  # elements made at a time, so that memory does not grow with the tensor
_WORDS = np.array(["the", "a", "model", "runs", "fast", "slow", "on", "this", "machine"], object)


@dataclass(frozen=True)
class Values:
    chunks: Iterator[Array]  # together, the tensor's elements in row-major order
    origin: str
    samples: int = 0  # rows or images that the user gave


def make(task: MakeInputs, out: Path) -> MadeInputs:
    made, origins = [], {}
    for number, item in enumerate(task.inputs):
        name, dtype, file = item.declared.name, item.declared.dtype, Path(f"input_{number}.bin")
        found = values(item, task.dims, task.seed)
        if dtype == "string":
            tensors.write(name, _joined(found, item, task.dims), out / file)
        else:
            with (out / file).open("wb") as stream:
                for chunk in found.chunks:
                    stream.write(chunk.tobytes())
        made.append(Tensor(name=name, dtype=dtype, shape=item.shape(task.dims), file=file))
        origins[name] = found.origin
    return MadeInputs(tensors=made, origins=origins)


def arrays(inputs: list[Input], dims: dict[str, int], seed: int, turn: int = 0) -> dict[str, Array]:
    """The tensors in memory. Each `turn` gives other random values, and the user's next rows."""
    return {
        item.declared.name: _joined(values(item, dims, seed, turn), item, dims) for item in inputs
    }


def _joined(found: Values, item: Input, dims: dict[str, int]) -> Array:
    nothing = np.empty(0, data.numpy_type(item.declared.dtype))
    return np.concatenate([nothing, *map(np.ravel, found.chunks)]).reshape(item.shape(dims))


def values(item: Input, dims: dict[str, int], seed: int, turn: int = 0) -> Values:
    declared, spec, shape = item.declared, item.spec, item.shape(dims)
    if spec.images:
        return _images(item, spec.images, shape, turn)
    given = data.given(declared.name, spec)
    if given is not None and (spec.file or given.ndim):
        return _rows(item, given, shape, turn)
    if given is not None:
        value = data.cast(given, declared.dtype, declared.name, "value")
        return _constant(value, shape, f"the value {spec.value}")
    if not spec.range and declared.fill in ("ones", "zeros") and declared.dtype != "string":
        value = np.array(declared.fill == "ones").astype(data.numpy_type(declared.dtype))
        return _constant(value, shape, declared.fill)
    # Seeded by name, so that adding an input leaves the others as they were.
    entropy = int(digests.of_values(seed, turn, declared.name), 16)
    return _random(item, shape, np.random.Generator(np.random.PCG64(entropy)))


def _counts(shape: list[int]) -> Iterator[int]:
    total = math.prod(shape)
    return (min(_CHUNK, total - start) for start in range(0, total, _CHUNK))


def _constant(value: Array, shape: list[int], origin: str) -> Values:
    return Values((np.repeat(value, count) for count in _counts(shape)), origin)


def _random(item: Input, shape: list[int], random: np.random.Generator) -> Values:
    declared, bounds, counts = item.declared, item.spec.range, _counts(shape)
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


def _cycle(available: int, wanted: int, turn: int) -> Array:
    return np.arange(turn * wanted, (turn + 1) * wanted) % available


def _rows(item: Input, given: Array, shape: list[int], turn: int) -> Values:
    name, spec = item.declared.name, item.spec
    axis = data.batch_axis(spec, item.axes)
    rows = data.as_rows(given, name, spec, shape, axis)
    available = rows.shape[axis] if shape else 1
    if shape:
        rows = np.take(rows, _cycle(available, shape[axis], turn), axis)
    rows = data.cast(rows, item.declared.dtype, name, "file" if spec.file else "value")
    if not spec.file:
        return Values(iter([rows]), "the given values")
    return Values(iter([rows]), f"from {spec.file.name}", available)


def _images(item: Input, path: Path, shape: list[int], turn: int) -> Values:
    from harness.inputs import images

    name, spec, dtype = item.declared.name, item.spec, data.numpy_type(item.declared.dtype)
    layout = item.declared.layout or images.layout_of(name, spec, shape)
    sides = images.AXES[layout][1:]
    free = {
        side: shape[axis] for side, axis in enumerate(sides) if isinstance(item.axes[axis], str)
    }
    every, _ = images.find(name, path)
    fitting = [one for one in every if all(one.size[side] == free[side] for side in free)]
    pictures = fitting or every

    def row(index: int) -> Array:
        pixels = images.pixels(name, pictures[index], spec, layout, shape)
        if data.kind(dtype) == "integer":
            pixels = pixels.round().astype(np.int64)
        return data.cast(pixels, item.declared.dtype, name, "images")

    origin = f"images from {path.name}"
    if any(list(one.size) != [shape[axis] for axis in sides] for one in pictures):
        origin += ", resized"
    if not spec.mean and not spec.scale:
        origin += ", with pixels from 0 to 255"
    return Values(map(row, _cycle(len(pictures), shape[0], turn)), origin, len(pictures))
