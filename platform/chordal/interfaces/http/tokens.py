"""Bearer tokens: whose each is and what it is limited to. Also where the server listens."""

import getpass
import json
import re
import socket
from hashlib import sha256
from pathlib import Path
from secrets import token_urlsafe
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, StrictBool

from chordal.config.settings import Settings
from chordal.core.errors import InvalidInput
from chordal.core.hold import EXPIRY
from chordal.core.record import Record
from chordal.core.task import Key, Name
from chordal.process import file_lock

if TYPE_CHECKING:
    from chordal.interfaces.http.login import Identity, Login

_VARIABLE = "CHORDAL_API_TOKENS"
_OF_A_TENANT = {
    "decide": "questions",
    "context": False,
    "documents": "read",
    "models": (),
    "signals": (),
}
"""The defaults of a tenant's token. It is often a customer's, who must not approve their own
refund or raise its limit."""


class Holder(Record):
    name: Name
    """Goes on record as `by`. For a token with a `user`, it is that user."""
    tenant: Name | None = None
    """The one tenant whose tasks and holds it may have to do with."""
    user: Key | None = None
    """The one user of that tenant whose tasks and holds it may have to do with."""
    decide: StrictBool | Literal["questions"] = True
    """Whether it may decide holds. With `questions`, it may only answer or deny questions."""
    context: StrictBool = True
    """Whether it may set a task's `context`, which capabilities trust."""
    documents: StrictBool | Literal["read"] = True
    """Whether it may read and change documents, or only read them."""
    agents: tuple[Name, ...] | None = None
    """Globs of the agents that it may use. See `Access.agents` for the default."""
    models: tuple[Name, ...] = ("*",)
    """Globs of the models that a task may name, besides its agent's own."""
    signals: tuple[Name, ...] = ("*",)
    """Globs of the names of the signals that it may send."""


class _Entry(Holder):
    token: str = Field(repr=False)


class Tokens:
    def __init__(self, named: dict[str, Any], login: "Login | None" = None) -> None:
        self._login = login
        # By digest, so that the time a look-up takes says nothing of a token.
        self._holders: dict[bytes, Holder] = {}
        for name, given in named.items():
            source = f"{_VARIABLE}, {name!r}"
            fields = given if isinstance(given, dict) else {"token": given}
            defaults = _OF_A_TENANT if fields.get("tenant") else {}
            entry = _Entry.parse(defaults | fields | {"name": name.strip()}, source)
            if not re.fullmatch(r"[!-~]+", entry.token):
                raise InvalidInput(f"{source}: a token is printable ASCII with no spaces.")
            if entry.user and not entry.tenant:
                raise InvalidInput(f"{source}: a `user` belongs to a `tenant`, so give that too.")
            if EXPIRY in (entry.name, entry.user):
                raise InvalidInput(f"{source}: that name stands for a hold that expired.")
            holder = Holder(
                **entry.model_dump(exclude={"token"}) | {"name": entry.user or entry.name}
            )
            first = self._holders.setdefault(sha256(entry.token.encode()).digest(), holder)
            if first is not holder:
                raise InvalidInput(f"{source}: {first.name!r} has the same token.")

    async def holder(self, token: bytes) -> Holder:
        """Raises `InvalidInput` for a token that is neither listed nor a valid JWT."""
        if listed := self._holders.get(sha256(token).digest()):
            return listed
        if self._login and token.count(b".") == 2:
            return _holder_of(await self._login.identify(token))
        raise InvalidInput("Send a known token, as `Authorization: Bearer TOKEN`.")


def _holder_of(identity: "Identity") -> Holder:
    """A JWT starts as a token of its tenant and user, and each right lifts one limit."""
    rights = identity.rights
    if "operator" in rights:
        return Holder(name=identity.user)
    lifted = {
        "decide": True,
        "context": True,
        "documents": True,
        "agents": ("*",),
        "models": ("*",),
        "signals": ("*",),
    }
    fields = _OF_A_TENANT | {"agents": identity.agents}
    fields |= {right: lifted[right] for right in rights & lifted.keys()}
    user = None if "tenant" in rights else identity.user
    return Holder.load(fields | {"name": identity.user, "tenant": identity.tenant, "user": user})


def load(settings: Settings) -> Tokens:
    """Load CHORDAL_API_TOKENS. If it is unset, use the project's own token, in the user's name."""
    login = None
    if settings.jwt or settings.jwt_secret:
        from chordal.interfaces.http.login import Login

        login = Login(settings)
    if not settings.api_tokens:
        return Tokens({getpass.getuser(): own_token(settings)}, login)
    try:
        named = json.loads(settings.api_tokens.get_secret_value())
    except ValueError:
        named = None
    if not (named and isinstance(named, dict)):
        raise InvalidInput(f'{_VARIABLE}: expected a JSON object, such as {{"ops": "TOKEN"}}.')
    return Tokens(named, login)


def own_token_file(settings: Settings) -> Path:
    return settings.private_home() / "api-token"


def own_token(settings: Settings) -> str:
    """Return the project's token. It is made on first use, and kept until its file is deleted."""
    file = own_token_file(settings)
    with file_lock(file.with_suffix(".lock")):
        file.touch(0o600)
        if not file.read_text().strip():
            file.write_text(token_urlsafe(24))
        return file.read_text().strip()


HOST, PORT = "127.0.0.1", 8000


def listen(host: str, port: int | None) -> socket.socket:
    """Open the server's socket. With no port, use 8000, or any free port if that is taken."""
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
    """Return the server's addresses.

    The token is included only on the embedded stack. Elsewhere the output may go to a log.
    """
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": HOST, "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    token = None if settings.api_tokens or settings.redis_url else own_token(settings)
    return {
        "api": url,
        "console": f"{url}/#token={token}" if token else url,
        "token": token,
        "token_file": None if settings.api_tokens else str(own_token_file(settings)),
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
