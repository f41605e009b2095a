"""Options that several commands have."""

import json
from typing import Annotated, Any

import typer

from chordal.core.errors import InvalidInput


def text(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


By = Annotated[str | None, text("NAME", "Who goes on record. By default, your login name.")]
Tenant = Annotated[str | None, text("NAME", "Only this tenant's.")]
Owner = Annotated[str | None, text("NAME", "The tenant whose work it is.")]
Within = Annotated[str | None, text("NAME", "As this tenant. By default, as a task with none.")]
AgentName = Annotated[str | None, text("NAME", "The agent.", "--agent", "-a")]
Model = Annotated[str | None, text("NAME", "The model. `local` needs no key.", "--model", "-m")]
Context = Annotated[str | None, text("JSON", "Trusted values for capabilities.")]
Key = Annotated[str | None, text("KEY", "A repeat gets the first result.")]
Wait = Annotated[
    bool, typer.Option("--wait", help="With no terminal, wait for holds to be decided.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Print the task's id and exit.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Limit = Annotated[int, typer.Option(metavar="N", help="List at most this many.")]
TaskId = Annotated[str, typer.Argument(metavar="TASK", help="The task's id, or how it begins.")]


def json_object(given: str | None, source: str) -> dict[str, Any] | None:
    if given is None:
        return None
    try:
        value = json.loads(given)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{source}: not JSON ({error}).") from None
    if not isinstance(value, dict):
        raise InvalidInput(f'{source}: expected a JSON object, such as {{"name": "value"}}.')
    return value
