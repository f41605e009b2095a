"""How quickly `chordal serve` answers: REST, the inbox, and the console's pages in Chromium.

uv run python benchmarks/interfaces.py [--tasks 100000] [--url URL_OF_A_DATABASE] [--only console]
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit
from uuid import uuid4

import httpx2
from playwright.sync_api import sync_playwright
from sqlalchemy import Table, func, insert, select

from archive import BATCH, DAYS, START, chance, prose, task
from chordal.archive import stats, tables
from chordal.archive.rows import Row, rows_of
from chordal.archive.store import Archive
from chordal_workers.testing.cluster import Cluster, Process, until
from chordal_workers.testing.model import call

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.blocking import stores_of
from support.journals import finished, replied

TOKEN = token_hex(16)
COPIES = 5000


def report(name: str, rounds: int, measure: Callable[[], float]) -> None:
    times = sorted(measure() * 1000 for _ in range(rounds))
    print(f"{name}: median {statistics.median(times):.1f} ms, slowest {times[-1]:.1f} ms")


def rest(cluster: Cluster, url: str) -> None:
    connection, ids = HTTPConnection(urlsplit(url).netloc), []

    def ask(method: str, path: str, body: str | None = None) -> float:
        start = time.perf_counter()
        connection.request(method, path, body, {"Authorization": f"Bearer {TOKEN}"})
        ids.append(json.load(connection.getresponse())["id"])
        took = time.perf_counter() - start
        cluster.client.result(ids[-1])  # So that no request competes with the task before it.
        return took

    report("POST /tasks", 200, lambda: ask("POST", "/tasks", '{"prompt": "Hi", "search": 0}'))
    report("GET /tasks/{id}", 200, lambda: ask("GET", f"/tasks/{ids[-1]}"))


def inbox(cluster: Cluster) -> None:
    def pick_up() -> float:
        name, folder = token_hex(4), cluster.project / "inbox"
        dropped = time.time()
        (folder / f"{name}.json").write_text('{"prompt": "Hi", "search": 0}')
        until((result := folder / "done" / f"{name}.result.json").exists)
        return cluster.client.task(json.loads(result.read_text())["id"]).created - dropped

    report("inbox, from writing the file to the stored task", 20, pick_up)


def conversations(cluster: Cluster, server: Process, url: str) -> None:
    """CPU time of all the processes that take part, which a busy machine changes little."""
    client, headers = cluster.client, {"Authorization": f"Bearer {TOKEN}"}
    http = httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=300)
    command = [sys.executable, "-m", "chordal_workers"]
    archive = stores_of(client).archive

    def cli(*words: str) -> None:
        where = {"cwd": cluster.project, "env": cluster.environment}
        subprocess.run([*command, *words], check=True, capture_output=True, **where)

    def celery(task_id: str) -> None:
        sent = cluster.celery.send_task(
            "chordal.say", (task_id, "No.", "ann"), queue="chordal.approvals"
        )
        sent.get(60)

    def cpu(way: str) -> float:
        others = {"REST": [server], "Celery": [cluster.workers["approvals"]]}.get(way, [])
        # Linux's id of a process's CPU clock.
        clocks = [~each.pid << 3 | 2 for each in (cluster.redis.process, *others)]
        children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return time.process_time() + children + sum(map(time.clock_gettime, clocks))

    def compare(name: str, prepare: Callable[[], str], **ways: Callable[[str], object]) -> None:
        def once(way: str) -> float:
            subject = prepare()
            start = cpu(way)
            ways[way](subject)
            return (cpu(way) - start) * 1000

        medians = (f"{way} {statistics.median(once(way) for _ in range(3)):.1f}" for way in ways)
        print(f"{name}, CPU ms: {', '.join(medians)}")

    def held(count: int) -> str:
        questions = [call("ask_user", question=f"Order {n}?") for n in range(count)]
        task_id = cluster.submit(token_hex(8), questions, capabilities=["ask_user"])
        until(lambda: len(client.holds(task_id=task_id, limit=count)) == count)
        return task_id

    def stored(count: int) -> str:
        name, request = token_hex(8), {"prompt": prose(200)}
        begin, reply = time.time() - count, replied("1", prose(600))
        archive.store(
            [
                finished(f"{name}{n}", reply, created=begin + n, conversation=name, **request)
                for n in range(count)
            ]
        )
        return name

    for count in (1, 50, 500):
        compare(
            f"say, over {count} holds",
            partial(held, count),
            Python=lambda id: client.say(id, "No."),
            REST=lambda id: http.post(
                f"/tasks/{id}/messages", json={"text": "No."}
            ).raise_for_status(),
            Celery=celery,
            CLI=lambda id: cli("say", id, "No."),
        )
    for count in (10, 100, 1000):
        compare(
            f"a page of {count} conversations",
            partial(str, count),
            Python=lambda limit: client.conversations(limit=int(limit)),
            REST=lambda limit: http.get(f"/conversations?limit={limit}").raise_for_status(),
            CLI=lambda limit: cli("conversations", "list", "--limit", limit),
        )
        compare(
            f"a transcript of {count} tasks",
            partial(str, stored(count)),
            Python=client.transcript,
            REST=lambda name: http.get(f"/conversations/{name}").raise_for_status(),
            CLI=lambda name: cli("conversations", "show", name),
        )
        compare(
            f"deleting {count} tasks",
            partial(stored, count),
            Python=client.delete_conversation,
            REST=lambda name: http.delete(f"/conversations/{name}").raise_for_status(),
            CLI=lambda name: cli("conversations", "delete", name, "--yes"),
        )


def fill_archive(archive: Archive, count: int) -> None:
    """Top it up with tasks spread over the last days, one in fifty of them failed. To be quick,
    they are copies of a few tasks' rows, each with its own id, prompt and time."""
    archive.migrate()
    samples = [rows_of(task(number, START)) for number in range(BATCH)]
    stored = archive.database.rows(select(func.count()).select_from(tables.tasks))[0][0]
    for start in range(stored, count, COPIES):
        with archive.database.transaction() as connection:
            first = tables.reserve(connection, COPIES)
            batches: dict[Table, list[Row]] = defaultdict(list)
            for sequence, number in enumerate(range(start, start + COPIES), first):
                for table, rows in samples[number % BATCH].items():
                    own = _varied(number, count) if table is tables.tasks else {}
                    key = {"sequence" if table is tables.tasks else "task": sequence}
                    batches[table] += [row | own | key for row in rows]
            for table in (tables.tasks, tables.journals, tables.task_totals):
                connection.execute(insert(table), batches[table])
            stats.add(connection, range(first, first + COPIES))


