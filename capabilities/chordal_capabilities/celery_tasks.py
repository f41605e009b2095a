"""The `celery:` section: the user's own Celery tasks, on their own workers, as capabilities."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any
from uuid import uuid4

from pydantic import AfterValidator, Field, field_validator, model_validator

from chordal import (
    Call,
    CallError,
    Capability,
    Definition,
    Effect,
    Interrupted,
    InvalidInput,
    Later,
    Record,
    Result,
    Settings,
    Setup,
    celery_settings,
    condition,
    connection_url,
    schema_of,
)


def _source(text: str) -> str:
    if text not in ("tenant", "task_id", "call_id", "context") and not text.startswith("context."):
        raise ValueError("expected tenant, context.KEY, context, task_id or call_id")
    return text


class Entry(Record):
    task: str = Field(min_length=1)
    queue: str = Field("celery", min_length=1)
    description: str = ""
    input: str = ""
    bind: dict[str, Annotated[str, AfterValidator(_source)]] = {}
    effect: Effect = "external"
    ask: str | None = None
    idempotent: bool | None = None
    timeout: float = Field(300, gt=0, le=365 * 24 * 3600)
    terminate: bool = False
    broker: str | None = None
    backend: str | None = None

    @field_validator("task", "queue")
    @classmethod
    def _not_ours(cls, name: str) -> str:
        # A model could otherwise approve its own calls, directly or through `celery.map`.
        if name.startswith(("chordal.", "celery.")):
            raise ValueError(f"{name!r} belongs to Chordal or Celery itself, and can't be named")
        return name

    @field_validator("input")
    @classmethod
    def _readable(cls, signature: str) -> str:
        schema_of(signature)
        return signature

    @model_validator(mode="after")
    def _out_of_reach(self) -> "Entry":
        if both := self.bind.keys() & schema_of(self.input)["properties"]:
            raise ValueError(f"{min(both)!r} is in both `bind` and `input`. Keep one")
        if self.ask:
            condition(self.ask)
        return self


CONNECT_SECONDS = 5


class Remote:
    """One broker and its result backend."""

    def __init__(self, broker: str, backend: str, settings: Settings) -> None:
        """Without a `broker`, it is Chordal's Redis, and so is the backend unless one is given."""
        from celery import Celery

        ours = {} if broker else celery_settings(settings)
        if backend:
            ours.pop("result_backend_transport_options", None)
        broker, backend = broker or ours["broker_url"], backend or ours["result_backend"]
        options: dict[str, Any] = {"set_as_current": False, "fixups": []}
        # `broker=` and `backend=` would give way to the user's `CELERY_*` variables.
        self._broker = broker
        # With a backend, the sender would subscribe to each result, and nobody would listen.
        self._sender = Celery(broker=broker, **options)
        self._sender.backend_cls = "disabled"
        timeouts = {"socket_timeout": CONNECT_SECONDS, "socket_connect_timeout": CONNECT_SECONDS}
        transport = timeouts | {"max_retries": 0} | ours.get("broker_transport_options", {})
        self._sender.conf.update(ours, broker_transport_options=transport)
        self._sender.connection_for_write(broker).get_transport_cls()
        # A revoke would go through Celery's pool, which follows those variables too.
        self._sender.control.mailbox.producer_pool = None
        reader = Celery(broker=broker, **options)
        reader.conf.update(ours)
        reader.backend_cls = backend
        reader.conf.update({f"redis_{name}": seconds for name, seconds in timeouts.items()})
        reader.conf.result_backend_thread_safe = True
        self._backend = reader.backend

    def send(self, entry: Entry, id: str, arguments: dict[str, Any]) -> None:
        # A new connection tells a broker that is down from one that may have got the message.
        with self._sender.connection_for_write(self._broker) as connection:
            try:
                connection.ensure_connection(max_retries=0)
            except Exception as error:
                raise CallError(
                    f"Nothing was sent: the broker can't be reached ({error})."
                ) from None
            try:
                self._sender.send_task(
                    entry.task,
                    kwargs=arguments,
                    task_id=id,
                    queue=entry.queue,
                    expires=entry.timeout,
                    connection=connection,
                    ignore_result=False,
                    add_to_parent=False,
                    retry=False,
                )
            except Exception as error:
                raise Interrupted(f"the broker failed while it was sent ({error})") from None

    def look(self, id: str) -> tuple[str, Any]:
        """The task's state, and its result or error."""
        from kombu.exceptions import SerializationError, SerializerNotInstalled

        try:
            found = self._backend.get_task_meta(id, cache=False)
        except (SerializationError, SerializerNotInstalled) as error:
            return "UNREADABLE", error
        except Exception as error:  # The task goes on meanwhile, so an outage is waited out.
            return "UNREACHABLE", error
        return found["status"], found.get("result")

    def revoke(self, id: str, terminate: bool) -> None:
        with self._sender.connection_for_write(self._broker) as connection:
            self._sender.control.revoke(id, terminate=terminate, connection=connection)


MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.01, 5
_REDIS = ("redis://", "rediss://")


