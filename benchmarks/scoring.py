"""Scores against an independent script, sample for sample, and their cost against a bare loop.

It needs Debian's dataset-fashion-mnist (by Zalando Research) and the huggingface extra. Give it a
CSV with `text` and `label` for the sentiment model; configs/reviews.csv is the default.
"""

import csv
import gzip
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import transformers
from common import ROOT, prepared, ratio

from harness.build.answers import collect_answers
from harness.build.workers import start_worker
from harness.system.processes.process import OWN_PYTHON
from harness.tensors import reading_values

_FASHION = Path("/usr/share/datasets/fashion-mnist")
_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_Truth = dict[bytes, tuple[int, int]]  # the answer and the label, by the bytes of the first input


def fashion(part: str) -> tuple[Any, Any]:
    images, labels = (
        np.frombuffer(
            gzip.decompress((_FASHION / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8
        )
        for name in ("images-idx3", "labels-idx1")
    )
    return np.float32(images[16:].reshape(-1, 1, 28, 28) / 255), np.int64(labels[8:])


def small_network(folder: Path) -> tuple[dict[str, Any], _Truth]:
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()
    net = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10))
    optimiser, (x, y) = (
        torch.optim.Adam(net.parameters(), 3e-3),
        map(torch.tensor, fashion("train")),
    )
    for images, labels in zip(x[:30_000].split(128), y[:30_000].split(128), strict=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()
    torch.onnx.export(net.eval(), (x[:1],), folder / "net.onnx", input_names=["x"], verbose=False)
    x, y = fashion("t10k")
    np.savez(folder / "test.npz", x=x, y=y)
    answers = net(torch.tensor(x)).argmax(1).tolist()
    truth = {image.tobytes(): (answers[at], y[at]) for at, image in enumerate(x)}
    return {"onnx": folder / "net.onnx", "data": folder / "test.npz"}, truth


def sentiment(table: Path) -> tuple[dict[str, Any], _Truth]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_SENTIMENT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(_SENTIMENT)
    truth = {}
    with table.open(encoding="utf-8", newline="") as file, torch.inference_mode():
        for row in csv.DictReader(file):
            tokens = tokenizer(row["text"], return_tensors="pt", truncation=True)
            answer = int(model(**tokens).logits.argmax())
            truth[tokens["input_ids"].numpy().tobytes()] = (
                answer,
                model.config.label2id[row["label"].upper()],
            )
    return {"huggingface": _SENTIMENT, "data": table.absolute()}, truth


def compare(model: dict[str, Any], truth: _Truth, repeats: int) -> None:
    work = prepared(model, ["ort-cpu"])
    [cell], scoring = work.cells, work.scoring
    assert scoring
    parts = [{t.name: t.rows(0, part.count) for t in part.inputs} for part in scoring.split.parts]
    feeds = [
        {name: array[row : row + 1] for name, array in part.items()}
        for part in parts
        for row in range(len(next(iter(part.values()))))
    ]
    session = ort.InferenceSession(cell.artifact.path, providers=["CPUExecutionProvider"])
    ours, bare = [], []
    with start_worker(OWN_PYTHON, work.job(cell), 600) as process:
        process.send("finish")
        process.wait_for("result")
        for _ in range(repeats):
            start = time.perf_counter()
            stored = collect_answers(process, scoring, process.folder)
            scores = scoring.scores(stored)
            ours.append(time.perf_counter() - start)
            process.suspend()
            start = time.perf_counter()
            for feed in feeds:
                session.run(None, feed)[0].argmax()
            bare.append(time.perf_counter() - start)
            time.sleep(0.5)  # until our own threads have stopped spinning
            process.resume()
        with reading_values(stored.values.file) as read:
            answers = np.array([read(start) for part in stored.starts for start in part])
    assert scores.by_sample
    by_row = sorted(
        zip((s.rows for s in scoring.split.samples), scores.by_sample.score, strict=True)
    )
    right = np.array([score for _, score in by_row])
    theirs, labels = np.array([truth[next(iter(feed.values())).tobytes()] for feed in feeds]).T
    print(f"{work.model}: {len(feeds)} samples, accuracy {right.mean():.2%}")
    print(f"  answers that differ from the script's: {(answers != theirs).sum()} (goal: 0)")
    print(f"  scores that differ: {(right != (theirs == labels)).sum()} (goal: 0)")
    print(f"  {np.mean(ours):.2f} s, over a bare loop: {ratio(ours, bare)} (goal: 1.3)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(*small_network(Path(scratch)), repeats=10)
    compare(
        *sentiment(Path(sys.argv[1] if sys.argv[1:] else ROOT / "configs/reviews.csv")), repeats=2
    )
