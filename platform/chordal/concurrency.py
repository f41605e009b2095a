"""The process's event loop, and the threads that keep blocking work off it.

The engine is made of coroutines. Synchronous code reaches it through `run`. The engine reaches
SQL, the index and the user's code through `in_thread`.
"""

import asyncio
import os
import threading
import types
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent import futures
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from chordal import wrapping
from chordal.process import exit_if_forked

P = ParamSpec("P")
T = TypeVar("T")
Loop = asyncio.AbstractEventLoop

IDLE_THREAD_SECONDS = 60
BLOCKED_SECONDS = 0.5
"""A shared loop that starts no coroutine for this long counts as blocked."""


class LoopThread:
    """An event loop in a daemon thread. It starts on first use, and anew in a forked child."""

    def __init__(self, name: str) -> None:
        self.factory: Callable[[], Loop] = asyncio.new_event_loop
        self.name = name
        self.started = 0
        """Counts up as the loop starts the user's coroutines."""
        self._loop: Loop | None = None
        self._lock = threading.Lock()
        self._inherited: list[Loop | None] = []
        os.register_at_fork(after_in_child=self._forked)

    @property
    def loop(self) -> Loop:
        if not self._loop:
            with self._lock:
                if not self._loop:
                    loop = self.factory()
                    threading.Thread(target=loop.run_forever, name=self.name, daemon=True).start()
                    self._loop = loop
        return self._loop

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def _forked(self) -> None:
        self._inherited.append(self._loop)  # Closing it would close the parent's sockets too.
        self._loop, self._lock = None, threading.Lock()


engine = LoopThread("chordal engine")
_users = LoopThread("chordal async code")


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the engine's loop, and block this thread until it ends."""
    if threading.current_thread().name == engine.name:
        coroutine.close()
        raise RuntimeError("The engine's loop can't wait for itself. Await the coroutine.")
    future = engine.submit(coroutine)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        raise


def iterate(items: AsyncGenerator[T, None]) -> Iterator[T]:
    """Iterate over an asynchronous generator that runs on the engine's loop."""

    async def advance() -> list[T]:
        async for item in items:
            return [item]
        return []

    try:
        while found := run(advance()):
            yield found[0]
    finally:
        engine.submit(items.aclose())


_tasks: set[asyncio.Task[Any]] = set()


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nobody awaits. The loop itself would let it be garbage collected."""
    task = asyncio.get_running_loop().create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


class _ThreadPool:
    """Makes threads as they are needed, so that hung functions can't use the pool up.

    Threads wake each other in a chain, and only while jobs wait. So one thread runs a burst of
    quick jobs, and their results reach the loop together and share one write to Redis.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()
        self._idle: list[threading.Lock] = []
        self._waking = False

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.append(job)
            self._wake_one()

    def _wake_one(self) -> None:
        if self._jobs and not self._waking:
            if self._idle:
                self._idle.pop().release()
            else:
                threading.Thread(target=self._serve, name="chordal thread", daemon=True).start()
            self._waking = True

    def _serve(self) -> None:
        wakeup, woken = threading.Lock(), True
        wakeup.acquire()
        while True:
            with self._lock:
                self._waking &= not woken
                if job := self._jobs.popleft() if self._jobs else None:
                    self._wake_one()
                else:
                    self._idle.append(wakeup)
            woken = job is None
            if job:
                job()
                del job  # An idle thread must not keep its last result alive.
            elif not wakeup.acquire(timeout=IDLE_THREAD_SECONDS):
                with self._lock:
                    if not wakeup.acquire(blocking=False):
                        return self._idle.remove(wakeup)


_pool = _ThreadPool()


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking function in a thread, with the caller's context variables."""
    loop, context = asyncio.get_running_loop(), copy_context()
    future: asyncio.Future[T] = loop.create_future()

    def job() -> None:
        settle: Callable[[], None]
        try:
            settle = partial(future.set_result, context.run(function, *args, **kwargs))
        except StopIteration as error:  # A future can't carry it.
            settle = partial(future.set_exception, RuntimeError(repr(error)))
        except BaseException as error:
            settle = partial(future.set_exception, error)
        with suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else settle())

    _pool.submit(job)
    return await future


