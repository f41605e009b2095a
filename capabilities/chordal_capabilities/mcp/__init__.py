"""The `mcp:` section: the tools of MCP servers as capabilities."""

import logging
from concurrent.futures import wait

from chordal import Setup
from chordal_capabilities.mcp.config import Entry, resolve

START_SECONDS = 30
"""How long a slow server may hold up the worker. Its tools can still come later."""
logger = logging.getLogger("chordal.mcp")


def load(setup: Setup) -> None:
    entries = setup.project.section("mcp", dict[str, Entry])
    if not entries or "default" not in setup.pools:
        return
    from chordal_capabilities.mcp.server import Server

    servers = [Server(setup, name, e, resolve(setup, name, e)) for name, e in entries.items()]
    for server in servers:
        setup.cleanup.callback(setup.portal.start_task_soon(server.keep).cancel)
    wait([server.tried for server in servers], START_SECONDS)
    for server in servers:
        if not server.tried.done():
            logger.warning("MCP server %r has not answered yet. Going on without it.", server.name)
