"""The containers that the chart and the Compose file declare, run as local processes.

Only what a container runtime would supply is replaced: addresses, ports and mounted folders.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from base64 import b64decode
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from urllib.parse import quote

import psycopg
from psycopg import sql

from chordal.client import Client
from chordal.config.settings import Settings
from chordal_workers.redis_server import free_port
from chordal_workers.testing.cluster import Process, until
from support.kubernetes import ROOT, of_kind, run
from support.programs import require

PASSWORDS = (
    "REDIS_PASSWORD",
    "POSTGRES_PASSWORD",
    "QDRANT_API_KEY",
    "FLOWER_PASSWORD",
    "API_TOKEN",
)
SHARED = ("workspace", "tenants")


@dataclass
class Container:
    command: list[str]
    environment: dict[str, str]
    ready: list[str] | None
    live: list[str] | None = None
    shared: list[str] = field(default_factory=list)
    """Mounted folders that are not the container's own."""
    files: dict[str, str] = field(default_factory=dict)


def from_chart(objects):
    """The containers by component, and the component behind each address."""
    (secret,) = of_kind(objects, "Secret").values()
    secrets = {(secret["metadata"]["name"], key): value for key, value in secret["data"].items()}
    texts = of_kind(objects, "ConfigMap").get("project", {}).get("data")
    containers = {
        component: _from_pod(each["spec"]["template"]["spec"], secrets, texts)
        for component, each in of_kind(objects, "Deployment", "StatefulSet", "Job").items()
    }
    addresses = {}
    for service in of_kind(objects, "Service").values():
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        component = service["spec"]["selector"]["app.kubernetes.io/component"]
        for host in (name, f"{name}.{namespace}.svc"):
            addresses[f"{host}:{service['spec']['ports'][0]['port']}"] = component
    return containers, addresses


def _from_pod(pod, secrets, texts):
    (container,) = pod["containers"]
    environment = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], text)

    def probe(name):
        declared = container.get(name, {})
        if http := declared.get("httpGet"):
            url = f"http://127.0.0.1:{http['port']}{http['path']}"
            return ["curl", "--fail", "--noproxy", "*", url]
        return declared.get("exec", {}).get("command")

    for variable in container["env"]:
        if source := variable.get("valueFrom", {}).get("secretKeyRef"):
            environment[variable["name"]] = b64decode(
                secrets[source["name"], source["key"]]
            ).decode()
        else:
            environment[variable["name"]] = expand(variable["value"])
    mounts = container["volumeMounts"]
    return Container(
        [*map(expand, container.get("command", ()))],
        environment,
        probe("readinessProbe"),
        probe("livenessProbe"),
        [mount["mountPath"] for mount in mounts if mount["name"] in SHARED],
        {mount["mountPath"]: texts[mount["subPath"]] for mount in mounts if "subPath" in mount},
    )


def compose_config(folder, *options, **variables):
    """What Compose makes of the file, beside a .env file with these variables."""
    require("docker-compose")
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    command = ("docker-compose", *options, "config", "--format", "json")
    return json.loads(run(*command, cwd=folder, env={"PATH": os.environ["PATH"]}))


def from_compose(config):
    containers = {}
    for name, service in config["services"].items():
        volumes = service.get("volumes", ())
        containers[name] = Container(
            service.get("command") or [],
            {key: value for key, value in service["environment"].items() if value is not None},
            service["healthcheck"]["test"][1:] if "healthcheck" in service else None,
            shared=[each["target"] for each in volumes if each["source"] in SHARED],
            files={
                f"{each['target']}/{file.name}": file.read_text()
                for each in volumes
                if each["type"] == "bind"
                for file in Path(each["source"]).iterdir()
            },
        )
    return containers, {"redis:6379": "redis", "postgresql:5432": "postgresql"}


class Runtime:
    def __init__(self, folder, postgres, containers, addresses):
        require("redis-server", "redis-cli", "curl")
        self.folder = folder
        self.containers = containers
        self.ports = {6379: free_port(), 5555: free_port(), 8000: free_port()}
        self.processes = {}
        self._addresses = addresses
        self._postgres = postgres
        self._cleanup = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def create_database(self):
        """What PostgreSQL's image does with its variables."""
        given = self.containers["postgresql"].environment
        user, database = (sql.Identifier(given[f"POSTGRES_{name}"]) for name in ("USER", "DB"))
        with psycopg.connect(self._postgres.url(), autocommit=True) as connection:
            connection.execute(sql.SQL("CREATE DATABASE {}").format(database))
            password = sql.Literal(given["POSTGRES_PASSWORD"])
            connection.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(user, password))

    def _local(self, name, text):
        ports = {"redis": self.ports[6379], "postgresql": self._postgres.port}

        def address(match):
            return f"{match[1]}127.0.0.1:{ports[self._addresses[match[2]]]}"

        def folder(match):
            shared = match[0] in self.containers[name].shared
            path = self.folder / ("shared" if shared else name) / match[1]
            path.mkdir(parents=True, exist_ok=True)
            return str(path)

        if re.match(r"(redis|postgresql)://", text):
            return re.sub(r"(@|//)([\w.-]+:\d+)(?=/)", address, text)
        text = re.sub(r"\b(6379|5555|8000)\b", lambda match: str(self.ports[int(match[0])]), text)
        text = re.sub(r"(?<![\w/])/(tmp|state|workspace|tenants|project|data)\b", folder, text)
        return text.replace("0.0.0.0", "127.0.0.1")

    def environment(self, name):
        declared = self.containers[name].environment
        # No Qdrant server runs here, so the workers fall back on the embedded index.
        local = {
            key: self._local(name, text) for key, text in declared.items() if "QDRANT" not in key
        }
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "HOME": self._local(name, "/tmp"), **local}

    def start(self, name):
        container = self.containers[name]
        for path, text in container.files.items():
            file = Path(self._local(name, path))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        command = [self._local(name, part) for part in container.command]
        command += ["--bind", "127.0.0.1"] * (name == "redis")
        options = {"cwd": self._local(name, "/project"), "env": self.environment(name)}
        process = Process(command, self.folder / f"{name}-{token_hex(2)}.log", **options)
        self._cleanup.callback(process.stop)
        self.processes[name] = process
        return process

    def passes(self, name, probe="ready"):
        command = [self._local(name, part) for part in getattr(self.containers[name], probe)]
        return not subprocess.run(
            command, env=self.environment(name), capture_output=True
        ).returncode

    def up(self, *names):
        """Start them, and wait for the checks that they declare."""
        for name in names:
            self.start(name)
        for name in names:
            process = self.processes[name]
            self.wait(lambda n=name, p=process: p.poll() is not None or self.passes(n))
            assert process.poll() is None, process.log

    @staticmethod
    def wait(condition):
        """`until`, but it looks less often, since each probe starts processes."""
        until(lambda: condition() or time.sleep(0.15))

    def down(self, *names):
        for name in self.processes.keys() & names:
            self.processes.pop(name).stop()
            shutil.rmtree(self.folder / name)

    def redis_url(self):
        """For clients that are not ours."""
        password = quote(self.environment("redis")["REDISCLI_AUTH"], safe="")
        return f"redis://:{password}@127.0.0.1:{self.ports[6379]}/0"

    def client(self):
        given = self.environment("approvals")
        urls = {name: given[f"CHORDAL_{name.upper()}"] for name in ("redis_url", "database_url")}
        urls["redis_password"] = given.get("CHORDAL_REDIS_PASSWORD")
        settings = Settings.load(_env_file=None, home=self.folder / "client", **urls)
        return self._cleanup.enter_context(Client(settings))
