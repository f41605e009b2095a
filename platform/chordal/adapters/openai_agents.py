"""OpenAI Agents on Chordal. It has no interface for this, so each run is of a copy of the agent,
whose model, tools, guardrails and hand-offs take steps."""

import asyncio
import inspect
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import nullcontext
from contextvars import Context
from copy import copy
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from agents.mcp import MCPServer, MCPUtil
from agents.models import get_default_model
from agents.run import AgentRunner
from agents.tool import set_function_tool_failure_error_function
from mcp.types import Tool as McpTool
from openai import APIStatusError
from openai.types.responses import Response
from pydantic_core import to_json, to_jsonable_python

import agents
from agents import Agent, FunctionTool, Handoff, Model, ModelProvider, ModelResponse
from chordal import adapters, wrapping
from chordal.adapters import SdkTool, Tools, delegation
from chordal.core import steps
from chordal.core.call import Arguments
from chordal.core.code_agent import AgentCode, AgentTurn
from chordal.core.errors import CallError, CallFailed, InvalidInput
from chordal.core.files import File
from chordal.core.limits import Usage
from chordal.core.messages import Message, Part, Text, ToolCall
from chordal.core.record import as_text
from chordal.core.replay import Replay, step

_LOCAL_TOOLS = (
    agents.ApplyPatchTool,
    agents.ComputerTool,
    agents.CustomTool,
    agents.LocalShellTool,
    agents.ShellTool,
)
"""The SDK runs these itself, so each replay would run them again."""


async def _detached(work: Coroutine[Any, Any, Any]) -> Any:
    """Run without the SDK's context variables, which belong to the replay's loop."""
    return await asyncio.create_task(work, context=wrapping.copy_into(Context()))


_GET_RESPONSE = inspect.signature(Model.get_response)


class _DurableModel(Model):
    def __init__(self, name: str, find: Callable[[], Model], stream: bool) -> None:
        self.model = name
        self._find = find
        self._stream = stream

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        given = _GET_RESPONSE.bind_partial(self, *args, **kwargs).arguments
        del given["self"]
        settings = given["model_settings"]

        async def send(on_text: Callable[[str], None], cap: int | None) -> steps.SdkReply:
            capped = {"model_settings": replace(settings, max_tokens=cap)} if cap else {}
            try:
                return _reply(await _detached(self._request(given | capped, on_text)), cap)
            except agents.ModelBehaviorError as error:
                if not (used := getattr(error, "_terminal_usage", None)):
                    raise
                del error._terminal_usage  # A recorded error can't hold it.
                return _reply(ModelResponse([], used, None), cap)._replace(error=error)
            except Exception as error:
                adapters.raise_if_transient(error)
                raise

        request = steps.SdkRequest(self.model, send, partial(_prompt, given), settings.max_tokens)
        recorded = await step("a model request", b"model", request)
        # Read as leniently as the SDK reads a provider's reply.
        fields: dict[str, Any] = {"output": recorded["output"]}
        output = Response.model_construct(**fields).output
        return ModelResponse(output, agents.Usage(requests=1, **recorded["usage"]), recorded["id"])

    async def _request(self, given: dict[str, Any], on_text: Callable[[str], None]) -> Any:
        model = self._find()
        if not self._stream:
            return await model.get_response(**given)
        # By itself, the SDK asks only OpenAI's own server for a stream's usage.
        if (settings := given["model_settings"]).include_usage is None:
            counted = {"model_settings": replace(settings, include_usage=True)}
            try:
                return await _streamed(model, given | counted, on_text)
            except APIStatusError as error:
                if "stream_options" not in str(error):
                    raise
        return await _streamed(model, given, on_text)

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        raise NotImplementedError("A task streams through `get_response`.")


async def _streamed(model: Model, given: dict[str, Any], on_text: Callable[[str], None]) -> Any:
    last: Any = None
    async for event in model.stream_response(**given):
        if event.type == "response.output_text.delta":
            on_text(event.delta)
        elif event.type == "response.completed":
            last = event.response
    if not last:
        raise agents.ModelBehaviorError("The model's stream ended before its reply did.")
    return last


