import subprocess
import sys

import psutil

from chordal_workers.testing.cluster import until

RUN = """
import pathlib, sys
from chordal_workers.testing.cluster import Cluster
cluster = Cluster(pathlib.Path(sys.argv[1])).start("approvals")
print(cluster.redis.process.pid, cluster.workers["approvals"].pid, flush=True)
input()
"""


def runs(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_cluster_ends_with_a_test_run_that_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RUN, tmp_path], **pipes) as run:
        redis, worker = map(int, run.stdout.readline().split())
        family = psutil.Process(run.pid).children(recursive=True)
        assert {redis, worker} < {process.pid for process in family}
        run.kill()
    until(lambda: not any(map(runs, family)))
