"""Hold six real models' scores and deployments against scripts that use only their own libraries.

    python benchmarks/tasks.py FOLDER [name...]

It needs the extras `huggingface` and `oracles`. FOLDER holds:

- xquad.en.json, from DeepMind's XQuAD
- wikigold.conll.txt, the WikiGold corpus of Balasuriya and others
- tiny_coco/, from lizhogn/tiny_coco_dataset, with COCO's photos and boxes
- Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-wav, unpacked
"""

import contextlib
import gzip
import io
import json
import re
import runpy
import string
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import harness
from harness.commands.deploy import deploy_winners
from harness.system.progress import Progress

_INT8 = {"runtime": "ort", "precision": "int8", "options": {"quantization": "dynamic"}}


class Case(NamedTuple):
    data: Path
    score: float  # as the independent script computes it
    samples: list[tuple[Any, ...]]
    is_right: Callable[
        [int, Any], bool
    ]  # whether a deployment answers a sample as the library does


def _lines(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return path


def _articles(source: Path) -> list[dict[str, Any]]:
    articles: list[dict[str, Any]] = json.loads((source / "xquad.en.json").read_bytes())["data"]
    return articles


def _squad_f1(right: str, answer: str) -> float:
    a, b = (
        Counter(
            re.sub(
                r"\b(an?|the)\b",
                " ",
                "".join(c for c in text.lower() if c not in string.punctuation),
            ).split()
        )
        for text in (right, answer)
    )
    return 2 * (a & b).total() / max(1, a.total() + b.total())


def questions(name: str, source: Path, out: Path) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    # The longest paragraphs are among them, since they need several windows.
    paragraphs = sorted(
        (p for a in _articles(source) for p in a["paragraphs"]), key=lambda p: -len(p["context"])
    )[::12]
    (out / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    rows, answers = [(qa, p["context"]) for p in paragraphs for qa in p["qas"]], []
    for qa, context in rows:
        windows = tokenizer(
            qa["question"].lstrip(), context, truncation="only_second", max_length=384, stride=128,
            return_overflowing_tokens=True, padding=True, return_tensors="pt",
        )  # fmt: skip
        found, spans = model(windows.input_ids, windows.attention_mask), []
        for at, tokens in enumerate(windows.encodings):
            starts, ends = found.start_logits[at].tolist(), found.end_logits[at].tolist()
            inside = [position for position, part in enumerate(tokens.sequence_ids) if part == 1]
            spans += [
                (starts[a] + ends[b], tokens.offsets[a][0], tokens.offsets[b][1])
                for a in inside
                for b in range(a, min(a + 30, inside[-1] + 1))
            ]
        answers.append(context[slice(*max(spans)[1:])])
    f1 = [
        max(_squad_f1(right["text"], answer) for right in qa["answers"])
        for (qa, _), answer in zip(rows, answers, strict=True)
    ]
    samples = [(qa["question"], context) for qa, context in rows]
    return Case(
        out / "squad.json", float(np.mean(f1)), samples, lambda at, ours: ours == answers[at]
    )


def embeddings(name: str, source: Path, out: Path) -> Case:
    from sentence_transformers import SentenceTransformer
    from sklearn.metrics import ndcg_score

    paragraphs = [p for article in _articles(source) for p in article["paragraphs"]]
    pairs = {p["qas"][0]["question"]: p["context"] for p in paragraphs}
    model = SentenceTransformer(name, device="cpu")
    queries, passages = model.encode([*pairs]), model.encode([*pairs.values()])
    score = ndcg_score(np.eye(len(pairs)), queries @ passages.T, k=10)
    data = _lines(out / "pairs.jsonl", [{"query": q, "passage": p} for q, p in pairs.items()])
    samples = [(passage,) for passage in pairs.values()]
    return Case(data, score, samples, lambda at, ours: np.allclose(ours, passages[at], atol=1e-4))


def rankings(name: str, source: Path, out: Path) -> Case:
    from sentence_transformers import CrossEncoder
    from sklearn.metrics import ndcg_score

    rows = [
        {
            "query": article["paragraphs"][0]["qas"][0]["question"],
            "passage": p["context"],
            "label": int(at == 0),
        }
        for article in _articles(source)
        for at, p in enumerate(article["paragraphs"])
    ]
    pairs = [(row["query"], row["passage"]) for row in rows]
    scores = CrossEncoder(name, device="cpu").predict(pairs)
    score = ndcg_score(
        np.reshape([row["label"] for row in rows], (-1, 5)), scores.reshape(-1, 5), k=10
    )
    return Case(
        _lines(out / "judged.jsonl", rows),
        score,
        pairs,
        lambda at, ours: abs(ours - scores[at]) < 1e-3,
    )


def entities(name: str, source: Path, out: Path) -> Case:
    from seqeval.metrics import f1_score

    text = (source / "wikigold.conll.txt").read_text(encoding="utf-8")
    blocks = [block for block in text.strip().split("\n\n") if "-DOCSTART-" not in block][::8]
    (out / "test.conll").write_text("\n\n".join(blocks), encoding="utf-8")
    sentences = [[line.split() for line in block.splitlines()] for block in blocks]
    library, predicted = (
        transformers.pipeline(
            "token-classification", name, aggregation_strategy="first", device="cpu"
        ),
        [],
    )
    for sentence in sentences:
        tokens = library.tokenizer(
            [word for word, _ in sentence], is_split_into_words=True, return_tensors="pt"
        )
        best, owners = library.model(**tokens).logits[0].argmax(-1).tolist(), tokens.word_ids()
        predicted.append(
            [library.model.config.id2label[best[owners.index(at)]] for at in range(len(sentence))]
        )
    score = f1_score([[tag for _, tag in sentence] for sentence in sentences], predicted)
    texts = [" ".join(word for word, _ in sentence) for sentence in sentences]

    def is_right(at: int, ours: Any) -> bool:
        theirs = [(e["entity_group"], e["start"], e["end"]) for e in library(texts[at])]
        return [(e["label"], e["start"], e["end"]) for e in ours] == theirs

    return Case(out / "test.conll", score, [(text,) for text in texts], is_right)


def boxes(name: str, source: Path, out: Path) -> Case:
    from PIL import Image
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    whole = json.loads((source / "tiny_coco/annotations/instances_val2017.json").read_bytes())
    whole |= {"images": whole["images"][:8], "info": {}}
    (out / "val2017").symlink_to((source / "tiny_coco/val2017").absolute())
    (out / "instances.json").write_text(json.dumps(whole))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    files, found = [out / "val2017" / picture["file_name"] for picture in whole["images"]], []
    for entry, file in zip(whole["images"], files, strict=True):
        picture = Image.open(file).convert("RGB")
        outputs = model(**processor(picture, return_tensors="pt"))
        [result] = processor.post_process_object_detection(outputs, 0, [picture.size[::-1]])
        found += [
            {
                "image_id": entry["id"],
                "category_id": label,
                "score": score,
                "bbox": [x, y, right - x, bottom - y],
            }
            for score, label, (x, y, right, bottom) in zip(
                *(result[k].tolist() for k in ("scores", "labels", "boxes")), strict=True
            )
        ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(out / "instances.json")
        evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()

    def is_right(at: int, ours: Any) -> bool:
        """Each box that is clearly above the threshold is there, within two pixels."""
        theirs = [
            f for f in found if f["image_id"] == whole["images"][at]["id"] and f["score"] > 0.6
        ]
        return all(
            any(
                box["label"] == model.config.id2label[f["category_id"]]
                and np.allclose(box["box"][:2], f["bbox"][:2], atol=2)
                for box in ours
            )
            for f in theirs
        )

    return Case(
        out / "instances.json", evaluation.stats[0], [(file,) for file in files[:3]], is_right
    )


def speech(name: str, source: Path, out: Path) -> Case:
    import jiwer
    import soundfile
    import soxr
    from whisper_normalizer.english import EnglishTextNormalizer

    listing = gzip.decompress(next(source.rglob("core-sounds-en.txt.gz")).read_bytes()).decode()
    home = next(source.rglob("en_US_f_Allison")).absolute()
    clips = re.findall(r"^([\w-]+): ([A-Za-z ,.']{25,90})$", listing, re.MULTILINE)[::4]
    clips = [
        (home / f"{stem}.wav", text) for stem, text in clips if (home / f"{stem}.wav").exists()
    ]
    processor, model = (
        transformers.AutoProcessor.from_pretrained(name),
        transformers.AutoModelForCTC.from_pretrained(name),
    )
    heard, english = [], EnglishTextNormalizer()

    def normalise(text: str) -> str:
        return " ".join(word for word in english(text).split() if word != ".")  # left of "..."

    for file, _ in clips:
        sound, rate = soundfile.read(file, dtype="float32")
        inputs = processor(
            soxr.resample(sound, rate, 16000), sampling_rate=16000, return_tensors="pt"
        )
        heard.append(" ".join(processor.decode(model(**inputs).logits[0].argmax(-1)).split()))
    score = jiwer.wer([normalise(text) for _, text in clips], [*map(normalise, heard)])
    data = _lines(
        out / "clips.jsonl", [{"path": str(file), "transcript": text} for file, text in clips]
    )
    return Case(data, score, [(file,) for file, _ in clips], lambda at, ours: ours == heard[at])


CASES = {
    "distilbert/distilbert-base-cased-distilled-squad": questions,
    "sentence-transformers/all-MiniLM-L6-v2": embeddings,
    "cross-encoder/ms-marco-MiniLM-L6-v2": rankings,
    "dslim/bert-base-NER": entities,
    "facebook/detr-resnet-50": boxes,
    "facebook/wav2vec2-base-960h": speech,
}


def compare(name: str, source: Path, folder: Path) -> None:
    with torch.no_grad():
        case = CASES[name](name, source, folder)
    targets = ["torch-cpu", "ort-cpu", "openvino-cpu", _INT8]
    results = harness.measure_model(
        name, folder / "out", data=case.data, targets=targets, trials=1, runs=1
    )
    print(f"{name}: the script's score is {case.score:.4f} (goal for fp32: within 0.005)")
    print(*(f"  {note}" for workload in results.workloads for note in workload.notes), sep="\n")
    for cell in results.cells:
        if found := cell.quality:
            drop = "{:.4f} ({:.4f} to {:.4f})".format(found.drop, *found.drop_interval)
            print(
                f"  {cell.target}: {found.metric} {found.score:.4f}, drop {drop}, "
                f"changed {found.changed:.1%}, {found.verdict}"
            )
        else:
            print(f"  {cell.target}: {cell.status}: {cell.reason}")
    deploy_winners(
        [folder / "out"],
        results,
        [results.cell(target="ort-cpu")],
        folder / "deploy",
        False,
        Progress(),
    )
    predict = runpy.run_path(str(folder / "deploy/run.py"))["load_predictor"]()
    right = [case.is_right(at, predict(*sample)) for at, sample in enumerate(case.samples[:30])]
    needs = (folder / "deploy/requirements.txt").read_text().split()
    print(
        f"  the deployment answers {sum(right)} of {len(right)} as the library does, "
        f"with {', '.join(needs)}",
        flush=True,
    )


if __name__ == "__main__":
    for model_name in (
        name for name in CASES if not sys.argv[2:] or any(map(name.__contains__, sys.argv[2:]))
    ):
        with tempfile.TemporaryDirectory() as scratch:
            compare(model_name, Path(sys.argv[1]), Path(scratch))
