"""A deployment's command line and server, and cells that are measured through that server."""

import base64
import json
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import psutil
import pytest
from servers import serving
from support import (
    HARNESS,
    eventually,
    harness,
    is_gone,
    onnx_model,
    require,
    run_matrix,
    tiny_onnx,
    write_matrix,
)
from test_deployment import script
from test_generation import TEMPLATE, by_transformers, llama
from test_tasks import lines, saved, texts

from harness.commands.deploy import deploy_winners
from harness.results.summary import load
from harness.system.progress import Progress

pytestmark = pytest.mark.slow
LABELS = ["no", "maybe", "yes"]


def deployment(done, target):
    results, folder = load(done.out), done.out / target
    deploy_winners([done.out], results, [results.cell(target=target)], folder, False, Progress())
    return folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A tiny BERT as transformers runs it, and its cells on texts of many lengths."""
    require(find_spec("transformers"), "needs the huggingface extra")
    folder = tmp_path_factory.mktemp("classifier")
    model = saved(
        folder / "bert", "BertForSequenceClassification", id2label=dict(enumerate(LABELS))
    )
    rows = [{"text": text} for length in range(2, 14) for text in texts(3, length, length)]
    served = {"runtime": "ort", "served": True}
    done = run_matrix(
        folder,
        models=[{"huggingface": "./bert", "data": lines(folder / "texts.jsonl", rows)}],
        targets=[
            {"name": "alone", "runtime": "ort"},
            served | {"name": "served"},
            served | {"name": "batched", "concurrency": 8, "max_batch": 4, "batch_wait": "20ms"},
            served | {"name": "paced", "rate": 40, "workers": 2},
            served | {"name": "capacity", "rate": "max", "max_p99": "500ms", "max_batch": 4},
            served | {"name": "dynamic", "precision": "int8", "max_batch": 4},
        ],
        duration=0.5,
    )
    return model, done


@pytest.fixture(scope="module")
def folder(classifier):
    return deployment(classifier[1], "batched")


def scores_of(model, text):
    return dict(zip(LABELS, model(text).logits[0].softmax(0).tolist(), strict=True))


def test_a_served_cell_has_its_callers_figures(classifier):
    _, done = classifier
    alone, served = done.cell("alone"), done.cell("served")
    assert served["status"] == "ok", served["reason"]
    assert list(served["served_ms"]) == ["preprocess", "queue", "model", "other"]
    assert min(served["served_ms"].values()) > 0
    assert sum(served["served_ms"].values()) == pytest.approx(served["mean_ms"])
    assert (served["failed_requests"], served["mean_batch"], alone["served_ms"]) == (0, 1, {})
    assert served["client_cpu_ms"] > 0
    assert served["quality"]["scores"] == alone["quality"]["scores"]
    assert 1 < done.cell("batched")["mean_batch"] <= 4
    capacity = done.cell("capacity")
    assert (capacity["capacity_per_s"] > 0, capacity["trials"][0]["kept"] >= 1000) == (True, True)
    assert done.cell("paced")["peak_rss_bytes"] > served["peak_rss_bytes"]  # of two workers
    assert json.loads(harness("pick", done.out, "--json").stdout)["picks"][0]["target"] == "served"


def test_outputs_that_depend_on_the_batch_are_never_batched(classifier):
    cell = classifier[1].cell("dynamic")
    assert (cell["status"], "served unbatched" in cell["reason"]) == ("unsupported", True)


def test_the_command_line(classifier, folder, tmp_path):
    model, samples = classifier[0], texts(3, 5, seed=99)
    expected = [scores_of(model, text) for text in samples]
    assert "--file" in script(folder, "--help").stdout
    reply = json.loads(script(folder, "--json", samples[0]).stdout)
    assert reply["scores"] == pytest.approx(expected[0], abs=1e-4)
    wrong = script(folder, *samples[0].split())
    assert (wrong.returncode, "quote a text" in wrong.stderr) == (1, True)
    (tmp_path / "samples.txt").write_bytes("\r\n".join(samples).encode("utf-8-sig"))
    answers = script(folder, "--file", tmp_path / "samples.txt").stdout.split()
    assert answers == [max(scores, key=scores.get) for scores in expected]


def test_padding_changes_no_answer_and_a_bad_request_fails_alone(classifier, folder):
    samples = [texts(1, length)[0] for length in (1, 20, 3, 11, 7, 2, 17)]
    assert "max_batch=4" in (folder / "serve.py").read_text()
    with serving(folder, "--batch-wait-ms", 2000) as server, ThreadPoolExecutor(8) as pool:
        *good, bad = pool.map(lambda x: server.send("/predict", {"input": x}), [*samples, 5])
        assert {response.headers["X-Batching"] for response in good} == {"padded"}
        assert any("batch;dur=4" in response.headers["Server-Timing"] for response in good)
        for text, response in zip(samples, good, strict=True):
            scores = json.loads(response.read())["scores"]
            assert scores == pytest.approx(scores_of(classifier[0], text), abs=1e-4)
        assert bad.status == 400


def test_bad_requests_get_a_status_and_a_message_and_sigterm_loses_none(folder):
    flags = "--max-request-mb", 1, "--max-queue", 1, "--batch-wait-ms", 0
    with serving(folder, *flags) as server:
        for body, expected, words in [
            (b"{", 400, "not a JSON object"),
            ({"text": "w1"}, 400, '"input"'),
            ({"input": ["w1", "w2"]}, 400, "one value"),
            ({"input": "w1 " * 400_000}, 413, "limit of 1 MB"),
        ]:
            status, reply = server.post("/predict", body)
            assert (status, words in reply["error"]["message"]) == (expected, True)

        assert "POST /predict" in server.post("/v1/embeddings", {})[1]["error"]["message"]

        held, body = server.connection(), b'{"input": "w1"}'
        held.putrequest("POST", "/predict")
        held.putheader("Content-Length", len(body))
        held.endheaders(body[:3])  # it now holds the queue's one place
        eventually(lambda: server.post("/predict", body)[0] == 429)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not is_listening(server))
        held.send(body[3:])
        assert json.loads(held.getresponse().read())["answer"] in LABELS


def is_listening(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    return any(socket.status == psutil.CONN_LISTEN for socket in sockets)


def test_a_picture_is_sent_as_its_bytes_and_never_as_a_path(tmp_path):
    from PIL import Image

    text = """net (float[batch,3,8,8] image) => (float[batch,3] y) {
        pooled = GlobalAveragePool(image)  y = Flatten(pooled)
    }"""
    for number, name in enumerate(["blue", "green", "red"]):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        colour = tuple(255 * (channel == number) for channel in range(3))
        Image.new("RGB", (8, 8), colour).save(picture := tmp_path / f"pictures/{name}/1.png")
    code = "import numpy\ndef planes(picture): return numpy.float32(picture).transpose(2, 0, 1)"
    (tmp_path / "prepare.py").write_text(code)
    data = {"file": "pictures", "preprocessor": "prepare.py:planes"}
    model = {"onnx": onnx_model(tmp_path / "net.onnx", text), "data": data}
    done = run_matrix(tmp_path, "--served", models=[model], targets=["openvino-cpu"])
    assert done.statuses == {"openvino-cpu-served": "ok"}, done.stdout + done.stderr
    with serving(deployment(done, "openvino-cpu-served")) as server:
        encoded = base64.b64encode(picture.read_bytes()).decode()
        for given in (encoded, f"data:image/png;base64,{encoded}"):
            assert server.post("/predict", {"input": given})[1]["answer"] == "red"
        for named in (str(picture), picture.as_uri(), f"{server.url}/health"):
            status, reply = server.post("/predict", {"input": named})
            assert (status, "base64" in reply["error"]["message"]) == (400, True)


def test_a_chat_is_streamed_to_openais_client_and_measured_as_a_remote_server(tmp_path):
    require(find_spec("openai"), "needs the test extra")
    import openai

    model = llama(tmp_path / "tiny")
    (tmp_path / "tiny/chat_template.jinja").write_text(TEMPLATE.replace("{{ bos_token }} ", ""))
    entry = {"huggingface": "./tiny", "generate": {"prompt_tokens": 8, "new_tokens": 6}}
    done = run_matrix(tmp_path, "--served", models=[entry], targets=["torch-cpu"])
    served = done.cell("torch-cpu-served")
    assert served["status"] == "ok", served["reason"]
    assert served["generation"]["new_tokens"] == 6
    assert 0 < served["generation"]["ttft_ms"] < served["mean_ms"]

    expected = [f"w{token}" for token in by_transformers(model, [[60, 5, 9, 61, 62]], 7)]
    asked = {"model": "any", "messages": [{"role": "user", "content": "w5 w9"}], "max_tokens": 7}
    with serving(deployment(done, "torch-cpu-served")) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        chunks = list(client.chat.completions.create(**asked, stream=True))
        pieces = [chunk.choices[0].delta.content for chunk in chunks]
        assert ("".join(pieces).split(), len(pieces) > 3) == (expected, True)
        whole = client.chat.completions.create(**asked, stop=expected[3])
        assert whole.choices[0].message.content.split() == expected[: expected.index(expected[3])]
        assert (whole.choices[0].finish_reason, whole.usage.prompt_tokens) == ("stop", 5)
        too_long = [{"role": "user", "content": "w5 " * 40}]
        with pytest.raises(openai.BadRequestError, match="must have 1 to 31"):
            client.chat.completions.create(model="any", messages=too_long)

        remote = run_matrix(tmp_path, "-t", server.url, models=[entry])
    [cell] = remote.cells
    assert (cell["status"], cell["error"], cell["spec"]["device"]) == ("ok", 0, "remote")
    assert (cell["peak_rss_bytes"], cell["cold_start_ms"]) == (None, None)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_a_server_dies_with_its_trial(tmp_path):
    target = {"runtime": "ort", "served": True, "concurrency": 2}
    matrix = write_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=[target], duration=100)
    with psutil.Popen([*HARNESS, "run", matrix, "--out", tmp_path / "out"]) as command:

        def is_serving():
            return any(
                s.status == psutil.CONN_LISTEN and s.pid in pids() for s in psutil.net_connections()
            )

        def pids():
            return {child.pid for child in command.children(recursive=True)}

        eventually(is_serving)
        family = pids()
        command.kill()
    eventually(lambda: all(map(is_gone, family)))


def test_tune_searches_the_servers_settings_and_writes_them(tmp_path):
    flags = "--served", "--for", "throughput", "--precision", "fp32"
    target = {"runtime": "ort", "threads": 1, "served": True, "max_batch": 4}
    keys = {"models": [tiny_onnx(tmp_path)], "targets": [target], "duration": 0.3}
    done = harness("tune", write_matrix(tmp_path, **keys), *flags, "--out", out := tmp_path / "out")
    assert done.code == 0, done.stdout + done.stderr
    results = load(out)
    tried = " ".join(candidate.target for candidate in results.searches[0].candidates)
    assert ("-w2-" in tried, "-wait=2ms-" in tried) == (True, True)
    [winner] = [cell for cell in results.cells if cell.recommended]
    assert (winner.spec.concurrency, winner.mean_batch > 1) == (32, True)
    settings = runpy.run_path(str(out / "deploy/serve.py"))["SETTINGS"]
    assert (settings.workers, settings.max_batch) == (winner.spec.workers or 1, 4)
    assert settings.batch_wait_ms == (winner.spec.batch_wait or 0)
