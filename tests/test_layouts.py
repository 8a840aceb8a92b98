"""Reading data as people keep it: tables, folders, annotations, and their labels."""

import json

import numpy as np
import pytest
from PIL import Image

from harness.data import arrays
from harness.data.labels import LabelColumn, Labels
from harness.data.layouts import samples_of
from harness.data.media import image
from harness.data.samples import Sample, Wanted, by_query
from harness.matrix import limits
from harness.matrix.models import DataSpec
from harness.protocol.failures import InvalidError

CLEAN = 'text,label\n"good, very\ngood",positive\nbad; é,negative\n'
EXPECTED = [(("good, very\ngood",), 1), (("bad; é",), 0)]


def opened(path, wanted=None, **keys):
    return samples_of(DataSpec(file=path, **keys), wanted or Wanted(["x"]), path.parent)


def read(path, classes=("NEGATIVE", "POSITIVE"), kind="class", wanted=None, **keys):
    """List each sample's values, and its label as a task of that `kind` gets it."""
    samples, column = opened(path, wanted, **keys), LabelColumn()
    every = list(samples.stream)
    for sample in every:
        column.add(sample)
    labels = Labels(kind, column, [[name] for name in classes], samples)
    return [(sample.values(), labels.read(sample)) for sample in every]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def picture(path, size=(20, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, 1).save(path)
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", '\nSentence; Label ;\n"good, very\ngood";Positive;\n;;\n"bad; é";0;\n'),
        ("a.csv", 'sep=;\ntext;label\n"good, very\ngood";1.0\n"bad; é";0,0'),
        ("a.csv", "Reviews, March 2024\n\n" + CLEAN),
        (
            "a.json",
            json.dumps([{"text": t[0], "label": f"LABEL_{n}"} for t, n in EXPECTED], indent=1),
        ),
        ("a.tsv", 'id\ttext\tlabel\n1\t"good, very\ngood"\t1\n2\tbad; é\t0\n'),
        (
            "a.jsonl",
            '{"text": "good, very\\ngood", "label": 1}\n\n{"label": false, "Text": "bad; é"}',
        ),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == EXPECTED


def test_parquet_and_a_tsv_with_bare_quotes(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"text": [sample[0][0] for sample in EXPECTED], "label": [1, 0]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == EXPECTED
    (tmp_path / "a.tsv").write_text('text\tlabel\n"so" good\t1\n')
    assert read(tmp_path / "a.tsv") == [(('"so" good',), 1)]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (b"text,label\na,1\nb,postive\n", {}, "row 3: unknown label 'postive'.*POSITIVE"),
        (b"text,label\na,2\n", {}, "row 2: unknown label '2'; expected a number from 0 to 1"),
        (b"text,label\na, b,1\n", {}, "row 2 has 3 values under 2 columns"),
        (b"text,label\na,\n", {}, "row 2 has no label"),
        (b'text,label\n"a,1\nb,0\n', {}, "row 2: a quote is out of place"),
        (b"text,label\na,1\n", {"text": "txt"}, "has no 'txt'; did you mean 'text'"),
        (b"words,label\na,1\n", {}, "name the column"),
        (b"image,label\ngone.png,1\n", {}, "row 2: no such file: gone.png"),
        (b"text,label\n", {}, "no rows"),
        (b"text,category,gold\na,0,1\n", {}, "both category and gold could be the label"),
    ],
)
def test_what_is_wrong_is_named_with_its_row(tmp_path, content, keys, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InvalidError, match=message):
        read(tmp_path / "a.csv", **keys)


def labels_in(folder, column, classes, **keys):
    rows = "".join(f"t{row};{label}\n" for row, label in enumerate(column))
    return [
        label for _, label in read(saved(folder / "a.csv", f"text;label\n{rows}"), classes, **keys)
    ]


@pytest.mark.parametrize(
    ("column", "classes", "numbers"),
    [
        (["0", "1", "2"], "123", [0, 1, 2]),
        (["1", "2.0", "3"], "123", [0, 1, 2]),
        (["LABEL_1", "label_0"], "", [1, 0]),
        (["1", "0"], ["toxic"], [1, 0]),
        (["Delivery, late", "delivery, on time"], ["Delivery, on time", "Delivery, late"], [1, 0]),
    ],
)
def test_a_whole_column_is_read_in_one_way(tmp_path, column, classes, numbers):
    assert labels_in(tmp_path, column, classes) == numbers


def test_labels_that_may_be_names_or_numbers_are_refused(tmp_path):
    with pytest.raises(InvalidError, match="the name of one class and the number of another"):
        labels_in(tmp_path, ["1", "2"], "123")


