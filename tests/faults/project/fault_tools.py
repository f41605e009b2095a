"""Capabilities to break things under. Each run is a line in `runs/KEY`.

A pool of their own lets a test kill or freeze one worker while other tests go on.
"""

import ctypes
import os
import signal
import time
from pathlib import Path

from chordal import Call, capability


def _ran(key: str) -> None:
    Path("runs").mkdir(exist_ok=True)
    with Path("runs", key).open("a") as runs:
        runs.write(f"{os.getpid()}\n")


def _work(name: str, **options: object) -> object:
    @capability(name=name, **options)
    def work(key: str, seconds: float = 0, gated: bool = False) -> str:
        """Take some time, or wait until `open/KEY` exists. It never looks at `call.stopped`."""
        _ran(key)
        time.sleep(seconds)
        while gated and not Path("open", key).exists():
            time.sleep(0.02)
        return f"done {key}"

    return work


look = _work("look", effect="read")
pay = _work("pay")
refund = _work("refund")
look_briefly = _work("look_briefly", effect="read", timeout=1, pool="narrow")
pay_briefly = _work("pay_briefly", timeout=1, pool="narrow")
look_doomed = _work("look_doomed", effect="read", pool="doomed")
pay_doomed = _work("pay_doomed", pool="doomed")
look_beside_poison = _work("look_beside_poison", effect="read", pool="poison")
pay_frozen = _work("pay_frozen", pool="frozen")


@capability(pool="hog")
def pay_in_c(key: str, seconds: int) -> str:
    """Hold the GIL, as a C library may."""
    _ran(key)
    ctypes.PyDLL(None).sleep(seconds)
    return f"done {key}"


@capability(effect="read", pool="poison")
def crash(key: str) -> None:
    """Kill the worker, once it has had the time to take other calls."""
    _ran(key)
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)


@capability(effect="read")
def remark(call: Call) -> str:
    """Write an event to the journal."""
    call.note("remark", {})
    return "noted"
