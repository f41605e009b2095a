"""Tenants' concurrency, queues and budgets, and limits across tasks, on real workers."""

import asyncio
import json
import threading
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from chordal import InvalidInput, QueueFull, TaskFailed, run_batch
from chordal.core.errors import Forbidden
from chordal.core.policy import Policy
from chordal.core.quotas import Budget
from chordal.engine.spending import Budgets
from chordal_workers.testing.cluster import Cluster, until
from chordal_workers.testing.model import call
from support.blocking import stores_of

PROJECT = """
capabilities: [shop]
agents:
  writer: {description: Writes., search: 0}
  hasty: {search: 0, policy: {hold_seconds: 60}}
models:
  priced: {price: {input: 10, output: 30}}
  narrow: {concurrency: 1}
tenants:
  "pair-*": {concurrency: 2}
  "metered-*": {budget: {cost: 0.5, per: day}}
  "asking-*": {budget: {tokens: 1500, at_limit: hold}}
policy: {allow: [refund], approvers: {"*": {requester: false}}}
limits:
  refund:
    - {by: [arguments.customer], total: 500, of: arguments.amount, per: day}
  sync:
    - {by: [arguments.account], concurrency: 2}
  ping:
    - {rate: 3, per: minute}
notifications:
  ops: {celery: told, queue: ops, urgent: [budget], digest: []}
"""
SHOP = '''
import threading
import time
from collections import Counter

from chordal import CallError, capability

inside, lock = Counter(), threading.Lock()

@capability
def refund(customer: str, amount: float, works: bool = True) -> str:
    """Refund."""
    if not works:
        raise CallError("No such order.")
    return "refunded"

@capability(effect="read")
def sync(account: str) -> int:
    """Say how many calls for the account run at once."""
    with lock:
        inside[account] += 1
    time.sleep(0.03)
    with lock:
        inside[account] -= 1
        return inside[account] + 1

@capability(effect="read")
def ping() -> str:
    """Ping."""
    return "pong"
'''


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    files = {"chordal.yaml": PROJECT, "shop.py": SHOP}
    with Cluster(tmp_path_factory.mktemp("tenants"), files) as cluster:
        yield cluster.start_as_one()


def send(cluster, prompt, **fields):
    fields |= {"search": 0}
    return cluster.celery.send_task("chordal.run", [prompt], fields, queue="chordal.tasks")


def ended(cluster, ids):
    until(lambda: len(cluster.client.outcomes(ids)) == len(ids))
    return [*cluster.client.outcomes(ids).values()]


def results(cluster, task_id):
    return [
        each.data["content"] for each in cluster.client.events(task_id) if each.type == "returned"
    ]


class Slow:
    """A reply that waits until it is let go."""

    def __init__(self):
        self.go, self.inside, self.peak = threading.Semaphore(0), [], 0

    def __call__(self, _request):
        self.inside.append(1)
        self.peak = max(self.peak, len(self.inside))
        self.go.acquire(timeout=60)
        self.inside.pop()
        return "done"


def billed(bill, length, calls=()):
    """A reply that keeps to its cap, and is added to the bill."""

    def reply(request):
        prompt = len(json.dumps(request["messages"])) // 4
        completion = min(length, request.get("max_tokens", length))
        bill.append((prompt, completion))
        usage = {"prompt_tokens": prompt, "completion_tokens": completion}
        ending = {"finish_reason": "length"} if completion < length else {}
        calling = {"tool_calls": [*calls]} if calls and not ending else {}
        return {"content": "Done.", "usage": usage, **ending, **calling}

    return reply


def cost(bill):
    return sum(10 * prompt + 30 * completion for prompt, completion in bill) / 1e6


