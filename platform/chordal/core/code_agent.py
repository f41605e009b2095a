"""Agents that are written as code: the `@agent` decorator, and the `turn` that the code gets."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, TypedDict, TypeVar, Unpack, get_type_hints, overload

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic_core import from_json, to_json

from chordal.core import schemas, steps
from chordal.core.agent import Agent
from chordal.core.call import Arguments, check_wait
from chordal.core.decorator import Parameters, capability_of
from chordal.core.errors import CallError, CallFailed, Code, InvalidInput, TaskFailed, unknown
from chordal.core.files import File
from chordal.core.messages import Message, ToolCall, ToolResult
from chordal.core.record import storable
from chordal.core.replay import step
from chordal.core.serialization import serialize

T = TypeVar("T")
MAX_CORRECTIONS = 2
"""How often a reply that doesn't fit its type is sent back."""
LABEL_CHARS = 200


@dataclass(frozen=True)
class AgentTurn:
    """Gives an agent in code its task's data, and the methods that take steps.

    Each step's result is recorded, and the code gets the same result whenever it is replayed.
    """

    task_id: str
    """The task's id."""
    prompt: str
    """The task's prompt."""
    input: dict[str, Any]
    """The task's typed input."""
    shared: dict[str, Any]
    """The prompt, and the fields of every input and output so far."""
    files: Sequence[File]
    """The task's files. Each is read from the store when it is used."""
    tenant: str | None
    """The tenant that the task belongs to."""
    user: str | None
    """The end user whom the task is for."""
    context: dict[str, Any]
    """The request's `context`."""
    conversation: str | None
    """The name of the task's conversation."""
    stream: bool
    """Whether the request asked for streamed text."""
    system: str
    """The agent's and the request's instructions, and what hooks have shown."""
    feedback: str | None
    """Why a `check` hook has sent the last answer back."""
    has_history: bool = False
    """Whether there may be earlier messages for `history` to return."""

    async def call(self, name: Any, /, **arguments: Any) -> Any:
        """Call a capability or an agent, given by name or itself, and return its value.

        Raises `CallFailed`, or its subclass `CallDenied`.
        """
        try:
            plain = from_json(storable(lambda: serialize(arguments).encode()))
        except (TypeError, ValueError) as error:
            raise CallFailed(f"The arguments of {_name_of(name)} aren't JSON: {error}") from None
        return await invoke(steps.Invoke(_name_of(name), plain))

    @overload
    async def once(self, function: Callable[..., Awaitable[T]], /, *args: Any, **kw: Any) -> T: ...
    @overload
    async def once(self, function: Callable[..., T], /, *args: Any, **kw: Any) -> T: ...
    async def once(self, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        """Run a function, which may be async, and record its value or exception. It runs outside
        the policy, and again if a crash comes before the record, so it must be safe to repeat."""
        if not callable(function):
            getattr(function, "close", bool)()
            raise InvalidInput("`once` takes a function, as in once(fetch, url). Don't call it.")
        bound = partial(function, *args, **kw)
        label = f"once({getattr(bound.func, '__name__', type(bound.func).__name__)})"
        identity = to_json([label, _data_in([bound.args, bound.keywords, _captured(bound.func)])])
        return await step(label, identity, steps.Once(bound, _return_type(bound.func)))

    async def wait(self, name: str, seconds: float | timedelta | None = None) -> Any:
        """Return the value of the next signal of this name. Raises `TimeoutError`."""
        limit = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        check_wait(name, limit)
        label = f"wait({name!r})"
        return await step(label, label.encode(), steps.Pause(name, limit))

    async def sleep(self, seconds: float | timedelta) -> None:
        """Wait for this long, without using a worker."""
        span = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        check_wait("sleep", span)
        await step("sleep()", b"sleep", steps.Pause(None, span))

    async def ask(self, question: str, choices: Sequence[str] = ()) -> Any:
        """Return a person's answer. Raises `CallDenied` if the question is denied or expires."""
        label = f"ask({question[:LABEL_CHARS]!r})"
        return await step(label, to_json(["ask", question]), steps.Ask(question, tuple(choices)))

    async def history(self) -> list[Message]:
        """Return what was said before the prompt, for `consult`: the prompts and outputs of the
        conversation's earlier tasks, and the request's `history`."""
        if not self.has_history:
            return []
        earlier = await step("history()", b"history", steps.ReadConversation())
        return [Message.of(role, text) for role, text in earlier]

    async def consult(
        self,
        prompt: str,
        system: str = "",
        model: str | None = None,
        output: Any = None,
        tools: Sequence[Any] = (),
        history: list[Any] | None = None,
    ) -> Any:
        """Ask a model, and return its text or an object of the type `output`.

        Args:
            tools: Capabilities and agents that the model may call before it answers.
            history: Earlier messages. The new ones are appended, so it can be passed again.
        """
        names = [_name_of(tool) for tool in tools]
        kind = _Output(output) if output else None
        demand = f"Your final answer is {schemas.instruction(kind.schema)}" if kind else ""
        text = "\n\n".join(filter(None, (self.system, system, demand)))
        head = [Message.of("system", text)] if text else []
        head += map(_as_message, history or ())
        new, corrections = [Message.of("user", prompt)], 0
        while True:
            # Many servers refuse tools and a schema together, so the schema is the last resort.
            forced = kind if corrections == MAX_CORRECTIONS or not names else None
            offered = () if forced else names
            request = steps.Consult(
                [*head, *new], model, offered, forced.schema if forced else None
            )
            # Only the prompt names the step, so that instructions can change with tasks in flight.
            label = f"consult({prompt[:LABEL_CHARS]!r})"
            reply = await step(label, to_json(["consult", prompt, len(new)]), request)
            new.append(message := Message.load(reply["parts"]))
            if message.calls:
                calls = zip(message.calls, reply["calls"], strict=True)
                results = await asyncio.gather(*(_use_tool(*each) for each in calls))
                new.append(Message("tool", tuple(results)))
                continue
            if reply["finish"] != "complete":
                code = Code.REPLY_REFUSED if reply["finish"] == "refused" else Code.REPLY_TRUNCATED
                said = f"The reply was {reply['finish']}: {message.text[:500]!r}"
                raise TaskFailed(said, code=code)
            try:
                answer = kind.read(message.text) if kind else message.text
            except ValueError as error:
                if (corrections := corrections + 1) > MAX_CORRECTIONS:
                    problem = f"The model gave an invalid output {corrections} times"
                    raise TaskFailed(
                        f"{problem}. Last: {error}", code=Code.INVALID_OUTPUT
                    ) from None
                again = f"That is not a valid output: {error}. Reply with only the JSON object."
                new.append(Message.of("user", again))
                continue
            if history is not None:
                history += new
            return answer


async def invoke(call: steps.Invoke, call_id: str = "") -> Any:
    """Take a call as a step. It is known by its arguments, or by a model's id for it."""
    arguments = to_json(dict(sorted(call.arguments.items())))
    label = f"{call.name}({arguments[:LABEL_CHARS].decode(errors='ignore')})"
    return await step(label, to_json(call.name) + (call_id.encode() or arguments), call)


async def _use_tool(call: ToolCall, judged: dict[str, str]) -> ToolResult:
    """Make a call that a model asked for, and return the result for the model.

    `judged` has the capability that the call means, or the problem with the call.
    """
    if "problem" in judged:
        return ToolResult(call.id, f"Error: {judged['problem']}", error=True)
    try:
        value = await invoke(steps.Invoke(judged["name"], call.arguments))
    except CallFailed as error:
        if error.in_doubt:  # A model answers an error by calling again.
            return ToolResult(call.id, str(error))
        return ToolResult(call.id, f"Error: {error}", error=True)
    return ToolResult(call.id, value if isinstance(value, str) else serialize(value))


def _as_message(message: Any) -> Message:
    match message:
        case Message():
            return message
        case {"role": "user" | "assistant" as role, "content": str(text)}:
            return Message.of(role, text)
    raise InvalidInput(
        f'`history` takes messages such as {{"role": "user", "content": "Hi"}}, not {message!r:.80}'
    )


def _name_of(callee: Any) -> str:
    if isinstance(callee, str):
        return callee
    if isinstance(callee, Agent):
        return callee.name
    if found := capability_of(callee):
        return found.definition.name
    raise InvalidInput(f"{callee!r:.80} is not a capability. Mark it with @capability.")


def _captured(function: Any) -> list[Any]:
    """The local variables that a closure has taken with it, as in `lambda: fetch(item)`."""
    found = [getattr(function, "__defaults__", None)]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            found.append(cell.cell_contents)
    return found


def _data_in(value: Any, depth: int = 4) -> Any:
    """The start of the plain data in a value. It tells apart steps that run side by side."""
    if isinstance(value, str):
        return ascii(value[:1000])
    if isinstance(value, int | float) or not depth:
        return repr(value) if isinstance(value, int | float) else None
    if isinstance(value, BaseModel) or is_dataclass(value):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return None
    return [_data_in(item, depth - 1) for item, _ in zip(value, range(20), strict=False)]


def _return_type(function: Any) -> Any:
    """Return a function's return type, or None if it names none that can be found."""
    written = getattr(function, "__annotations__", {}).get("return")
    if written is None or not inspect.isroutine(function):
        return None
    with suppress(NameError, TypeError):
        holder = SimpleNamespace(__annotations__={"return": written})
        hint = get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))
        return None if hint["return"] is Any else hint["return"]
    return None


