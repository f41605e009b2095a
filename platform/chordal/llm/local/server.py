"""The child process: `python -m chordal.llm.local.server REPOSITORY`.

It reads its key from stdin, and writes its port, or why it has none, to stdout as a line of JSON.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from hmac import compare_digest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock
from typing import Any

from chordal.llm.local.model import LocalModel


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, model: LocalModel, key: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.model = model
        self.authorization = f"Bearer {key}".encode()
        self.busy = Lock()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        given = self.headers.get("Authorization", "").encode()
        if not compare_digest(given, self.server.authorization):
            return self._send(401, {"error": {"message": "Wrong key."}})
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with self.server.busy:
                completion = self.server.model.complete(request)
        except Exception as error:  # The same request would fail again, so no 5xx.
            return self._send(400, {"error": {"message": str(error)}})
        if request.get("stream"):
            completion["choices"][0]["delta"] = completion["choices"][0].pop("message")
        return self._send(200, completion, stream=bool(request.get("stream")))

    def log_request(self, *_: Any) -> None:
        """The worker reports failures, and its log is no place for the rest."""

    def _send(self, status: int, data: dict[str, Any], stream: bool = False) -> None:
        text = f"data: {json.dumps(data)}\n\ndata: [DONE]\n\n" if stream else json.dumps(data)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if stream else "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())


def _die_with_parent() -> None:
    """Leave a watcher on stdin. It is a process, since mistral.rs holds the GIL while it loads."""
    server = os.getpid()
    if os.fork() == 0:
        os.close(sys.stdout.fileno())
        sys.stdin.buffer.read()
        if os.getppid() == server:
            os.kill(server, signal.SIGKILL)
        os._exit(0)


def main() -> None:
    key = sys.stdin.readline().strip()
    _die_with_parent()
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as report:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            server = Server(LocalModel(sys.argv[1]), key)
        except Exception as error:
            print(json.dumps({"error": " ".join(str(error).split())[:400]}), file=report)
            return
        print(json.dumps({"port": server.server_port}), file=report)
    server.serve_forever()


if __name__ == "__main__":
    main()
