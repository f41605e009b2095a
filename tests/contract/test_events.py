"""What Flower is told, read into the state that it keeps."""

import json
from base64 import b64decode

import pytest
from celery.events.state import State

from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import Refusal, call


@pytest.mark.parametrize("app", ["events on"], indirect=True)
def test_each_step_and_each_ending_is_reported_once(app, cluster, unique):
    cluster.model.script(f"{unique} good", [call("add", a=1, b=2), call("add", a=3, b=4)], "10")
    cluster.model.script(f"{unique} bad", Refusal(400))
    state, heard = State(), []
    with app.backend.client.pubsub() as listener:
        listener.psubscribe("*celeryev/task*")
        until(listener.get_message)
        good, bad = (
            cluster.submit(f"{unique} {word}", capabilities=["add"]) for word in ("good", "bad")
        )
        steps = [f"{good}@{step}" for step in ("1.0", "1.1", "2")]
        expected = [(id, f"task-{type}") for id in steps for type in ("received", "started")]
        expected += [(id, f"task-{type}") for id in (good, bad) for type in ("received", "started")]
        expected += [(id, "task-succeeded") for id in (good, *steps)] + [(bad, "task-failed")]

        def all_heard():
            while message := listener.get_message():
                for event in json.loads(b64decode(json.loads(message["data"])["body"])):
                    if event["uuid"].startswith((good, bad)):
                        state.event(event | {"local_received": event["timestamp"]})
                        heard.append((event["uuid"], event["type"]))
            return len(heard) >= len(expected)

        until(all_heard)
    assert sorted(heard) == sorted(expected)
    assert (state.tasks[good].name, state.tasks[good].state) == ("chordal.run", "SUCCESS")
    assert "'output': '10'" in state.tasks[good].result
    first = state.tasks[steps[0]]
    assert (first.name, first.parent_id, first.state) == ("chordal.call", good, "SUCCESS")
    assert "add" in first.kwargs
