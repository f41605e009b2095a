"""Pydantic AI on Chordal, through its interface for durable execution engines."""

from collections.abc import AsyncIterable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, ClassVar

from pydantic import ValidationError
from pydantic_ai import Agent, RunContext, ToolDefinition, UsageLimits, messages
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import HandleDeferredToolCalls, ModelFallback
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    BoundDurableOperation,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    EventStreamHandlerId,
    JournalOperationNamer,
    ModelRequestId,
    ToolsetCallToolId,
    durable_unit_scope,
)
from pydantic_ai.exceptions import ToolFailed, UserError
from pydantic_ai.toolsets import DynamicToolset, ExternalToolset, FunctionToolset
from pydantic_core import to_jsonable_python

from chordal import adapters
from chordal.adapters import SdkTool, Tools, delegation
from chordal.core import steps
from chordal.core.call import Arguments
from chordal.core.code_agent import AgentCode, AgentTurn
from chordal.core.errors import CallError, CallFailed, InvalidInput
from chordal.core.limits import Usage
from chordal.core.messages import Message, Part, Text, ToolCall
from chordal.core.record import as_text
from chordal.core.replay import Replay, step

_WHOLE = "pydantic_ai"
"""The only key of a call's result that has more than the tool's value, such as a retry."""
_NEEDS_APPROVAL = "chordal_needs_approval"
_NAMER = JournalOperationNamer("")

_on_text: ContextVar[Callable[[str], None]] = ContextVar("on_text")
_executing: ContextVar[tuple[messages.ToolCallPart, ToolDefinition]] = ContextVar("executing")
"""The call as the model made it. A toolset sees the name without its prefix."""


class ChordalDurability(BaseDurabilityCapability[Any]):
    """`wrap` adds it to each run. Outside a Chordal task it changes nothing."""

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="Chordal",
        durable_unit_noun="step",
        durable_container_noun="task",
        codec=JSON_CODEC,
        toolset_lifecycles={
            "function": "enter-never",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(self, tools: Tools | None = None, stream: bool = False, name: str = "") -> None:
        super().__init__(event_stream_handler=_stream_text if stream else None, name=name)
        self.tools = tools or Tools()

    @property
    def in_durable_context(self) -> bool:
        return Replay.current() is not None

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend(self)

    async def durable_sleep(self, seconds: float) -> None:
        await step("sleep()", b"sleep", steps.Pause(None, max(seconds, 0)))

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """A tool that requires approval gets a hold, unless the agent has its own handler."""
        prepared = await super().prepare_tools(ctx, tool_defs)
        if not self.in_durable_context or _has(self.agent, HandleDeferredToolCalls):
            return prepared
        return [
            replace(each, kind="function", metadata=(each.metadata or {}) | {_NEEDS_APPROVAL: True})
            if each.kind == "unapproved"
            else each
            for each in prepared
        ]

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: messages.ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Any,
    ) -> Any:
        token = _executing.set((call, tool_def))
        try:
            return await super().wrap_tool_execute(
                ctx, call=call, tool_def=tool_def, args=args, handler=handler
            )
        finally:
            _executing.reset(token)


async def _stream_text(_: RunContext[Any], events: AsyncIterable[Any]) -> None:
    async for event in events:
        match event:
            case (
                messages.PartStartEvent(part=messages.TextPart(content=text))
                | messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text))
            ):
                _on_text.get()(text)


@dataclass
class _Backend(DurableOperationBackend[None]):
    durability: ChordalDurability

    def bind(
        self, operation: DurableOperation[Any, Any, Any]
    ) -> BoundDurableOperation[Any, Any, Any]:
        return _Operation(operation, self.durability)

    def config_for_tool(self, operation: Any, *, tool: object | None, tool_name: str) -> Any:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


