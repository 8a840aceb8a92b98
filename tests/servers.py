"""Start a deployment's server on the loopback address, and call it."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import psutil
from support import eventually, is_gone


@dataclass
class Server:
    process: subprocess.Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def connection(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, route, body):
        connection = self.connection()
        connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body))
        return connection.getresponse()

    def post(self, route, body):
        response = self.send(route, body)
        return response.status, json.loads(response.read())


@contextmanager
def serving(folder, *flags, python=sys.executable):
    """SIGTERM must end it, and all its processes, cleanly."""
    command = [python, folder / "serve.py", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("listening on"))
            assert "http://127.0.0.1:" in line
            children = psutil.Process(process.pid).children(recursive=True)
            yield Server(process, int(line.rpartition(":")[2]))
        finally:
            process.terminate()
    assert process.returncode == 0
    eventually(lambda: all(is_gone(child.pid) for child in children))
