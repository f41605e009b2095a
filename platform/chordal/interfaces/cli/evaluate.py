"""`chordal eval`: a group with a command for each thing that can be measured."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from chordal.batch.runner import WINDOW
from chordal.client.offline import evaluate_retrieval
from chordal.config.settings import Settings
from chordal.core.errors import InvalidInput
from chordal.evaluation import replay as replays
from chordal.evaluation.run import Evaluation, evaluate
from chordal.interfaces.cli.app import Exit
from chordal.interfaces.cli.batch import Concurrency, MaxCost, Wait, explain_stop, open_batch
from chordal.interfaces.cli.options import (
    After,
    AgentName,
    Before,
    Context,
    Labels,
    Model,
    Owner,
    Quiet,
    Tenant,
    User,
    connect,
    find_task,
    labels,
    text,
)
from chordal.interfaces.cli.output import Json, as_json, brief, count, emit, say, table, write

_METRICS = "exact (the default), fuzzy, semantic, judge or module:function, with =MARK if you like."
_AGENT_SECTIONS = ("scores", "failures")


def _sections(known: Sequence[str]) -> Any:
    return text("NAME", f"Only this part of the report: {', '.join(known)}. Repeatable.")


def agent(
    dataset: Annotated[Path, typer.Argument(help="A CSV or JSON Lines file of cases.")],
    agent: AgentName = None,
    metric: Annotated[list[str] | None, text("NAME", f"{_METRICS} Repeatable.")] = None,
    judge_model: Annotated[str | None, text("NAME", "The model that judges.")] = None,
    min_pass: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="Exit with 1 if fewer pass.")
    ] = 0,
    out: Annotated[Path | None, text("FILE", "Write every case here.", "--out", "-o")] = None,
    section: Annotated[list[str] | None, _sections(_AGENT_SECTIONS)] = None,
    model: Model = None,
    tenant: Owner = None,
    context: Context = None,
    max_cost: MaxCost = None,
    concurrency: Concurrency = WINDOW,
    wait: Wait = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Score an agent on a dataset, and group its failures by cause."""
    metrics = [name.strip() for each in metric or ["exact"] for name in each.split(",")]
    sections = replays.chosen_sections(section, _AGENT_SECTIONS)
    pace = {"max_cost": max_cost, "concurrency": concurrency, "wait": wait}
    with open_batch(quiet, agent, model, context, tenant=tenant, **pace) as (client, options):
        report = evaluate(
            client, dataset, metrics=metrics, judge_model=judge_model, out=out, **options
        )
    left_out = {*_AGENT_SECTIONS} - {*sections}
    if json:
        emit({name: value for name, value in asdict(report).items() if name not in left_out})
    else:
        _print(report, sections)
    explain_stop(report.stopped)
    if report.passed / report.cases < min_pass:
        say(f"Fewer than {min_pass:.0%} of the cases passed.", "red")
        raise typer.Exit(Exit.FAILED)


def _print(report: Evaluation, sections: Sequence[str]) -> None:
    share = report.passed / report.cases
    cost = f", ${report.cost:.4f}" if report.cost else ""
    write(f"{report.passed:,} of {count(report.cases, 'case')} passed ({share:.1%}){cost}\n")
    if "scores" in sections:
        table(["metric", "mean"], [(name, f"{mean:.3f}") for name, mean in report.scores.items()])
    for cause, group in report.failures.items() if "failures" in sections else ():
        write(f"\n{cause}: {group.count:,}", "yellow")
        for case in group.examples:
            task = f", task {case.task_id}" if case.task_id else ""
            write(f"  line {case.line}{task}: {brief(as_json(case.input), 60)}")
            write(f"    {brief(case.detail or '', 200)}")


def replay(
    tasks: Annotated[
        list[str] | None, typer.Argument(help="Ids. By default, the latest tasks that match.")
    ] = None,
    system: Annotated[str | None, text("TEXT", "In place of the agent's `system`.")] = None,
    model: Model = None,
    policy: Annotated[Path | None, text("FILE", "YAML, in place of the project's policy.")] = None,
    section: Annotated[list[str] | None, _sections(replays.SECTIONS)] = None,
    agent: Annotated[str | None, text("NAME", "Only this agent's.", "--agent", "-a")] = None,
    tenant: Tenant = None,
    user: User = None,
    metadata: Labels = None,
    after: After = None,
    before: Before = None,
    limit: Annotated[int | None, text("N", "Replay at most this many. By default, 50.")] = None,
    max_cost: MaxCost = None,
    concurrency: Concurrency = replays.CONCURRENCY,
    json: Json = False,
) -> None:
    """Replay ended tasks against a new prompt, model or policy. No call runs."""
    given: dict[str, Any] = {"agent": agent, "tenant": tenant, "user": user, "limit": limit}
    given |= {"metadata": labels(metadata) or None, "after": after, "before": before}
    filter = {name: value for name, value in given.items() if value is not None}
    with connect() as client:
        report = replays.replay(
            client,
            [find_task(client, task) for task in tasks] if tasks else None,
            system=system,
            model=model,
            policy=policy,
            sections=section,
            max_cost=max_cost,
            concurrency=concurrency,
            **filter,
        )
    emit(report.plain()) if json else write(str(report))
    if not report.tasks:
        raise typer.Exit(Exit.FAILED)


def retrieval(
    tools: Annotated[Path, text("FILE", "JSON Lines: name, description, parameters.")],
    queries: Annotated[Path, text("FILE", "JSON Lines: query, gold.")],
    history: Annotated[Path | None, text("FILE", "Solved queries, in the same form.")] = None,
    rankings: Annotated[Path | None, text("FILE", "Write each query's top 10 here.")] = None,
    json: Json = False,
) -> None:
    """Measure the search for capabilities on labelled queries."""
    if rankings:
        _check(rankings, tools, queries, history)
    found = evaluate_retrieval(Settings.load(), tools, queries, history)
    if rankings:
        rankings.write_text("".join(f"{as_json(line)}\n" for line in found.rankings), "utf-8")
    if json:
        sizes = {"tools": found.tools, "queries": len(found.rankings), "labelled": found.labelled}
        return emit({**found.metrics, "ms_per_query": found.ms_per_query, **sizes})
    say(f"{count(found.tools, 'tool')}; {found.labelled:,} of {len(found.rankings):,} labelled")
    for name, value in found.metrics.items():
        write(f"{name.replace('ndcg', 'nDCG'):<10} {value:.1%}")
    return write(f"{'time':<10} {found.ms_per_query:.1f} ms per query")


def _check(output: Path, *inputs: Path | None) -> None:
    """Check the output's path before the work, which can take minutes."""
    if output.is_dir() or not output.parent.is_dir():
        raise InvalidInput(f"--rankings: {output} must be a file in a folder that exists.")
    if output.exists() and any(each and each.exists() and output.samefile(each) for each in inputs):
        raise InvalidInput(f"--rankings: {output} is one of the inputs, and would be overwritten.")


app = typer.Typer(help="Measure quality on labelled examples and past tasks.")
app.command()(agent)
app.command()(replay)
app.command()(retrieval)
