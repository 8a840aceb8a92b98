"""A running server: a stand-in that misbehaves as real ones do, and llama-server."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, build_opener

import pytest
from support import eventually, harness, require, run_matrix, write_matrix
from test_engines import language_model
from test_generation import by_transformers, llama

from harness.results.summary import load

pytestmark = pytest.mark.slow
KEY, NEW_TOKENS = "sk-never-to-be-stored", 6
FAULTS = ["none", "short", "errors", "broken", "hangs", "other", "redirects", "refuses", "closes"]


class Completions(BaseHTTPRequestHandler):
    """The first part of a request's path names its fault."""

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        server, fault = self.server, self.path.split("/")[1]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append((fault, self.headers["Authorization"]))
        is_due = sum(seen == fault for seen, _ in server.seen) == 3  # the second that is timed
        if fault == "redirects":
            self.send_response(307)
            self.send_header("Location", "/elsewhere/v1/completions")
            return self.end_headers()
        if fault == "refuses" or (fault == "errors" and is_due):
            return self.send_error(401 if fault == "refuses" else 503, f"not with {KEY}")
        if fault == "hangs" and is_due:
            return self.rfile.read()  # until the client leaves
        count = min(body["max_tokens"], 2 if fault == "short" else 99)
        tokens = by_transformers(server.model, [body["prompt"]], count)
        if fault == "closes":  # though it says that the connection stays open
            self.protocol_version = "HTTP/1.1"
        self.send_response(200)
        lines = [{"text": f" w{(token + (fault == 'other')) % 64}"} for token in tokens]
        lines += [] if fault == "broken" and is_due else [{"text": "", "finish_reason": "length"}]
        stream = "".join(f"data: {json.dumps({'choices': [line]})}\n\n" for line in lines).encode()
        self.send_header("Content-Length", len(stream))
        self.end_headers()
        self.wfile.write(stream)
        return time.sleep(0.2 * (fault == "closes"))

    def log_message(self, *_):
        pass


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.model, server.seen = llama(folder / "tiny"), []
        server.model.generation_config.eos_token_id = None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = {name: f"http://127.0.0.1:{server.server_port}/{name}/v1" for name in FAULTS}
        urls["absent"] = f"http://127.0.0.1:{free_port()}"
        done = run_matrix(
            folder,
            models=[{"huggingface": "./tiny", "generate": {"prompt_tokens": 8, "new_tokens": 6}}],
            targets=[{"name": name, "runtime": "openai", "url": url} for name, url in urls.items()],
            timeout=16,
            env={"OPENAI_API_KEY": KEY},
        )
        server.shutdown()
    return done, server.seen


def is_ranked(done, target):
    return load(done.out).cell(target=target).is_valid


def codes(cell):
    return [warning["code"] for warning in cell["warnings"]]


def test_its_tokens_are_counted_and_its_text_is_judged(measured):
    done, _ = measured
    cell = done.cell("none")
    assert (cell["status"], cell["error"], is_ranked(done, "none")) == ("ok", 0, True), cell[
        "reason"
    ]
    assert cell["generation"]["new_tokens"] == NEW_TOKENS
    assert "remote" in " ".join(cell["notes"])
    assert done.cell("other")["status"] == "mismatch"
    assert (done.cell("closes")["failed_requests"], done.cell("closes")["error"]) == (0, 0)


def test_a_server_that_ignores_ignore_eos_has_no_rank(measured):
    cell = measured[0].cell("short")
    assert (cell["generation"]["new_tokens"], is_ranked(measured[0], "short")) == (2, False)
    assert "less_work" in codes(cell)


@pytest.mark.parametrize(
    ("fault", "cause"), [("errors", "status 503"), ("broken", "broke off"), ("hangs", "within 8 s")]
)
def test_a_failed_request_is_counted_and_improves_no_figure(measured, fault, cause):
    cell = measured[0].cell(fault)
    assert (cell["failed_requests"], is_ranked(measured[0], fault)) == (1, False)
    assert any(cause in warning["message"] for warning in cell["warnings"])
    samples = cell["trials"][0]["samples_ns"]
    assert samples[1] == max(samples)


def test_only_the_named_address_is_contacted_and_the_key_is_never_stored(measured):
    done, seen = measured
    assert set(seen) == {(fault, f"Bearer {KEY}") for fault in FAULTS}
    assert "status 307" in done.cell("redirects")["reason"]
    assert "status 401" in done.cell("refuses")["reason"]
    assert done.cell("absent")["status"] == "unavailable"
    files = [file.read_bytes() for file in done.out.rglob("*") if file.is_file()]
    assert not any(KEY.encode() in data for data in [*files, (done.stdout + done.stderr).encode()])


@pytest.mark.extended
def test_llama_server_under_each_load(tmp_path):
    require(shutil.which("llama-server"), "needs llama-server, as conda-forge's llama.cpp has it")
    language_model(tmp_path / "tiny", "LlamaForCausalLM")
    entry = {"huggingface": "./tiny", "generate": {"prompt_tokens": 12, "new_tokens": NEW_TOKENS}}
    matrix, url = (
        write_matrix(tmp_path, models=[entry]),
        f"http://127.0.0.1:{(port := free_port())}",
    )
    assert harness("export", matrix, "-t", "llamacpp", "--out", tmp_path / "files").code == 0
    [file] = (tmp_path / "files").glob("*.gguf")
    flags = "--host", "127.0.0.1", "--port", str(port), "-np", "2", "-ctk", "f32", "-ctv", "f32"

    def is_ready():
        with suppress(OSError):
            return build_opener(ProxyHandler({})).open(f"{url}/health")

    with subprocess.Popen(["llama-server", "-m", file, *flags]) as server:
        try:
            eventually(is_ready)
            loads = [{}, {"concurrency": 2}, {"rate": 5}]
            targets = [{"runtime": "openai", "url": url, **load} for load in loads]
            done = run_matrix(tmp_path, models=[entry], targets=targets, duration=1)
        finally:
            server.terminate()
    for cell in done.cells:
        assert (cell["status"], cell["failed_requests"]) == ("ok", 0), cell["reason"]
        assert cell["generation"]["new_tokens"] == NEW_TOKENS
        assert cell["error"] < 0.1
        assert not {"less_work", "other_prompt"} & set(codes(cell))
