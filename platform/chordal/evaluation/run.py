"""An evaluation: run the rows, judge and score the answers, and group the failures."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from chordal.batch.files import Item, OutputFile, ProgressFile
from chordal.batch.job import STAGE, Job, outcome_of, spread, write_table
from chordal.batch.rows import Row, Source, read
from chordal.batch.runner import WINDOW, Runner, RunOptions, Tally
from chordal.client import Client
from chordal.core.errors import InvalidInput, NotFound
from chordal.core.task import MAX_REQUEST_BYTES
from chordal.core.task_state import TaskState
from chordal.evaluation import scores
from chordal.evaluation.scores import (
    JUDGE,
    Cause,
    Dataset,
    Metric,
    Score,
    diagnose,
    resolve,
    text_of,
)

EXAMPLES = 3


@dataclass
class Case:
    line: int
    task_id: str | None
    input: Any
    output: Any
    expected: Any = None
    scores: dict[str, float] = field(default_factory=dict)
    cause: Cause | None = None
    """None if it passed."""
    detail: str | None = None


@dataclass
class Failures:
    count: int = 0
    examples: list[Case] = field(default_factory=list)


@dataclass
class Evaluation:
    cases: int
    scores: dict[str, float]
    """Each metric's mean. A case with no answer scores 0."""
    passed: int = 0
    failures: dict[Cause, Failures] = field(default_factory=dict)
    """The commonest first."""
    cost: float = 0
    stopped: str | None = None

    def add(self, case: Case) -> None:
        for name, score in case.scores.items():
            self.scores[name] += score
        if case.cause is None:
            self.passed += 1
            return
        group = self.failures.setdefault(case.cause, Failures())
        group.count += 1
        if group.count <= EXAMPLES:
            group.examples.append(case)


def evaluate(
    client: Client,
    dataset: Source,
    *,
    agent: str | None = None,
    metrics: Sequence[str | Score] = ("exact",),
    judge_model: str | None = None,
    out: str | Path | None = None,
    max_cost: float | None = None,
    concurrency: int = WINDOW,
    wait: bool = False,
    on_progress: Callable[[Tally], object] | None = None,
    **fields: Any,
) -> Evaluation:
    """Run an agent on each case of a dataset, and score its answers.

    With `out`, every case is written to that file, and running it again reuses the answers.
    """
    options, job = (
        RunOptions(concurrency, max_cost, wait, on_progress),
        Job.of(client, agent, fields),
    )
    catalog, out_file = client.catalog(), OutputFile(out, dataset) if out else None
    data = Dataset(job, catalog)
    with ExitStack() as cleanup:
        chosen = resolve(client.settings, metrics, cleanup)
        scratch = Path(cleanup.enter_context(TemporaryDirectory()))
        progress = cleanup.enter_context(
            ProgressFile(out_file.progress_path if out_file else scratch / "progress")
        )
        if out_file:
            out_file.check(progress)
        # An answer that was got with other capabilities says nothing of these.
        salt = job.salt + "".join(sorted(each.hash for each in catalog.capabilities.values()))
        compares = any(each.name in ("exact", "fuzzy", "semantic") for each in chosen)
        count = progress.load(STAGE, salt, _prepared(dataset, job, data, compares))
        tally = Runner(client, progress, STAGE, count, job.fields, options).run()
        stopped = tally.stopped
        verdicts: Iterator[Item | None] = repeat(None)
        if any(each.name == JUDGE for each in chosen):
            model = judge_model or fields.get("model") or client.settings.model or job.agent.model
            shared = scores.shared_fields(model, fields.get("tenant"))
            progress.load(
                JUDGE, json.dumps(shared), (_to_judge(i, data) for i in progress.items(STAGE))
            )
            tally = Runner(client, progress, JUDGE, count, shared, options).run()
            verdicts = progress.items(JUDGE)

        report = Evaluation(count, {each.name: 0 for each in chosen})
        report.cost, report.stopped = tally.cost, stopped or tally.stopped
        lines = cleanup.enter_context((scratch / "cases").open("w+"))
        for item, verdict in zip(progress.items(STAGE), verdicts, strict=False):
            report.add(case := _case(client, data, chosen, item, verdict))
            print(json.dumps(_result(case, chosen)), file=lines)

        def results() -> Iterator[tuple[Row, dict[str, Any]]]:
            lines.seek(0)
            rows = (item.row for item in progress.items(STAGE))
            return zip(rows, map(json.loads, lines), strict=True)

        if out_file:
            write_table(out_file, progress, job, results)
    report.scores = {name: total / count for name, total in report.scores.items()}
    report.failures = dict(sorted(report.failures.items(), key=lambda pair: -pair[1].count))
    return report


