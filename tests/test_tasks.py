"""Tiny transformers of each task, from their data to their deployments' answers."""

import json
import runpy
from importlib.util import find_spec

import numpy as np
import pytest
from support import harness, require, run_matrix

from harness.data.media.text import Tokenizing
from harness.sources import preprocessors
from harness.tasks.question_answering import QuestionAnswering
from harness.tasks.token_classification import TokenClassification

WORDS = [f"w{number}" for number in range(50)]
TAGS = ["O", "B-PER", "I-PER"]
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def transformers():
    require(find_spec("transformers"), "needs the huggingface extra")
    import transformers

    return transformers


def saved(folder, architecture, **config):
    import torch
    import transformers

    torch.manual_seed(0)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=24)
    sizes = {"vocab_size": 56, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, intermediate_size=16, initializer_range=0.5, **config)
    model = getattr(transformers, architecture)(config).eval().requires_grad_(False)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return lambda *texts: model(**tokenizer(*texts, return_tensors="pt"))


def texts(count, length, seed=0):
    return [" ".join(row) for row in np.random.default_rng(seed).choice(WORDS, (count, length))]


def lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path.name


def test_each_task_is_read_scored_and_deployed(tmp_path, transformers):
    require(find_spec("sentence_transformers"), "needs the oracles extra")
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules as models

    saved(tmp_path / "base", "BertModel")
    steps = [
        models.Transformer(str(tmp_path / "base"), max_seq_length=10),
        models.Pooling(16, "max"),
    ]
    sentence = SentenceTransformer(
        modules=[*steps, models.Dense(16, 6), models.Normalize()],
        device="cpu",
        prompts={"query": "w1 w2 "},
    )
    sentence.save(str(tmp_path / "sentence"))
    queries, passages = texts(12, 3), texts(12, 14, seed=1)
    similarities = sentence.encode(queries, prompt_name="query") @ sentence.encode(passages).T
    ranks = 1 + (similarities > similarities.diagonal()[:, None]).sum(axis=1)
    pairs = [{"query": q, "passage": p} for q, p in zip(queries, passages, strict=True)]

    score = saved(tmp_path / "ranker", "BertForSequenceClassification", num_labels=1)
    logits = np.array([[score(q, p).logits.item() for p in passages[:3]] for q in queries])
    second_best = logits.argsort(axis=1)[:, 1]
    judged = [
        {"query": query, "text": passages[at], "label": int(at == wanted)}
        for query, wanted in zip(queries, second_best, strict=True)
        for at in range(3)
    ]

    tag = saved(tmp_path / "tagger", "BertForTokenClassification", id2label=dict(enumerate(TAGS)))
    tags = [tag(f"{text}s").logits[0, 1:-2].argmax(-1).tolist() for text in passages]
    tagged = [
        {"tokens": f"{text}s".split(), "ner_tags": own}
        for text, own in zip(passages, tags, strict=True)
    ]

    data = {"sentence": pairs, "ranker": judged, "tagger": tagged}
    entries = [
        {"huggingface": f"./{name}", "data": lines(tmp_path / f"{name}.jsonl", rows)}
        for name, rows in data.items()
    ]
    done = run_matrix(tmp_path, models=entries, targets=["torch-cpu"], batch_sizes=[2])
    assert done.code == 0, done.stdout + done.stderr
    assert [
        (c["quality"]["task"], c["quality"]["metric"], c["quality"]["score"]) for c in done.cells
    ] == [
        ("embedding", "ndcg_at_10", pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)))),
        ("reranking", "ndcg_at_10", pytest.approx(1 / np.log2(3))),
        ("token_classification", "f1", pytest.approx(1)),
    ]

    assert harness("pick", done.out, "--out", tmp_path / "deploy").code == 0
    embed, rank, find = (
        runpy.run_path(str(tmp_path / f"deploy/{name}/run.py"))["load_predictor"]() for name in data
    )
    np.testing.assert_allclose(embed(passages[0]), sentence.encode(passages[0]), atol=1e-5)
    assert rank(queries[0], passages[0]) == pytest.approx(logits[0, 0], abs=1e-4)
    entities = find(text := f"{passages[0]}s")
    assert sum(len(entity["text"].split()) for entity in entities) == np.count_nonzero(tags[0])
    assert all(text[entity["start"] : entity["end"]] == entity["text"] for entity in entities)


@pytest.fixture
def tokenizing(tmp_path, transformers):
    saved(tmp_path, "BertModel")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    preprocessors._save_tokenizer(tokenizer, {}, {}, [], tmp_path)
    return Tokenizing(tmp_path)


def test_an_answer_far_past_the_models_limit_is_found(tokenizing):
    task, wanted = QuestionAnswering(), tokenizing("w7 w8")["input_ids"][1:3]
    rows = task.encode(tokenizing, "w1 " * 99, "w2 " * 200 + "w7 w8s w3")
    decoded = [
        task.decode(
            [1.0 * np.equal(row.inputs["input_ids"], token) for token in wanted], row.context
        )
        for row in rows
    ]
    assert max(len(row.inputs["input_ids"]) for row in rows) == 24
    assert task.combine(decoded) == "w7 w8"


def test_every_word_of_a_long_text_gets_a_tag(tokenizing):
    task = TokenClassification(TAGS)
    rows = task.encode(tokenizing, ["w1"] + ["w2s"] * 40)
    decoded = [task.decode([np.zeros((24, 3))], row.context) for row in rows]
    assert [word[0] for word in task.combine(decoded)] == list(range(41))


def test_a_huge_text_is_cut_before_it_is_tokenized_or_else_refused(tokenizing):
    assert len(tokenizing("w1 " * 4_000_000)["input_ids"]) == 24
    with pytest.raises(ValueError, match="12,000,000 characters"):
        tokenizing.windows("w1 " * 4_000_000)


def test_a_tokenizer_without_a_vocabulary_is_refused(tmp_path, transformers):
    from harness.protocol.failures import InvalidError
    from harness.sources.hub import Repository

    saved(tmp_path, "BertModel")
    for name in ("tokenizer.json", "vocab.txt"):
        (tmp_path / name).unlink(missing_ok=True)
    with pytest.raises(InvalidError, match="tokenizer"):
        preprocessors.own_tokenizer(Repository(str(tmp_path), "data"))


@pytest.mark.parametrize("name", ["ViT", "ConvNext", "Detr", "Bit", "Segformer"])
def test_usual_image_processors_need_no_pytorch(transformers, name):
    assert preprocessors._as_transform(
        getattr(transformers, f"{name}ImageProcessor")()
    ).libraries == ["pillow"]
