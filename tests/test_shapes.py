"""Resolving axes: the batch is the only guess."""

import pytest

from harness.matrix.axes import DeclaredInput
from harness.matrix.models import ModelSpec
from harness.matrix.shapes import ShapeError, guessed_axes, resolve_shapes


def resolved(declared, **keys):
    inputs = [
        DeclaredInput(name=name, dtype="float32", **(it if isinstance(it, dict) else {"shape": it}))
        for name, it in declared.items()
    ]
    return resolve_shapes(ModelSpec(torchvision="any", **keys), inputs)


@pytest.mark.parametrize(
    ("declared", "keys", "axes", "own_batch"),
    [
        ({"x": ["N", 4], "gain": []}, {}, [["batch", 4], []], None),
        ({"x": [None, 4]}, {}, [["batch", 4]], None),
        ({"x": ["N", 4], "y": [2, "N"]}, {"dims": {"N": 5}}, [[5, 4], [2, 5]], 1),
        ({"x": ["time", "batch_size", 4]}, {"dims": {"time": 7}}, [[7, "batch", 4]], None),
        ({"x": ["nodes", 4]}, {"dims": {"nodes": 9}}, [[9, 4]], 1),
        ({"x": ["batch_size", 4]}, {"dims": {"batch_size": 9}}, [[9, 4]], 9),
        ({"x": ["N", 5], "h": [1, "N", 4]}, {}, [["batch", 5], [1, "batch", 4]], None),
        ({"x": ["T", "B", 4]}, {"dims": {"T": 7}}, [[7, "batch", 4]], None),
        ({"x": ["B", "N", 3]}, {"dims": {"N": 7}}, [["batch", 7, 3]], None),
        ({"x": ["N", "past"]}, {"dims": {"past": 0}}, [["batch", 0]], None),
        (
            {"x": ["N", "a", "a + b", "floor(a/2) + 1", "2*b"]},
            {"dims": {"a": 5, "b": 0}},
            [["batch", 5, 5, 3, 0]],
            None,
        ),
        ({"x": ["N", "a + 1"]}, {"dims": {"a + 1": 9}}, [["batch", 9]], None),
        ({"x": [8, 4]}, {}, [[8, 4]], 8),
        ({"x": [1, 4]}, {"inputs": {"x": ["batch", 6]}}, [["batch", 6]], None),
        (
            {"x": [None, None]},
            {"inputs": {"x": ["batch", "n"]}, "dims": {"n": 3}},
            [["batch", 3]],
            None,
        ),
        (
            {"x": {"shape": ["N", "n"], "file_shape": [5, 7]}, "y": ["N", "n"]},
            {},
            [["batch", 7]] * 2,
            None,
        ),
    ],
)
def test_axes(declared, keys, axes, own_batch):
    shapes = resolved(declared, **keys)
    assert [shaped.axes for shaped in shapes.inputs] == axes
    assert shapes.own_batch == own_batch


def test_a_sequence_keeps_its_axes_free_and_may_vary_the_batch():
    groups = [{"batch_size": 2, "n": 3, "weight": 9}, {"batch_size": 1, "n": 5}]
    shapes = resolved({"x": ["batch_size", "n"]}, data_shapes=groups)
    assert [shapes.inputs[0].shape(dims) for dims in shapes.dims(None)] == [[2, 3], [1, 5]]
    assert [weight for _, weight in shapes.groups] == [9, 1]


def test_images_keep_their_sizes_only_where_both_axes_are_free():
    image = {"shape": ["N", 3, "h", "w"], "layout": "nchw", "image_sizes": [(8, 8), (4, 6), (8, 8)]}
    assert resolved({"x": image}).groups == [({"h": 4, "w": 6}, 1), ({"h": 8, "w": 8}, 2)]
    resized = resolved({"x": image}, dims={"h": 5, "w": 5})
    assert (resized.inputs[0].axes, resized.groups) == (["batch", 3, 5, 5], [({}, 1)])


@pytest.mark.parametrize(
    ("declared", "keys", "key", "message"),
    [
        ({"x": [None, None, 4]}, {}, ["inputs", "x"], "{x: {shape: [batch, SIZE, 4]}}"),
        ({"ids": ["N", "length"]}, {}, ["inputs", "ids"], "dims: {length: SIZE}"),
        ({"a": ["length"], "b": [1, "length"]}, {}, ["inputs", "a"], "no size for axis 0"),
        ({"ids": ["N", "length"]}, {"dims": {"lenght": 3}}, ["dims", "lenght"], "mean 'length'"),
        ({"image": [1]}, {"inputs": {"imag": [1]}}, ["inputs", "imag"], "mean 'image'"),
        ({"x": ["N", 4]}, {"inputs": {"x": [4]}}, ["inputs", "x", "shape"], "declares [N, 4]"),
        ({"x": ["batch", "N", 3]}, {}, ["inputs", "x"], "--dim N=SIZE"),
        ({"x": ["N", "a", "a + b", "b"]}, {}, ["inputs", "x"], "pass --dim a=SIZE --dim b=SIZE"),
        (
            {"x": ["N", "a + 1"]},
            {},
            ["inputs", "x"],
            """{"a + 1": SIZE}`, or pass --dim 'a + 1=SIZE'""",
        ),
        ({"it's": ["N", None]}, {}, ["inputs", "it's"], """--shape 'it'"'"'s=[batch, SIZE]'"""),
        ({"x": ["batch"]}, {"dims": {"batch": 0}}, ["dims", "batch"], "at least 1"),
        ({"x": None}, {}, ["inputs", "x"], "gives it no shape"),
        ({"x": {"shape": ["N", 4], "file_shape": [2, 5]}}, {}, ["inputs", "x"], "does not fit"),
    ],
)
def test_refusals(declared, keys, key, message):
    with pytest.raises(ShapeError) as caught:
        resolved(declared, **keys)
    assert caught.value.problems[0][0] == key
    assert message in caught.value.problems[0][1]


def test_an_expression_follows_the_batch_and_each_group():
    declared = {"x": ["batch_size", "n"], "mask": ["2*batch_size", "n + past"]}
    shapes = resolved(declared, dims={"past": 7}, data_shapes=[{"n": 1}, {"n": 4}])
    assert [shapes.inputs[1].shape(dims) for dims in shapes.dims(3)] == [[6, 8], [6, 11]]


@pytest.mark.parametrize("axis", [None, "unk__6", "s0", "batch", "batch_size", "N", "B", "x_dim_0"])
def test_a_first_axis_that_says_nothing_else_is_the_batch(axis):
    assert guessed_axes(resolved({"x": [axis, 4]})) == []


@pytest.mark.parametrize("axis", ["sequence_length", "T", "num_nodes"])
def test_any_other_is_a_guess_that_is_named(axis):
    [(message, remedy)] = guessed_axes(resolved({"x": [axis, 4]}))
    assert axis in message
    assert f"--dim {axis}=SIZE" in remedy
    assert guessed_axes(resolved({"x": [axis, 4]}, inputs={"x": ["batch", 4]})) == []