class _Output:
    """A type that a model's reply must have: a signature, a JSON Schema, or any Python type."""

    def __init__(self, output: Any) -> None:
        self._adapter = None if isinstance(output, str | dict) else TypeAdapter(output)
        schema = self._adapter.json_schema() if self._adapter else schemas.schema_for(output)
        self._is_boxed = schema.get("type") != "object" and "$ref" not in schema
        if self._is_boxed:  # Providers take only an object.
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
            schema |= shared
        self.schema = schema

    def read(self, text: str) -> Any:
        """Raises `ValueError`."""
        data = schemas.read(self.schema, text)
        value = data["value"] if self._is_boxed else data
        return self._adapter.validate_json(to_json(value)) if self._adapter else value


@dataclass(frozen=True)
class AgentCode:
    run: Callable[[AgentTurn], Coroutine[Any, Any, Any]]
    tools: Sequence[str] = ()
    """The names of an SDK agent's own tools, as far as they are known before it runs."""


CODE: dict[str, AgentCode] = {}
"""By an agent's `evaluator`. Importing the agent's module fills it in."""


class AgentFields(TypedDict, total=False):
    """The fields of `Agent` that an agent in code may set."""

    description: str
    system: str | None
    model: str | None
    limits: Any
    input: Any
    output: Any
    only: Sequence[str] | None
    policy: Any
    next: Any
    hooks: Sequence[Any]
    context: dict[str, str] | None


