"""Input tensors: generated ones are valid, and the user's own arrive unchanged."""

import tracemalloc

import numpy as np
import onnx
import pytest
from exporting import Model, constant, identity, node, run_onnx, save, value, weight
from onnx import TensorProto as T
from PIL import Image
from support import onnx_model

from harness.build.requests import Convert
from harness.data import generate as inputs
from harness.data.calibration import CalibrationBatches
from harness.protocol.failures import InvalidError, UnsupportedError
from harness.worker.tensors import widen_bfloat16


def given(folder, shape, dtype=T.FLOAT, /, **spec):
    return Model(folder, onnx=identity(folder, shape, dtype), inputs={"x": spec})


@pytest.mark.parametrize(
    "dtype", [T.FLOAT, T.FLOAT16, T.DOUBLE, T.INT8, T.UINT16, T.INT64, T.UINT64, T.BOOL, T.STRING]
)
def test_every_element_type_is_fed(tmp_path, dtype):
    model = given(tmp_path, ["batch", 50], dtype)
    feed = model.feed(batch=3)
    assert feed["x"].shape == (3, 50)
    assert len(set(feed["x"].ravel())) > 1
    np.testing.assert_array_equal(run_onnx(model.spec.onnx, feed)[0], feed["x"])


def test_bfloat16_travels_as_bits_and_rounding_stays_below_the_range_end(tmp_path):
    values = widen_bfloat16(given(tmp_path, [4000], T.BFLOAT16, range=[3, 4]).feed()["x"])
    assert (values.min(), values.max()) == (3, 4 - 2**-6)


def test_a_type_that_cannot_be_fed_is_unsupported(tmp_path):
    with pytest.raises(UnsupportedError, match="'x' is a complex64 tensor"):
        given(tmp_path, [2], T.COMPLEX64)


def test_a_scalar_has_no_batch_axis(tmp_path):
    assert given(tmp_path, []).feed(batch=4)["x"].shape == ()
    assert given(tmp_path, [], value="1e-3").feed()["x"] == np.float32(0.001)


def test_values_depend_on_seed_and_name_alone(tmp_path, monkeypatch):
    path = identity(tmp_path, ["batch", 5])
    first = Model(tmp_path, onnx=path).feed()["x"]
    assert first[0, :2].tolist() == pytest.approx(
        [0.6910074, 0.018131]
    )  # the same on every machine
    assert not np.array_equal(Model(tmp_path, seed=1, onnx=path).feed()["x"], first)
    monkeypatch.setattr(inputs, "_CHUNK", 3)
    np.testing.assert_array_equal(Model(tmp_path, onnx=path).feed()["x"], first)
    renamed = Model(tmp_path, onnx=identity(tmp_path, ["batch", 5], name="z"))
    assert not np.array_equal(renamed.feed()["z"], first)


@pytest.mark.parametrize(("name", "fill"), [("attention_mask", 1), ("src_key_padding_mask", 0)])
def test_a_mask_hides_nothing(tmp_path, name, fill):
    model = Model(tmp_path, onnx=identity(tmp_path, ["batch", 9], T.INT64, name))
    assert model.feed()[name].tolist() == [[fill] * 9] * 2


@pytest.mark.parametrize("source", ["onnx", "openvino"])
def test_indices_fit_every_table_that_they_reach(tmp_path, source):
    path = save(
        tmp_path / "lookups.onnx",
        [
            node("Cast", ["ids"], ["wide"], to=T.INT64),
            node("Reshape", ["wide", "flat"], ["list"]),
            node("Gather", ["words", "list"], ["a"]),
            node("Tanh", ["columns"], ["computed"]),
            node("Gather", ["computed", "list"], ["b"], axis=1),
            node("Add", ["places", "two"], ["shifted"]),
            node("Gather", ["words", "shifted"], ["c"]),
            node("Neg", ["count"], ["d"]),
        ],
        [value(name, ["batch", 200], T.INT64) for name in ("places", "count")]
        + [value("ids", ["batch", 200], T.INT32)],
        [*(value(name, None) for name in "abc"), value("d", None, T.INT64)],
        [
            weight("words", 10, 400),
            weight("columns", 4, 7),
            constant("flat", [-1]),
            constant("two", 2),
        ],
    )
    if source == "openvino":
        import openvino as ov

        ov.save_model(ov.Core().read_model(path), path.with_suffix(".xml"))
    model = Model(
        tmp_path, **{source: path.with_suffix(".xml" if source == "openvino" else ".onnx")}
    )
    feed = model.feed()
    ranges = {name: (array.min(), array.max()) for name, array in feed.items()}
    assert ranges == {"ids": (0, 6), "places": (0, 7), "count": (0, 1)}
    assert model.origins["ids"] == "uniform integers in [0, 7)"
    assert run_onnx(path, feed)[0].shape == (400, 400)


