"""The embedded stack starts, ends and recovers with real processes."""

import os
import stat
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis

from chordal import Settings, Unavailable
from chordal_workers.embedded import head_start, join
from chordal_workers.embedded.keeper import redis_service
from chordal_workers.redis_server import bundled, installed
from chordal_workers.testing.cluster import until
from chordal_workers.testing.model import call


def test_a_held_task_outlives_its_stack_and_carries_on_once_approved(shell):
    shell.model.script("save", call("write_file", path="a.txt", content="mine"))
    (hold,) = shell.json("run", "save", "-c", "write_file", code=3)["holds"]
    assert not shell.processes()
    assert stat.S_IMODE(shell.home.stat().st_mode) == 0o700

    _, error = shell("approve", hold["id"], code=2, OPENAI_BASE_URL="", OPENAI_API_KEY="")
    assert "Nothing was decided" in error

    edited = '{"path": "b.txt", "content": "theirs"}'
    decision = shell.json("approve", hold["id"], "--arguments", edited, "--by", "ops")
    assert (decision["by"], decision["task"]["state"]) == ("ops", "succeeded")
    assert [file.read_text() for file in shell.project.iterdir()] == ["theirs"]
    assert not shell.processes()


def test_approving_a_subtasks_hold_carries_its_parent_on_too(shell):
    agents = "agents: {lead: {capabilities: [scribe]}, scribe: {capabilities: [write_file]}}"
    (shell.project / "chordal.yaml").write_text(agents)
    shell.model.script("delegate", call("scribe", prompt="save"), "All done.")
    shell.model.script("save", call("write_file", path="a.txt", content="mine"), "Saved.")
    out, _ = shell("run", "delegate", "-a", "lead", "--tenant", "acme", code=3)
    assert 'write_file needs approval (tenant "acme")' in out
    assert shell("approve", out.split()[-1])[0] == "All done.\n"


def test_commands_that_start_together_share_a_stack_that_ends_when_they_are_killed(shell):
    release = threading.Event()
    shell.model.default = lambda _: release.wait() and "late"
    shell.cleanup.callback(release.set)
    commands = [shell.start("run", "wait", "--search", "0") for _ in range(2)]
    until(lambda: len(shell.model.requests) == 2)
    servers = [process.exe() for process in shell.processes() if "-server" in process.name()]
    assert servers == [str(Path(installed() or bundled()).resolve())]
    for command in commands:
        command.kill()
    until(lambda: not shell.processes())


def test_a_module_that_cannot_be_imported_stops_the_command(shell):
    (shell.project / "chordal.yaml").write_text("capabilities: [tools]\n")
    (shell.project / "tools.py").write_text("\n1 / 0\n")
    _, error = shell("run", "hello", code=2)
    assert "ZeroDivisionError" in error and "tools.py, line 2" in error
    assert not shell.processes()


def test_a_command_that_ends_while_redis_is_starting_leaves_nothing(shell, monkeypatch):
    monkeypatch.chdir(shell.project.parent)
    monkeypatch.setenv("CHORDAL_HOME", str(shell.home))
    with head_start():
        until((shell.home / "stack" / "redis.keeper").exists)
    assert [process.pid for process in shell.processes()] == [os.getpid()]


def test_redis_keeps_its_address_and_data_whichever_of_its_processes_is_killed(shell):
    settings = Settings.load(home=shell.home)
    with join(settings, workers=False) as url, redis.Redis.from_url(url, retry=None) as client:
        client.set("kept", "yes")
        for generations in range(3):  # The server, the process that runs it, and their keeper.
            (server,) = shell.processes()
            assert urlsplit(url).password not in " ".join(server.cmdline())
            [server, *server.parents()][generations].kill()
            until(lambda old=server: shell.processes() not in ([], [old]) and _answers(client))
    assert not shell.processes()
    with join(settings, workers=False) as again, redis.Redis.from_url(again) as client:
        assert (again, client.get("kept")) == (url, b"yes")


def test_members_that_come_as_others_go_always_get_a_working_redis(shell):
    settings = Settings.load(home=shell.home)

    def come_and_go():
        for _ in range(4):
            with join(settings, workers=False) as url, redis.Redis.from_url(url) as client:
                counts.append(client.incr("visits"))

    counts = []
    threads = [threading.Thread(target=come_and_go) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(counts) == list(range(1, 13))
    assert not shell.processes()


def _answers(client):
    try:
        return client.get("kept") == b"yes"
    except redis.ConnectionError:
        return False


def test_a_project_keeps_the_redis_that_it_began_with(tmp_path, monkeypatch):
    def begin(name, version):
        for folder in ("bin", "stack"):
            (tmp_path / name / folder).mkdir(parents=True)
        program = tmp_path / name / "bin" / "redis-server"
        program.write_text(f"#!/bin/sh\necho Redis server v={version}")
        program.chmod(0o700)
        monkeypatch.setenv("PATH", str(program.parent))
        redis_service(tmp_path / name)
        program.unlink()
        monkeypatch.setenv("PATH", str(Path(bundled()).parent))
        return tmp_path / name

    redis_service(begin("too old", "6.0.16"))
    with pytest.raises(Unavailable, match="new/bin/redis-server, which is gone"):
        redis_service(begin("new", "8.0.2"))
