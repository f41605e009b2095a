"""Where the server listens, and how its user is told to get in."""

import socket
from typing import Any

from chordal.core.errors import InvalidInput
from chordal.interfaces.http import tokens
from chordal.settings import Settings

HOST, PORT = "127.0.0.1", 8000


def listen(host: str, port: int | None) -> socket.socket:
    """With no port, the usual one or, if that is taken, any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(host, 0)
        cause = str(error.strerror).partition(" (while")[0]
        raise InvalidInput(f"Can't listen on {host}, port {port}: {cause}.") from None
    # Connections inherit it. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def facts(settings: Settings, listener: socket.socket) -> dict[str, Any]:
    """A token is told only on the embedded stack: elsewhere the output may be a log."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": HOST, "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    token = None if settings.api_tokens or settings.redis_url else tokens.own_token(settings)
    return {
        "api": url,
        "console": f"{url}/#token={token}" if token else url,
        "token": token,
        "token_file": None if settings.api_tokens else str(tokens.own_token_file(settings)),
        "inbox": settings.inbox and str(settings.inbox),
    }


def directions(facts: dict[str, Any]) -> str:
    source = f"the token in {facts['token_file']}" if facts["token_file"] else "CHORDAL_API_TOKENS"
    lines = {
        "Console": facts["console"],
        "API": f"{facts['api']}, with {source}",
        "Inbox": facts["inbox"],
    }
    return "".join(f"  {name:<8} {value}\n" for name, value in lines.items() if value)