class _Operation(BoundDurableOperation[Any, Any, Any]):
    """A tool call becomes a call. Any other operation is safe to repeat, and runs in the turn."""

    def __init__(
        self, operation: DurableOperation[Any, Any, Any], durability: ChordalDurability
    ) -> None:
        self._operation = operation
        self._durability = durability

    @property
    def operation(self) -> DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        if not Replay.current():
            return await self._operation.handler(params)
        match self._operation.operation_id:
            case EventStreamHandlerId():  # The journal has these events already.
                return None
            case ToolsetCallToolId():
                payload = await self._call_tool(params)
            case ModelRequestId(model_name=model):
                own_cap = (params.model_settings or {}).get("max_tokens")
                send, prompt = partial(self._request, params), partial(_prompt, params)
                request = steps.SdkRequest(model, send, prompt, own_cap)
                payload = await step("a model request", b"model", request)
            case other:
                name = _NAMER.operation_name(other).lstrip("_")
                payload = await step(name, name.encode(), steps.Once(lambda: self._dumped(params)))
        return self._operation.result_codec.load(payload)

    async def _run(self, params: Any) -> Any:
        with durable_unit_scope():
            async with self._connection():
                return await self._operation.handler(params)

    async def _dumped(self, params: Any) -> Any:
        return self._operation.result_codec.dump(await self._run(params))

    def _connection(self) -> AbstractAsyncContextManager[None]:
        toolset_id = getattr(self._operation.operation_id, "toolset_id", None)
        if getattr(self._operation.operation_id, "toolset_kind", "mcp") == "mcp" and toolset_id:
            for leaf in _leaves(self._durability.agent):
                if leaf.id == toolset_id:
                    return adapters.kept_open(leaf)
        return nullcontext()

    async def _request(
        self, params: Any, on_text: Callable[[str], None], cap: int | None
    ) -> steps.SdkReply:
        _on_text.set(on_text)
        if cap:
            settings = {**(params.model_settings or {}), "max_tokens": cap}
            params = replace(params, model_settings=settings)
        try:
            result = await self._run(params)
        except Exception as error:
            if not _has(self._durability.agent, ModelFallback):  # That must see the failure.
                adapters.raise_if_transient(error)
            raise
        response: messages.ModelResponse = getattr(result, "response", result)
        payload = self._operation.result_codec.dump(result)
        truncated = response.finish_reason == "length"
        return steps.SdkReply(
            payload, _message(response), _usage(response), response.model_name, truncated
        )

    async def _call_tool(self, params: Any) -> Any:
        """A tool that raises `ApprovalRequired` is called a second time, with a hold."""
        call, tool_def = _executing.get()
        asks = _NEEDS_APPROVAL in (tool_def.metadata or ())
        payload = await self._call_once(params, call, tool_def, asks)
        is_handled = asks or _has(self._durability.agent, HandleDeferredToolCalls)
        if payload["kind"] == "approval_required" and not is_handled:
            return await self._call_once(params, call, tool_def, asks=True)
        return payload

    async def _call_once(
        self, params: Any, call: messages.ToolCallPart, tool_def: ToolDefinition, asks: bool
    ) -> Any:
        leaf = getattr(params, "tool", None)
        own = getattr(leaf and leaf.toolset, "tools", {}).get(params.name)
        tool = SdkTool(
            tool_def.name,
            tool_def.description or "",
            tool_def.parameters_json_schema,
            getattr(own, "function", None),
            asks,
            tool_def.timeout,
        )

        async def run(edited: Arguments | None, approved: bool) -> Any:
            final = params
            if approved:
                final = replace(params, ctx=replace(params.ctx, tool_call_approved=True))
            if edited is not None:
                final = replace(final, tool_args=_validated(leaf, edited, params.ctx))
            payload: Any
            with delegation.inside(tool.name, self._durability.tools):
                if Replay.current():
                    payload = self._operation.result_codec.dump(
                        await self._operation.handler(final)
                    )
                else:
                    payload = await self._dumped(final)
            if not _is_bare(payload):
                return {_WHOLE: payload}
            if edited is None:
                return payload["result"]
            return adapters.edit_note(edited) + as_text(payload["result"])

        arguments = self._arguments(tool, params.tool_args, call)
        try:
            value = await self._durability.tools.call(
                tool, call.tool_call_id, arguments, run, Agent.using_thread_executor
            )
        except CallFailed as error:
            if not error.in_doubt:
                raise ToolFailed(str(error)) from None
            value = str(error)  # A model answers an error by calling again.
        if isinstance(value, dict) and value.keys() == {_WHOLE}:
            return value[_WHOLE]
        return {"kind": "tool_return", "result": value}

    def _arguments(self, tool: SdkTool, validated: Any, call: messages.ToolCallPart) -> Arguments:
        """The arguments that would run, as JSON in the form of the tool's schema."""
        dumped: Arguments = to_jsonable_python(validated, by_alias=True, fallback=str)
        if len(dumped) == 1 and not dumped.keys() & tool.parameters.get("properties", {}).keys():
            (only,) = dumped.values()  # A tool with one model for a parameter has its fields.
            dumped = only if isinstance(only, dict) else dumped
        fits = self._durability.tools.definition(tool).problem_with(dumped) is None
        return dumped if fits else call.args_as_dict()


def _validated(leaf: Any, arguments: Arguments, ctx: RunContext[Any]) -> Any:
    if not leaf:  # A dynamic toolset validates them itself.
        return arguments
    try:
        return leaf.args_validator.validate_python(arguments, context=ctx.validation_context)
    except ValidationError as error:
        raise CallError(f"Invalid arguments: {error}") from None


def _is_bare(payload: dict[str, Any]) -> bool:
    """Whether a tool's value says it all, so that hooks and people can be shown just that."""
    others = [value for name, value in payload.items() if name not in ("kind", "result")]
    if payload["kind"] != "tool_return" or any(others):
        return False
    return not (isinstance(payload["result"], dict) and _WHOLE in payload["result"])


