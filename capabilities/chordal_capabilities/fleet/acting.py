"""The commands of `chordal fleet` that become plans. Each is also a command of `scope`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from chordal import cli

app = typer.Typer()
scope = typer.Typer(help="Show what a command would touch, and whether it would run unasked.")
app.add_typer(scope, name="scope", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The repository.")]
OneOrAll = Annotated[str | None, typer.Argument(help="The repository. By default, all.")]
Wait = Annotated[bool, typer.Option("--wait", help="With no terminal, wait for the decision.")]


@app.command()
@scope.command()
def merge(
    context: typer.Context,
    name: Name,
    source: Annotated[str, typer.Argument(help="The branch to merge.")],
    target: Annotated[str, typer.Argument(help="The branch to merge into.")],
    wait: Wait = False,
    json: cli.Json = False,
) -> None:
    """Merge a branch into another, if the result passes the tests."""
    _act(context, wait, json, action="merge", name=name, source=source, target=target)


@app.command()
@scope.command()
def test(
    context: typer.Context,
    name: OneOrAll = None,
    branch: Annotated[str | None, typer.Option(help="By default, what is checked out.")] = None,
    wait: Wait = False,
    json: cli.Json = False,
) -> None:
    """Run the tests on what is committed."""
    _act(context, wait, json, action="test", name=name, source=branch)


@app.command()
@scope.command()
def clean(
    context: typer.Context, name: OneOrAll = None, wait: Wait = False, json: cli.Json = False
) -> None:
    """Delete local branches that are merged."""
    _act(context, wait, json, action="clean", name=name)


@app.command()
@scope.command()
def release(
    context: typer.Context,
    name: Name,
    version: Annotated[str, typer.Argument(help="Such as 1.2.0.")],
    push: Annotated[bool, typer.Option("--push", help="Push the tag and the branches.")] = False,
    wait: Wait = False,
    json: cli.Json = False,
) -> None:
    """Test, merge to main, tag, and update the dependents. It always asks."""
    _act(context, wait, json, action="release", name=name, version=version, push=push)


@app.command()
@scope.command()
def do(
    context: typer.Context,
    words: Annotated[str, typer.Argument(help="What to do.")],
    wait: Wait = False,
    json: cli.Json = False,
) -> None:
    """Have a model turn plain words into merges, tests, clean-ups and releases."""
    _act(context, wait, json, words)


def _act(
    context: typer.Context, wait: bool, json: bool, words: str | None = None, **action: Any
) -> None:
    from chordal_capabilities.fleet import asking

    with cli.connect(workers=True) as client:
        if not (plan := asking.plan_for(client, [action] if words is None else words)):
            return cli.emit({"output": {}}) if json else cli.say("There is nothing to do.")
        if context.parent and context.parent.info_name == "scope":
            radius = client.scope(plan)
            facts = radius.plain() | {"unasked": radius.unasked}
            return (
                cli.emit(facts) if json else cli.write(f"{radius.title}\n{radius}\n{radius.fate}")
            )
        return cli.attend(client, client.submit_plan(plan), wait, json)
