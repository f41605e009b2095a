"""Run tasks while a seeded schedule breaks workers, Redis, connections and the archive.

The seed fixes the order of the faults and what is asked; timing is left to the machine.
"""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

from chordal.core.errors import Conflict, NotFound, Unavailable
from chordal.core.task import State
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call
from faults.rig import Rig
from support.blocking import stores_of

WORKERS = ("tasks", "tasks", "capabilities", "capabilities", "approvals")
PLAN = (("look", "pay", "refund"), ("pay", "look"))
"""The calls of each turn. `pay` and `refund` are side effects, and `refund` needs approval."""
LONGER_THAN_A_LEASE = 8


def calls_of(prompt):
    return [
        [(name, f"{prompt}-{turn}-{name}") for name in names] for turn, names in enumerate(PLAN)
    ]


def reply(request):
    """Makes the plan's calls, then answers with every result that it was given."""
    messages = request["messages"]
    prompt = next(message["content"] for message in messages if message["role"] == "user")
    turn = sum(message["role"] == "assistant" for message in messages)
    dice = random.Random(f"{prompt} {turn}")
    time.sleep(dice.uniform(0, 0.3))
    if turn == len(PLAN):
        return ", ".join(message["content"] for message in messages if message["role"] == "tool")
    planned = calls_of(prompt)[turn]
    return [call(name, key=key, seconds=dice.uniform(0, 0.5)) for name, key in planned]


class Workload:
    """Tasks with side effects, a person who decides their holds, and what must be true after."""

    def __init__(self, rig: Rig):
        self.rig = rig
        self.counts = Counter()
        self.tasks = []
        self.undone = set()
        """Holds that were listed and then not found, as after a failover that undid their turn."""
        rig.model.default = reply

    @contextmanager
    def approving(self, **filters):
        done = threading.Event()
        approver = threading.Thread(target=self._approve, args=(done, filters))
        approver.start()
        try:
            yield
        finally:
            done.set()
            approver.join()

    def _approve(self, done, filters):
        """Send every decision twice: by the client, and as a Celery task."""
        while not done.wait(0.1):
            for hold in self.rig.client.holds(**filters):
                fields = {"hold_id": hold.id, "by": "ops"}
                key, verb = hold.arguments["key"], "approve"
                if hold.kind == "interrupted" and self.rig.runs(key):
                    fields["value"], verb = f"done {key}", "answer"
                with suppress(Exception):  # Redis is down, and the other copy is enough.
                    self.rig.send(f"chordal.{verb}", fields)
                try:
                    with suppress(Conflict, Unavailable):  # A late result; no archive to look in.
                        getattr(self.rig.client, verb)(**fields)
                except NotFound:
                    self.undone.add(hold.id)

    def all_archived(self):
        if any(stores_of(self.rig.client).queries.counts().values()):
            return False
        return all(map(stores_of(self.rig.client).queries.knows, self.tasks))

    def check(self, task):
        progress = stores_of(self.rig.client).archive.task(task)
        assert progress.state is State.SUCCEEDED, progress.outcome
        calls = [each for turn in calls_of(progress.task.request.text) for each in turn]
        answer = ", ".join(f"done {key}" for _, key in calls)
        assert self.rig.client.result(task, 10)["output"] == progress.outcome.output == answer
        assert (progress.turns, len(progress.find("returned"))) == (len(PLAN) + 1, len(calls))
        assert not self.undone & progress.holds.keys()
        interrupted = [hold for hold in progress.holds.values() if hold.kind == "interrupted"]
        reruns = Counter(
            hold.arguments["key"]
            for hold in interrupted
            if progress.decisions[hold.id].verdict == "approved"
        )
        for name, key in calls:
            runs = len(self.rig.runs(key))
            if name != "look":
                assert 1 <= runs <= 1 + reruns[key], f"{key} ran {runs} times"
                self.counts["side effects"] += 1
                self.counts["side effects that ran twice, as approved"] += runs > 1
        self.counts["tasks"] += 1
        self.counts["interrupted calls"] += len(interrupted)
        self.counts["recovered steps"] += len(progress.find("retried"))