def _prompt(given: dict[str, Any]) -> tuple[bytes, int]:
    """`given` has the arguments of `get_response`."""
    functions = [tool for tool in given["tools"] if isinstance(tool, FunctionTool)]
    tools = [[tool.name, tool.description, tool.params_json_schema] for tool in functions]
    tools += [[h.tool_name, h.tool_description, h.input_json_schema] for h in given["handoffs"]]
    output = given["output_schema"]
    schema = output.json_schema() if output and not output.is_plain_text() else None
    return adapters.without_files(
        [given["system_instructions"], given["input"], tools, schema],
        lambda part: isinstance(part, dict) and part.get("type") in ("input_image", "input_file"),
    )


def _reply(response: Any, cap: int | None) -> steps.SdkReply:
    """`response` is the SDK's `ModelResponse`, or the `Response` that ends a stream."""
    parts: list[Part] = []
    for item in response.output:
        if item.type == "message":
            parts += [Text(each.text) for each in item.content if each.type == "output_text"]
        elif item.type == "function_call":
            parts.append(ToolCall(item.call_id, item.name, adapters.parsed(item.arguments)))
    used = response.usage or agents.Usage()
    counts = {name: getattr(used, name) for name in ("input_tokens", "output_tokens")}
    counts["total_tokens"] = sum(counts.values())
    usage = Usage(
        prompt_tokens=used.input_tokens,
        completion_tokens=used.output_tokens,
        total_tokens=counts["total_tokens"],
        cached_tokens=getattr(used.input_tokens_details, "cached_tokens", 0) or 0,
        reasoning_tokens=getattr(used.output_tokens_details, "reasoning_tokens", 0) or 0,
    )
    recorded = {
        "output": [item.model_dump(mode="json", exclude_unset=True) for item in response.output],
        "usage": counts,
        "id": response.response_id if isinstance(response, ModelResponse) else response.id,
    }
    # The SDK doesn't say why a reply ended. Without a count, each byte may have been a token.
    truncated = cap is not None and (used.output_tokens or len(to_json(recorded["output"]))) >= cap
    return steps.SdkReply(recorded, Message("assistant", tuple(parts)), usage, truncated=truncated)