@pytest.mark.parametrize(
    "column",
    [["a|c", "b"], ["['a', 'c']", "['b']"], ["[0 2]", "[1]"], ["2,0", "1"], ["['a' 'c']", "b"]],
)
def test_several_classes_may_be_written_in_several_ways(tmp_path, column):
    assert [*map(sorted, labels_in(tmp_path, column, "abc", kind="classes"))] == [[0, 2], [1]]


def test_flags_with_commas_and_a_row_without_any_class(tmp_path):
    flags = labels_in(tmp_path, ["0,0,1", "1,0,0"], "abc", kind="classes")
    assert np.array_equal(flags, [[0, 0, 1], [1, 0, 0]])
    wanted = Wanted(["x"], task="multi_label")
    assert labels_in(tmp_path, ["", "b"], "abc", kind="classes", wanted=wanted) == [[], [1]]


def test_a_comma_that_may_mark_thousands_is_refused(tmp_path):
    assert labels_in(tmp_path, ["12,5", "1,250"], "", kind="number") == [12.5, 1.25]
    with pytest.raises(InvalidError, match="thousands"):
        labels_in(tmp_path, ["12,500", "950"], "", kind="number")


def test_a_rating_is_a_label_only_for_a_model_that_answers_a_number(tmp_path):
    file = saved(tmp_path / "a.csv", "text,rating\ngood,5\n")
    tasks = "classification", "regression"
    assert [opened(file, Wanted(["x"], task=task)).labelled for task in tasks] == [False, True]


@pytest.mark.parametrize(
    ("column", "classes", "is_none"),
    [((-1, 0, 1, 2), 3, True), ((-1, 0, 1), 2, True), ((-1, 0, 1), 3, False), ((-1, 1), 2, False)],
)
def test_minus_one_stands_for_no_label_only_where_it_cannot_be_a_class(column, classes, is_none):
    seen = LabelColumn()
    for label in column:
        seen.add(Sample("", "", tuple, label))
    assert seen.marks_unlabelled_rows([], classes) == is_none


def test_a_parquet_files_class_names_are_matched_to_the_models(tmp_path):
    import pyarrow.parquet

    features = {"label": {"names": ["pos", "neg"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"text": ["good", "bad"], "label": [0, 1]}, metadata=metadata)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(("good",), 1), (("bad",), 0)]


def test_a_quote_in_a_tsv_swallows_no_rows(tmp_path):
    file = saved(tmp_path / "a.tsv", 'text\tlabel\n"open\t1\nplain\t0\nshut"\t1\n')
    assert read(file) == [(('"open',), 1), (("plain",), 0), (('shut"',), 1)]


@pytest.mark.parametrize(
    ("text", "message"), [('["a"]', "its text is a list"), ("NaN", "has no text")]
)
def test_what_is_no_text_is_refused(tmp_path, text, message):
    with pytest.raises(InvalidError, match=message):
        read(saved(tmp_path / "a.jsonl", f'{{"text": {text}, "label": 1}}'))


def test_columns_without_a_header_are_named_by_number_and_unused_ones_are_told(tmp_path):
    file = saved(tmp_path / "a.csv", "a,b,2.5,x\nc,d,1,y\n")
    assert read(file, kind="number", text=["1", "2"], label="3") == [
        (("a", "b"), 2.5),
        (("c", "d"), 1),
    ]
    assert "not used: 4" in opened(file, text=["1", "2"], label="3").summary


def test_questions_in_squads_json_and_in_rows(tmp_path):
    question = {"id": "1", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}
    squad = {"data": [{"paragraphs": [{"context": "Ann won.", "qas": [question]}]}]}
    row = {"question": "Who?", "context": "Ann won.", "answers": {"text": ["Ann"]}}
    cell = "{'text': array(['Ann'], dtype=object)}"
    by_pandas = f'question,context,answers\nWho?,Ann won.,"{cell}"'
    for name, content in (("a.json", squad), ("a.jsonl", row), ("a.csv", by_pandas)):
        file = saved(tmp_path / name, content)
        assert opened(file).task == "question_answering"
        assert read(file, kind="answers") == [(("Who?", "Ann won."), ["Ann"])]


def test_tags_in_conll_files_and_in_rows(tmp_path):
    conll = "-DOCSTART- -X- O\n\nAnn NNP B-PER\n# SYM O\n\n\nwon VBD O\n"
    rows = '{"tokens": ["Ann", "#"], "ner_tags": [1, 0]}\n{"tokens": ["won"], "ner_tags": [0]}'
    numbered = "1 Ann B-PER\n2 # O\n\n1 won O\n"
    for name, content in (("a.txt", conll), ("a.conll", numbered), ("a.jsonl", rows)):
        found = read(saved(tmp_path / name, content), ["O", "B-PER"], "tags")
        assert found == [((["Ann", "#"],), [1, 0]), ((["won"],), [0])]