class Chaos(Workload):
    def __init__(self, rig: Rig, postgres, seed):
        super().__init__(rig)
        self.postgres = postgres
        self.dice = random.Random(seed)
        self.workers = [rig.worker(kind) for kind in WORKERS]
        self._broken = {}
        """For each part that is out of order, when and how to mend it."""

    def run(self, tasks, kills):
        """Raises `AssertionError` if a guarantee is broken. Returns counts of what happened."""
        for worker in self.workers:
            worker.ready()
        others = (self.freeze, self.drop_connections, self.lose_replies, self.stop_archive)
        faults = [self.kill_worker if n % 5 else self.kill_redis for n in range(kills)]
        faults += [others[n % len(others)] for n in range(max(len(others), kills // 2))]
        self.dice.shuffle(faults)
        with self.approving():
            for number, fault in enumerate(faults, 1):
                while len(self.tasks) < tasks * number // len(faults):
                    self._submit()
                time.sleep(self.dice.uniform(0.1, 0.8))
                fault()
                self.counts[fault.__name__] += 1
                until(lambda: self._tend() <= 1, 300)
            until(lambda: not self._tend() and not self._broken, 300)
            until(lambda: not self._tend() and self.all_archived(), 120 + tasks / 10)
        for task in self.tasks:
            self.check(task)
        assert not self.undone  # This Redis flushes every write, and has no replica.
        self.rig.assert_no_leaks()
        return self.counts

    def kill_worker(self):
        position = self.dice.randrange(len(WORKERS))
        self.workers[position].stop()
        self.workers[position] = self.rig.worker(WORKERS[position])

    def kill_redis(self):
        self.rig.kill_redis()
        time.sleep(self.dice.uniform(0, 1.5))
        self.rig.start_redis()

    def freeze(self):
        worker = self.dice.choice(self.workers)
        worker.send_signal(signal.SIGSTOP)
        self._mend(worker, LONGER_THAN_A_LEASE, lambda: worker.send_signal(signal.SIGCONT))

    def drop_connections(self):
        self.rig.proxy.drop()

    def lose_replies(self):
        proxy, dice = self.rig.proxy, random.Random(self.dice.random())
        proxy.lose_reply = lambda _request: dice.random() < 0.1
        self._mend(proxy, 2, lambda: setattr(proxy, "lose_reply", lambda _request: False))

    def stop_archive(self):
        self.postgres.stop()
        self._mend(self.postgres, 3, self.postgres.start)

    def _mend(self, part, seconds, mend):
        self._broken[part] = (time.monotonic() + seconds, mend)

    def _tend(self):
        """Mend what is due, as an operator would. Returns how many workers are still starting."""
        for part, (when, mend) in [*self._broken.items()]:
            if time.monotonic() >= when:
                del self._broken[part]
                mend()
        starting = 0
        for position, worker in enumerate(self.workers):
            exited, log = worker.poll() is not None, worker.log
            if exited:  # One that starts in an outage says so and exits. No other may.
                assert "is ready" not in log and "Error: Can't" in log, log
                self.workers[position] = self.rig.worker(WORKERS[position])
            starting += "is ready" not in log
        return starting

    def _submit(self):
        fields = {"prompt": f"task{len(self.tasks)}", "capabilities": ["look", "pay", "refund"]}
        if self.dice.random() < 0.5:
            task = self.rig.send("chordal.run", fields)
        else:
            task = self.rig.client.submit(**fields)
        self.tasks.append(task)


def run(folder, postgres, seed, tasks, kills):
    with Rig(folder, CHORDAL_DATABASE_URL=postgres.url()) as rig:
        stores_of(rig.client).archive.identity()  # Opened now, while it is up.
        return Chaos(rig, postgres, seed).run(tasks, kills)