def test_a_range_of_large_integers_is_kept(tmp_path):
    values = given(tmp_path, [100], T.INT64, range=[2**60, 2**60 + 3]).feed()["x"]
    assert set(values.tolist()) == {2**60, 2**60 + 1, 2**60 + 2}


@pytest.mark.parametrize("file", ["rows.npy", "rows.npz", "rows.pb"])
def test_a_files_rows_cycle_to_fill_the_batch(tmp_path, file):
    rows = np.arange(6.0).reshape(3, 2)
    np.save(tmp_path / "rows.npy", rows.astype(">f8"))
    np.savez(tmp_path / "rows.npz", other=rows + 1, x=rows)
    onnx.save_tensor(onnx.numpy_helper.from_array(rows), tmp_path / "rows.pb")
    model = given(tmp_path, ["batch", "width"], file=file)
    assert model.declared["x"].file_shape == [3, 2]
    assert model.feed(batch=4, width=2)["x"].tolist() == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert model.origins == {"x": f"from {file}"}


def test_a_fixed_batch_takes_a_files_first_rows(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(6.0).reshape(3, 2))
    model = given(tmp_path, [1, 2], file="rows.npy")
    assert model.declared["x"].file_shape == [1, 2]
    assert model.feed()["x"].tolist() == [[0, 1]]


def test_one_sample_is_repeated_along_the_batch_axis_wherever_it_lies(tmp_path):
    model = given(tmp_path, [2, "batch"], value=[5, 7])
    assert model.feed(batch=3)["x"].tolist() == [[5, 5, 5], [7, 7, 7]]


@pytest.mark.parametrize(
    ("dtype", "spec", "says"),
    [
        (T.INT64, {"file": "floats.npy"}, "holds float64 values, and the input takes int64"),
        (T.FLOAT, {"file": "wide.npy"}, r"shape \[2, 5\], and the input takes \[batch, 4\]"),
        (T.FLOAT, {"file": "pickled.npy"}, "pickled objects are never loaded"),
        (T.FLOAT, {"file": "cut.npy"}, "cannot read cut.npy"),
        (T.FLOAT, {"file": "two.npz"}, "has no array 'x'"),
        (T.FLOAT, {"file": "rows.csv"}, "not a .npy, .npz or ONNX .pb"),
        (T.FLOAT, {"dtype": "int64"}, "takes float32 here"),
        (T.INT8, {"range": [0, 300]}, "does not fit int8"),
        (T.INT64, {"range": [0, 0.5]}, "whole numbers"),
        (T.BOOL, {"range": [0, 1]}, "has no range"),
        (T.UINT8, {"value": -1}, "does not fit uint8"),
        (T.FLOAT16, {"value": 1e6}, "does not fit float16"),
        (T.INT64, {"value": 0.5}, "holds float values"),
        (T.FLOAT, {"value": [[1], [1, 2]]}, "differ in length"),
        (T.FLOAT, {"images": "rows.csv"}, "four axes"),
    ],
)
def test_bad_data_is_refused_with_its_key(tmp_path, dtype, spec, says):
    np.save(tmp_path / "floats.npy", np.ones((2, 4)))
    np.save(tmp_path / "wide.npy", np.ones((2, 5)))
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    np.savez(tmp_path / "two.npz", a=np.ones(4), b=np.ones(4))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "floats.npy").read_bytes()[:-8])
    (tmp_path / "rows.csv").write_text("1,2,3,4")
    with pytest.raises(InvalidError, match=says) as refusal:
        given(tmp_path, ["batch", 4], dtype, **spec)
    assert refusal.value.key == ("inputs", "x", *spec)


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    Image.new("RGBA", (6, 4), (10, 20, 30, 128)).save(folder / "a.png")
    Image.new("L", (6, 4), 50).save(folder / "b.png")
    Image.fromarray(np.full((4, 6), 70 * 256, np.uint16)).save(folder / "c.png")
    sideways, exif = Image.new("RGB", (6, 4)), Image.Exif()
    sideways.putpixel((0, 0), (255, 0, 0))
    exif[0x0112] = 6  # to be turned clockwise
    sideways.save(folder / "d.png", exif=exif)
    (folder / "labels.txt").write_text("cat")
    return folder


