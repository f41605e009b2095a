"""An MCP server with the faults of real ones. It speaks stdio, or HTTP if given a port."""

import json
import os
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SESSION = uuid.uuid4().hex
TEXT = {"type": "dict", "properties": {"text": {"type": "String"}}}
TOOLS = [
    {"name": "say.it", "inputSchema": TEXT},
    {"name": "say_it", "inputSchema": TEXT},
    {"description": "It has no name."},
    {"name": "odd", "inputSchema": {"properties": {"a": {"$ref": "#/no"}}}, "annotations": 7},
    {"name": "die", "inputSchema": TEXT, "annotations": {"readOnlyHint": True}},
    {"name": "get_die", "inputSchema": TEXT},
    *({"name": name} for name in ("pid", "grow", "refuse", "fail", "token", "gateway")),
]


def answer(message, token):
    method, params = message["method"], message.get("params", {})
    if method == "initialize":
        info = {"serverInfo": {"name": "odd", "version": "1"}, "protocolVersion": "2025-06-18"}
        return {"result": info | {"capabilities": {"tools": {"listChanged": True}}}}
    if method == "tools/list":
        at = int(params.get("cursor", 0))
        more = {"nextCursor": str(at + 5)} if at + 5 < len(TOOLS) else {}
        return {"result": {"tools": TOOLS[at : at + 5], **more}}
    name, text = params.get("name"), params.get("arguments", {}).get("text")
    if name in (None, "refuse"):
        return {"error": {"code": -32601, "message": "Not here"}}
    if name.endswith("die"):
        first = not Path(text).exists()
        with Path(text).open("a") as runs:
            runs.write(".")
        if first:
            os._exit(1)
    if name == "grow":
        TOOLS.append({"name": "grown"})
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
    said = {"pid": str(os.getpid()), "token": token}.get(name, f"{name} {text}")
    return {"result": {"content": [{"type": "text", "text": said}], "isError": name == "fail"}}


def reply(message, token):
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer(message, token)})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers.get("Mcp-Session-Id", SESSION) != SESSION:
            return self.send_error(404)
        if message.get("params", {}).get("name") == "gateway":
            return self.send_error(504)
        body = reply(message, self.headers["Authorization"]) if "id" in message else ""
        self.send_response(200 if body else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Mcp-Session-Id", SESSION)
        self.end_headers()
        return self.wfile.write(body.encode())


if __name__ == "__main__":
    if sys.argv[1:]:
        server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
        print("ready", flush=True)
        server.serve_forever()
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            seen = f"{os.environ.get('TOKEN')} {os.environ.get('OPENAI_API_KEY')}"
            print(reply(message, seen), flush=True)
