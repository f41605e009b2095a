"""How soon Slack is answered, and how late a schedule fires. Slack is the tests' stand-in.

uv run python benchmarks/triggers.py
"""

import random
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from chordal_workers.testing.cluster import Cluster, until
from features import prose
from support.slack import BOT, Slack

TICK = '{cron: "* * * * * *", task: {prompt: Tick., search: 0}}'


def mention(cluster, slack, size):
    cluster.model.script("Where", prose(20 * size))
    before, start = len(slack.messages), time.perf_counter()
    event = {"type": "app_mention", "user": "UOPS", "channel": "C1", "ts": slack.ts()}
    event["text"] = f"<@{BOT}> Where is it? {prose(5 * size)}"
    payload = {"type": "event_callback", "team_id": "T1", "event_id": event["ts"], "event": event}
    slack.send({"type": "events_api", "envelope_id": event["ts"], "payload": payload})
    while len(slack.messages) == before and time.perf_counter() < start + 60:
        time.sleep(0.001)
    took = time.perf_counter() - start
    slack.thread(event["ts"], 1)
    time.sleep(random.uniform(0.3, 0.8))  # Out of step with the workers' chores.
    return 1000 * took


def time_slack(folder):
    files = {"chordal.yaml": "{slack: {users: [UOPS], agent: desk}, agents: {desk: {search: 0}}}"}
    with closing(Slack()) as slack, Cluster(folder, files) as cluster:
        cluster.start().spawn("chordal_workers", "slack", **slack.environment).ready()
        for size in (1, 10):
            times = [mention(cluster, slack, size) for _ in range(15)]
            print(f"From a mention to its answer, size {size}: {statistics.median(times):.0f} ms")


def time_schedules(folder, count):
    schedules = ", ".join(f"tick-{n}: {TICK}" for n in range(count))
    with Cluster(folder, {"chordal.yaml": f"schedules: {{{schedules}}}"}) as cluster:
        cluster.start()
        until(lambda: len(cluster.model.requests) >= 12 * count)
        tasks = [cluster.client.task(each.id) for each in cluster.client.tasks(limit=10 * count)]
        late = statistics.median(task.created % 1 for task in tasks)
        print(f"{count} schedules that fire each second: {1000 * late:.0f} ms late")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        time_slack(Path(scratch, "slack"))
        for count in (5, 50):
            time_schedules(Path(scratch, str(count)), count)