def test_concurrency_holds_for_both_clients_and_can_be_raised(cluster, unique):
    slow, tenant = Slow(), f"pair-{unique}"
    prompt = cluster.model.script(unique, slow)
    ids = [send(cluster, prompt, tenant=tenant).id for _ in range(5)]
    ids += [cluster.client.submit(prompt, tenant=tenant, search=0) for _ in range(5)]
    until(lambda: cluster.client.tenant(tenant).queued == 10 and len(slow.inside) == 2)
    assert cluster.run("another tenant goes ahead", tenant="other", search=0)
    assert slow.peak == 2

    assert cluster.client.set_tenant(tenant, concurrency=3).overrides == {"concurrency": 3}
    until(lambda: len(slow.inside) == 3)
    slow.go.release(10)
    assert {each.output for each in ended(cluster, ids)} == {"done"}
    assert slow.peak == 3
    assert cluster.client.reset_tenant(tenant).settings.concurrency == 2


def test_a_parent_does_not_keep_its_subtasks_from_a_single_place(cluster, unique):
    cluster.client.set_tenant(unique, concurrency=1, queued=1)
    calls = [call("writer", prompt=f"part {n}") for n in range(4)]
    assert cluster.run(unique, calls, "All.", tenant=unique, capabilities=["writer"])


def test_a_full_queue_refuses_both_clients(cluster, unique):
    cluster.client.set_tenant(unique, concurrency=0, queued=2)
    ids = [cluster.client.submit("hi", tenant=unique, search=0) for _ in range(2)]
    with pytest.raises(QueueFull, match="limit of 2 queued tasks"):
        cluster.client.submit("hi", tenant=unique)
    with pytest.raises(QueueFull, match="limit of 2 queued tasks"):
        send(cluster, "hi", tenant=unique).get(20)
    cluster.client.set_tenant(unique, concurrency=None)
    assert len(ended(cluster, ids)) == 2
    assert send(cluster, "hi", tenant=unique).get(20)


def test_tenants_take_turns_at_a_models_limiter(cluster, unique):
    slow, order = Slow(), []

    def noting(name):
        return cluster.model.script(f"{name} {unique}", lambda r: order.append(name) or slow(r))

    fields = {"model": "narrow", "search": 0}
    big, small, urgent = noting("big"), noting("small"), noting("urgent")
    ids = [cluster.client.submit(big, tenant="big", **fields) for _ in range(20)]
    until(lambda: cluster.client.status()["rate_limited"] == {"narrow": 19})
    ids.append(send(cluster, small, tenant="small", **fields).id)
    ids.append(cluster.client.submit(urgent, tenant="big", priority=1, **fields))
    until(lambda: cluster.client.status()["rate_limited"] == {"narrow": 21})
    slow.go.release(22)
    ended(cluster, ids)
    assert {*order[1:3]} == {"small", "urgent"} and slow.peak == 1


def test_concurrent_tasks_keep_to_a_budget_and_receivers_are_warned_once(cluster, unique):
    bill, tenant = [], f"metered-{unique}"
    prompt = cluster.model.script(unique, billed(bill, 1000))
    ids = [
        cluster.client.submit(prompt, tenant=tenant, model="priced", search=0) for _ in range(40)
    ]
    assert {each.code for each in ended(cluster, ids)} == {None, "budget"}
    assert 0.45 < cost(bill) <= 0.5 * 1.05
    spending = cluster.client.tenant(tenant).spending
    assert (spending.per, spending.cost) == ("day", pytest.approx(cost(bill)))

    def warnings():
        posted = stores_of(cluster.client).ledger.link("LRANGE", "ops", 0, -1)
        told = [json.loads(b64decode(json.loads(each)["body"]))[0][0] for each in posted]
        return [each for each in told if each["data"]["tenant"] == tenant]

    (told,) = until(warnings)
    assert told["type"] == "budget.warning"
    assert 0.4 <= told["data"]["spent"] < 0.45

    cluster.client.set_tenant(tenant, budget={"cost": 5, "per": "day"})
    assert cluster.client.result(
        cluster.client.retry(cluster.client.failed(tenant=tenant)[0].id), 20
    )
    with pytest.raises(TaskFailed, match="no known price"):
        cluster.run("hi", tenant=tenant, search=0)

    cluster.client.forget(tenant)
    forgotten = cluster.client.tenant(tenant)
    assert (forgotten.overrides, forgotten.spending.cost) == ({}, 0)
    assert not stores_of(cluster.client).ledger.link("KEYS", f"*{tenant}*")


