"""`chordal plan`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from chordal.client import Client
from chordal.core.document import Document
from chordal.core.plan import Plan
from chordal.core.task import MAX_REQUEST_BYTES
from chordal.interfaces.cli.attending import attend, load_settings
from chordal.interfaces.cli.options import Context, Detach, Key, Owner, Quiet, Wait, json_object
from chordal.interfaces.cli.output import Json, emit, write
from chordal.project import read_document


def plan(
    file: Annotated[str, typer.Argument(help="A plan in YAML or JSON. `-` reads stdin.")],
    scope: Annotated[
        bool, typer.Option("--scope", help="Show its blast radius, and run nothing.")
    ] = False,
    tenant: Owner = None,
    context: Context = None,
    idempotency_key: Key = None,
    wait: Wait = False,
    detach: Detach = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Run a plan: calls with dependencies, and no model."""
    if file == "-":
        document = Document.parse(sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1), "stdin")
    else:
        document = read_document(Path(file))
    given = document.validate(Plan, document.data)
    fields: dict[str, Any] = {"tenant": tenant, "context": json_object(context, "--context") or {}}
    with Client(load_settings(detach)) as client:
        if scope:
            radius = client.scope(given, **fields)
            return emit(radius) if json else write(f"{radius}\n{radius.fate}")
        task_id = client.submit_plan(given, idempotency_key=idempotency_key, **fields)
        return attend(client, task_id, wait, quiet, json, detach)
