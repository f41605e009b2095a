"""Undo, pins and parallel edits, on two capability workers."""

import json
import subprocess
import sys

import pytest
from redis import Redis

from chordal import Conflict, InvalidInput, TaskFailed
from chordal.interfaces import conversation
from chordal_capabilities.workspace.versions import MAX_KEPT_BYTES
from chordal_workers.testing.cluster import Cluster, until
from chordal_workers.testing.model import call, results
from support import samples

NAMES = "write_file edit_file read_file run_command create_checkpoint undo_last_change pin_file"
NAMES += " unpin_file undo_task scribe send_mail"
PROJECT = """
capabilities: [sample_tools]
policy: {autonomy: proactive, tenants_share_files: true, allow: [run_command, scribe, send_mail]}
agents: {scribe: {description: Writes files., capabilities: [write_file]}}
"""
sandboxed = pytest.mark.needs(sandbox="bubblewrap")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    files = samples.FILES | {"chordal.yaml": PROJECT}
    with Cluster(tmp_path_factory.mktemp("undo"), files) as cluster:
        second = cluster.worker("capabilities")
        cluster.start_as_one()
        second.ready()
        yield cluster


class Place:
    """A folder of the workspace for one test."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.path = cluster, name, cluster.project / name
        self.path.mkdir()
        self.count = 0

    def __truediv__(self, name):
        return self.path / name

    def call(self, capability, path, **arguments):
        return call(capability, path=f"{self.name}/{path}", **arguments)

    def write(self, path, content):
        return self.call("write_file", path, content=content)

    def sh(self, command):
        return call("run_command", command=f"cd {self.name} && {command}")

    def submit(self, *replies, **fields):
        self.count += 1
        prompt = f"{self.name} {self.count}."
        return self.cluster.submit(prompt, *replies, capabilities=NAMES.split(), **fields)

    def run(self, *replies, **fields):
        return self.cluster.client.result(self.submit(*replies, **fields), 90)

    def undo(self, result):
        return conversation.undo(self.cluster.client, result["id"])

    def state(self):
        def content(path):
            return path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()

        return {
            str(path.relative_to(self.path)): (path.lstat().st_mode, content(path))
            for path in self.path.rglob("*")
        }


@pytest.fixture
def here(cluster, unique):
    return Place(cluster, unique)


def test_parallel_edits_of_one_file_all_last(here):
    (here / "a").write_text(original := "".join(f"<{n}>\n" for n in range(30)))
    edits = [here.call("edit_file", "a", old_text=f"<{n}>", new_text=f"[{n}]") for n in range(30)]
    task = here.run(edits)
    assert (here / "a").read_text() == "".join(f"[{n}]\n" for n in range(30))
    assert here.undo(task).whole
    assert (here / "a").read_text() == original


def test_an_edit_of_a_protected_file_is_held_with_its_diff(here, cluster):
    (here / "chordal.yaml").write_text("one\ntwo\n")
    edit = here.call("edit_file", "chordal.yaml", old_text="two", new_text="2")
    task = here.submit(edit, call("undo_last_change"))
    (hold,) = cluster.holds(task)
    assert hold.preview.endswith(" one\n-two\n+2\n")
    cluster.client.approve(hold.id)
    (hold,) = cluster.holds(task)
    assert (hold.capability, hold.preview) == (
        "undo_last_change",
        f"Restore {here.name}/chordal.yaml",
    )
    with pytest.raises(Conflict, match="still held"):
        here.undo({"id": task})
    cluster.client.cancel(task)
    assert here.undo({"id": task}).whole
    assert (here / "chordal.yaml").read_text() == "one\ntwo\n"


def test_the_report_names_the_calls_that_undo_cannot_take_back(here):
    undone = here.undo(here.run(here.write("a", "x"), call("send_mail", to="ops")))
    assert undone.report.endswith("stands: send_mail") and not (here / "a").exists()


def test_the_command_undoes_from_elsewhere_and_can_be_taken_back(here, cluster, tmp_path):
    (here / "kept").write_bytes(b"\xff\0old")
    (here / "kept").chmod(0o640)
    before = here.state()
    task = here.run([here.write("kept", "new"), here.write("a/b/made", "x")], tenant="acme")
    after = here.state()

    def chordal(*words):
        command = [sys.executable, "-m", "chordal_workers", "undo", *words]
        done = subprocess.run(command, cwd=tmp_path, env=cluster.environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    assert f"Remove {here.name}/a/b/made\n" in chordal(task["id"][:8], "--dry-run")
    assert here.state() == after
    undone = json.loads(chordal(task["id"], "--json", "--by", "ops"))
    assert here.state() == before
    assert [each.by for each in cluster.client.task(undone["id"]).decisions.values()] == ["ops"]
    again = here.undo(task)
    assert again.report.startswith("Nothing to undo") and undone["changed"] and not again.changed
    assert here.undo(undone).whole
    assert here.state() == after


def test_a_subtasks_changes_are_undone_with_its_parents(here, cluster):
    prompt = cluster.model.script(f"Write in {here.name}!", here.write("a", "2"))
    task = here.run(here.write("a", "1"), call("scribe", prompt=prompt), here.write("b", "1"))
    assert (here / "a").read_text() == "2"
    assert here.undo(task).whole
    assert here.state() == {}


def test_undo_stops_at_what_someone_else_changed(here):
    (here / "a").write_text("0")
    task = here.run([here.write("a", "1"), here.write("b", "1"), here.write("new/c", "1")])
    (here / "a").write_text("mine")
    (here / "new/mine").touch()
    undone = here.undo(task)
    assert not undone.whole
    assert f"{here.name}/a: someone else has changed it since" in undone.report
    assert f"{here.name}/new: it holds other files" in undone.report
    assert sorted(here.state()) == ["a", "new", "new/mine"]
    assert (here / "a").read_text() == "mine"


def test_a_task_goes_back_step_by_step_or_to_a_checkpoint(here):
    seen = []

    def then(reply):
        return lambda request: seen.append((here / "a").read_text()) or reply

    back, to_mark = call("undo_last_change"), call("undo_last_change", checkpoint="safe")
    steps = [call("create_checkpoint", name="safe"), *(here.write("a", text) for text in "123")]
    steps += [back, back, here.write("a", "4"), to_mark, call("undo_last_change", checkpoint="x")]
    task = here.run(here.write("a", "0"), *map(then, steps))
    assert "".join(seen) == "001232140"
    assert (here / "a").read_text() == "0"
    assert "no checkpoint 'x'. It has: 'safe'" in task["output"]
    assert here.undo(task).whole
    assert here.state() == {}


def test_no_model_or_other_tenant_can_undo_a_task(here, cluster):
    ids = [here.run(here.write("a", "1"), tenant="acme")["id"]]
    assert "Only a person" in here.run(call("undo_task", tasks=ids), tenant="acme")["output"]
    assert "no change to undo" in here.run(call("undo_last_change"), tenant="acme")["output"]
    theirs = here.run(call("undo_task", tasks=ids), tenant="other", context={"undo": ids})
    assert "has no checkpoints" in theirs["output"]
    assert (here / "a").exists()
    assert not here.undo(theirs).whole
    with pytest.raises(TaskFailed, match="has no checkpoints"):
        conversation.preview_undo(cluster.client, theirs["id"])


def test_forgetting_a_tenant_erases_its_checkpoints(here, cluster):
    key = f"chordal:checkpoints:{here.run(here.write('a', '1'), tenant=here.name)['id']}"
    redis = Redis.from_url(cluster.redis.url).execute_command
    assert redis("EXISTS", key)
    cluster.client.forget(here.name)
    assert not redis("EXISTS", key)


@sandboxed
def test_what_commands_changed_is_undone(here):
    for name in ("edited", "gone", "moved/inner", "mode", "turned", "same"):
        (here / name).parent.mkdir(exist_ok=True)
        (here / name).write_text(name)
    (here / "link").symlink_to("edited")
    before = here.state()
    task = here.run(
        here.sh("echo x >> edited; rm gone; mv moved there; chmod 700 mode; touch same"),
        here.write("edited", "again"),
        here.sh("rm turned; mkdir -p turned/d; echo > turned/d/f; ln -sf /etc link; rm edited"),
    )
    assert here.state().keys() >= {"there/inner", "turned/d/f"}
    undone = here.undo(task)
    assert undone.whole, undone.report
    assert here.state() == before


@sandboxed
def test_undo_says_what_it_has_no_copy_of_and_destroys_nothing(here):
    (here / "big").write_bytes(b"x" * (MAX_KEPT_BYTES + 1))
    undone = here.undo(here.run(here.sh("mv big moved")))
    assert not undone.whole
    assert "big: no copy of its earlier content" in undone.report
    assert (here / "moved").exists()


@sandboxed
def test_a_command_is_not_charged_with_another_tasks_work(here, cluster):
    slow = here.submit(here.sh("touch began; until [ -e written ]; do sleep 0.02; done"))
    until((here / "began").exists)
    here.run(here.write("written", "theirs"))
    assert here.undo(cluster.client.result(slow, 90)).whole
    assert [*here.state()] == ["written"]

    slow = here.submit(here.sh("touch began; until [ -e other ]; do sleep 0.02; done"))
    until((here / "began").exists)
    here.run(here.sh("touch other"))
    assert "another task was at work" in here.undo(cluster.client.result(slow, 90)).report
    assert (here / "other").exists()


def test_a_pinned_file_stays_current_until_unpinned(here, cluster):
    (here / "a").write_text("one")
    shown = []

    def then(reply, action=lambda: None):
        def answer(request):
            note = request["messages"][-1]["content"].partition("<system-note>\n")[2]
            assert not results(request)[0].startswith("Error")
            shown.append(note.splitlines()[-3:-1])
            action()
            return reply

        return answer

    nothing = call("create_checkpoint", name="any")
    here.run(
        [here.call("pin_file", "a"), here.write("a", "two")],
        then(here.call("edit_file", "a", old_text="two", new_text="```")),
        then(nothing, lambda: (here / "a").write_text("by hand")),
        then(nothing, (here / "a").unlink),
        then([here.call("unpin_file", "a"), here.write("a", "three")]),
        then("done"),
    )
    assert shown[:3] == [["two", "```"], ["```", "````"], ["by hand", "```"]]
    assert "does not exist" in "".join(shown[3])
    assert shown[4][0].endswith("no longer apply.")
    assert "\nthree\n" in conversation.pinned(cluster.client, [f"{here.name}/a"])
    with pytest.raises(InvalidInput, match="hidden"):
        conversation.pinned(cluster.client, [".env"])
