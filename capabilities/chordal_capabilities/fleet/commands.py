"""`chordal fleet`. `chordal --help` loads this file, so all that is slow is imported on use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chordal import InvalidInput, cli

if TYPE_CHECKING:
    from chordal_capabilities.fleet.repositories import Fleet

app = typer.Typer(help="Look after many Git repositories.")

Names = Annotated[list[str] | None, typer.Argument(help="The repositories. By default, all.")]


@contextmanager
def _fleet(required: bool = True) -> Iterator[Fleet]:
    """Open the fleet in this process, so that reading it needs neither Redis nor a worker."""
    from chordal import Call, Project, Settings, Setup
    from chordal_capabilities.fleet.repositories import Fleet, Registry

    settings = Settings.load()
    setup = Setup(settings, Project.load(settings))
    registry = Registry(setup.project)
    if required and not registry.entries:
        raise InvalidInput(f"{setup.project.file} has no fleet. Run `chordal fleet discover DIR`.")
    with setup.cleanup:
        yield Fleet(setup, registry, Call())


def _fail_on(errors: dict[str, Any]) -> None:
    for name, error in errors.items():
        cli.say(f"{name}: {error}", "red")
    if errors:
        raise typer.Exit(1)


@app.command()
def discover(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to look.")],
    json: cli.Json = False,
) -> None:
    """Add the repositories under a folder to the project file."""
    from chordal_capabilities.fleet import discovery

    with _fleet(required=False) as fleet:
        entries, errors = discovery.discover(folder, fleet.registry, fleet.sandbox)
    file = fleet.setup.project.file
    if entries:
        discovery.register(file, entries)
    if json:
        cli.emit({"file": str(file), "added": entries, "errors": errors})
    elif entries:
        _entries(entries)
        cli.say(f"Added {len(entries)} to {file}. Running workers see them after a restart.")
    else:
        cli.say(f"There is no new repository under {folder}.")
    _fail_on(errors)


def _entries(entries: dict[str, dict[str, Any]]) -> None:
    rows = [
        (
            *(name, entry["path"], entry.get("branch_model", "trunk")),
            *(", ".join(entry.get("depends_on", ())) or "-", entry.get("autonomy") or "-"),
            entry.get("test") or "-",
        )
        for name, entry in entries.items()
    ]
    cli.table(("NAME", "PATH", "MODEL", "DEPENDS ON", "AUTONOMY", "TEST"), rows)


@app.command()
def config(json: cli.Json = False) -> None:
    """Show the registry, and check it against the repositories."""
    with _fleet() as fleet:
        registry, problems = fleet.registry, {}
        registry.order()
        for state in fleet.survey():
            missing = sorted({state.main, state.work} - state.branches.keys())
            if state.error or missing:
                problem = state.error or f"its branch model needs {' and '.join(missing)}."
                problems[state.name] = f"{registry.project.where('fleet', state.name)}: {problem}"
    entries = {name: entry.plain() for name, entry in registry.entries.items()}
    cli.emit({"fleet": entries, "problems": problems}) if json else _entries(entries)
    _fail_on(problems)


@app.command()
def status(names: Names = None, json: cli.Json = False) -> None:
    """Show each repository's branch, changes, last commit, tags and tests."""
    from chordal_capabilities.fleet import requests

    with _fleet() as fleet:
        statuses = fleet.survey(names)
    rows = [requests.status(each.summary()) for each in statuses if not each.error]
    cli.emit(statuses) if json else cli.table(requests.STATUS, rows)
    _fail_on({each.name: each.error for each in statuses if each.error})


@app.command()
def scan(
    names: Names = None,
    propose: Annotated[bool, typer.Option("--propose", help="Raise a hold for each.")] = False,
    json: cli.Json = False,
) -> None:
    """Find failing tests, unpushed commits, missing tests and stale branches."""
    from chordal_capabilities.fleet import plans, requests

    if propose:
        with cli.connect(workers=True) as client:
            report = requests.read(client, "fleet_scan", names=names, propose=True, repeat=True)
            for each in report["detections"]:
                if each["new"]:  # An embedded stack may end with this command.
                    next(
                        e for e in client.events(each["task_id"]) if e.type in ("held", "finished")
                    )
    else:
        with _fleet() as fleet:
            statuses = fleet.survey(names)
            report = {
                "repositories": statuses,
                "detections": [each.plain() for each in plans.detect(fleet, statuses)],
                "errors": {each.name: each.error for each in statuses if each.error},
            }
    if json:
        cli.emit(report)
    elif report["detections"]:
        cli.table(requests.DETECTIONS, map(requests.detection, report["detections"]))
        cli.say("`chordal holds` lists them." if propose else "--propose raises a hold for each.")
    else:
        cli.say("Nothing was found.")
    _fail_on(report["errors"])


@app.command()
def graph(name: OneOrAll = None, json: cli.Json = False) -> None:
    """Draw what depends on what, and give the release order."""
    with _fleet() as fleet:
        registry, facts = fleet.registry, fleet.registry.graph(name)
    if json:
        return cli.emit(facts)
    roots = [name] if name else [n for n, entry in registry.entries.items() if not entry.depends_on]
    cli.write("\n".join([*registry.drawn(roots), ""]))
    if name:
        own = facts["repositories"][name]
        labels = {"upstream": "Upstream", "dependents": "Downstream", "affects": "A change affects"}
        for key, label in labels.items():
            cli.write(f"{label}: {', '.join(own[key]) or 'nothing'}")
    return cli.write(f"Release order: {', '.join(facts['release_order'])}")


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
    from chordal_capabilities.fleet import requests

    with cli.connect(workers=True) as client:
        if not (plan := requests.plan_for(client, [action] if words is None else words)):
            return cli.emit({"output": {}}) if json else cli.say("There is nothing to do.")
        if context.parent and context.parent.info_name == "scope":
            radius = client.scope(plan)
            facts = radius.plain() | {"unasked": radius.unasked}
            return (
                cli.emit(facts) if json else cli.write(f"{radius.title}\n{radius}\n{radius.fate}")
            )
        return cli.attend(client, client.submit_plan(plan), wait, json)