def link(name: str, entry: Entry, remote: Remote) -> Capability:
    definition = Definition(
        name=name,
        description=entry.description,
        parameters=schema_of(entry.input),
        effect=entry.effect,
        idempotent=entry.effect == "read" if entry.idempotent is None else entry.idempotent,
        revision=entry.digest(),
    )

    def cancel(call: Call) -> None:
        remote.revoke(call.state["celery_id"], entry.terminate)

    def run(call: Call, arguments: dict[str, Any]) -> Any:
        if call.state is None:
            bound = {key: _bound(call, source) for key, source in entry.bind.items()}
            id = str(uuid4())  # New for a rerun, which the last one's result must not answer.
            remote.send(entry, id, definition.with_defaults(arguments) | bound)
            return Later(MIN_POLL_SECONDS, {"celery_id": id, "sent": call.now()})
        state, result = remote.look(call.state["celery_id"])
        if state == "SUCCESS":
            return result
        if state in ("FAILURE", "REVOKED", "UNREADABLE"):
            return _failure(entry.task, state, result, definition.has_effects)
        waited = call.now() - call.state["sent"]
        if waited < entry.timeout:
            # Prompt for a quick task, and cheap for a slow one.
            pause = min(
                max(min(waited, 0.2), waited / 10), MAX_POLL_SECONDS, entry.timeout - waited
            )
            return Later(max(MIN_POLL_SECONDS, pause), call.state)
        reason = f"{entry.task} on queue {entry.queue!r} had no result after {entry.timeout:g} s"
        if state == "UNREACHABLE":
            reason += f" (the result backend failed: {result})"
        try:
            cancel(call)
        except Exception as error:
            reason += f" and can't be revoked ({error})"
        if definition.idempotent:
            return Result(f"{reason}.", error=True)
        raise Interrupted(reason)

    def ask(call: Call, arguments: dict[str, Any]) -> str | bool:
        sent = (arguments, *(other.arguments for other in call.others(name)))
        calls = [definition.with_defaults(each) for each in sent]
        # By size, or a negative amount would make room for a large one.
        total = {
            key: sum(abs(each.get(key) or 0) for each in calls)
            for key, value in calls[0].items()
            if isinstance(value, int | float)
        }
        trusted = {"total": total, "tenant": call.tenant, "context": call.context}
        return bool(condition(entry.ask or "")(calls[0] | trusted)) and str(entry.ask)

    return Capability(definition, run, cancel=cancel, ask=ask if entry.ask else None)


class TaskError(Exception):
    """The user's task raised, perhaps after it had had its effect."""


def _failure(task: str, state: str, error: Any, has_effects: bool) -> Result:
    """Raises `CallError` only if the task had no effect."""
    kind = type(error).__name__
    if state == "UNREADABLE":
        return Result(f"The task ended, but its result is not JSON ({error}).", error=True)
    if state == "REVOKED":  # Unless it expired in the queue, it may have been running.
        return Result(f"{task} was revoked: {error}.", error=True, certain=str(error) == "expired")
    if kind == "WorkerLostError":
        raise Interrupted(f"the process that ran {task} died")
    message = f"{task} failed with {kind}: {error}"
    # By name, since the user's workers don't import Chordal.
    if kind in ("CallError", "NotRegistered") or not has_effects:
        raise CallError(message)
    raise TaskError(message) from error  # The cause tells the engine if it was a timeout.


def _bound(call: Call, source: str) -> Any:
    values = {"tenant": call.tenant, "task_id": call.task_id, "call_id": call.id}
    head, *keys = source.split(".")
    value: Any = values.get(head, call.context)
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if value is None:  # Sent as null, it could mean "for every tenant".
        raise CallError(f"This capability needs `{source}`, and the task was submitted without it.")
    return value


def _remote(setup: Setup, name: str, entry: Entry, open: Callable[[str, str], Remote]) -> Remote:
    project = setup.project
    broker = project.expand(entry.broker or "", "celery", name, "broker")
    backend = project.expand(entry.backend or "", "celery", name, "backend")
    if not backend and broker.startswith(_REDIS):
        backend = broker
    where = project.where("celery", name)
    if "://" not in (broker or setup.settings.redis_url or ""):
        raise InvalidInput(f"{where}: `broker` must be a URL such as redis://host:6379/0.")
    if (broker and not backend) or backend.startswith("rpc"):
        raise InvalidInput(
            f"{where}: give the `backend` in which the task's worker stores results. "
            f"rpc:// won't do, since any of Chordal's workers must be able to read them."
        )
    try:
        return open(connection_url(broker), connection_url(backend))
    except Exception as error:
        raise InvalidInput(f"{where}: can't use this broker or backend: {error}") from None


def load(setup: Setup) -> None:
    entries = setup.project.section("celery", dict[str, Entry]) or {}
    open = cache(partial(Remote, settings=setup.settings))
    found = [link(name, e, _remote(setup, name, e, open)) for name, e in entries.items()]
    setup.provide("the `celery` section", found)
