"""Runs the coroutine of an agent that is written as code, from one step to the next.

The coroutine has an event loop of its own, which runs only inside `Replay.run` and stops when
nothing more can happen without a step's result. So it takes no thread while it waits, it can
block without stalling another task, and the same results in the same order take it the same way.
"""

import asyncio
import selectors
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from chordal.core.errors import InvalidInput, TaskFailed

LOOK_SECONDS = 0.2
"""How often a loop that waits for real time or for a thread looks whether it is still wanted."""

STUCK_SECONDS = 60
"""How long code may wait while it has no step, timer, socket or thread that could wake it. It
doesn't fail at once, since a library's own thread, which the loop can't see, may be at work."""


@dataclass(eq=False)
class Step:
    """Something that the code has asked for, and whose result goes in the journal."""

    key: str
    """The same in every replay: a digest of what was asked, and how often it was asked before."""
    label: str
    """What was asked, for a person."""
    number: int
    """How many steps had this label before."""
    work: Any
    future: asyncio.Future[Any]
    context: Context
    """The context variables of the code that asked."""


class _Selector(selectors.PollSelector):
    def __init__(self, on_idle: Callable[[float | None], float]) -> None:
        super().__init__()
        self._on_idle = on_idle
        self.waited = 0.0
        self.silent = 0.0
        """For how many seconds the loop has had no callback, no timer and no socket."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """A loop passes a timeout other than 0 exactly when it has no callback ready."""
        seconds = 0 if timeout == 0 else self._on_idle(timeout)
        has_sockets = len(self.get_map()) > 1  # Besides the loop's own wake-up socket.
        self.silent = self.silent + seconds if timeout is None and not has_sockets else 0
        if not seconds:
            return super().select(0) if has_sockets else []
        start = time.monotonic()
        ready = super().select(seconds)
        self.waited += min(seconds, time.monotonic() - start) if ready else seconds
        return ready


class _Loop(asyncio.SelectorEventLoop):
    """Its clock stands still while a step is pending, so that a timeout can't depend on whether
    the step's result is new or replayed."""

    def __init__(self, replay: "Replay", on_idle: Callable[[float | None], float]) -> None:
        self.replay = replay
        self.threads = 0
        self.contexts: WeakKeyDictionary[asyncio.Task[Any], Context] = WeakKeyDictionary()
        self._start, self.selector = time.monotonic(), _Selector(on_idle)
        super().__init__(self.selector)

    def time(self) -> float:
        return self._start + self.selector.waited

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if (context := options.get("context")) is None:
            context = options["context"] = copy_context()
        task = super().create_task(coro, **options)
        self.contexts[task] = context
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = super().run_in_executor(executor, func, *args)
        self.threads += 1
        future.add_done_callback(self._thread_ended)
        return future

    def _thread_ended(self, _: object) -> None:
        self.threads -= 1


class Replay:
    """One execution of a function. Use it from one thread at a time."""

    def __init__(self, main: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self.pending: dict[str, Step] = {}
        """By key, the steps whose results the code still waits for."""
        self.asked: list[Step] = []
        """New steps are appended. The caller takes them out."""
        self.abandoned = False
        """Any thread may set this to make `run` return."""
        self._unsettled: dict[str, Step] = {}
        self._digests: Counter[str] = Counter()
        self._labels: Counter[str] = Counter()
        self._patient_until = 0.0
        self._loop = _Loop(self, self._on_idle)
        self.task = self._loop.create_task(main())

    @staticmethod
    def current() -> "Replay | None":
        """The replay whose code is running. None inside a step, which runs elsewhere."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return None
        return loop.replay if isinstance(loop, _Loop) else None

    @property
    def contexts(self) -> list[Context]:
        """The context variables of each of the code's unfinished tasks."""
        return [context for task, context in self._loop.contexts.items() if not task.done()]

    def ask(self, label: str, identity: bytes, work: object) -> asyncio.Future[Any]:
        """Add a step. Two steps with the same `identity` are told apart by their order."""
        if self.abandoned:  # A `finally` block must start nothing when its replay is thrown away.
            raise asyncio.CancelledError
        digest = blake2b(identity, digest_size=8).hexdigest()
        key, number = f"{digest}.{self._digests[digest]}", self._labels[label]
        self._digests[digest] += 1
        self._labels[label] += 1
        step = Step(key, label, number, work, self._loop.create_future(), copy_context())
        step.future.add_done_callback(lambda _: self.pending.pop(key))
        self.pending[key] = self._unsettled[key] = step
        self.asked.append(step)
        self._patient_until = 0
        return step.future

    def find(self, key: str) -> Step | None:
        """The step, if the code has asked for it and it has no result. It may be cancelled."""
        return self._unsettled.get(key)

    def find_by_place(self, label: str, number: int) -> Step | None:
        steps = self._unsettled.values()
        return next((step for step in steps if (step.label, step.number) == (label, number)), None)

    def settle(self, step: Step, value: Any = None, error: BaseException | None = None) -> None:
        """Give a step its result, and let the code go on as far as it can."""
        del self._unsettled[step.key]
        if step.future.cancelled():
            return
        if error:
            step.future.set_exception(error)
        else:
            step.future.set_result(value)
        self.run()

    def run(self, patience: float = 0) -> None:
        """Run until the code has ended or waits for steps. With `patience`, wait so many seconds
        for one more step, since the code may be waiting for a socket or a library's thread."""
        self._patient_until = time.monotonic() + patience if patience else 0
        self._loop.run_forever()

    def _on_idle(self, timeout: float | None) -> float:
        """Stop the loop, or return how long it may wait."""
        busy = not self.pending or self._loop.threads or time.monotonic() < self._patient_until
        if self.task.done() or self.abandoned or not busy:
            self._loop.stop()
            return 0
        may_wake = timeout is not None or self.pending or self._loop.threads
        if not may_wake and self._loop.selector.silent > STUCK_SECONDS:
            raise TaskFailed(
                f"The agent's code has waited {STUCK_SECONDS:g} seconds at {_awaiting(self.task)} "
                "for something that no step, timer or socket will bring. To wait for the outside "
                "world, use `turn.wait` or `turn.once`."
            )
        return min(timeout or LOOK_SECONDS, LOOK_SECONDS)

    def close(self) -> None:
        """Cancel what is left of the code. This runs its `finally` blocks."""
        self.abandoned = True
        if self._loop.is_closed():
            return
        for _ in range(10):  # Cleaning up may wait for something, which is cancelled in turn.
            if not (tasks := asyncio.all_tasks(self._loop)):
                break
            for task in tasks:
                task.cancel()
                task.add_done_callback(_ignore_ending)
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        self.task.add_done_callback(_ignore_ending)
        self._loop.run_forever()
        self._loop.close()


def _awaiting(task: asyncio.Task[Any]) -> str:
    """Return the file and line of the task's innermost `await` outside asyncio."""
    coroutine: Any = task.get_coro()
    place = ""
    while frame := getattr(coroutine, "cr_frame", None):
        if not frame.f_globals.get("__name__", "").startswith("asyncio."):
            place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        coroutine = coroutine.cr_await
    return place


def _ignore_ending(task: asyncio.Future[Any]) -> None:
    if not task.cancelled():
        task.exception()


async def step(label: str, identity: bytes, work: object) -> Any:
    """Ask for a step from the agent's code, and wait for its result."""
    if not (replay := Replay.current()):
        raise InvalidInput(
            f"{label} was asked for inside `once`, a tool or a thread. Only the agent's own "
            "coroutine can take a step."
        )
    return await replay.ask(label, identity, work)
