"""What Redis's replication means for the ledger. A promoted replica may lack the latest writes."""

import logging
import math
import time

from pydantic_core import from_json

from chordal.ledger.entries import task_key
from chordal.ledger.fitness import parse_info, server_info
from chordal.ledger.link import Link
from chordal.ledger.transitions import Claim

REMEMBER_SECONDS = 60
"""A replica that has dropped off may be the next primary, so it is still waited for this long."""
WAIT_MS = 500
logger = logging.getLogger(__name__)


class Replicas:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._seen = ("", -math.inf)
        """Which primary last had a replica, and when."""

    def look(self) -> None:
        self._expected(server_info(self._link, "replication"))

    def _expected(self, info: dict[str, str]) -> bool:
        now, primary = time.monotonic(), info["master_replid"]
        if any("state=online" in value for value in info.values()):
            self._seen = primary, now
        return self._seen[0] == primary and now - self._seen[1] < REMEMBER_SECONDS

    def confirm(self, claim: Claim) -> bool:
        """Wait until a failover could not undo this claim. False if it no longer stands."""
        key = task_key(claim.scope.id)
        look = ("HGET", key, f"step:{claim.step}"), ("INFO", "replication")
        # WAIT covers only what its own connection has written, and all that came before that.
        # PUBLISH is replicated, but costs no flush and works in a full Redis.
        wait = ("PUBLISH", "chordal:replicated", ""), ("WAIT", 1, WAIT_MS)
        stored, info = self._link.pipeline(*look)
        acknowledged = warned = 0
        while _stands(claim, stored):
            facts = parse_info(info)
            if facts["role"] != "master":  # It was demoted, and its clients have yet to move.
                self._link.close()
                time.sleep(WAIT_MS / 1000)
                stored, info = self._link.pipeline(*look)
            elif acknowledged or not self._expected(facts):
                return True
            else:
                stored, info, _, acknowledged = self._link.pipeline(*look, *wait)
                if not (acknowledged or warned):
                    warned = True
                    logger.warning("A call of task %s waits for a Redis replica.", claim.scope.id)
        return False


def _stands(claim: Claim, stored: bytes | None) -> bool:
    step = from_json(stored) if stored else {}
    return (step.get("state"), step.get("token")) == ("running", claim.token)
