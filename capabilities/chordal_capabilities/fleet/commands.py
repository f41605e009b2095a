"""`chordal fleet`. `chordal --help` loads this file, so all that is slow is imported on use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chordal import InvalidInput, cli
from chordal_capabilities.fleet import acting
from chordal_capabilities.fleet.acting import OneOrAll

if TYPE_CHECKING:
    from chordal_capabilities.fleet.fleet import Fleet

app = typer.Typer(help="Look after many Git repositories.")
app.add_typer(acting.app)

Names = Annotated[list[str] | None, typer.Argument(help="The repositories. By default, all.")]


@contextmanager
def _fleet(required: bool = True) -> Iterator[Fleet]:
    """In this process, so that a look needs neither Redis nor a worker."""
    from chordal import Call, Project, Settings, Setup
    from chordal_capabilities.fleet.fleet import Fleet
    from chordal_capabilities.fleet.registry import Registry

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
    from chordal_capabilities.fleet import wording

    with _fleet() as fleet:
        statuses = fleet.survey(names)
    rows = [wording.status(each.summary()) for each in statuses if not each.error]
    cli.emit(statuses) if json else cli.table(wording.STATUS, rows)
    _fail_on({each.name: each.error for each in statuses if each.error})


@app.command()
def scan(
    names: Names = None,
    propose: Annotated[bool, typer.Option("--propose", help="Raise a hold for each.")] = False,
    json: cli.Json = False,
) -> None:
    """Find failing tests, unpushed commits, missing tests and stale branches."""
    from chordal_capabilities.fleet import detections, wording

    if propose:
        from chordal_capabilities.fleet import asking

        with cli.connect(workers=True) as client:
            report = asking.read(client, "fleet_scan", names=names, propose=True, repeat=True)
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
                "detections": [each.plain() for each in detections.detect(fleet, statuses)],
                "errors": {each.name: each.error for each in statuses if each.error},
            }
    if json:
        cli.emit(report)
    elif report["detections"]:
        cli.table(wording.DETECTIONS, map(wording.detection, report["detections"]))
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