def register(module: str, attribute: str, code: AgentCode, fields: dict[str, Any]) -> Agent:
    """Make the agent whose evaluator is this code."""
    if unfit := fields.keys() - {"name", *AgentFields.__optional_keys__}:
        known = ["name", *AgentFields.__optional_keys__]
        raise InvalidInput(f"agent {fields['name']}: {unknown('field', min(unfit), known)}")
    module, attribute = re.sub(r"[^\w.]", "_", module), re.sub(r"\W", "_", attribute)
    made = Agent.parse(fields | {"evaluator": f"{module}:{attribute}"}, f"agent {fields['name']}")
    CODE[made.evaluator] = code
    return made


def object_schema(hint: Any) -> dict[str, Any] | None:
    """The JSON Schema of a model, a dataclass or a `TypedDict`. None for any other type."""
    with suppress(PydanticUserError):
        schema = TypeAdapter(hint).json_schema(mode="serialization", by_alias=True)
        return schema if "properties" in schema else None
    return None


AgentFunction = Callable[..., Coroutine[Any, Any, Any]]


@overload
def agent(function: AgentFunction, /) -> Agent: ...
@overload
def agent(
    *, name: str | None = None, **fields: Unpack[AgentFields]
) -> Callable[[AgentFunction], Agent]: ...
def agent(function: Any = None, /, *, name: str | None = None, **fields: Any) -> Any:
    """Make an `Agent` of an `async def`. The parameters `turn` and `prompt` get an `AgentTurn` and
    the task's prompt. The others are the agent's input, and the return type is its output."""

    def make(function: AgentFunction) -> Agent:
        if not inspect.iscoroutinefunction(function):
            raise InvalidInput(
                f"@agent takes an `async def`, and options by name. It got {function!r:.80}."
            )
        given = _supplied(function)
        parameters = Parameters(partial(function, **dict.fromkeys(given)), "agent")
        takes = parameters.schema["properties"]

        async def run(turn: AgentTurn) -> Any:
            known = {key: value for key, value in turn.shared.items() if key in takes}
            try:
                arguments: Arguments = parameters.bind(known)
            except CallError as error:
                raise InvalidInput(f"The input of agent {made.name}: {error}") from None
            own = {key: turn.prompt if key == "prompt" else turn for key in given}
            return await function(**arguments, **own)

        inferred = {
            "name": name or function.__name__,
            "description": parameters.description,
            "input": parameters.schema if takes else None,
            "output": object_schema(hint) if (hint := _return_type(function)) else None,
        }
        # A task stays with the function that it started on, even if another takes over the name.
        attribute = inferred["name"] if "<" in function.__qualname__ else function.__qualname__
        made = register(function.__module__, str(attribute), AgentCode(run), inferred | fields)
        return made

    return make(function) if function else make


def _supplied(function: AgentFunction) -> list[str]:
    """The parameters that Chordal fills in itself."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if name in ("turn", "prompt") or "AgentTurn" in str(parameter.annotation)
    ]
