"""Hub models, through the hub's real client, from its cache and from a stand-in on loopback."""

import hashlib
import importlib.util
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from exporting import Model, error, linear, outputs
from support import harness, require, run_matrix

from harness.protocol.failures import InvalidError, UnavailableError, UnsupportedError

EXTERNAL = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
OLD, NEW = "a" * 40, "b" * 40


def extra(module):
    package = module.partition(".")[0]
    require(importlib.util.find_spec(package), f"{package} is not installed")
    return importlib.import_module(module)


def in_hub_cache(folder, repository, monkeypatch):
    """Put a folder where the hub's client keeps a download, and forbid any new one."""
    entry = folder.parent / "hub" / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, entry / "snapshots" / "abc")
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text("abc")
    monkeypatch.setattr(extra("huggingface_hub.constants"), "HF_HUB_CACHE", str(entry.parent))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("downloaded")
    )


def test_a_timm_model_runs_with_its_published_weights(tmp_path, monkeypatch):
    timm = extra("timm")
    published = timm.create_model("test_resnet.r160_in1k").eval()
    timm.models._hub.save_for_hf(published, tmp_path / "saved", safe_serialization=True)
    in_hub_cache(tmp_path / "saved", "timm/test_resnet.r160_in1k", monkeypatch)
    model = Model(tmp_path, timm="test_resnet.r160_in1k")
    feed = model.feed()
    assert feed["input"].shape == (2, 3, 160, 160)
    assert (
        error(
            outputs(model, feed)["output"], published(torch.tensor(feed["input"])).detach().numpy()
        )
        < 1e-5
    )


def test_a_transformers_model_runs_with_its_weights_and_never_its_code(tmp_path, monkeypatch):
    transformers, saved = extra("transformers"), tmp_path / "saved"
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    published = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    published.save_pretrained(saved)
    in_hub_cache(saved, "someone/bert", monkeypatch)
    model = Model(tmp_path, huggingface="someone/bert")
    feed = model.feed(sequence_length=7)
    assert model.origins == {
        "input_ids": "uniform integers in [0, 50)",
        "attention_mask": "ones",
        "token_type_ids": "uniform integers in [0, 2)",
    }
    expected = published(**{name: torch.tensor(array) for name, array in feed.items()})
    assert (
        error(outputs(model, feed)["pooler_output"], expected.pooler_output.detach().numpy()) < 1e-5
    )

    (saved / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoModel": "a.B"}}')
    with pytest.raises(UnsupportedError, match="never run"):
        Model(tmp_path, huggingface=str(saved))
    (saved / "model.safetensors").rename(saved / "pytorch_model.bin")
    with pytest.raises(InvalidError, match="pickled weights are never loaded"):
        Model(tmp_path, huggingface=str(saved))


def test_an_onnx_file_on_the_hub_is_an_onnx_source(tmp_path, monkeypatch):
    extra("huggingface_hub")
    (tmp_path / "saved" / "onnx").mkdir(parents=True)
    path = linear(tmp_path / "saved" / "onnx" / "model.onnx", **EXTERNAL)
    in_hub_cache(tmp_path / "saved", "someone/linear", monkeypatch)
    fetched = Model(tmp_path, huggingface="someone/linear/onnx/model.onnx").description
    assert fetched.recipe is None
    assert fetched.content == Model(tmp_path, onnx=path).description.content


def test_weights_that_the_checkpoint_lacks_are_named(tmp_path):
    transformers = extra("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained(
        tmp_path
    )
    whole = Model(tmp_path, huggingface=str(tmp_path)).description
    assert (whole.weights, whole.random_weights) == ("pretrained", False)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    headless = Model(tmp_path, huggingface=str(tmp_path)).description
    assert (headless.weights.startswith("partly random"), headless.random_weights) == (True, True)
    assert "classifier.bias, classifier.weight" in headless.notes[0]


class StandIn(BaseHTTPRequestHandler):
    """Serves FOLDER/COMMIT/FILE for any repository but those that it refuses, as the hub does."""

    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = self.server.refs.get(revision, revision)
        if revision == "main":
            self.server.refs |= self.server.then
        file = self.server.folder / commit / name
        if repository == "owner/gated":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if repository == "owner/busy" and self.command == "GET":
            return self.answer(503)
        if not file.parent.exists() or not file.exists():
            code = "EntryNotFound" if file.parent.exists() else "RevisionNotFound"
            return self.answer(404, {"X-Error-Code": code})
        data = file.read_bytes()
        etag = hashlib.sha256(data).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, data)

    do_GET = do_HEAD

    def answer(self, status, headers=(), data=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Two commits, whose external data have the same name and size."""
    constants = extra("huggingface_hub.constants")
    for commit in (OLD, NEW):
        (tmp_path / commit).mkdir()
        linear(tmp_path / commit / "m.onnx", **EXTERNAL)
    weights = tmp_path / NEW / "weights.bin"
    weights.write_bytes(weights.read_bytes()[4:] + bytes(4))
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.folder, server.refs, server.then = tmp_path, {"main": OLD, "v2": NEW}, {}
        server.cache, address = tmp_path / "hub", f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr("time.sleep", lambda _: None, raising=True)  # between its retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "commit"),
    [("owner/net/m.onnx", OLD), ("owner/net@v2/m.onnx", NEW), (f"owner/net/m.onnx@{NEW}", NEW)],
)
def test_every_file_is_of_one_commit_which_is_recorded(tmp_path, hub, name, commit):
    hub.then = {"main": NEW}  # it moves on after the first request
    fetched = Model(tmp_path, huggingface=name).description
    assert fetched.commit == commit
    assert fetched.content == Model(tmp_path, onnx=f"{commit}/m.onnx").description.content


@pytest.mark.parametrize(
    ("name", "kind", "says"),
    [
        ("owner/gated/m.onnx", InvalidError, "accept its terms"),
        ("owner/net/m.onnx@v9", InvalidError, "no revision 'v9'"),
        ("owner/net/other.onnx", InvalidError, "found no other.onnx"),
        ("owner/busy/m.onnx", UnavailableError, "the hub answered 503"),
    ],
)
def test_a_refusal_has_its_cause(tmp_path, hub, name, kind, says):
    with pytest.raises(kind, match=says):
        Model(tmp_path, huggingface=name)


@pytest.mark.slow
def test_linked_external_data_in_shared_blobs_run_and_deploy_at_their_commit(tmp_path, hub):
    Model(tmp_path, huggingface="owner/net/m.onnx")
    for blob in list(hub.cache.glob("models--*/blobs/*")):
        shared = hub.cache / "blobs" / blob.name[:2] / blob.name
        shared.parent.mkdir(parents=True, exist_ok=True)
        blob.symlink_to(blob.replace(shared))
    targets = [{"runtime": ["ort", "openvino"], "precision": ["fp32", "fp16"]}]
    done = run_matrix(tmp_path, models=[{"huggingface": "owner/net/m.onnx"}], targets=targets)
    assert set(done.statuses.values()) == {"ok"}
    assert done.results["workloads"][0]["commit"] == OLD
    Model(tmp_path, huggingface="owner/net/m.onnx@v2")
    next(hub.cache.glob("*/refs/main")).write_text(NEW)
    picked = harness("pick", done.out, "--max-error", "1e-5", "--out", tmp_path / "deployed")
    assert picked.code == 0
    deployed = tmp_path / "deployed/model/weights.bin"
    assert deployed.read_bytes() == (tmp_path / OLD / "weights.bin").read_bytes()