async def user_code(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a function of the user's, which may be async, away from the engine's loop."""
    result: T = await in_thread(call_user_code, function, *args, **kwargs)
    return result


def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a user's function in this thread, inside the project's wrapper, until it has ended."""
    with wrapping.wrapped(wrapping.is_users(function)), exit_if_forked():
        return settled(function(*args, **kwargs))


def settled(value: Any, stopped: threading.Event | None = None, may_move: bool = True) -> Any:
    """Return what the user's function returned, and block until it is there if it is awaitable.

    Async functions share one loop, so that they can share clients and pools. While one of them
    blocks that loop, each new one gets a loop of its own, if it `may_move`. Once `stopped` is set,
    an awaitable that has not started never starts, and one that has is cancelled.
    """
    if not isawaitable(value):
        return value
    ticket = threading.Lock()  # Whichever loop takes it runs the awaitable.

    async def attempt() -> _Ending:
        _users.started += 1
        return await _watched(value, stopped) if ticket.acquire(blocking=False) else (None, None)

    shared = _users.submit(attempt())
    own_loop = may_move and _is_blocked(shared, ticket) and ticket.acquire(blocking=False)
    result, error = asyncio.run(_watched(value, stopped)) if own_loop else shared.result()
    if error:
        raise error
    return result


def _is_blocked(attempt: futures.Future[Any], ticket: threading.Lock) -> bool:
    """Wait until the shared loop starts this attempt, or has started none for too long."""
    quiet = 0
    while quiet < 5:  # In steps, since a busy GIL can make one long wait pass for nothing.
        before = _users.started
        if futures.wait([attempt], BLOCKED_SECONDS / 5).done or ticket.locked():
            return False
        quiet = quiet + 1 if _users.started == before else 0
    return True


def on_shared_loop(awaitable: Awaitable[Any]) -> None:
    """Await something on the users' shared loop, and block until it has ended.

    Unlike `settled`, this never uses a loop of its own, whose end would close async generators.
    """
    if error := _users.submit(_watched(awaitable, None)).result()[1]:
        raise error


class _CallingThread(futures.ThreadPoolExecutor):
    """An executor whose one worker is the thread that calls `serve`. A loop takes no other kind."""

    def __init__(self) -> None:
        super().__init__()
        self.jobs: SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        self.jobs.put((future, partial(function, *args, **kwargs)))
        return future

    def serve(self) -> None:
        for future, job in iter(self.jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    with exit_if_forked():
                        future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


def with_threads_here(main: Callable[[futures.Executor], Awaitable[T]]) -> T:
    """Await `main` on a loop of its own. What it hands to the default executor, or to the one
    that it is given, runs in this thread."""
    here = _CallingThread()

    async def start() -> T:
        asyncio.get_running_loop().set_default_executor(here)
        return await main(here)

    with futures.ThreadPoolExecutor(1) as helper:
        ending = helper.submit(copy_context().run, asyncio.run, start())
        ending.add_done_callback(lambda _: here.jobs.put(None))
        here.serve()
    result: T = ending.result()
    return result


_Ending = tuple[Any, BaseException | None]


async def _watched(awaitable: Awaitable[Any], stopped: threading.Event | None) -> _Ending:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task

    cancellation = threading.Lock()

    def cancel_if_stopped() -> bool:
        """Cancel the task if it was stopped.

        This happens only once, since a second cancellation would cut `finally` blocks short.
        """
        is_due = bool(stopped and stopped.is_set()) and cancellation.acquire(blocking=False)
        return is_due and task.cancel()

    def look() -> None:
        if stopped and not cancel_if_stopped() and not task.done():
            loop.call_later(0.05, look)

    try:
        if stopped and stopped.is_set():
            getattr(awaitable, "close", bool)()
            raise asyncio.CancelledError
        look()
        if wrapping.framework:
            awaitable = wrapping.framework.bridged(awaitable)
        with exit_if_forked():
            return await (_checked(awaitable, cancel_if_stopped) if stopped else awaitable), None
    except asyncio.CancelledError:
        return None, futures.CancelledError()
    except BaseException as error:  # SystemExit would end the shared loop.
        return None, error


@types.coroutine
def _checked(awaitable: Awaitable[T], cancel: Callable[[], bool]) -> Generator[Any, Any, T]:
    """Await it. Each time before it goes on, `cancel` may cancel the task, and says if it did.

    After other code has blocked the loop, the awaitable may be ahead of any timer that would
    cancel it. It would then go on to its side effect, long after it was told to stop.
    """
    steps = awaitable.__await__()
    resume: Callable[[], Any] = partial(steps.send, None)
    while True:
        try:
            awaited = resume()
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume = partial(steps.send, (yield awaited))
        except BaseException as error:
            resume = partial(steps.throw, error)
        if cancel():
            try:
                yield  # A task gets its cancellation when it next waits.
            except asyncio.CancelledError as error:
                resume = partial(steps.throw, error)
