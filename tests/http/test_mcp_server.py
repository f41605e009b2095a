"""Chordal as an MCP server, used by the official SDK's client and by Chordal's own."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.oauth import BearerAuth

from chordal_workers.redis_server import free_port
from chordal_workers.testing.cluster import until
from support.served import Served

TOOLS = '''
from pathlib import Path

from chordal import Call, CallError, File, capability


@capability(effect="read")
def add(a: int, b: int, call: Call) -> dict:
    """Add two numbers."""
    return {"sum": a + b, "tenant": call.tenant}


@capability
def pay(order: str) -> str:
    """Pay for an order."""
    with Path(order).open("a") as payments:
        payments.write(".")
    return f"Paid {len(Path(order).read_text())} time."


@capability(effect="read")
def chart(broken: bool = False) -> File:
    """Draw a chart of sales."""
    if broken:
        raise CallError("No table sales_2027.")
    return File(b"\\x89PNG\\r\\n\\x1a\\n", name="chart.png")


hidden = capability(name="hidden_add", effect="read")(add)
denied = capability(name="pay_all")(pay)
'''
PROJECT = """
capabilities: [tools]
agents:
  clerk: {description: Answers questions., capabilities: [add]}
  chart: {description: Has the name of a capability., capabilities: [chart]}
policy: {deny: [pay_all], allow: ["own__*"]}
serve: {mcp: [add, "pay*", chart, clerk]}
mcp: {own: {url: "http://127.0.0.1:${PORT}/mcp", headers: {Authorization: Bearer bot-token}}}
"""
TOKENS = {
    "bot": "bot-token",
    "boss": "boss-token",
    "north": {"token": "north-token", "tenant": "north"},
    "kiosk": {"token": "kiosk-token", "agents": ["greeter"]},
}
ACCEPT = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    files, port = {"chordal.yaml": PROJECT, "tools.py": TOOLS}, str(free_port())
    variables = {"CHORDAL_API_TOKENS": json.dumps(TOKENS), "PORT": port}
    with Served(tmp_path_factory.mktemp("mcp"), files, **variables) as cluster:
        cluster.start_as_one()
        server = cluster.spawn("chordal_workers", "serve", "--port", port).ready()
        cluster.url = f"http://127.0.0.1:{port}"
        yield cluster
        assert "Traceback" not in server.log


@asynccontextmanager
async def connect(served, way, token="bot"):
    if way == "stdio":
        arguments = ["-m", "chordal_workers", "mcp", "serve"]
        options = {"env": served.environment, "cwd": served.project}
        client = Client(StdioServerParameters(command=sys.executable, args=arguments, **options))
    else:
        client = Client(f"{served.url}/mcp", mode=way, auth=BearerAuth(served.token(token)))
    async with client:
        yield client


def message(name, id=1, **arguments):
    params = {"name": name, "arguments": arguments, "_meta": {"progressToken": "p"}}
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


def held(served, order):
    def found():
        return [hold for hold in served.client.holds() if order in (hold.preview or "")]

    (hold,) = until(found, 30)
    return hold


def texts(result):
    return [block["text"] for block in result["content"]]


@pytest.mark.parametrize("way", ["legacy", "auto", "stdio"])
def test_the_official_client_lists_and_calls_only_what_is_offered(served, unique, way):
    async def use():
        async with connect(served, way) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert [*tools] == ["add", "chart", "clerk", "pay"]
            assert [name for name in tools if tools[name].annotations.read_only_hint] == [
                "add",
                "chart",
            ]
            added = await client.call_tool("add", {"a": 1, "b": "2"})
            assert added.structured_content == {"sum": 3, "tenant": None}
            assert served.client.task(added.meta["chordal/task"]).find("called")
            assert (await client.call_tool("add", {"a": 1})).is_error
            assert (await client.call_tool("chart", {})).content[1].mime_type == "image/png"
            served.model.script(unique, "Yes.")
            assert (await client.call_tool("clerk", {"prompt": unique})).content[0].text == "Yes."
            for name in ("hidden_add", "pay_all", "run_command"):
                with pytest.raises(MCPError, match="Unknown tool"):
                    await client.call_tool(name, {})

            async def approve(_progress, _total, text):
                served.client.approve(text.split("hold ")[1].partition(":")[0])

            paid = await client.call_tool("pay", {"order": unique}, progress_callback=approve)
            assert paid.content[0].text == "Paid 1 time."

    asyncio.run(use())


def test_a_tenants_token_calls_as_that_tenant_and_sees_no_errors_text(served):
    def call(token, name, **arguments):
        return served.api(token).post("/mcp", json=message(name, **arguments)).json()["result"]

    assert call("north", "add", a=1, b=1)["structuredContent"]["tenant"] == "north"
    assert texts(call("bot", "chart", broken=True)) == ["No table sales_2027."]
    assert "sales_2027" not in str(call("north", "chart", broken=True))
    assert served.api(None).post("/mcp", json=message("add")).status_code == 401


def test_a_token_sees_and_calls_no_agent_but_its_own(served, unique):
    def listed(token):
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        tools = served.api(token).post("/mcp", json=request).json()["result"]["tools"]
        return {tool["name"] for tool in tools}

    assert listed("bot") - listed("kiosk") == {"clerk"}
    result = served.api("kiosk").post("/mcp", json=message("clerk", prompt=unique)).json()["result"]
    assert result["isError"] and "may not use the agent 'clerk'" in texts(result)[0]
    assert not served.model.seen(unique)
    error = served.api("kiosk").post("/mcp", json=message("zzz")).json()["error"]
    assert error["message"] == "Unknown tool 'zzz'. Known: add, chart, pay."
    assert not served.api("kiosk").post("/mcp", json=message("chart")).json()["result"]["isError"]


def start(served, order, token="bot", **headers):
    """Make a call that is held, read its first event, and drop the connection."""
    options = {"json": message("pay", order=order), "headers": ACCEPT | headers}
    with served.api(token).stream("POST", "/mcp", **options) as response:
        return next(line for line in response.iter_lines() if line.startswith("id: "))[4:]


def last_event(response):
    return json.loads(response.text.strip().rpartition("data: ")[2])


def test_a_call_made_again_after_a_dropped_connection_runs_once(served, unique):
    start(served, unique)
    start(served, unique)
    hold = held(served, unique)
    assert served.api("bot").post(f"/holds/{hold.id}/approve", json={}).status_code == 403
    served.api("boss").post(f"/holds/{hold.id}/approve", json={}).raise_for_status()
    served.client.result(hold.task_id, 30)

    again = served.api("bot").post("/mcp", json=message("pay", order=unique)).json()["result"]
    assert texts(again)[0] == "Paid 1 time." and "did not run again" in texts(again)[1]
    start(served, unique)  # It has had its answer, so this is a new call.
    served.client.deny(held(served, unique).id, note="twice")
    denied = served.api("bot").post("/mcp", json=message("pay", order=unique)).json()["result"]
    assert denied["isError"] and "twice. It did not run." in texts(denied)[0]


def test_only_its_caller_can_resume_a_broken_stream(served, unique):
    headers = ACCEPT | {"Last-Event-ID": start(served, unique, "north")}
    served.client.approve(held(served, unique).id)
    assert (
        "No task" in last_event(served.api("bot").get("/mcp", headers=headers))["error"]["message"]
    )
    resumed = last_event(served.api("north").get("/mcp", headers=headers))
    assert (resumed["id"], texts(resumed["result"])) == (1, ["Paid 1 time."])


def test_a_stream_can_be_resumed_if_the_sessions_protocol_allows_it(served, unique):
    client = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    hello = {"jsonrpc": "2.0", "id": 0, "method": "initialize"}
    hello["params"] = client | {"protocolVersion": "2025-11-25"}
    api, call = served.api("bot"), message("pay", order=unique)
    call["params"].pop("_meta", None)
    session = api.post("/mcp", json=hello).headers["Mcp-Session-Id"]
    headers = ACCEPT | {"Mcp-Session-Id": session, "MCP-Protocol-Version": "2025-03-26"}
    with api.stream("POST", "/mcp", json=call, headers=headers) as response:
        assert next(response.iter_lines()).startswith("id: ")
    served.client.deny(held(served, unique).id)


def test_a_cancellation_reaches_only_its_own_sessions_call(served, unique):
    api, headers = served.api("bot"), ACCEPT | {"Mcp-Session-Id": unique}
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    with api.stream("POST", "/mcp", json=message("pay", order=unique), headers=headers):
        task_id = held(served, unique).task_id
        api.post("/mcp", json=cancel, headers={"Mcp-Session-Id": "another"})
        assert served.client.task(task_id).state == "held"
        assert api.post("/mcp", json=cancel, headers=headers).status_code == 202
        assert served.client.task(task_id).state == "cancelled"


def test_a_held_call_is_a_task_for_a_client_that_takes_them(served, unique):
    until(lambda: "own__pay" in served.client.catalog().capabilities)

    def submit(order):
        task_id = served.client.submit_plan(
            {"capability": "own__pay", "arguments": {"order": order}}
        )
        until(lambda: served.client.task(task_id).find("waiting"))
        return task_id

    paying, cancelled = submit(f"{unique}-a"), submit(f"{unique}-b")
    inner = held(served, f"{unique}-b").task_id
    served.client.approve(held(served, f"{unique}-a").id)
    served.client.cancel(cancelled)
    assert served.client.result(paying, 30)["output"] == {"1": "Paid 1 time."}
    until(lambda: served.client.task(inner).state == "cancelled", 30)


def test_a_large_catalog_is_offered_as_search_and_call(served):
    project = PROJECT.replace("clerk]}", "clerk], mcp_search: true}")
    (served.project / "search.yaml").write_text(project)
    url = served.serve(CHORDAL_CONFIG="search.yaml").facts["api"]

    async def use():
        async with Client(f"{url}/mcp", auth=BearerAuth("bot-token")) as client:
            listed = [tool.name for tool in (await client.list_tools()).tools]
            assert listed == ["search_tools", "call_tool", "clerk"]
            found = await client.call_tool("search_tools", {"query": "add two numbers"})
            names = [tool["name"] for tool in found.structured_content["tools"]]
            assert names[0] == "add" and {*names} <= {"add", "pay", "chart"}
            call = {"name": "add", "arguments": {"a": 1, "b": 2}}
            assert (await client.call_tool("call_tool", call)).structured_content["sum"] == 3
            assert (await client.call_tool("call_tool", call | {"name": "hidden_add"})).is_error

    asyncio.run(use())


def rpc(method, params=None, **fields):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params} | fields)


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        ("{", {}, 400, -32700),
        (b"\xff", {}, 400, -32700),
        ("[" * 10_000, {}, 400, -32700),
        ("[]", {}, 400, -32600),
        ('{"id": 1, "method": "ping"}', {}, 400, -32600),
        (rpc(7), {}, 400, -32600),
        (rpc("ping", id=None), {}, 400, -32600),
        (rpc("ping", [1]), {}, 400, -32600),
        (rpc("holds/approve"), {}, 200, -32601),
        (rpc("initialize"), {}, 200, -32602),
        (rpc("tools/call", {"name": "add", "arguments": [1]}), {}, 200, -32602),
        (rpc("tools/call", {"name": "add", "_meta": 1}), {}, 200, -32602),
        (rpc("tools/list"), {"MCP-Protocol-Version": "2026-07-28"}, 400, -32602),
        (rpc("ping"), {"Origin": "https://example.com"}, 403, -32600),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request_gets_the_protocols_own_error(served, body, headers, status, code):
    response = served.api("bot").post("/mcp", content=body, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