def _prompt(params: Any) -> tuple[bytes, int]:
    offered = params.model_request_parameters
    said = [
        [getattr(part, name, None) for name in ("tool_call_id", "tool_name", "args", "content")]
        for message in params.messages
        for part in message.parts
    ]
    instructions = [part.content for part in offered.instruction_parts or ()]
    tools = [
        [tool.name, tool.description, tool.parameters_json_schema]
        for tool in (*offered.function_tools, *offered.output_tools)
    ]
    schema = offered.output_object and offered.output_object.json_schema
    prompt = [instructions, said, tools, schema]
    return adapters.without_files(prompt, messages.is_multi_modal_content)


def _message(response: messages.ModelResponse) -> Message:
    parts: list[Part] = []
    for part in response.parts:
        if isinstance(part, messages.TextPart):
            parts.append(Text(part.content))
        elif isinstance(part, messages.ToolCallPart):
            parts.append(ToolCall(part.tool_call_id, part.tool_name, adapters.parsed(part.args)))
    return Message("assistant", tuple(parts))


def _usage(response: messages.ModelResponse) -> Usage:
    used = response.usage
    return Usage(
        prompt_tokens=used.input_tokens,
        completion_tokens=used.output_tokens,
        total_tokens=used.input_tokens + used.output_tokens,
        cached_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
        reasoning_tokens=used.details.get("reasoning_tokens", 0),
    )


def _leaves(agent: AbstractAgent[Any, Any] | None) -> list[Any]:
    found: list[Any] = []
    for toolset in agent.toolsets if agent else ():
        toolset.apply(found.append)
    return found


def _has(agent: AbstractAgent[Any, Any] | None, capability: type) -> bool:
    found: list[object] = []
    if agent:
        agent.root_capability.apply(found.append)
    return any(isinstance(each, capability) for each in found)


def description_of(agent: AbstractAgent[Any, Any]) -> str | None:
    return agent.description


def _check(agent: AbstractAgent[Any, Any], name: str) -> bool:
    """Refuse an agent that can't be made durable. Returns whether it is so already."""
    for position, leaf in enumerate(_leaves(agent)):
        if any(kind.__name__ == "MCPToolset" for kind in type(leaf).mro()):  # It is an extra.
            leaf.id = leaf.id or f"mcp_{position}"
        elif not isinstance(leaf, FunctionToolset | DynamicToolset | ExternalToolset):
            raise InvalidInput(
                f"agent {name}: the tools of {leaf.label} would run outside the policy. Give the "
                "agent DynamicToolset(lambda ctx: toolset, id=...) in its place."
            )
    has_own = ChordalDurability.from_agent(agent) is not None
    try:
        if not has_own:
            ChordalDurability(name=name).for_agent(agent)
    except UserError as error:
        raise InvalidInput(f"agent {name}: {error}") from None
    return has_own


def intercept() -> None:
    """Every way to run an agent goes through `iter`."""
    start = Agent.iter

    @wraps(start)
    def governed(agent: Any, *args: Any, **options: Any) -> Any:
        given, name = options.get("capabilities") or (), agent.name or "inner"
        is_outer = any(isinstance(each, ChordalDurability) for each in given)
        tools = None if is_outer else delegation.tools_for_inner_agent()
        if tools and not _check(agent, name):
            options["capabilities"] = [*given, ChordalDurability(tools, name=name)]
        return start(agent, *args, **options)

    Agent.iter = governed  # type: ignore[method-assign,assignment]


def code_of(agent: AbstractAgent[Any, Any], name: str, deps: Any, tools: Tools) -> AgentCode:
    has_own = _check(agent, name)

    async def run(turn: AgentTurn) -> Any:
        history: list[messages.ModelMessage] = [
            messages.ModelRequest([messages.UserPromptPart(message.text)])
            if message.role == "user"
            else messages.ModelResponse([messages.TextPart(message.text)])
            for message in await turn.history()
        ]
        made = await adapters.dependencies(deps, turn)
        # With a history, the SDK expects the system prompt to be in it.
        if history and (system := await agent.system_prompt_parts(deps=made, prompt=turn.prompt)):
            history.insert(0, messages.ModelRequest(system))
        text, media = adapters.prompt_of(turn)
        binary = [messages.BinaryContent(file.data, media_type=file.media_type) for file in media]
        result = await agent.run(
            [text, *binary] if binary else text,
            deps=made,
            message_history=history,
            instructions=turn.system or None,
            usage_limits=UsageLimits(request_limit=None),  # The task's limits apply instead.
            capabilities=[] if has_own else [ChordalDurability(tools, turn.stream, name)],
            run_id=turn.task_id,
            infer_name=False,
        )
        return result.output

    functions = [leaf for leaf in _leaves(agent) if isinstance(leaf, FunctionToolset)]
    return AgentCode(run, [tool for leaf in functions for tool in leaf.tools])
