"""The file store as one call uses it. All of this blocks, and runs in the call's thread."""

import codecs
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from threading import BoundedSemaphore
from typing import TypeVar

from chordal import concurrency
from chordal.core import journal
from chordal.core.call import Arguments, CallSpec, Result
from chordal.core.capability import Definition
from chordal.core.errors import CallError, ChordalError, TaskCancelled, Unavailable, unknown
from chordal.core.events import Redacted, Returned
from chordal.core.files import (
    Attachment,
    File,
    check_size,
    is_text,
    media_type_of,
    redacted_name,
    spooled,
)
from chordal.core.journal import turn_of
from chordal.core.plan import resolve
from chordal.core.record import without_surrogates
from chordal.core.secrets import Stream
from chordal.core.task import Outcome
from chordal.core.task_state import TaskState
from chordal.core.transcript import CONVERSATION_TASKS
from chordal.engine import files
from chordal.engine.stores import Stores
from chordal.ledger.records import Claim

logger = logging.getLogger(__name__)
T = TypeVar("T")
START_CHARS = 2000
"""What is kept of a result if the journal is half full, or the file store refuses the result."""
_writers = BoundedSemaphore(4)
"""Each long result that is being stored takes a few MB, and a turn may have hundreds."""


class CallFiles:
    def __init__(self, stores: Stores, claim: Claim, stopped: threading.Event) -> None:
        self._stores = stores
        self._scope, self._step = claim.scope, claim.step
        self._stopped = stopped
        self._references: Arguments = {}
        self._filled: Arguments = {}

    def find(self, reference: str) -> File:
        """A file by its id or name, or an earlier call's result by its step or its id in a plan.
        Only earlier turns count, so a name means the same when a held call at last runs."""
        task, turn = self._task(), turn_of(self._step)
        results = {step: each for step, each in task.results.items() if turn_of(step) < turn}
        known = [*task.task.request.files, *(f for each in results.values() for f in each.stored)]
        if found := _latest(known, reference):
            return self._opened(found)
        planned = task.plan_steps.get(reference)
        step = planned or reference.removeprefix(f"{self._scope.id}@")
        if result := results.get(step):
            if found := result.stored[0] if planned and result.stored else result.whole:
                return self._opened(found)
            return File(result.content, f"result-{step}.txt", "text/plain")
        earlier = self._patiently(
            lambda: concurrency.run(self._stores.earlier(task, "conversation", CONVERSATION_TASKS))
        )
        known = [*(file for each in earlier for file in each.all_files), *known]
        if found := _latest(known, reference):
            return self._opened(found)
        if "@" in reference and journal.is_call(reference.rpartition("@")[2]):
            raise CallError("That result is of an earlier message. Make its call again.")
        raise CallError(unknown("file or result", reference[:200], {each.name for each in known}))

    def expanded(self, spec: CallSpec, definition: Definition) -> CallSpec:
        """The call with its deferred arguments filled in from the store."""
        if not spec.deferred:
            return spec
        task = self._task()
        steps = task.plan_steps

        def value_of(id: str) -> object:
            result = task.results[steps[id]]
            if whole := result.whole:
                result = Result(self._text(whole), is_json=result.is_json)
            return result.value

        self._references = {
            name: each for name, each in spec.arguments.items() if name in spec.deferred
        }
        arguments = definition.coerced(spec.arguments | resolve(self._references, value_of))
        if problem := definition.problem_with(arguments):
            raise CallError(f"Invalid arguments: {problem}")
        self._filled = {name: arguments.get(name) for name in self._references}
        return spec.replace(arguments=arguments)

    def collapsed(self, spec: CallSpec) -> CallSpec:
        """Undo `expanded`, so that the ledger stores references and not their values.

        An argument that a hook has changed stays as it is.
        """
        if not spec.deferred:
            return spec
        same = [name for name, value in self._filled.items() if spec.arguments.get(name) == value]
        references = {name: self._references[name] for name in same}
        return spec.replace(arguments=spec.arguments | references, deferred=tuple(same))

    def of_subtask(self, outcome: Outcome) -> Result:
        """The output and the files of a subtask that has succeeded."""
        result = Result.of(outcome.output)
        if whole := outcome.whole:
            result = Result(self._text(whole), is_json=whole.name.endswith(".json"))
        return replace(result, files=tuple(map(self.keep, outcome.files)))

    def keep(self, file: File | Attachment) -> Attachment:
        """Store a file that the call returns, without secrets if it is text."""
        store, scope = self._stores.files, self._scope
        if isinstance(file, Attachment):  # A subtask's.
            self._patiently(lambda: store.attach([file.id], scope.tenant, scope.id))
            return file
        check_size(file.name, file.size)
        # A copy first, since a stream can be read only once, and the store may need several tries.
        with spooled(self._redacted(file), file.name) as stream:
            name = redacted_name(file, self._stores.ledger.secrets.redact)
            copy = File(stream, name, file.media_type)
            return self._patiently(lambda: store.put(copy, scope.tenant, scope.id, scope.user))

    def shortened(self, result: Result, chars: int, repeatable: bool) -> Result:
        """The first characters of a result, with the whole of it in the store."""
        if result.whole:
            return replace(result, content=result.content[:chars])
        try:
            name = f"result-{self._step}.{'json' if result.is_json else 'txt'}"
            with _writers:
                whole = self.keep(File(result.content, name, "text/plain"))
        except ChordalError as error:
            logger.error("Can't keep the result of call %s: %s", self._step, error)
            start = self._start(result.content, START_CHARS)
            return Result.undelivered(f"could not be kept. {error}", repeatable, start)
        start = self._start(result.content, chars)
        return replace(result, content=start, whole=whole, length=len(result.content))

    def _redactor(self) -> Stream:
        return Stream(self._stores.ledger.secrets)

    def _start(self, text: str, chars: int) -> str:
        """Return the start of a text.

        The text is redacted before it is cut, or the cut could leave half of a secret.
        """
        return self._redactor().feed(without_surrogates(text[: 2 * chars]))[:chars]

    def _redacted(self, file: File) -> Iterator[bytes]:
        chunks = file.chunks()
        head = next(chunks, b"")
        if not file.is_from_text and not is_text(media_type_of(head, file.name, file.media_type)):
            yield from chain([head], chunks)
            return
        stream = self._redactor()
        # Bytes that are not UTF-8 pass through unchanged.
        for text in codecs.iterdecode(chain([head], chunks), "utf-8", "surrogateescape"):
            yield stream.feed(text).encode(errors="surrogateescape")
        yield stream.rest().encode(errors="surrogateescape")
        if stream.found:
            event = Redacted(sorted(stream.found), Returned.type, step=self._step)
            concurrency.run(self._stores.ledger.note(self._scope.id, event))

    def _text(self, attachment: Attachment) -> str:
        return self._patiently(lambda: self._opened(attachment).data).decode()

    def _task(self) -> TaskState:
        return concurrency.run(self._stores.task(self._scope.id))

    def _opened(self, attachment: Attachment) -> File:
        return files.opened(self._stores.files, attachment)

    def _patiently(self, work: Callable[[], T]) -> T:
        """Wait out an outage of the store, until the call's deadline."""
        while True:
            # Its tenant may be being forgotten, and then nothing more may be stored.
            if self._stopped.is_set() and self._task().outcome:
                raise TaskCancelled("The task has ended.")
            try:
                return work()
            except Unavailable as error:
                if self._stopped.is_set():
                    raise
                logger.warning("Call %s of task %s waits. %s", self._step, self._scope.id, error)
                self._stopped.wait(1)


def _latest(known: list[Attachment], reference: str) -> Attachment | None:
    return next((each for each in reversed(known) if reference in (each.id, each.name)), None)