def test_boxes_in_cocos_json_and_in_yolos_labels(tmp_path):
    coco = {
        "images": [{"id": 7, "file_name": "a.png", "width": 20, "height": 10}],
        "annotations": [{"image_id": 7, "category_id": 18, "bbox": [5, 0, 10, 5]}],
        "categories": [{"id": 18, "name": "dog"}],
    }
    saved(tmp_path / "coco/annotations/instances_val.json", coco)
    picture(tmp_path / "coco/train/a.png")
    picture(tmp_path / "coco/val/a.png")
    picture(tmp_path / "yolo/images/val/a.png")
    saved(tmp_path / "yolo/labels/val/a.txt", "16 0.5 0.25 0.5 0.5")  # a dog among COCO's 80
    classes = ["N/A", "person", *(f"c{n}" for n in range(2, 91))]
    classes[18] = "dog"
    for path in ("coco", "coco/annotations/instances_val.json", "yolo", "yolo/images/val"):
        [((file,), label)] = read(tmp_path / path, classes, "boxes")
        assert file.parent.name == "val"
        assert label == [[18, 0.25, 0, 0.75, 0.5, 0]]


def test_masks_beside_their_pictures(tmp_path):
    picture(tmp_path / "set/images/a.jpg")
    picture(tmp_path / "set/masks/a.png")
    [(_, mask)] = read(tmp_path / "set", kind="mask")
    assert np.array_equal(mask, np.ones((10, 20)))
    Image.fromarray(np.uint8(255 * np.eye(10, 20))).save(tmp_path / "set/masks/a.png")
    [(_, mask)] = read(tmp_path / "set", kind="mask")
    assert np.array_equal(mask, np.eye(10, 20))  # or only the background would be scored


def test_beirs_folder_gives_each_query_its_passages_and_the_whole_corpus(tmp_path):
    corpus = [{"_id": name, "title": "", "text": f"about {name}"} for name in "abc"]
    saved(tmp_path / "beir/corpus.jsonl", "\n".join(map(json.dumps, corpus)))
    saved(tmp_path / "beir/queries.jsonl", {"_id": "q", "text": "what?"})
    saved(
        tmp_path / "beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\nq\tb\t2\nq\ta\t0\nq\tz\t1\n"
    )
    samples = by_query(opened(tmp_path / "beir"))
    [query] = samples.stream
    assert (query.values(), query.label) == (("what?", ["about a", "about b"]), ["0", "2"])
    assert (len(list(samples.corpus())), samples.passed_over.total()) == (3, 1)


def test_splits_are_no_classes_and_unreadable_pictures_are_counted(tmp_path):
    for name in ("train/negative/a.png", "val/negative/b.png", "val/positive/c.png"):
        picture(tmp_path / "data" / name)
    saved(tmp_path / "data/val/positive/d.HEIC", "")
    assert [(v[0].name, label) for v, label in read(tmp_path / "data")] == [
        ("b.png", 0),
        ("c.png", 1),
    ]
    samples = opened(tmp_path / "data")
    assert samples.summary.startswith("in val/")
    assert samples.passed_over[".heic files, which cannot be read"] == 1


def test_a_folders_metadata_labels_its_clips(tmp_path):
    saved(tmp_path / "clips/a.wav", "")
    saved(tmp_path / "clips/metadata.csv", "file_name,text,label\na.wav,yes please,positive\n")
    speech, classes = (
        Wanted(["x"], takes="audio", task=name) for name in ("speech_recognition", None)
    )
    assert read(tmp_path / "clips", kind="transcript", wanted=speech)[0][1] == "yes please"
    assert read(tmp_path / "clips", wanted=classes)[0][1] == 1


def test_too_many_rows_are_refused_from_the_header(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(limits.DATA_ROWS + 1, bool))
    with pytest.raises(InvalidError, match="5,000,001 rows"):
        arrays.constants_in(tmp_path / "a.npz")


def test_a_picture_that_resizing_would_blow_up_is_refused():
    settings = {"resize": [256], "crop": [], "resampling": "bilinear", "mean": [0], "std": [1]}
    transform = image.preprocessor("transform", None, **settings)
    with pytest.raises(ValueError, match="1 x 400,000"):
        transform(Image.new("L", (1, 400_000)))
