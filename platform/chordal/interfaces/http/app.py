"""The routes and the console, put together and served."""

import gc
import logging
import socket
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from chordal.client import AsyncClient, Client
from chordal.concurrency import in_thread
from chordal.core.errors import Unavailable
from chordal.interfaces.chat import ag_ui, ai_sdk, openai
from chordal.interfaces.http import (
    conversations,
    documents,
    files,
    holds,
    middleware,
    overview,
    streams,
    tasks,
    tenants,
)
from chordal.interfaces.http.middleware import Middleware
from chordal.interfaces.http.tokens import Tokens
from chordal.interfaces.inbox.watcher import watching
from chordal.process import allow_many_files

CONSOLE = Path(__file__).with_name("console")


class _Api(FastAPI):
    def openapi(self) -> dict[str, object]:
        """Add the token that the middleware asks for, which no route declares."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}]}


class _Mcp:
    """The MCP server. It is made on first use, since its library is slow to import."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._app:
            made = await in_thread(self._make)
            self._app = self._app or made
        await self._app(scope, receive, send)

    def _make(self) -> ASGIApp:
        from chordal.interfaces.mcp import http, protocol

        return partial(http.serve, protocol.Server(self._client, self._client.connection.config()))


def create_app(client: Client, tokens: Tokens) -> FastAPI:
    app = _Api(
        title="Chordal",
        version=version("chordal"),
        docs_url=None,  # Both pages would load their scripts from another site.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.client, app.state.streams = client.aio, streams.Streams()
    app.router.routes.append(Route("/mcp", _Mcp(client.aio)))
    app.router.routes += [*openai.ROUTES, *ag_ui.ROUTES, *ai_sdk.ROUTES]
    for module in (tasks, conversations, documents, files, streams, holds, tenants, overview):
        app.include_router(module.router, responses=middleware.DOCUMENTED)

    @app.get("/healthz", tags=["overview"], openapi_extra={"security": []})
    async def get_health() -> dict[str, str]:
        """Whether the server answers. It asks no store, so an outage doesn't get it restarted."""
        return {"state": "ready"}

    @app.get("/", include_in_schema=False)
    async def console() -> FileResponse:
        return FileResponse(CONSOLE / "index.html")

    app.mount("/console", StaticFiles(directory=CONSOLE))
    app.add_middleware(Middleware, tokens=tokens)
    if origins := client.aio.settings.cors_origins:  # Outermost: a preflight has no token.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins.split(","),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Content-Disposition", "Link", "X-Request-Id", "X-Should-Retry"],
        )
    middleware.install(app)
    return app


GRACE_SECONDS = 5


def run(client: Client, tokens: Tokens, listener: socket.socket, ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    # It stays up, so its index catches up in the background, as a worker's does.
    client.aio.connection.catch_up_seconds = 0
    app = create_app(client, tokens)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            gc.freeze()
            gc.set_threshold(10_000)
            ready()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.state.streams.stop()
            await super().shutdown(sockets)

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # FastAPI causes it, and hides it, except for records such as ours that are built on first use.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    allow_many_files()
    with suppress(Unavailable):
        client.tasks(limit=1)  # Opens the archive, which would slow the first request.
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than a proxy's, so that the proxy closes first.
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    with ExitStack() as cleanup:
        if client.settings.inbox:
            cleanup.enter_context(watching(client, client.settings.inbox))
        Server(config).run([listener])