class _Run(ModelProvider):
    """One replay's copies of the agents."""

    def __init__(self, provider: ModelProvider, tools: Tools, stream: bool, context: Any) -> None:
        self.provider: ModelProvider = provider.provider if isinstance(provider, _Run) else provider
        self._tools = tools
        self._stream = stream
        self._context = agents.RunContextWrapper(context)
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}

    def get_model(self, model_name: str | None) -> Model:
        find = partial(self.provider.get_model, model_name)
        return _DurableModel(model_name or get_default_model(), find, self._stream)

    def has_made(self, agent: Agent[Any]) -> bool:
        return any(twin is agent for _, twin in self._copies.values())

    async def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)][1]
        _refuse_local_tools(agent)
        tools = [self._tool(t) if isinstance(t, FunctionTool) else t for t in agent.tools]
        for server in agent.mcp_servers:
            tools += await self._mcp_tools(agent, server)
        twin = agent.clone(
            tools=tools,
            mcp_servers=[],
            handoffs=[*map(self._handoff, agent.handoffs)],
            # In parallel, the agent's calls could run while a guardrail's own were held.
            input_guardrails=[
                replace(self._guardrail(each), run_in_parallel=False)
                for each in agent.input_guardrails
            ],
            output_guardrails=[*map(self._guardrail, agent.output_guardrails)],
        )
        twin.model = self.durable(agent.model)
        self._copies[id(agent)] = agent, twin
        return twin

    def durable(self, model: str | Model | None) -> str | Model | None:
        """A name stays one, since the SDK asks `get_model` for it."""
        if not isinstance(model, Model) or isinstance(model, _DurableModel):
            return model
        name = str(getattr(model, "model", type(model).__name__))
        return _DurableModel(name, lambda: model, self._stream)

    def _handoff(self, target: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        handoff = target if isinstance(target, Handoff) else agents.handoff(target)

        async def invoke(context: Any, arguments: str) -> Agent[Any]:
            return await self.copy_of(await handoff.on_invoke_handoff(context, arguments))

        return replace(handoff, on_invoke_handoff=invoke)

    async def _mcp_tools(self, agent: Agent[Any], server: MCPServer) -> list[FunctionTool]:
        async def list_tools() -> list[McpTool]:
            async with _connection(server):
                return await server.list_tools(self._context, agent)

        label = f"the tools of MCP server {server.name}"
        work = steps.Once(lambda: _detached(list_tools()), list[McpTool])
        strict = agent.mcp_config.get("convert_schemas_to_strict", False)
        return [
            self._tool(MCPUtil.to_function_tool(tool, server, strict, agent, None), server)
            for tool in await step(label, b"mcp tools", work)
        ]

    def _tool(self, original: FunctionTool, server: MCPServer | None = None) -> FunctionTool:
        # The SDK would turn an exception into text, and Chordal must know of a failure.
        inner = set_function_tool_failure_error_function(copy(original), None)

        async def run(context: Any, sent: str, edited: Arguments | None) -> Any:
            text = sent if edited is None else to_json(edited).decode()
            try:
                async with _connection(server):
                    with delegation.inside(original.name, self._tools):
                        value = await inner.on_invoke_tool(context, text)
            except agents.ModelBehaviorError as error:  # The arguments don't fit.
                raise CallError(str(error)) from None
            value = to_jsonable_python(value, fallback=str, exclude_none=_is_tool_output(value))
            return value if edited is None else adapters.edit_note(edited) + as_text(value)

        async def invoke(context: agents.tool_context.ToolContext[Any], sent: str) -> Any:
            arguments, asks = adapters.parsed(sent), original.needs_approval
            if not arguments and sent.strip() not in ("", "{}"):
                return "Error: Invalid arguments: they must be one JSON object."
            if callable(asks):
                asks = await asks(context, arguments, context.tool_call_id)
            tool = SdkTool(
                original.name,
                original.description,
                _with_optional_defaults(original.params_json_schema),
                getattr(original, "__wrapped__", None),
                asks,
                original.timeout_seconds,
                original._is_agent_tool,
            )

            def execute(edited: Arguments | None, _: bool) -> Coroutine[Any, Any, Any]:
                work = run(context, sent, edited)
                return work if Replay.current() else _detached(work)

            try:
                return await self._tools.call(tool, context.tool_call_id, arguments, execute)
            except CallFailed as error:
                return str(error) if error.in_doubt else f"Error: {error}"

        outer = copy(original)
        outer.on_invoke_tool, outer.needs_approval, outer.timeout_seconds = invoke, False, None
        outer.tool_input_guardrails = [*map(self._guardrail, original.tool_input_guardrails or ())]
        outer.tool_output_guardrails = [
            *map(self._guardrail, original.tool_output_guardrails or ())
        ]
        return outer

    def _guardrail(self, guardrail: Any) -> Any:
        """A guardrail's verdict is recorded. If it runs an agent, that agent's steps are."""
        name = guardrail.get_name()
        label = f"the guardrail {name}"
        is_tools = isinstance(guardrail, agents.ToolInputGuardrail | agents.ToolOutputGuardrail)
        output = agents.ToolGuardrailFunctionOutput if is_tools else agents.GuardrailFunctionOutput

        async def judge(*args: Any) -> Any:
            verdict = guardrail.guardrail_function(*args)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            ruling = verdict.behavior if is_tools else verdict.tripwire_triggered
            return [to_jsonable_python(verdict.output_info, fallback=str), ruling]

        async def recorded(*args: Any) -> Any:
            work = steps.Once(lambda: _detached(delegation.unless_it_starts_an_agent(judge(*args))))
            if not (verdict := await step(label, label.encode(), work)):
                with delegation.inside_guardrail(name, self._tools):
                    verdict = await judge(*args)
            return output(*verdict)

        return replace(guardrail, guardrail_function=recorded, name=name)


def _with_optional_defaults(schema: dict[str, Any]) -> dict[str, Any]:
    """A strict schema requires every field, but the tool itself accepts a call without those
    that have a default. So the tool is left to judge what is missing."""
    return {name: value for name, value in schema.items() if name != "required"}


def _is_tool_output(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    kinds = (agents.ToolOutputText, agents.ToolOutputImage, agents.ToolOutputFileContent)
    return isinstance(first, kinds)


def _connection(server: Any) -> Any:
    return adapters.kept_open(server) if hasattr(server, "__aenter__") else nullcontext()


def _file_part(file: File) -> dict[str, str]:
    url = f"data:{file.media_type};base64,{b64encode(file.data).decode()}"
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": file.name}


def _refuse_local_tools(agent: Agent[Any]) -> None:
    for tool in agent.tools:
        if isinstance(tool, _LOCAL_TOOLS):
            raise InvalidInput(
                f"agent {agent.name}: a {type(tool).__name__} would run outside the policy, and "
                "again in each replay. Make it a function tool."
            )


def intercept() -> None:
    """`run_sync` goes through `run`."""
    run, run_streamed = AgentRunner.run, AgentRunner.run_streamed

    @wraps(run)
    async def governed(runner: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
        provider = getattr(options.get("run_config"), "model_provider", None)
        is_outer = isinstance(provider, _Run) and provider.has_made(starting_agent)
        if not is_outer and (tools := delegation.tools_for_inner_agent()):
            if options.get("session"):
                raise InvalidInput(
                    "An inner agent takes no `session`: each replay would add to it."
                )
            given = options.get("run_config") or {}
            config = agents.RunConfig(**given) if isinstance(given, dict) else given
            context = options.get("context")
            context = context.context if isinstance(context, agents.RunContextWrapper) else context
            copies = _Run(config.model_provider, tools, False, context)
            starting_agent = await copies.copy_of(starting_agent)
            model = copies.durable(config.model)
            options["run_config"] = replace(
                config, model=model, model_provider=copies, tracing_disabled=True
            )
        return await run(runner, starting_agent, input, **options)

    @wraps(run_streamed)
    def refused(*args: Any, **options: Any) -> Any:
        delegation.tools_for_inner_agent(awaited=False)
        return run_streamed(*args, **options)

    AgentRunner.run, AgentRunner.run_streamed = governed, refused  # type: ignore[method-assign,assignment]


def description_of(agent: Agent[Any]) -> str | None:
    return agent.handoff_description


def code_of(agent: Agent[Any], name: str, deps: Any, tools: Tools) -> AgentCode:
    team = [agent]
    for member in team:
        _refuse_local_tools(member)
        team += [
            each
            for each in member.handoffs
            if isinstance(each, Agent) and all(each is not known for known in team)
        ]
    provider = agents.MultiProvider()

    async def run(turn: AgentTurn) -> Any:
        context = await adapters.dependencies(deps, turn)
        copies = _Run(provider, tools, turn.stream, context)
        said = [Message.of("system", turn.system)] if turn.system else []
        said += await turn.history()
        items: Any = [{"role": message.role, "content": message.text} for message in said]
        text, media = adapters.prompt_of(turn)
        parts = [{"type": "input_text", "text": text}, *map(_file_part, media)]
        items.append({"role": "user", "content": parts if media else text})
        result = await agents.Runner.run(
            await copies.copy_of(agent),
            items if said or media else text,
            context=context,
            max_turns=None,  # The task's limits apply instead.
            # Each replay would send its trace again.
            run_config=agents.RunConfig(model_provider=copies, tracing_disabled=True),
        )
        return result.final_output

    return AgentCode(run, [tool.name for member in team for tool in member.tools])
