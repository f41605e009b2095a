"""`chordal up`."""

import re
import socket
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import typer

from chordal.client import Client
from chordal.config.settings import Settings
from chordal.core.errors import InvalidInput
from chordal.interfaces import pid_file
from chordal.interfaces.cli.output import Json, emit, say, write
from chordal.interfaces.cli.serve import configured, serve_slack
from chordal.interfaces.http import tokens
from chordal_workers import flower as flower_service
from chordal_workers.embedded import connected, pool_services, pools
from chordal_workers.embedded.membership import log_file
from chordal_workers.embedded.supervisor import Ready, Service, Supervisor, stop_signals
from chordal_workers.reloading import Reload, Reloader


def up(
    flower: Annotated[bool, typer.Option(help="Whether to run Flower.")] = True,
    flower_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="PORT", help="By default 5555, or any free one."),
    ] = None,
    slack: Annotated[
        bool, typer.Option(help="Whether to join Slack if its tokens are set.")
    ] = True,
    api_port: Annotated[
        int | None,
        typer.Option("--port", min=0, max=65535, metavar="N", help="The API's and the console's."),
    ] = None,
    reload: Reload = False,
    json: Json = False,
) -> None:
    """Run the three pools, the API, the console and Flower until stopped. Other commands of this
    project use them."""
    settings = Settings.load()
    known = tokens.load(settings)
    port = flower_service.choose_port(flower_port) if flower else None
    page = f"http://127.0.0.1:{port}" if port else None
    with ExitStack() as cleanup:
        reloader = cleanup.enter_context(Reloader(settings)) if reload else None
        listener = cleanup.enter_context(tokens.listen(tokens.HOST, api_port))
        served = tokens.facts(settings, listener)
        cleanup.enter_context(pid_file.announce(settings, {"flower": page, "api": served["api"]}))

        def join() -> Settings:
            return cleanup.enter_context(connected(settings, workers=True))

        joined = reloader.patiently(join) if reloader else join()
        workers = pool_services.services(settings) if settings.redis_url else []
        stages = [workers]  # Flower asks for the workers only once, so it comes after them.
        api = partial(_serve, joined, known, listener)
        stages.append([Service("API", api, log_file(settings.home, "api"))])
        if port:
            stages[-1].append(
                flower_service.service(joined, port, log_file(settings.home, "flower"))
            )
        if slack and configured():
            stages.append([_slack(joined)])
        supervisor, stops = Supervisor(retry=not reload), stop_signals()
        cleanup.callback(supervisor.stop)
        for services in stages:
            supervisor.add(services)
            while not (supervisor.ready or stops):
                if reloader and services is workers:
                    reloader.tend(supervisor, workers)
                elif supervisor.error:
                    raise InvalidInput(supervisor.error)
                supervisor.tend(0.05)
        if not stops:
            _greet(settings, joined.redis_url or "", page, served, json)
        while not stops:
            supervisor.tend(0.1)
            if reloader and workers:
                reloader.tend(supervisor, workers)
            elif reloader and reloader.changed():
                reloader.show(pools.renew(settings))
        say("Stopping. Running calls get a moment to end.")


def _slack(settings: Settings) -> Service:
    log = log_file(settings.home, "slack")
    return Service("Slack", lambda ready: serve_slack(settings, lambda: ready({})), log)


def _serve(settings: Settings, known: tokens.Tokens, listener: socket.socket, ready: Ready) -> None:
    from chordal.interfaces.http import app  # FastAPI is slow to import.

    with Client(settings) as client:
        app.run(client, known, listener, lambda: ready({}))


def _greet(
    settings: Settings, url: str, flower: str | None, served: dict[str, Any], json: bool
) -> None:
    if settings.redis_url:  # The user knows its password, and this output may be a log.
        url = re.sub(r"(://[^:/?]*):[^/?]*@", r"\1:PASSWORD@", url).partition("?")[0]
    logs = str(settings.home / "logs")
    if json:
        return emit({"state": "ready", "redis_url": url, "flower": flower, "logs": logs} | served)
    return write(
        "Chordal is ready. Ctrl-C stops it.\n\n"
        + tokens.directions(served)
        + (f"  Flower   {flower}, {flower_service.login(settings)}\n" if flower else "")
        + f"  Logs     {logs}\n\n"
        + _celery_client(settings, url)
    )


def _celery_client(settings: Settings, url: str) -> str:
    if settings.redis_prefix or url.startswith("sentinel"):
        lines = [
            "from chordal import celery_settings",
            "app, settings = Celery(set_as_current=False), celery_settings()",
            "app.conf.update(settings)",
            'app.backend_cls = settings["result_backend"]',
        ]
    else:
        lines = [
            f'url = "{url}"',
            "app = Celery(broker_read_url=url, broker_write_url=url, set_as_current=False)",
            "app.backend_cls = url",
        ]
    send = 'app.send_task("chordal.run", ["the prompt"], queue="chordal.tasks").get()'
    code = "".join(f"  {line}\n" for line in ("from celery import Celery", *lines, send))
    return f"From any Celery client:\n\n{code}"
