"""What a model sends and a capability returns, from end to end."""

import pytest

from chordal_workers.testing.cluster import Cluster, until
from chordal_workers.testing.model import call

TOOLS = """
from uuid import UUID, uuid4
from pydantic import Field
from chordal import capability

@capability()
def purge(days: int, tags: list[str], everything: bool = True, note: str = None):
    return [days, tags, everything, note]

@capability()
def open_ticket(key: UUID = Field(default_factory=uuid4)):
    return str(key)

@capability(ask=lambda call, **_: False)
def pay(size: int):
    return "x" * size if size else object()
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    files = {"chordal.yaml": "capabilities: [shop]", "shop.py": TOOLS}
    with Cluster(tmp_path_factory.mktemp("shop"), files) as cluster:
        yield cluster.start_as_one()


def held(shop, task_id):
    return until(lambda: shop.client.holds(task_id=task_id))[0]


def test_the_approver_sees_every_argument_as_it_will_run(shop, unique):
    task_id = shop.submit(
        unique, call("purge", days="5", tags='["red"]', note=None), capabilities=["purge"]
    )
    hold = held(shop, task_id)
    assert hold.arguments == {"days": 5, "tags": ["red"], "everything": True, "note": None}
    shop.client.approve(hold.id, by="ops", arguments=hold.arguments | {"everything": False})
    assert shop.client.result(task_id)["output"].endswith('\n[5,["red"],false,null]')


def test_a_plans_approver_does_too(shop):
    plan = {"id": "a", "capability": "purge", "arguments": {"days": "5", "tags": []}}
    task_id = shop.client.submit(plan=plan)
    hold = held(shop, task_id)
    assert '{"days":5,"tags":[],"everything":true,"note":null}' in hold.preview
    shop.client.approve(hold.id, by="ops")
    assert shop.client.result(task_id)["output"] == {"a": [5, [], True, None]}


def test_a_computed_default_runs_as_it_was_shown(shop, unique):
    task_id = shop.submit(unique, call("open_ticket"), capabilities=["open_ticket"])
    hold = held(shop, task_id)
    shop.client.approve(hold.id, by="ops")
    assert shop.client.result(task_id)["output"] == hold.arguments["key"]


def test_a_side_effect_whose_result_cannot_be_delivered_is_not_an_error(shop, unique):
    told = shop.run(unique, call("pay", size=0), capabilities=["pay"])["output"]
    assert told.startswith("The call ran") and "Do not call it again" in told