def test_a_budget_counts_subtasks_and_what_was_spent_before_it_was_set(cluster, unique):
    bill, fields = [], {"tenant": unique, "model": "priced", "search": 0}
    cluster.run(f"earlier {unique}", billed(bill, 3000), **fields)
    until(lambda: cluster.client.tenant(unique).spending.tokens > 3000)
    cluster.client.set_tenant(unique, budget={"tokens": 6000})
    part = cluster.model.script(f"part {unique[1:]}", billed(bill, 1000))
    calls = [call("writer", prompt=part) | {"id": f"c{n}"} for n in range(8)]
    with pytest.raises(TaskFailed, match="tenant's budget of 6000 tokens a month") as failure:
        cluster.run(
            f"lead {unique[2:]}", billed(bill, 10, calls), capabilities=["writer"], **fields
        )
    assert failure.value.code == "budget"
    assert 5000 < sum(map(sum, bill)) <= 6000 * 1.05


def test_a_budget_can_wait_for_a_person(cluster, unique):
    tenant, bill = f"asking-{unique}", []
    prompt = cluster.model.script(unique, billed(bill, 1000))
    cluster.client.run(prompt, tenant=tenant, search=0)
    approved, denied = (
        cluster.client.submit(prompt, tenant=tenant, user="ann", search=0) for _ in range(2)
    )
    (first,), (second,) = cluster.holds(approved), cluster.holds(denied)
    assert "budget of 1500 tokens" in first.reason and sum(map(sum, bill)) <= 1500
    with pytest.raises(Forbidden, match="ann asked for this"):
        cluster.client.approve(first.id, by="ann")
    cluster.client.approve(first.id)
    cluster.client.deny(second.id)
    assert [each.code for each in ended(cluster, [approved, denied])] == [None, "budget"]
    assert cluster.client.tenant(tenant).spending.tokens == sum(map(sum, bill))


def test_the_first_turns_of_a_budget_all_wait_for_what_the_archive_has_counted():
    budgets = Budgets(Policy(), lambda _: [SimpleNamespace(tokens=900, cost=None)])
    turn = SimpleNamespace(
        budget=(Budget(tokens=1000), time.time()),
        scope=SimpleNamespace(tenant="acme"),
        progress=SimpleNamespace(holds={}, decisions={}),
    )

    async def together():
        return await asyncio.gather(budgets.of(turn), budgets.of(turn))

    assert [each.accounts[0].spent for each in asyncio.run(together())] == [900, 900]


def test_an_agents_hold_seconds_apply_to_the_approval_of_its_task(cluster, unique):
    (hold,) = cluster.holds(cluster.submit(unique, agent="hasty", require_approval=True))
    assert (hold.expires_at - hold.created_at).total_seconds() == 60


@pytest.mark.parametrize("shared", [False, True])
def test_a_very_long_reply_keeps_to_a_limit(cluster, unique, shared):
    bill, fields = [], {"model": "priced", "search": 0, "tenant": unique}
    if shared:
        cluster.client.set_tenant(unique, budget={"cost": 2})
    else:
        fields["limits"] = {"cost": 2}
    with pytest.raises(TaskFailed, match="cut off"):
        cluster.run(unique, billed(bill, 120_000), **fields)
    assert 1.9 < cost(bill) <= 2 * 1.05


def test_a_reply_that_outgrows_its_reservation_is_asked_for_again(cluster, unique):
    cluster.client.set_tenant(unique, budget={"tokens": 200_000})
    bill = []
    result = cluster.run(unique, billed(bill, 100_000), tenant=unique, search=0)
    assert [completion for _, completion in bill] == [16_000, 100_000]
    assert result["usage"]["total_tokens"] == sum(map(sum, bill))