def _varied(number: int, count: int) -> Row:
    created, prompt = START + DAYS * 86400 * number / count, prose(120)
    error = None if number % 50 else f"HTTP 500: {prose(60)}"
    return {
        "id": str(uuid4()),
        "conversation": f"c{number // 5}",
        "created": created,
        "finished": created + 1,
        "state": "failed" if error else "succeeded",
        "prompt": prompt,
        "prompt_lower": prompt.lower(),
        "error": error,
        "error_lower": error and error.lower(),
    }


def console(url: str, task_id: str) -> None:
    pages = {
        "holds": ".hold",
        "tasks": "a.row",
        "tasks?state=failed": "a.row",
        "tasks?tenant=t7&agent=a3": ":is(a.row, .empty)",
        "tasks?text=the": "a.row",
        "tasks?text=unhashable": "a.row",
        "tasks?text=zebra+crossing": ".empty",
        f"tasks?text={task_id}": "a.row",
        f"tasks/{task_id}": ".step",
        "new": "form",
        "operations": ".tenants table",
        "stats?days=1": ".tables > :nth-child(3) table",
        f"stats?days={DAYS}": ".tables > :nth-child(3) table",
        f"stats?days={DAYS}&agent=a3": ".tables > :nth-child(3) table",
        "capabilities": ".capability",
        "capabilities?q=read+a+file": ".why",
    }
    visit = """async ([path, content]) => {
        document.querySelector("main").remove();
        const start = performance.now();
        location.hash = `#/${path}${path.includes("?") ? "&" : "?"}visit=${start}`;
        while (!document.querySelector(`main ${content}`)) await new Promise(requestAnimationFrame);
        return (performance.now() - start) / 1000;
    }"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium-headless-shell")
        ).new_page()
        page.goto(f"{url}/#token={TOKEN}")
        page.wait_for_selector(".hold")
        for each in pages.items():
            report(f"console, {each[0]}", 7, lambda each=each: page.evaluate(visit, each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--url", help="An archive to keep for the next run. By default, a new one.")
    parser.add_argument("--only", choices=["fill", "console", "conversations"])
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        database = options.url or f"sqlite:///{folder}/archive.db"
        with closing(Archive(database)) as archive:
            fill_archive(archive, options.tasks)
        if options.only != "fill":
            measure(Path(folder), database, options.only)


def measure(folder: Path, database: str, only: str | None) -> None:
    environment = {"CHORDAL_API_TOKENS": json.dumps({"ops": TOKEN}), "CHORDAL_INBOX": "inbox"}
    with Cluster(folder, CHORDAL_DATABASE_URL=database, **environment) as cluster:
        server = cluster.start().spawn("chordal_workers", "serve", "--port=0", "--json").ready()
        url = json.loads(server.log.splitlines()[-1])["api"]
        if not only:
            rest(cluster, url)
            inbox(cluster)
        if only in (None, "conversations"):
            conversations(cluster, server, url)
        if only == "conversations":
            return
        for _ in range(20):
            cluster.holds(cluster.submit("Wait for me.", require_approval=True))
        chance.seed()  # An archive that was kept has the seeded ids.
        stores_of(cluster.client).archive.store([sample := task(0, time.time())])

        def totals() -> float:
            start = time.perf_counter()
            cluster.client.stats(agent="a3")
            return time.perf_counter() - start

        report("one agent's totals", 21, totals)
        console(url, sample.task.id)


if __name__ == "__main__":
    main()
