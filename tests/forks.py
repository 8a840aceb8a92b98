"""Start the command and its exporters as forks of a Python that has done their imports.

On a tiny model, importing is nearly all that those processes do. Each is still a process of its
own, with its own arguments, variables, folder and streams. Workers always start afresh, since
their start and their memory are measured. With HARNESS_TEST_FRESH=1, everything does.

`python forks.py serve ...` is such a Python. `python forks.py ask ...` stands in for a process: it
hands its streams to a fork and ends as the fork does, and the fork dies with it.
"""

import marshal
import os
import socket
import sys
from contextlib import contextmanager, suppress

EXPORTER = "harness.build.exporter_process"
# Nothing here may start a thread pool or open a GPU, which a fork would not inherit.
PRELOADED = {
    "command": ["harness.cli.main", "harness.api", "harness.report.page"],
    "exporter": [
        EXPORTER, "onnx", "torch", "torchvision", "torch._dynamo",
        "torch.onnx._internal.exporter._compat", "onnxscript.function_libs.torch_lib.ops",
    ],
}  # fmt: skip
_READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_")
_running = {}  # the servers' folder, and the variables that they started with


@contextmanager
def servers():
    """Each imports its modules when it is first asked. Only on Linux is such a fork safe."""
    import subprocess
    import tempfile
    from contextlib import ExitStack

    with ExitStack() as stack:
        if sys.platform == "linux" and not os.environ.get("HARNESS_TEST_FRESH"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-"))
            for role, flags in (("command", []), ("exporter", ["-X", "utf8"])):
                with socket.socket(socket.AF_UNIX) as listener:
                    listener.bind(f"{folder}/{role}")
                    listener.listen()
                    arguments = ["serve", folder, role, str(listener.fileno())]
                    server = subprocess.Popen(
                        [sys.executable, "-P", *flags, __file__, *arguments],
                        stdin=subprocess.PIPE,
                        pass_fds=[listener.fileno()],
                        env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                        start_new_session=True,
                    )
                stack.enter_context(server)
                stack.callback(server.kill)
            _running.update(folder=folder, variables=_start_variables(os.environ))
            stack.enter_context(_exporters_forked(folder))  # for tests that call the API
            stack.callback(_running.clear)
        yield


def command(variables):
    """What starts `harness` as a fork, or None where the variables call for a new Python."""
    if not _running or _running["variables"] != _start_variables(os.environ):
        return None
    if not all(name.startswith("HARNESS_") for name in variables):
        return None
    return _stand_in(_running["folder"], "command")


def _start_variables(variables):
    return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}


def _stand_in(folder, role):
    return [sys.executable, "-I", "-S", __file__, "ask", f"{folder}/{role}"]


def _ask(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\n"], [0, 1, 2])
        connection.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd())))  # noqa: PTH109
        code = int(connection.recv(16))
    if code < 0:
        import signal

        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _serve(folder, role, descriptor):
    import runpy

    connection = _accept(socket.socket(fileno=int(descriptor)), PRELOADED[role])
    _, streams, *_ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as request:
        arguments, variables, directory = marshal.load(request)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        _watch(pid, connection)
    connection.close()
    _take_over(streams, variables, directory)
    if role == "exporter":
        sys.argv = list(arguments)
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.argv = ["harness", *arguments]
        sys.path.insert(0, directory)  # as `python -m` does
        with _exporters_forked(folder):
            runpy.run_module("harness", run_name="__main__")


def _accept(listener, modules):
    """Returns in a new process for each request. The server ends when its stdin closes."""
    import gc
    import importlib
    import select
    import signal

    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        while modules:
            with suppress(ModuleNotFoundError):  # not on this platform, or not in this release
                importlib.import_module(modules.pop(0))
        gc.freeze()  # or each fork's collector would copy every page
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    sys.exit()


def _watch(pid, connection):
    """Tell the stand-in how the fork ended, or end the fork if the stand-in goes first."""
    import signal
    import threading

    def kill_when_left():
        with suppress(OSError):
            connection.recv(1)
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)

    killer = threading.Thread(target=kill_when_left)
    killer.start()
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # its number stays ours
    code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    with suppress(OSError):
        connection.sendall(b"%d" % code)
    killer.join()
    os.waitpid(pid, 0)
    os._exit(0)


def _take_over(streams, variables, directory):
    import tempfile

    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        text = {"encoding": getattr(sys, name).encoding, "errors": getattr(sys, name).errors}
        setattr(sys, name, open(number, "w" if number else "r", 1, closefd=False, **text))  # noqa: SIM115
    # A seed that the product forgets must show, as it would between two new processes.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


@contextmanager
def _exporters_forked(folder):
    """Those that the product starts in this environment, as `python FLAGS boot.py JOB MODULE`."""
    import subprocess

    start, usual = subprocess.Popen.__init__, _start_variables(os.environ)

    def start_or_fork(self, args, *more, **options):
        ours = isinstance(args, list) and (args[0], args[-1]) == (sys.executable, EXPORTER)
        if ours and options.get("env") and _start_variables(options["env"]) == usual:
            args = [*_stand_in(folder, "exporter"), *args[-3:]]
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_or_fork
    try:
        yield
    finally:
        subprocess.Popen.__init__ = start


if __name__ == "__main__":
    {"ask": _ask, "serve": _serve}[sys.argv[1]](*sys.argv[2:])