def _prepared(
    source: Source, job: Job, data: Dataset, compares: bool
) -> Iterator[tuple[Row, dict[str, Any] | None]]:
    usable, first = False, None
    for row in read(source, data.columns):
        try:
            if not row.problem:
                expected = data.expected(row)
                if compares:  # The judge or the user's function may take it for a rubric.
                    data.check(expected)
        except ValueError as error:
            row = replace(row, problem=str(error))
        row, own = job.prepare(row)
        usable, first = usable or own is not None, first or row
        yield row, own
    if not usable:
        why = f"Line {first.line}: {first.problem}" if first else "It is empty."
        raise InvalidInput(f"The dataset has no case that can be run. {why}")


def _input(item: Item) -> Any:
    return next(iter(item.fields.values())) if item.fields else item.row.values


def _to_judge(item: Item, data: Dataset) -> tuple[Row, dict[str, Any] | None]:
    output, error = outcome_of(item)
    own = None if error else scores.own_fields(_input(item), output, data.expected(item.row))
    if own and len(json.dumps(own)) > MAX_REQUEST_BYTES // 2:
        own, error = None, "The case is too long to judge."
    return Row(item.row.line, {}, problem=error), own


def _case(
    client: Client, data: Dataset, metrics: list[Metric], item: Item, verdict: Item | None
) -> Case:
    output, error = outcome_of(item)
    case = Case(item.row.line, item.entry.task if item.entry else None, _input(item), output)
    if not item.entry:
        return replace(case, cause=Cause.BAD_ROW, detail=error)
    case.expected = data.expected(item.row)
    if item.entry.state in ("new", "running"):
        return replace(case, cause=Cause.UNFINISHED, detail=error)
    for metric in () if error else metrics:
        try:
            score, detail = _score(metric, case, verdict)
        except Exception as problem:  # The user's function, or the judge's reply.
            case.cause, case.detail = Cause.METRIC_ERROR, f"{metric.name}: {problem}"
            continue
        case.scores[metric.name] = score
        if score < metric.pass_mark and not case.cause:
            case.cause, case.detail = Cause.WRONG_ANSWER, detail
    if error or case.cause is Cause.WRONG_ANSWER:
        family, known = [*_family(client, case.task_id)], client.catalog().capabilities
        if found := diagnose(family, error, data.needed(item.row), known):
            case.cause, case.detail = found
    return case


def _score(metric: Metric, case: Case, verdict: Item | None) -> tuple[float, str]:
    if metric.score:
        score = float(metric.score(case.output, case.expected))
        if not 0 <= score <= 1:
            raise ValueError(f"a score is from 0 to 1, not {score}")
        return score, f"Expected {text_of(case.expected)}, got {text_of(case.output)}"
    assert verdict
    reply, error = outcome_of(verdict)
    if error:
        raise ValueError(error)
    correct, reason = scores.verdict(reply)
    return float(correct), f"The judge: {reason}"


def _family(client: Client, task_id: str | None) -> Iterator[TaskState]:
    with suppress(NotFound):
        yield from client.task(task_id or "").family(client.task)


def _result(case: Case, metrics: list[Metric]) -> dict[str, Any]:
    columns = {f"score_{each.name}": case.scores.get(each.name, 0) for each in metrics}
    return spread(case.output) | columns | {"cause": case.cause, "error": case.detail}
