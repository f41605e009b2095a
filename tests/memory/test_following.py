from contextlib import ExitStack

from chordal.archive.store import Archive
from chordal.config.settings import Settings
from chordal.core.memory import RetrievalSettings
from chordal.core.reports import StatsFilter
from chordal.core.task_state import TaskState
from chordal.ledger.connection import Link
from chordal.ledger.ledger import Ledger
from chordal.search import collections
from chordal.search.memory import Memory
from chordal.search.stores import EVERYWHERE
from support.journals import called, finished, replied


def solved(id, tenant) -> TaskState:
    steps = [("offered", "1", {"capabilities": {}}), replied("1"), *called("1.0", "refund")]
    return finished(id, *steps, prompt=f"Refund order {id}", tenant=tenant)


def test_an_index_is_rebuilt_from_the_archive_and_loses_what_was_erased(
    store, tmp_path, redis_server, monkeypatch
):
    monkeypatch.setattr(collections, "BATCH", 2)
    settings = Settings(**{"home": tmp_path} | store)
    archive, link = Archive(settings.archive_url), Link(redis_server.url)
    archive.migrate()
    memory = Memory(settings, RetrievalSettings(), Ledger(link), archive, patience=60)

    def indexed():
        payloads = memory.index().past.tasks.store.payloads(EVERYWHERE).values()
        return {each["task_id"]: each["capabilities"] for each in payloads if "task_id" in each}

    with ExitStack() as cleanup:
        for each in (archive, link, memory):
            cleanup.callback(each.close)
        archive.store([*(solved(id, "kept") for id in "abcd"), solved("e", "gone")])
        memory.remember("Refunds need a receipt.", "kept")
        assert indexed() == {id: ["refund"] for id in "abcde"}
        memory.feedback(solved("a", "kept"), verdict="bad", by="ops")
        memory.forget("b")
        archive.erase(["c", "e"])
        memory.erase("gone")
        assert not list(tmp_path.glob("index/tasks/*/shard"))
        assert indexed() == {"a": [], "d": ["refund"]} and memory.behind() == 0
        note, *tasks = memory.search("refunds", "kept")
        assert note.text == "Refunds need a receipt." and {t.id for t in tasks} == {"a", "d"}
        memory.remember("Tenants may be numbers.", 7)
        assert memory.prune(0, 7) == {"tasks": 0, "notes": 1}
        assert memory.stats(StatsFilter(by="week"))[0].success_rate == 2 / 3
