import asyncio
import os
import random
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

import chordal
from chordal import Call, CallDenied, CallError, CallFailed, Signal, agent, capability
from chordal.core import replay

replay.STUCK_SECONDS = 0.3


def log(name, line):
    with Path(f"{name}.log").open("a") as file:
        file.write(f"{line}\n")


@capability(effect="read")
def square(n: int) -> int:
    if n == 13:
        raise CallError("unlucky")
    return n * n


@capability(effect="read")
def repeat(value: object) -> object:
    return value


@capability
def refund(order: str, cents: int) -> dict:
    log(order, cents)
    return {"refunded": cents}


@capability
def forbidden() -> None: ...


@capability
def flaky(name: str) -> str:
    if not Path(f"{name}.mended").exists():
        raise CallError("not yet")
    return "worked"


def find_charge(call: Call, order: str, outcome: str):
    if outcome == "raise":
        raise RuntimeError("the bank is down")
    return {"found": order, "id": call.id} if outcome == "found" else None


@capability(reconcile=find_charge)
def charge(order: str, outcome: str) -> dict:
    log(order, "charged")
    raise TimeoutError


@capability
def start_export(seconds: float | None = None) -> Signal:
    return Signal("exported", seconds)


class Receipt(BaseModel):
    order: str
    cents: int


@agent(limits={"seconds": 600})
async def refunds(turn, order: str, cents: int = 500) -> Receipt:
    """Refund an order.

    Args:
        order: Its number.
    """
    try:
        done = await turn.call(refund, order=order, cents=cents)
    except CallDenied:
        return Receipt(order=order, cents=0)
    return Receipt(order=order, cents=done["refunded"])


@agent()
async def squares(turn, count: int):
    calls = [turn.call("square", n=n) for n in range(count)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [str(each) if isinstance(each, CallFailed) else each for each in results]


@agent
async def caller(turn, name: str, arguments: dict):
    return await turn.call(name, **arguments)


@agent()
async def consults(turn, prompt):
    history = await turn.history()
    first = await turn.consult(prompt, tools=[square], history=history)
    return [first, await turn.consult("Again", output=Receipt, history=history)]


@agent()
async def chat(turn, prompt):
    return await turn.consult(prompt, history=await turn.history())


@agent()
async def endless(turn, prompt):
    while True:
        try:
            await turn.consult(prompt, tools=["square"])
        except Exception:
            continue


@agent()
async def asks(turn, prompt):
    return await asyncio.gather(turn.ask("Size?", ["S", "L"]), turn.ask("How many?"))


@agent()
async def recorded(turn, prompt):
    """Each value passes through a call, so a replay that got another would be noticed."""

    def fail():
        log(prompt, "failed")
        raise KeyError("missing")

    async def slow(n):
        await asyncio.sleep(random.random() / 20)
        return n, str(uuid.uuid4())

    async def branch(n):
        got, token = await turn.once(lambda: slow(n))
        assert got == n
        return await turn.call("repeat", value=token)

    log(prompt, "started")
    now = await turn.once(datetime.now, UTC)
    secret = await turn.once(lambda: os.environ["SHOP_KEY"])
    try:
        await turn.once(fail)
    except KeyError as error:
        caught = error.args[0]
    tokens = [await each for each in asyncio.as_completed([branch(n) for n in range(10)])]
    seen = await turn.call("repeat", value=[now.isoformat(), secret, caught, sorted(tokens)])
    await turn.wait("go")
    assert seen == [now.isoformat(), secret, caught, sorted(tokens)]
    return seen


@agent()
async def blocks(turn, prompt):
    log(prompt, "blocking")
    while not Path(f"{prompt}.free").exists():
        time.sleep(0.02)
    return "free"


@agent()
async def waits(turn, names: list[str], seconds: float | None = None):
    try:
        return [await turn.wait(name, seconds=seconds) for name in names]
    except TimeoutError as error:
        return str(error)


@agent()
async def races(turn, prompt):
    waiting = [asyncio.create_task(each) for each in (turn.wait("a"), turn.wait("b"))]
    done, rest = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    for task in rest:
        task.cancel()
    return [done.pop().result(), await turn.wait("a")]


@agent()
async def beside(turn, prompt):
    async def work():
        await turn.sleep(0.1)
        return [await turn.call("square", n=n) for n in (2, 3)]

    return await asyncio.gather(turn.wait("go"), work())


@agent()
async def changes(turn, prompt):
    """The file stands for the code that is deployed."""
    version = Path(f"{prompt}.version").read_text()
    await turn.call("square", n=int(version))
    await turn.wait("go")
    await turn.once(log, prompt, "went on")


@agent()
async def mends(turn, prompt):
    token = await turn.once(uuid.uuid4)
    await turn.call("repeat", value=token)
    return [await turn.call("flaky", name=prompt), await turn.wait("go"), token]


@agent(only=["square"])
async def confined(turn, prompt):
    return await turn.call("repeat", value=1)


@agent()
async def nests(turn: chordal.AgentTurn, prompt):
    return await turn.once(lambda: turn.call("square", n=2))


@agent()
async def stuck(turn, prompt):
    await turn.call("square", n=2)
    await asyncio.Event().wait()
