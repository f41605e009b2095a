"""Hooks: code that sees, changes or stops what passes through a task."""

import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pydantic_core import to_jsonable_python

from chordal.core import journal, schemas
from chordal.core.call import Arguments, Call, Question, Result
from chordal.core.errors import Code, InvalidInput, TaskFailed
from chordal.core.events import JournalEvent, Kept, Shown, Unanswered, typed
from chordal.core.journal import Event
from chordal.core.messages import Message
from chordal.core.model import Reply
from chordal.core.quotas import Budget
from chordal.core.task import Outcome, Request, Scope
from chordal.core.task_state import TaskState

if TYPE_CHECKING:
    from chordal.config.project import Project
    from chordal.config.settings import Settings

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]


class Suspend(BaseException):
    """Ends a turn that will be taken again, after a wait or a question. Like a cancellation, it
    is no `Exception`, so that a hook's own error handling lets it through."""

    def __init__(self, until: Any) -> None:
        self.until = until


@dataclass
class Turn:
    """The current turn of a task, as hooks and evaluator functions see it.

    What you record is stored when the turn ends, all at once or not at all.
    """

    scope: Scope
    """The task's id, tenant, user, context and metadata."""
    number: int
    """The turn's number, counted from 1."""
    progress: TaskState
    """The task's request, and all that has happened in it."""
    token: str = ""
    stopped: threading.Event = field(default_factory=threading.Event)
    """Set when the task is cancelled or the deadline passes."""
    ask_model: Callable[..., Any] | None = None
    marks: Mapping[str, str] = field(default_factory=dict)
    """By capability, why its calls must be held; see `chordal.core.marks`."""
    budget: tuple[Budget, float] | None = None
    """The tenant's budget, and Redis's time when the turn began."""
    recorded: list[JournalEvent] = field(default_factory=list)
    unanswered: Unanswered | None = None
    """The turn's request, from when it is sent until its reply comes."""
    offers: list[str] = field(default_factory=list)
    """The capabilities that hooks have asked for, and that the turn has yet to offer."""
    _lock: Any = field(default_factory=Lock)

    def record(self, type: str, data: dict[str, Any], step: str | None = None) -> None:
        """Record an event of a hook's own type."""
        self.add(typed(Event(type, step or "", data)))

    def add(self, event: JournalEvent) -> None:
        """Record an event. It gets the turn's step unless it has one."""
        if not event.step:
            event = event.replace(step=str(self.number))
        with self._lock:  # Guards run side by side.
            self.recorded.append(event)
            self.progress.extend([event])

    @property
    def prompt(self) -> str:
        """The task's prompt."""
        return self.progress.prompt

    @property
    def input(self) -> dict[str, Any]:
        """The task's typed input."""
        return self.progress.input

    @property
    def kept(self) -> dict[str, Any]:
        """The values that were saved with `keep`."""
        return self.progress.kept

    def keep(self, key: str, value: Any) -> None:
        """Keep a JSON value with the task, for its later turns and calls on any worker."""
        self.add(Kept(key, to_jsonable_python(value)))

    def show(self, key: str, text: str | None) -> None:
        """Add text to the model's instructions. The same key replaces it, and None removes it."""
        if self.progress.context.get(key) != text:
            self.add(Shown(key, text))

    def offer(self, *capabilities: str) -> None:
        """Offer these capabilities too, as far as the agent's `only` and the policy allow."""
        self.offers += capabilities

    def ask(self, question: str, choices: Sequence[str] = ()) -> Any:
        """Ask a person, and return the answer. A denial fails the task.

        The first call ends the turn with a hold. After the decision, the turn runs again.
        """
        for hold in self.progress.holds.values():
            own = hold.kind == "question" and not journal.is_call(hold.step)
            if own and (hold.reason, hold.choices) == (question, tuple(choices)):
                decision = self.progress.decisions[hold.id]
                ends = self.progress.task.parent or self.progress.unread
                if decision.verdict == "overtaken" and not ends:  # It is asked again.
                    continue
                if decision.verdict != "answered":
                    raise TaskFailed(f"The question {question!r} was {decision}.", code=Code.DENIED)
                return decision.value
        raise Suspend(Question(question, tuple(choices)))

    def consult(
        self, prompt: str, system: str = "", model: str | None = None, output: Any = None
    ) -> Any:
        """Ask a model, and return its text or an object of the type `output`.

        The request counts toward the task's usage and limits.
        """
        assert self.ask_model, "only a worker's turns can reach a model"
        shape = output and schemas.as_data(output)
        system += f"\n\nReply with {schemas.instruction(shape)}" if shape else ""
        messages = [Message.of("system", system.strip())] if system else []
        return self.ask_model(self, [*messages, Message.of("user", prompt)], model, shape)


class Hook:
    """The base class of hooks. Override the methods that you need, with `def` or `async def`.

    The call methods run in capability workers, and the others in task workers. Raise `TaskFailed`
    in a turn's method to fail the task, or `CallError` to fail a call.
    """

    def start(self, settings: "Settings", project: "Project") -> MaybeAsync[None]:
        """Open connections here. It runs before a worker first uses the hook."""
        return None

    def mask(self, turn: Turn, text: str) -> MaybeAsync[str]:
        """Return the text to keep in place of a text that a person wrote. The original is lost."""
        return text

    def rewrite(self, turn: Turn, request: Request) -> MaybeAsync[Request]:
        """Return the request, with a new prompt, input or system text. It runs once, after
        `mask`."""
        return request

    def initialize(self, turn: Turn) -> MaybeAsync[None]:
        """Prepare the task. It runs before the agent's first evaluation."""
        return None

    def before_evaluation(self, turn: Turn) -> MaybeAsync[None]:
        """Prepare a turn. It runs before each model request, or each run of the agent's
        function."""
        return None

    def after_evaluation(self, turn: Turn, reply: Reply) -> MaybeAsync[Reply]:
        """Return the model's reply, changed or not."""
        return reply

    def before_call(self, call: Call, arguments: Arguments) -> MaybeAsync[Arguments]:
        """Return the call's arguments, changed or not.

        It runs before the policy sees the call, so the approved arguments are those that run.
        """
        return arguments

    def after_call(self, call: Call, result: Result) -> MaybeAsync[Result]:
        """Return the call's result, changed or not."""
        return result

    def check(self, turn: Turn, output: Any) -> MaybeAsync[str | None]:
        """Return None to accept the agent's answer, or feedback to make the agent try again."""
        return None

    def error(self, turn: Turn, error: Exception) -> Any:
        """Handle an error that is about to fail the task. Return None to let it fail.

        Any other value becomes the task's output, unless the task was cancelled or ran out of time.
        """
        return None

    def terminate(self, turn: Turn, outcome: Outcome) -> MaybeAsync[Outcome]:
        """Return the task's outcome, changed or not.

        It runs before a turn ends the task, or after the task was ended from outside.
        """
        return outcome


def overrides(hook: object, method: str) -> bool:
    """Say whether a hook, or its class, has a method of its own with this name."""
    found = getattr(hook, method, None)
    return getattr(found, "__func__", found) is not getattr(Hook, method)


def returned(method: Callable[..., Any], value: object, kind: type[T]) -> T:
    """Check the type of what a hook returned, since it is easy to forget the `return`."""
    if not isinstance(value, kind):
        raise InvalidInput(
            f"{method.__qualname__} must return a {kind.__name__}, not {value!r:.80}."
        )
    return value
