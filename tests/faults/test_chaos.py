from faults import chaos
from support.postgres import Postgres


def test_nothing_is_lost_stuck_or_repeated_whatever_breaks(tmp_path):
    with Postgres() as postgres:
        counts = chaos.run(tmp_path, postgres, seed=1, tasks=100, kills=6)
    assert counts["tasks"] == 100
    assert counts["recovered steps"], "no fault hit a running step, so nothing was shown"
