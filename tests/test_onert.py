"""What is special to onert: circle files, their shapes, its backends and its errors."""

import importlib.util

import numpy as np
import pytest
from jobs import backend_of
from support import ROOT, require, run_matrix

from harness.build.exporter_process import perform
from harness.build.requests import Describe
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError
from harness.protocol.job import Model

pytestmark = [pytest.mark.filterwarnings("ignore:.*TICO"), pytest.mark.extended]
LINEAR = ROOT / "harness" / "runtimes" / "onert" / "probe.circle"  # [1, 4] to [1, 4]
FACTORY = """
import torch

class Sorted(torch.nn.Module):
    def forward(self, x):
        return x.sort().values
"""


@pytest.fixture(scope="module", autouse=True)
def extra():
    require(all(map(importlib.util.find_spec, ("onert", "tico"))), "needs the onert extra")


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """A circle file, fixed at ids of [1, 5], that gives twice their rows of a table; the table."""
    import tico
    import torch

    class Lookup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(11, 4)

        def forward(self, ids):
            return self.table(ids) * 2

    module, path = Lookup().eval(), tmp_path_factory.mktemp("onert") / "lookup.circle"
    tico.convert(module, (torch.ones(1, 5, dtype=torch.int64),), strict=False).save(str(path))
    return path, module.table.weight.detach().numpy()


@pytest.fixture(scope="module")
def grid(lookup):
    path, _ = lookup
    (path.parent / "sorted.py").write_text(FACTORY)
    one = {"batch_sizes": [3]}
    models = [
        {"name": "fixed", "circle": path, **one},
        {"name": "freed", "circle": path, "inputs": {"tico::ids": ["batch", 7]}, **one},
        {"name": "linear", "circle": LINEAR},
        {"name": "sorted", "python": "sorted.py:Sorted", "inputs": {"x": ["batch", 4]}},
    ]
    targets = ["onert-cpu", "onert-ruy", "onert-acl_cl"]
    return run_matrix(path.parent, models=models, targets=targets)


def describe(path):
    return perform(Describe(model=ModelSpec(circle=path), seed=0, batch_size=1), path.parent)


def test_reads_a_files_inputs_and_the_table_they_index(lookup):
    description = describe(lookup[0])
    [ids] = description.inputs
    assert (ids.name, ids.dtype, ids.shape, ids.index_bound) == ("tico::ids", "int64", [1, 5], 11)
    assert description.precision == "fp32"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("a.circle", lambda whole: b"", "is empty"),
        ("a.circle", lambda whole: whole[: len(whole) // 2], "cut short"),
        ("a.circle", lambda whole: whole.replace(b"CIR0", b"TFL3"), "tflite2circle"),
        ("a.bin", lambda whole: whole, "end in .circle"),
    ],
)
def test_refuses_what_is_not_a_circle_file(tmp_path, name, damage, words):
    (tmp_path / name).write_bytes(damage(LINEAR.read_bytes()))
    with pytest.raises(InvalidError, match=words):
        describe(tmp_path / name)


def test_computes_the_right_values_at_each_new_shape(lookup):
    """A circle file's reference is onert itself, so here it is held against NumPy."""

    path, table = lookup
    shapes = [(3, 7), (2, 9), (3, 7)]
    groups = [[{"name": "ids", "shape": shape}] for shape in shapes]
    backend = backend_of("onert", model=Model(str(path)), groups=groups)
    backend.load()
    backend.prepare()
    for seed, shape in enumerate(shapes):
        ids = np.random.default_rng(seed).integers(11, size=shape)
        backend.set_inputs({"ids": ids})
        backend.execute()
        [(_, output)] = backend.named(backend.get_outputs())
        np.testing.assert_array_equal(output, table[ids] * 2)


def test_a_fixed_batch_is_unsupported_until_a_shape_frees_it(grid):
    fixed, freed = (grid.cell("onert-cpu", model=name) for name in ("fixed", "freed"))
    assert fixed["status"] == "unsupported"
    assert "fixed at 1" in fixed["reason"]
    assert freed["status"] == "ok", freed["reason"]
    assert "tico::ids int64 \\[3, 7]" in (grid.out / "grid.md").read_text(encoding="utf-8")
    assert "onert does not check" in grid.stdout


def test_the_device_picks_the_backend_and_no_other_stands_in(grid):
    on_ruy = grid.cell("onert-ruy", model="linear")
    assert (on_ruy["status"], on_ruy["settings"]["backends"]) == ("ok", "ruy")
    assert on_ruy["actual"]["device"] is None  # onert does not tell
    beyond_ruy = grid.cell("onert-ruy", model="freed")
    assert beyond_ruy["status"] == "unsupported"
    assert "Gather" in beyond_ruy["reason"]
    absent = grid.cell("onert-acl_cl", model="linear")
    assert absent["status"] == "unavailable"
    assert "no acl_cl backend" in absent["reason"]


def test_a_model_that_does_not_convert_is_unsupported(grid):
    cell = grid.cell("onert-cpu", model="sorted")
    assert cell["status"] == "unsupported"
    assert "does not convert to circle" in cell["reason"]
    assert grid.code == 0
