import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis

from chordal import Call, CallError, Project, Result, Settings, Setup, Unavailable
from chordal_capabilities import files, undo
from chordal_capabilities.sandbox import Sandbox
from chordal_capabilities.workspace import Workspace, checkpoints
from chordal_capabilities.workspace.checkpoints import Work
from chordal_workers.testing.cluster import until


@pytest.fixture
def setup(tmp_path, monkeypatch, redis_server):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    settings = Settings.load(redis_url=redis_server.url, home=tmp_path / "home")
    setup = Setup(settings, Project.load(settings))
    with setup.cleanup:
        files.load(setup)
        undo.load(setup)
        yield setup


def write(setup, task, path, content="new"):
    setup.capabilities["write_file"].run(Call(task_id=task), {"path": path, "content": content})


def undo_task(setup, task):
    call = Call(task_id="undoing", context={"undo": [task]}, approved_by="ops")
    return setup.capabilities["undo_task"].run(call, {"tasks": [task]})


def test_the_oldest_make_room_and_undo_says_so(setup, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 100_000)
    root, old = setup.settings.workspace, os.urandom(30_000)
    for task in "abcdef":
        (root / task).write_bytes(old)
        write(setup, task, task)
    store = Workspace(setup).checkpoints
    assert [task for task in "abcdef" if store.of([task])[0]] == [*"def"]
    write(setup, "a", "later")
    result = undo_task(setup, "a")
    assert result.error and "dropped to make room" in result.content
    assert not undo_task(setup, "f").error
    assert (root / "f").read_bytes() == old


def test_an_accepted_task_can_write_while_redis_is_full(setup, redis_server):
    with Redis.from_url(redis_server.url) as redis:
        redis.config_set("maxmemory", 1)
    write(setup, "a", "made")
    assert (setup.settings.workspace / "made").read_text() == "new"
    assert not undo_task(setup, "a").error
    assert not (setup.settings.workspace / "made").exists()


def test_a_command_that_lost_its_worker_is_reported(setup):
    store = Workspace(setup).checkpoints
    checkpoint = store.new(Call(task_id="a", capability="run_command"), open=True)
    store.begin(checkpoint, Work("a", checkpoint.id), 60)
    result = undo_task(setup, "a")
    assert result.error and "what run_command changed" in result.content


def test_what_git_changed_is_left_to_git(setup):
    file = setup.settings.workspace / "checked out"
    (recorded,) = Sandbox.of(setup).around
    with recorded(Sandbox.of(setup), Call(task_id="a"), True):
        file.touch()
    result = undo_task(setup, "a")
    assert result.error and "Git changed it" in result.content
    assert file.exists()


def test_a_task_without_pins_does_not_read_its_journal(setup):
    call = Call(task_id="a", used=("write_file",), journal=lambda: pytest.fail("it was read"))
    assert [hook.after_call(call, Result("x")) for hook in setup.hooks] == [Result("x")]


def test_the_first_format_is_read_and_a_later_one_refused(setup):
    root = setup.settings.workspace
    (root / "made").mkdir()
    stored = {"format": 1, "task": "a", "tenant": None, "workspace": str(root), "id": "1"}
    stored |= {"capability": "write_file", "files": [["made", None, ["folder", None, ""], ""]]}

    def undo_stored(**changed):
        packed = zlib.compress(json.dumps(stored | changed).encode())
        redis = Redis.from_url(setup.settings.redis_url)
        redis.hset("chordal:checkpoints:a", mapping={"at:1": packed, "order:1": 1})
        return undo_task(setup, "a")

    with pytest.raises(CallError, match="has format 2"):
        undo_stored(format=2)
    with pytest.raises(CallError, match="made in /elsewhere"):
        undo_stored(workspace="/elsewhere")
    assert undo_stored().content == "Removed made/"


def test_one_tenant_cannot_push_out_the_checkpoints_of_another(setup, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 100_000)
    for task, tenant in zip("abcdef", ["quiet", *["busy"] * 5], strict=True):
        workspace = Workspace(setup, tenant)
        (workspace.root / "file").write_bytes(os.urandom(30_000))
        workspace.write(Call(task_id=task, tenant=tenant), "file", b"new")
    assert [task for task in "abcdef" if workspace.checkpoints.of([task])[0]] == [*"aef"]


def test_a_tenants_change_to_the_projects_workspace_is_undone_there(setup):
    Workspace(setup).write(Call(task_id="a", tenant="acme"), "made", b"while it was shared")
    call = Call(task_id="undoing", tenant="acme", context={"undo": ["a"]}, approved_by="ops")
    assert setup.capabilities["undo_task"].run(call, {"tasks": ["a"]}).content == "Removed made"
    assert not (setup.settings.workspace / "made").exists()


def test_a_files_lock_stops_only_that_files_writes_and_whoever_needs_the_whole_workspace(
    setup, monkeypatch
):
    class Unshared(dict):
        """Each thread then polls Redis, as if it were on a worker of its own."""

        def setdefault(self, _, lock):
            return lock

    def blocked(action):
        (call := Call(task_id="b")).stopped.set()  # It gives up where it would wait.
        try:
            action(call)
        except CallError as error:
            assert "stopped before it wrote" in str(error)
            return True
        return False

    def writing(path, content=b""):
        return lambda call: workspace.write(call, path, content)

    monkeypatch.setattr(checkpoints, "_thread_locks", Unshared())
    workspace, holder = Workspace(setup), Call(task_id="a")
    with ThreadPoolExecutor() as threads, workspace.checkpoints.lock(holder, "held"):
        assert blocked(writing("held")) and blocked(writing("HELD"))
        assert blocked(writing("new/file")) and blocked(writing("other", lambda: b""))
        assert not blocked(writing("other"))
        waiting = threads.submit(writing("new/file"), holder)
        until(lambda: blocked(writing("other")))  # Later writes queue behind it.
        assert not waiting.done()
    waiting.result()
    assert not blocked(writing("held"))


def test_the_lock_of_a_lost_worker_runs_out_and_cannot_be_renewed(setup):
    workspace = Workspace(setup)
    with workspace.checkpoints.lock(Call(task_id="a")) as lease:
        lease.renew()
        with Redis.from_url(setup.settings.redis_url) as redis:
            (key,) = redis.keys("*locks*")
            redis.zincrby(key, -checkpoints.LOCK_SECONDS - 1, redis.zrange(key, 0, 0)[0])
        write(setup, "b", "file")
        with pytest.raises(Unavailable, match="ran out"):
            lease.renew()
