"""`chordal serve`."""

import signal
from typing import Annotated

import typer

from chordal.client import Client
from chordal.interfaces.cli.output import Json, emit, write
from chordal.interfaces.http import address, tokens
from chordal.settings import Settings


def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 is everywhere.")
    ] = address.HOST,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="By default 8000, or any free one."),
    ] = None,
    json: Json = False,
) -> None:
    """Serve the REST API and the console, and watch CHORDAL_INBOX, until stopped."""
    from chordal.interfaces.http import server  # FastAPI is slow to import.

    settings = Settings.load()
    known = tokens.load(settings)
    with address.listen(host, port) as listener, Client(settings) as client:
        facts = address.facts(settings, listener)

        def greet() -> None:
            if json:
                return emit({"state": "ready"} | facts)
            return write(f"Chordal is ready. Ctrl-C stops it.\n\n{address.directions(facts)}")

        # The server takes these over, and passes them on once it has stopped.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        server.run(client, known, listener, greet)


def _stop(*_: object) -> None:
    raise SystemExit(0)
