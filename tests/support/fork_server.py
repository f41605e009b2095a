"""Starts workers and commands by forking an interpreter that has already imported Chordal.

The suite starts hundreds of them, and each would spend a second or two on imports. A forked one is
a real child of the test, with its own arguments, environment, folder and streams. A process that
Chordal or a shell starts is never forked, so the embedded stack and the tutorial test a cold start.
"""

import atexit
import ctypes
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

PRELOADED = """
celery.apps.worker celery.backends.redis celery.bin.celery celery.worker.consumer
kombu.transport.redis sqlalchemy.dialects.sqlite genai_prices.data huggingface_hub.constants
chordal.client chordal.interfaces.cli.app chordal.interfaces.cli.run chordal.interfaces.cli.lists
chordal.interfaces.http.app chordal.llm.gateway
chordal_workers.celery.app chordal_workers.commands.worker chordal_workers.console
chordal_capabilities.files.search chordal_capabilities.git.operations chordal_capabilities.sandbox
chordal_capabilities.mcp.config chordal_capabilities.openapi chordal_capabilities.skills
chordal_capabilities.undo chordal.search.capabilities chordal.search.history
chordal.search.stores.qdrant_embedded aiohttp billiard.pool kombu.pidbox tokenizers
"""
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "TMPDIR", "HF_", "HOME", "XDG_", "SSL_")
"""Variables that Python and those imports read. A process that changes one is not forked."""
KNOWN_OPTIONS = {"stdin", "stdout", "stderr", "cwd", "env", "start_new_session"}
KNOWN_OPTIONS |= {"text", "encoding", "errors", "bufsize"}
SCRIPT = str(Path(sys.executable).with_name("chordal"))
PR_SET_CHILD_SUBREAPER = 36
HAND_OVER = """
import _socket, posix, struct, sys
files = struct.pack("4i", 0, 1, 2, posix.open(".", 0))
_socket.socket(fileno=int(sys.argv[1])).sendmsg([b"."], [(1, 1, files)])
"""
"""Sends its streams and its folder to the server."""

_ColdPopen = subprocess.Popen
_environment = {}
_lock = threading.Lock()


def install():
    """Call it before importing a module that subclasses `subprocess.Popen`."""
    _environment.update(os.environ)
    subprocess.Popen = Popen


class Popen(_ColdPopen):
    def __init__(self, args, *positional, **options):
        environment = options.get("env") or os.environ
        environment = {name: os.fsdecode(value) for name, value in environment.items()}
        program = None if positional or options.keys() - KNOWN_OPTIONS else _program(args)
        if not (program and _starts_alike(environment)):
            super().__init__(args, *positional, **options)
            return
        session = options.get("start_new_session")
        order = json.dumps(program | {"environment": environment, "session": session}).encode()
        prctl = ctypes.CDLL(None).prctl
        with _lock:
            line = _server()
            stand_in = [sys.executable, "-I", "-S", "-c", HAND_OVER, str(line.fileno())]
            super().__init__(stand_in, **options, pass_fds=[line.fileno()])
            os.waitpid(self.pid, 0)
            # The server forks twice, and we adopt the child when the process in between ends.
            prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                line.send(order)
                self.args, self.pid = args, int(line.recv(100))
            finally:
                prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _program(args):
    match [*map(os.fsdecode, args)] if isinstance(args, list | tuple) else None:
        case [sys.executable, "-P", "-m", "chordal_workers" | "celery" as module, *arguments]:
            return {"module": module, "arguments": arguments, "path": []}
        case [sys.executable, "-m", "chordal_workers", *arguments]:
            return {"module": "chordal_workers", "arguments": arguments, "path": ["."]}
        case [script, *arguments] if script == SCRIPT:
            return {"module": "chordal_workers", "arguments": arguments, "path": []}
    return None


def _starts_alike(environment):
    changed = {name for name, _ in environment.items() ^ _environment.items()} - {"PYTHONPATH"}
    return not any(name.startswith(READ_AT_START) for name in changed) and not any(
        Path(folder, "sitecustomize.py").exists() for folder in _python_path(environment)
    )


def _python_path(environment):
    return [*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__]
        server = _ColdPopen(command, stdin=theirs, cwd="/", env=_environment | {"PYTHONPATH": ""})
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


def _serve():
    """Returns in each new child, with its order. The server ends when the test run does."""
    line = socket.socket(fileno=os.dup(0))
    while files := socket.recv_fds(line, 1, 4)[1]:
        order = json.loads(line.recv(2**20))
        read, write = os.pipe()
        if not (between := os.fork()):
            if os.fork():
                os._exit(0)
            line.close()
            _take_place(order, files)
            os.write(write, b"%d" % os.getpid())
            os.close(read), os.close(write)
            return order
        os.close(write)
        os.waitpid(between, 0)
        line.send(os.read(read, 100))
        for file in (read, *files):
            os.close(file)
    os._exit(0)


def _take_place(order, files):
    if order["session"]:
        os.setsid()
    os.fchdir(files[3])
    for number, file in enumerate(files):
        if number < 3:
            os.dup2(file, number)
        os.close(file)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, mode = getattr(sys, name), "w" if number else "r"
        buffering = 1 if name == "stderr" or old.write_through else -1
        new = open(number, mode, buffering, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new), setattr(sys, f"__{name}__", new)
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.path[:0] = map(os.path.abspath, [*order["path"], *_python_path(os.environ)])
    sys.argv[1:] = order["arguments"]


def _main():
    status = 1

    @atexit.register  # It runs last. Taking the modules apart would copy all the shared memory.
    def leave():
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    gc.disable()
    for name in PRELOADED.split():
        import_module(name)
    gc.freeze()
    gc.enable()
    order = _serve()
    try:
        runpy.run_module(order["module"], run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise


if __name__ == "__main__":
    _main()