def test_images_keep_their_own_sizes_where_the_axes_are_free(tmp_path, photos):
    model = given(tmp_path, ["batch", 3, "h", "w"], images=photos, mean=[10, 10, 0], scale=10)
    assert sorted(model.declared["x"].image_sizes) == [(4, 6)] * 3 + [(6, 4)]
    assert "labels.txt" in model.description.notes[0]
    wide = model.feed(batch=4, h=4, w=6)["x"]
    assert wide[:, :, 0, 0].tolist() == [[0, 1, 3], [4, 4, 5], [6, 6, 7], [0, 1, 3]]
    tall = model.feed(batch=1, h=6, w=4)["x"]
    assert np.argwhere(tall[0, 0] > 0).tolist() == [[0, 3]]  # top left became top right
    assert model.origins["x"] == "images from photos"


def test_images_are_resized_where_the_axes_are_fixed(tmp_path, photos):
    model = given(tmp_path, ["batch", 8, 8, 3], T.UINT8, images=photos)
    assert model.declared["x"].layout == "nhwc"
    assert model.feed(batch=3)["x"][:, 7, 7].tolist() == [[10, 20, 30], [50] * 3, [70] * 3]
    assert "resized" in model.origins["x"]


@pytest.mark.parametrize(
    ("shape", "spec", "says"),
    [
        ([1, 3, 8, 3], {}, "either layout"),
        ([1, 3, 8, 8], {"layout": "nhwc"}, "no axis of 1, 3 or 4 channels"),
        ([1, 3, 8, 8], {"mean": [1, 2]}, "each of the 3 channels"),
        ([1, 3, 8, 8], {"images": "photos/labels.txt"}, "holds no image"),
    ],
)
def test_bad_image_settings_are_refused(tmp_path, photos, shape, spec, says):
    with pytest.raises(InvalidError, match=says):
        given(tmp_path, shape, **{"images": photos, **spec})


def test_stray_files_are_passed_over_and_change_nothing(tmp_path, photos):
    clean = given(tmp_path, ["batch", 3, 4, 6], images=photos)
    (photos / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (photos / ".hidden.png").write_bytes((photos / "a.png").read_bytes())
    (photos / "notes").write_text("P6 is the floor that these were taken on")
    (photos / "sizes").write_text("P2 3 4 5")
    (photos / "gone.png").symlink_to("nowhere")
    strayed = given(tmp_path, ["batch", 3, 4, 6], images=photos)
    assert strayed.declared == clean.declared
    assert strayed.description.notes[0].endswith(": labels.txt, notes, sizes")


def test_a_picture_that_is_cut_short_is_passed_over(tmp_path, photos):
    Image.effect_noise((64, 64), 50).save(photos / "0.jpg")
    (photos / "0.jpg").write_bytes((photos / "0.jpg").read_bytes()[:900])
    model = given(tmp_path, ["batch", 3, "h", "w"], images=photos)
    assert "0.jpg" in model.description.notes[0]
    assert model.resolved_feed(batch=1)["x"][0, :, 0, 0].tolist() == [10, 20, 30]
    assert [weight for _, weight in model.shapes.groups] == [3, 1]


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("float32", 1), ("float32", 255), ("int32", 255), ("int32", 65535), ("uint16", 255)],
)
def test_a_tiff_of_any_depth_spans_black_to_white(tmp_path, dtype, white):
    Image.fromarray((np.float64([[0, 0.2, 1]]) * white).astype(dtype)).save(tmp_path / "a.tiff")
    feed = given(tmp_path, [1, 1, 1, 3], images="a.tiff", layout="nchw").feed()
    assert feed["x"].ravel().tolist() == [0, 51, 255]


