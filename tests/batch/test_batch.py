import csv
import json
import sqlite3
import time
from contextlib import closing
from threading import Event

import pytest

from chordal import Conflict, InvalidInput, run_batch
from chordal.batch.files import ProgressFile
from chordal.batch.rows import Columns, Row, fields, read
from chordal.core.quotas import TenantSettings
from chordal.core.schemas import schema_of
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call
from support.blocking import stores_of

pytestmark = pytest.mark.chordal(project="project")


def label(request):
    asked = next(each for each in request["messages"] if each["role"] == "user")
    return json.dumps({"label": json.loads(asked["content"])["ticket"].upper()})


def tickets(count):
    return [{"ticket": f"t{number:02}"} for number in range(count)]


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def run(chordal, tmp_path):
    chordal.model.default = label
    defaults = {"agent": "triage", "out": tmp_path / "out.csv"}
    return lambda rows, **options: run_batch(chordal.client, rows, **defaults | options)


def test_order_errors_and_formulas_and_only_failed_rows_run_again(chordal, run, tmp_path):
    rows = [{"ticket": "=1+1"}, {"ticket": 5}, {"ticket": "flaky"}, *tickets(2) * 2]
    chordal.model.script("flaky", Refusal(400, "not now"))
    assert run(rows).failed == 2
    found = table(tmp_path / "out.csv")
    assert [row["label"] for row in found] == ["'=1+1", "", "", "T00", "T01", "T00", "T01"]
    assert "string" in found[1]["error"] and "not now" in found[2]["error"]
    chordal.model.script("flaky", label)
    chordal.model.requests.clear()
    assert run(rows[::-1]).succeeded == 6
    assert len(chordal.model.requests) == 1


def test_failed_rows_wait_for_room_in_their_tenants_queue_when_they_run_again(chordal, run, unique):
    chordal.model.default = Refusal(400, "not now")
    assert run(tickets(2), tenant=unique).failed == 2
    stores_of(chordal.client).ledger.tenants.change(unique, TenantSettings(queued=1))
    chordal.model.default = lambda request: time.sleep(0.1) or label(request)
    assert run(tickets(2), tenant=unique).succeeded == 2


def test_a_killed_batch_pays_nothing_twice_even_once_results_expire(chordal, run, tmp_path):
    rows, release = tmp_path / "rows.jsonl", Event()
    rows.write_text("\n".join(map(json.dumps, tickets(20))))
    chordal.model.default = lambda request: release.wait(60) and label(request)
    arguments = ["batch", str(rows), "-a", "triage", "--out", str(tmp_path / "out.csv")]
    killed = chordal.spawn("chordal_workers", *arguments, "--concurrency", "8")
    until(lambda: len(chordal.model.requests) == 8)
    killed.stop()
    release.set()
    link = stores_of(chordal.client).ledger.link
    until(lambda: not link("ZCARD", "chordal:live"))
    link("DEL", *link("KEYS", "celery-task-meta-*"), *link("KEYS", "chordal:done:*"))
    assert chordal.spawn("chordal_workers", *arguments).wait(90) == 0
    assert len(chordal.model.requests) == 20
    assert [row["label"] for row in table(tmp_path / "out.csv")] == [f"T{n:02}" for n in range(20)]


def test_the_budget_holds_across_runs_and_needs_a_price(chordal, run, tmp_path):
    for most, paid in [(0.125, 12), (0.125, 12), (0.205, 20)]:
        assert run(tickets(40), max_cost=most).stopped == "budget"
        assert len(chordal.model.requests) == paid
    with pytest.raises(InvalidInput, match="no known price"):
        run(tickets(3), max_cost=1, model="unheard-of", out=tmp_path / "other.csv")


def test_a_row_dearer_than_the_budget_is_not_sent_until_that_is_raised(chordal, run):
    rows = [{"ticket": "long " * 2000}, *tickets(2)]
    tally = run(rows, model="dear", max_cost=0.1)
    assert (tally.stopped, tally.failed, chordal.model.seen("long long")) == ("budget", 0, [])
    assert run(rows, model="dear", max_cost=1).succeeded == 3


def test_a_held_row_stops_the_batch_and_is_picked_up_later(chordal, run):
    chordal.model.script("t00", call("ask_user", question="Which?"))
    assert run(tickets(2), capabilities=["ask_user"]).stopped == "held"
    chordal.client.answer(chordal.client.holds()[0].id, "That one.")
    assert run(tickets(2), capabilities=["ask_user"]).succeeded == 2


def test_no_other_file_is_overwritten(run, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("ticket\nhello, world\n")
    with pytest.raises(InvalidInput, match="is the input"):
        run(rows, out=rows)
    with pytest.raises(InvalidInput, match="no batch wrote it"):
        run(tickets(1), out=rows)
    assert run(rows).succeeded == 1
    (tmp_path / "out.csv").write_text("my notes")
    with pytest.raises(InvalidInput, match="not as the batch left it"):
        run(rows)


def test_a_progress_file_in_use_or_of_another_program_is_refused(tmp_path):
    with ProgressFile(tmp_path / "own"), pytest.raises(Conflict, match="Another batch"):
        ProgressFile(tmp_path / "own")
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE theirs (a)")
    with pytest.raises(InvalidInput, match="some other database"):
        ProgressFile(tmp_path / "other")


def test_a_spreadsheets_csv_reads_as_a_clean_one(tmp_path):
    schema = schema_of("ticket: str, amount: float, urgent: bool = false")
    text = '\ufeffTicket;;\r\n;;\r\n TICKET ;Amount;Urgent\r\n"a;\r\nb";1,5;TRUE\r\n;;\r\nc;2;\r\n'
    (path := tmp_path / "rows.csv").write_text(text, newline="")
    rows = read(path, Columns(schema["properties"], schema["required"]))
    assert [fields(row, schema) for row in rows] == [
        {"ticket": "a;\r\nb", "amount": 1.5, "urgent": True},
        {"ticket": "c", "amount": 2},
    ]
    with pytest.raises(ValueError, match=r"may mean 1234 or 1\.234"):
        fields(Row(1, {"amount": "1.234"}, ";"), schema)