@pytest.mark.parametrize("limit", [60, 200, 499])
def test_a_small_token_limit_holds_too(cluster, unique, limit):
    bill = []
    with pytest.raises(TaskFailed, match=f"limit of {limit} tokens"):
        cluster.run(unique, billed(bill, 1000), search=0, limits={"tokens": limit})
    assert sum(map(sum, bill)) <= limit


@pytest.mark.parametrize("replies_at_once", [False, True])
def test_a_request_in_flight_is_counted_when_its_task_is_cancelled(
    cluster, unique, replies_at_once
):
    slow, client = Slow(), cluster.client
    client.set_tenant(unique, budget={"cost": 9})
    task = cluster.submit(unique, slow, tenant=unique, model="priced", search=0)
    until(lambda: slow.inside)
    client.cancel(task)
    if replies_at_once:
        slow.go.release()
    (archived,) = until(lambda: client.stats(tenant=unique))
    slow.go.release()
    assert archived.cost == client.task(task).outcome.usage.cost > 0
    assert client.tenant(unique).spending.cost == pytest.approx(archived.cost)


def test_a_batch_waits_for_room_in_its_tenants_queue(cluster, unique, tmp_path):
    cluster.client.set_tenant(unique, queued=1)
    rows, fields = [{"prompt": f"row {n}"} for n in range(4)], {"tenant": unique, "search": 0}
    assert run_batch(cluster.client, rows, out=tmp_path / "out.csv", **fields).succeeded == 4


def test_100_parallel_tasks_cannot_slip_past_a_total(cluster, unique):
    def refund(customer, amount, tenant=unique, **more):
        made = call("refund", customer=customer, amount=amount, **more)
        prompt = cluster.model.script(f"<{unique} {customer} {amount} {more}>", made, "Done.")
        return cluster.client.submit(prompt, tenant=tenant, capabilities=["refund"])

    ended(cluster, [refund("a7", 400, works=False)])
    with ThreadPoolExecutor(4) as pool:
        ids = [*pool.map(refund, ["a7", " A7"] * 50, [10.0] * 100)]
    until(
        lambda: len(cluster.client.holds(tenant=unique)) + len(cluster.client.outcomes(ids)) == 100
    )
    holds = cluster.client.holds(tenant=unique)
    assert len(holds) == 50
    assert "limit of 500 for arguments.amount per day (500 used)" in holds[0].reason

    cluster.client.approve(holds[0].id)
    assert results(cluster, holds[0].task_id) == ["refunded"]
    assert results(cluster, refund("b", 500)) == ["refunded"]
    assert results(cluster, refund("a7", 1, tenant="another")) == ["refunded"]
    assert "not a number of 0 or more" in cluster.holds(refund("c", -5))[0].reason


def test_calls_with_one_key_keep_to_their_concurrency_across_tasks(cluster, unique):
    prompt = cluster.model.script(unique, [call("sync", account=unique)] * 4, "Done.")
    ids = [cluster.client.submit(prompt, capabilities=["sync"]) for _ in range(5)]
    seen = [each for id in ids for each in results(cluster, id)]
    assert len(seen) == 20 and max(seen) == "2"


def test_calls_past_a_rate_wait_for_the_window(cluster, unique):
    task = cluster.submit(unique, [call("ping")] * 5, "Done.", capabilities=["ping"], tenant=unique)
    link = stores_of(cluster.client).ledger.link
    until(lambda: [link("ZCARD", key) for key in link("KEYS", "chordal:line:gate:call*")] == [2])
    until(lambda: len(cluster.client.task(task).results) == 3)
    for key in link("KEYS", "chordal:gate:recent:call*"):
        for ticket in link("ZRANGE", key, 0, -1):
            link("ZINCRBY", key, -61_000, ticket)
    assert results(cluster, task) == ["pong"] * 5


def test_wrong_settings_are_refused(cluster):
    with pytest.raises(InvalidInput, match="budget: give `cost`, `tokens` or both"):
        cluster.client.set_tenant("a", budget={"per": "day"})
    with pytest.raises(InvalidInput, match="unknown field 'wieght'"):
        cluster.client.set_tenant("a", wieght=2)