def test_the_sample_and_the_calibration_go_by_content(tmp_path):
    rows = np.random.default_rng(0).random((3000, 2))
    seen = []
    for name, array in (("a.npy", rows), ("b.npy", rows[::-1].astype(">f4"))):
        np.save(tmp_path / name, array)
        model = given(tmp_path, ["batch", 2], file=name)
        sample = array[model.declared["x"].rows].astype(np.float32)
        task = Convert(
            converter="",
            path=".",
            precision="int8",
            inputs=model.inputs(),
            dims={"batch": 4},
            seed=0,
        )
        seen.append((sample.tolist(), [batch["x"].tolist() for batch in CalibrationBatches(task)]))
    assert seen[0] == seen[1]
    assert (len(seen[0][0]), len(seen[0][1])) == (1000, 32)
    assert 0.45 < np.mean(seen[0][0]) < 0.55  # not the smallest values, nor the largest


def test_an_axis_that_is_no_batch_keeps_its_order(tmp_path):
    np.save(tmp_path / "steps.npy", steps := np.arange(12, dtype=np.float32).reshape(6, 2))
    for shape in ([6, 2], ["steps", 2]):
        model = given(tmp_path, shape, file="steps.npy", shape=shape)
        np.testing.assert_array_equal(model.resolved_feed()["x"], steps)
        assert not model.declared["x"].rows


def test_an_empty_file_is_an_empty_axis_and_no_batch(tmp_path):
    np.save(tmp_path / "none.npy", np.zeros((0, 4), np.float32))
    assert given(tmp_path, ["n", 4], file="none.npy").resolved_feed()["x"].shape == (0, 4)
    with pytest.raises(InvalidError, match="holds no rows"):
        given(tmp_path, ["batch", 4], file="none.npy")


def test_a_large_file_is_never_held_whole(tmp_path):
    np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float64, (2**16, 512))[-1] = 1
    tracemalloc.start()
    given(tmp_path, ["batch", 512], file="rows.npy").feed()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**16 * 512 * 4 / 2


LSTM = 'a, y = LSTM <hidden_size = 1> (steps, w, r, "", n)'


@pytest.mark.parametrize(
    ("inputs", "body", "keys", "length"),
    [
        (
            "float[batch,9,20] x, int32[batch] n",
            f"steps = Transpose <perm = [1,0,2]> (x) {LSTM}",
            {},
            9,
        ),
        (
            "float[T,batch,20] steps, int64[batch] m",
            f"n = Cast <to = 6> (m) {LSTM}",
            {"dims": {"T": 5}},
            5,
        ),
        ("float[batch,20,7] x, int64[batch,1] n", "y = Less(seven, n)", {}, 7),
        ("float[1,20,7] x, int64[1] n", "y = Slice(x, zero, n, two)", {}, 7),
        ("float[batch,T,20] x, int64[batch] x_lens", "y = Neg(x_lens)", {"dims": {"T": 5}}, 5),
        (
            "int64[batch,a] src, int64[batch,b] tgt, int64[batch] srcLengths",
            "y = Neg(src)",
            {"dims": {"a": 3, "b": 8}},
            3,
        ),
        ("float[batch,80,300] mel, int32[batch] length", "y = Neg(mel)", {}, 300),
    ],
)
def test_a_length_is_found_by_what_it_feeds_or_by_its_name(tmp_path, inputs, body, keys, length):
    weights = {"w": np.ones((1, 4, 20), np.float32), "r": np.ones((1, 4, 1), np.float32)}
    weights |= {"seven": np.arange(7), "zero": [0], "two": [2]}
    path = onnx_model(tmp_path / "m.onnx", f"m ({inputs}) => (y) {{ {body} }}", **weights)
    *_, lengths = Model(tmp_path, onnx=path, **keys).resolved_feed().values()
    assert set(lengths.ravel()) == {length}


def test_what_is_guessed_about_an_integer_is_said(tmp_path):
    text = "m (float[batch,9] x, int64[batch] x_len, int64 mode) => (y) { y = Neg(x) }"
    model = Model(tmp_path, onnx=onnx_model(tmp_path / "m.onnx", text))
    model.resolved_feed()
    length, unknown = model.shapes.notes
    assert length.startswith("x_len: guessed to hold the length of axis 1 of x")
    assert "guessed: 0 or 1" in unknown
