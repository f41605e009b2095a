import json

import pytest

from chordal import Client
from chordal.archive.store import Archive
from chordal.search.collections import NOTES
from chordal.search.history import PROFILES, TASKS
from chordal.search.stores import EVERYWHERE
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call, echo
from support.journals import called, finished, replied

ASK = "Refund my order, the parcel was damaged"


def test_no_user_is_shown_anothers_tasks_or_notes(shop, unique):
    def shown(user, prompt=ASK):
        """Return all that a task's model is sent: the briefing, and what `recall` finds."""
        recall = call("recall", query="damaged parcel", limit=20)
        shop.run(prompt, recall, "Done.", agent="clerk", tenant=unique, user=user)
        return json.dumps(shop.model.requests[-1]["messages"])

    tasks = {}
    for user in ("ann", "bob"):
        note = call("remember", note=f"Damaged parcels go to {user}-street.")
        fields = {"agent": "clerk", "tenant": unique, "user": user}
        tasks[user] = shop.run(f"{ASK}: {user}-order", note, echo, **fields)["id"]
    shop.client.memory.remember("Damaged parcels are refunded in full.", unique)
    for user, other in (("ann", "bob"), ("bob", "ann")):
        # Each try is remembered too. With `ASK`, they would crowd the task out of the briefing.
        until(lambda user=user: f"{user}-order" in shown(user, "Sing"))
        seen = shown(user)
        assert seen.count(f"{user}-order") >= 2
        assert seen.count(f"{user}-street") == seen.count("in full") == 2
        assert f"{other}-order" not in seen and f"{other}-street" not in seen
    for stranger in ("carl", None):
        seen = shown(stranger)
        assert "in full" in seen and "-order" not in seen and "-street" not in seen

    until(lambda: shop.client.route(ASK, unique, "dora").candidates[0].tasks > 2)  # Once indexed.
    clerk = shop.client.route(ASK, unique, "dora").candidates[0]
    assert clerk.tasks > 2 and clerk.evidence == ()
    listed = {each.id for each in shop.client.memory.recent(unique, 1000, user="ann")}
    assert tasks["ann"] in listed and tasks["bob"] not in listed

    report = shop.client.forget(unique, user="ann")
    assert report.notes == 1 and "ann-" not in shown("ann") and "bob-order" in shown("bob")


@pytest.mark.parametrize("store", ["embedded", "qdrant", "pgvector"], indirect=True)
def test_erasing_a_user_reaches_the_index(store, redis_server, tmp_path, monkeypatch, unique):
    monkeypatch.chdir(tmp_path)
    steps = [("offered", "1", {"capabilities": {}}), replied("1"), *called("1.0", "refund")]
    owners = [(unique, "ann"), (unique, "bob"), (None, "ann")]
    with Client(**{"home": tmp_path, "redis_url": redis_server.url} | store) as client:
        memory, archive = client.memory, Archive(client.settings.archive_url)
        for number, (tenant, user) in enumerate(owners):
            fields = {"prompt": f"Refund {number}", "tenant": tenant, "user": user}
            archive.store([finished(f"{unique}-{number}", *steps, **fields)])
            memory.remember("Pays by card.", tenant, user=user)
        client.documents.add("terms", "Refunds take a week.", tenant=unique)
        assert [len(memory.search("refund", t, user=u)) for t, u in owners] == [2, 2, 2]

        archive.erase([f"{unique}-0"])
        archive.close()
        assert memory.erase(unique, "ann") == (1, 0)
        assert [len(memory.search("refund", t, user=u)) for t, u in owners] == [0, 2, 2]
        for layout in (TASKS, PROFILES, NOTES):
            points = memory.index().backend.collection(layout).store.payloads(EVERYWHERE).values()
            assert "ann" not in json.dumps([p for p in points if unique in p.get("tenant", "")])
        assert client.documents.search("refunds", unique)
