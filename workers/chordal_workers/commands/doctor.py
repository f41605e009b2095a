"""`chordal doctor`. A check returns a line, or raises `ChordalError`.

A plug-in adds one as an entry point in `chordal.checks`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import entry_points
from importlib.util import find_spec

import typer

from chordal import concurrency
from chordal.archive.store import Archive
from chordal.config.project import Project
from chordal.config.settings import Settings
from chordal.core.errors import ChordalError, InvalidInput, Unavailable
from chordal.core.messages import Message, ModelRequest, Tool
from chordal.core.model import ModelSettings
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.output import Json, emit, write
from chordal.ledger import celery_messages
from chordal.ledger.ledger import Ledger
from chordal_workers.embedded import connected

Check = Callable[[Settings, Project], str]
PLUGINS = "chordal.checks"
MODEL_SECONDS = 30
_PING = Tool(
    "ping", "Test the connection.", {"type": "object", "properties": {"text": {"type": "string"}}}
)


class Caution(str):
    """The line of a check that passed, but found something worth changing."""


@contextmanager
def _ledger(settings: Settings) -> Iterator[Ledger]:
    with connected(settings) as joined, closing(Ledger.connect(joined)) as ledger:
        yield ledger


def redis(settings: Settings, _project: Project) -> str:
    with _ledger(settings) as ledger:
        warnings = concurrency.run(ledger.health.check_server())
        if concurrency.run(ledger.health.is_full()):
            raise Unavailable(
                f"Redis at {ledger.health.address} is full and takes no new work. Raise maxmemory."
            )
        info = concurrency.run(ledger.health.info())
        served = concurrency.run(ledger.queues.served())
    if not settings.redis_url:
        return f"Embedded, in {settings.home}."
    if idle := sorted({*celery_messages.QUEUES} - served):
        warnings.append(f"No worker consumes {', '.join(idle)}.")
    line = f"Version {info.get('redis_version', 'unknown')} at {ledger.health.address}"
    line += f"; replicas: {info.get('connected_slaves', 'unknown')}."
    return Caution(" ".join([line, *warnings])) if warnings else line


def archive(settings: Settings, _project: Project) -> str:
    with closing(Archive(settings.archive_url)) as store:
        store.migrate()
        identity, place = store.identity(), str(store.database)
    try:
        with _ledger(settings) as ledger:
            # Binding the two is a worker's business.
            if concurrency.run(ledger.health.has_archive()):
                concurrency.run(ledger.health.check_archive(identity))
    except Unavailable:
        return Caution(f"At {place}. Without Redis, whether it is the right one is unknown.")
    return f"At {place}."


def index(settings: Settings, project: Project) -> str:
    from chordal.search.capabilities import CAPABILITIES, open_index
    from chordal.search.stores import EVERYWHERE

    with closing(open_index(settings, project.config.retrieval)) as opened:
        store = opened.backend.collection(CAPABILITIES).store
        store.nearest([opened.backend.embedder.queries(("doctor",))[0]], 1, EVERYWHERE, False)
        backend = opened.backend
        return f"{backend.database}, with embeddings of {backend.embedder.size} dimensions."


def model(settings: Settings, project: Project) -> str:
    """Send one short request to the default model, or else to the first that the file names.

    The request has a tool, since many servers refuse only those that do.
    """
    from chordal.llm.gateway import Gateway
    from chordal.llm.local.process import NEEDS_EXTRA, repository

    entries = project.config.models
    named = [*filter(None, (settings.model, *(agent.model for agent in project.agents))), *entries]
    brief = {
        name: (entries.get(name) or ModelSettings()).replace(timeout=MODEL_SECONDS)
        for name in named
    }
    with ExitStack() as cleanup:
        gateway = Gateway(settings, brief)
        cleanup.callback(lambda: concurrency.run(gateway.close()))
        name, *_ = [gateway.resolve(name) for name in named] or [gateway.resolve(None)]
        if not brief[name].base_url and repository(brief[name].model or name):
            if not find_spec("mistralrs"):
                raise InvalidInput(NEEDS_EXTRA)
            return f"{name} is installed. It was not started, which may take a download."
        reply = concurrency.run(
            gateway.complete(ModelRequest(name, [Message.of("user", "Call ping.")], [_PING]))
        )
    if reply.calls:
        return f"{name} answers, and calls tools."
    if re.search(r'"name":\s*"ping"|<function=ping|\[TOOL_CALLS\]', reply.text):
        return Caution(
            f"{name} writes its calls as text, so none would run. Turn on the server's tool-call "
            "parser, or set `calls_in_text: true` in the model's entry."
        )
    return f"{name} takes a request with a tool, but answered without calling it."


def all_checks() -> dict[str, Check]:
    def deferred(load: Callable[[], Check]) -> Check:
        return lambda settings, project: load()(settings, project)

    plugins = sorted(entry_points(group=PLUGINS), key=lambda plugin: plugin.name)
    own: dict[str, Check] = {"redis": redis, "archive": archive, "index": index, "model": model}
    return own | {plugin.name: deferred(plugin.load) for plugin in plugins}


_COLOURS = {"ok": None, "warning": "yellow", "failed": "red"}


def doctor(json: Json = False) -> None:
    """Check Redis, the archive, the index, the model, the sandbox, skills and MCP servers.

    It sends the model one short request with a tool, and exits with 1 if a check fails.
    """
    settings = Settings.load()
    project = Project.load(settings)
    findings = []
    for name, check in all_checks().items():
        state, detail = _examine(check, settings, project)
        if not detail and state == "ok":
            continue
        findings.append({"name": name, "state": state, "detail": detail})
        if not json:
            write(f"{state:8} {name:8} {detail}", _COLOURS[state])
    healthy = all(finding["state"] != "failed" for finding in findings)
    if json:
        emit({"ok": healthy, "checks": findings})
    raise typer.Exit(0 if healthy else Exit.FAILED)


def _examine(check: Check, settings: Settings, project: Project) -> tuple[str, str]:
    try:
        line = check(settings, project)
    except ChordalError as error:
        return "failed", str(error)
    except Exception as error:  # One broken check must not hide the others.
        return "failed", f"{type(error).__name__}: {error}"
    return "warning" if isinstance(line, Caution) else "ok", line
