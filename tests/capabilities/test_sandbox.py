import json
import os
import socket
import sys
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from chordal import CallError, InvalidInput
from chordal.core.policy import Policy
from chordal.user_modules import import_user_module
from chordal_capabilities import sandbox
from chordal_capabilities.sandbox import Host, Sandbox
from chordal_capabilities.sandbox.proxy import Proxy, Response
from chordal_capabilities.sandbox.sandbox import backend
from chordal_workers.testing.cluster import until
from support.plugins import put, require_sandbox

KEY = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\n" + "b3Bl" * 17
TOKEN = "token-for-the-test-server"
FETCH = """
import urllib.request as web
try:
    print(web.urlopen(web.Request({!r}, data={!r})).read().decode())
except web.HTTPError as error:
    print(error.code, error.read().decode())
"""


@pytest.fixture(params=["bubblewrap", "landlock", "landlock of Linux 5.14"])
def start(request, load, tmp_path, monkeypatch):
    """Under each kind of sandbox, with the project file outside the workspace."""
    require_sandbox(kind := request.param.split()[0])
    if kind != request.param:  # The kernel then enforces only what the first Landlock could.
        monkeypatch.setattr("chordal_capabilities.sandbox.landlock.abi_version", lambda: 1)
    monkeypatch.setenv("CHORDAL_CONFIG", str(tmp_path / "project/chordal.yaml"))

    def start(**settings):
        section = {"sandbox": {"backend": kind, **settings}}
        put(tmp_path / "project/chordal.yaml", json.dumps(section))
        return load(sandbox)

    start.kind = kind
    return start


@pytest.fixture
def project(load, monkeypatch):
    """A workspace that holds the project, under bubblewrap."""
    require_sandbox()
    monkeypatch.setenv("CHORDAL_HOME", "var/state")
    put("chordal.yaml", "{}")
    put("var/state/password", "secret")
    return load(sandbox)


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
            reply = f"{self.command} {self.path} {self.headers['authorization']} {body}"
            seen.append(reply)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    seen = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.seen, server.address = seen, f"127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def running(marker):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if each.info["cmdline"] == ["sleep", marker]]


def test_a_command_works_in_the_workspace_and_its_failure_is_told(start):
    tools = start()
    put("in.txt", "b\na\n")
    assert tools("run_command", command="sort in.txt | tee out.txt") == "a\nb\n"
    assert Path("out.txt").read_text() == "a\nb\n"
    assert tools("run_command", command="echo no >&2; exit 3") == "no\n[Exit code 3.]"
    assert tools("run_command", command="yes | head -1; cat; mktemp >/dev/null") == "y\n"
    assert tools("run_python", code="import yaml\nprint(6 * 7)") == "42\n"
    assert "ZeroDivisionError" in tools("run_python", code="1 / 0")


def test_commands_get_the_workspaces_environment_only_if_it_is_active(project, load, monkeypatch):
    venv.create(".venv", symlinks=True)
    put(next(Path(".venv/lib").glob("*/site-packages")) / "theirs.py", "print('found')")
    assert "`.venv/bin/python`" in project("run_command", command="python -m theirs")
    assert project("run_command", command=".venv/bin/python -m theirs") == "found\n"
    monkeypatch.setenv("VIRTUAL_ENV", str(Path(".venv").absolute()))
    monkeypatch.setenv("PATH", str(Path(".venv/bin").absolute()), prepend=":")
    active = load(sandbox)
    assert active("run_command", command="python -m theirs") == "found\n"
    assert "Read-only" in active("run_command", command="touch .venv/bin/git")


def test_nothing_outside_the_workspace_is_reached(start, tmp_path, monkeypatch, server):
    monkeypatch.setenv("WORKER_VALUE", "secret")
    put(tmp_path / "outside.txt", "secret")
    put(tmp_path / "tools/data.txt", "shared")
    tools = start(read=[str(tmp_path / "tools")])
    Path("link").symlink_to(tmp_path / "outside.txt")
    shown = tools("run_command", command="cat ../outside.txt link ../tools/*; env")
    assert "secret" not in shown and "shared" in shown
    tools("run_command", command="echo x | tee ../outside.txt link ../new.txt ../tools/data.txt")
    assert (tmp_path / "outside.txt").read_text() == "secret"
    assert (tmp_path / "tools/data.txt").read_text() == "shared"
    assert not (tmp_path / "new.txt").exists()
    with socket.socket(socket.AF_UNIX) as local:
        monkeypatch.chdir(tmp_path)  # A socket's path must be short.
        local.bind("own.sock")
        local.listen()
        for family, address in ("INET", server.server_address), ("UNIX", "../own.sock"):
            code = f"import socket; socket.socket(socket.AF_{family}).connect({address!r})"
            assert "Error: [Errno" in tools("run_python", code=code)


def test_nothing_survives_a_command_or_its_cancellation(start):
    tools, marker = start(), f"600.{os.getpid()}"
    behind = f"sleep {marker} & setsid sleep {marker} & (nohup sleep {marker} >/dev/null &)"
    assert tools("run_command", command=f"{behind}; echo done") == "done\n"
    assert not running(marker)
    call = tools.call()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(tools, "run_command", call, command=f"{behind}; wait")
        until(lambda: len(running(marker)) == 3)
        call.stopped.set()
        assert "cancelled" in result.result()
    assert not running(marker)


def test_time_memory_and_output_are_limited(start):
    tools = start(memory_mb=100, output_bytes=100, processes=8)
    shown = tools("run_command", command="seq 100000")
    assert shown.startswith("1\n2\n") and shown.endswith("100000\n") and "588,795 bytes" in shown
    assert "more than 0.1 s" in tools("run_command", command="sleep 600", seconds=0.1)
    assert "MemoryError" in tools("run_python", code="bytearray(200 << 20)")
    hog = "python -c 'import time; x = b\"x\" * (60 << 20); time.sleep(600)'"
    assert "100 MB of memory" in tools("run_command", command=f"{hog} & {hog}")


def test_the_proxy_opens_named_hosts_and_keeps_their_credentials(start, server, monkeypatch):
    monkeypatch.setenv("API_TOKEN", TOKEN)
    api = {"url": f"http://{server.address}", "headers": {"Authorization": "Bearer ${API_TOKEN}"}}
    tools = start(hosts={"api.test": api})
    shown = tools("run_python", code=FETCH.format("http://api.test/a?b=1", b"text"))
    assert server.seen == [f"POST /a?b=1 Bearer {TOKEN} text"]
    assert shown == "POST /a?b=1 Bearer [redacted] text\n"
    refusal = tools("run_python", code=FETCH.format(f"http://{server.address}/", None))
    assert refusal.startswith("403 The sandbox can't reach")
    assert "Use http://api.test" in tools("run_python", code=FETCH.format("https://api.test", None))
    assert TOKEN not in tools("run_command", command="env")
    direct = f"import socket; socket.create_connection({server.server_address})"
    tools("run_python", code=direct + ".sendall(b'GET / HTTP/1.0\\r\\n\\r\\n')")
    assert len(server.seen) == 1
    first = {"method": "POST", "host": "api.test", "path": "/a?b=1", "status": 200}
    assert tools.notes[0] == ("requested", first)
    assert [data["status"] for _, data in tools.notes[1:3]] == [403, 403]


def test_a_host_without_credentials_can_be_tunnelled_to(start, server):
    code = f"""
import http.client, os
connection = http.client.HTTPConnection(os.environ["https_proxy"].removeprefix("http://"))
connection.set_tunnel({server.address!r})
connection.request("GET", "/through")
print(connection.getresponse().read().decode())"""
    assert start(hosts=[server.address])("run_python", code=code) == "GET /through None \n"


def test_a_plug_in_can_answer_and_refuse_requests_and_leave_out_the_workspace(start, server):
    def intercept(request, forward):
        if request.method != "GET":
            raise CallError("Reads only.")
        return Response(200, b"cached") if request.path == "/known" else forward(request)

    put(".env", "secret")
    proxy = Proxy({"api.test": Host(url=f"http://{server.address}")}, intercept)
    requests = [("known", None), ("other", None), ("other", b"x")]
    code = "".join(FETCH.format(f"http://api.test/{path}", data) for path, data in requests)
    code += f"import os; print(os.access({str(Path.cwd() / '.env')!r}, os.W_OK) and open('.env'))"
    box = Sandbox.of(start().setup)
    finished = box.run([sys.executable, "-"], input=code.encode(), proxy=proxy, workspace=False)
    assert finished.output.startswith("cached\nGET /other None \n403 Reads only.")
    assert server.seen == ["GET /other None "]


def test_hidden_files_stay_hidden_at_any_depth_and_whenever_they_appear(project):
    put(".env", "secret")
    assert project("run_command", command="ls") == "chordal.yaml\nvar\n"
    put("a/b/.env.local", "secret")
    put("a/.ssh/config", "secret")
    put("notes.txt", "plain")
    assert project("run_command", command="cat notes.txt") == "plain"
    put("notes.txt", f"secret\n{KEY}")
    os.link(".env", "twin")
    for command in ("mv var moved; mv a/b a/c; rm -r .env a; echo x >.env", "grep -rs secre ."):
        assert "secret" not in project("run_command", command=command)
    for path in (".env", "a/b/.env.local", "a/.ssh/config", "var/state/password"):
        assert Path(path).read_text() == "secret"
    move = "import os; open('one', 'w'); os.rename('one', 'a/b/two'); print('moved')"
    assert project("run_python", code=move) == "moved\n"


def test_protected_files_can_be_read_and_not_changed(project, monkeypatch):
    files = ["own_tools.py", "own_lib/data.py", "sub/.git/config", "sub/chordal.yaml", "rules.yaml"]
    for path in files:
        put(path, "def later():\n    import own_lib\n")
    Path("sub/deep").mkdir()
    Path("sub/deep/chordal.yaml").symlink_to("../../rules.yaml")
    monkeypatch.delitem(sys.modules, "own_tools", raising=False)
    import_user_module(project.setup.project.folder, "own_tools", "a test")
    try:
        assert "import own_lib" in project("run_command", command="cat own_tools.py")
        names = " ".join([*files, "chordal.yaml"])
        project("run_command", command=f"echo x | tee {names}; mv sub moved; rm -rf ./*")
    finally:
        del sys.modules["own_tools"]
    assert all("own_lib" in Path(path).read_text() for path in [*files, "sub/deep/chordal.yaml"])
    assert Path("chordal.yaml").read_text() == "{}"


def test_protected_paths_that_a_command_makes_are_set_aside(start, monkeypatch):
    tools = start()
    monkeypatch.syspath_prepend(Path.cwd())
    put("app/main.py")
    tools.setup.protected.append(Path.cwd() / "spool/inbox")
    made = [
        "a/b/chordal.yaml",
        "a/.git/config",
        ".env",
        "brotli.py",
        "x.dist-info/entry_points.txt",
    ]
    made += ["json/__init__.py", "spool/inbox/task.txt", "app/__pycache__/main.pyc"]
    script = "".join(f"mkdir -p $(dirname {path}); echo x >{path}; " for path in made)
    shown = tools("run_command", command=script + "touch app/more.py notes.txt; chmod 100 a/b")
    assert not [path for path in made if Path(path).exists()]
    assert Path("brotli.py.refused").read_text() == "x\n" and "brotli.py" in shown
    assert Path("app/more.py").exists() and Path("notes.txt").exists()
    assert tools.notes[0][0] == "set_aside"


def test_scripts_are_ordinary_files_also_in_a_folder_named_as_a_standard_module(project):
    put("code/main.py")
    script = "echo 'print(1)' | tee new.py code/new.py >code/main.py; python new.py"
    assert project("run_command", command=script) == "1\n"
    assert "code/__init__.py" in project("run_command", command="touch code/__init__.py")
    assert "edit_file" in project("run_command", command="sed -i s/a/b/ chordal.yaml")


def test_git_changes_repositories_only_in_a_command_that_was_approved_for_it(project):
    require_sandbox("bubblewrap", "git")
    approved = project.call(approved_by="ops")
    assert project.ask("run_command", command="mkdir sub && cd sub && git init")
    assert not project.ask("run_command", command="git status")
    assert "removed: unasked/.git" in project("run_command", command="git init -q unasked")
    assert ".refused" in project("run_command", approved, command="mkdir -p unseen/.git")
    assert "succeeded" in project("run_command", approved, command="git init -q; git init -q sub")
    commit = "git -C sub commit -q --allow-empty -m First"
    assert "git_commit" in project("run_command", command=commit)
    assert project("run_command", approved, command=f"{commit}; git -C sub log --format=%s") == (
        "First\n"
    )
    project("run_command", approved, command="echo A= >sub/.env.example; git -C sub add -A")
    put("sub/.env.example", "A=")
    assert "git_diff" in project("run_command", command="git -C sub diff")
    project.setup.protected.append(Path.cwd() / "sub")
    project("run_command", approved, command="git config a.b c; touch .git/hooks/new sub/new")
    assert "[a]" not in Path(".git/config").read_text()
    assert not Path(".git/hooks/new").exists() and not Path("sub/new").exists()


def test_landlock_refuses_a_workspace_that_it_can_not_guard(load):
    require_sandbox("landlock")
    put("chordal.yaml", "sandbox: {backend: landlock}")
    tools = load(sandbox)
    for attempt in (tools, tools.ask):
        with pytest.raises(CallError, match=r"own files.*chordal\.yaml.*CHORDAL_WORKSPACE"):
            attempt("run_command", command="touch ran")
    assert not Path("ran").exists()


def test_an_approved_git_init_does_not_bar_later_commands(start):
    tools = start()
    tools("run_command", tools.call(approved_by="ops"), command="git init -q sub")
    assert tools("run_command", command="echo on") == "on\n"


def test_without_a_sandbox_nothing_runs_and_nobody_is_asked(load, monkeypatch):
    put("chordal.yaml", "sandbox: {backend: bubblewrap}")
    monkeypatch.setenv("PATH", "")
    backend.cache_clear()
    tools = load(sandbox)
    for attempt in (tools, tools.ask):
        with pytest.raises(CallError, match="apt install bubblewrap"):
            attempt("run_command", command="true")
    with pytest.raises(CallError, match="no sandbox"):
        sandbox.check(tools.setup.settings, tools.setup.project)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("hosts: [https://api.example.com]", "line 2.*no scheme"),
        ("hosts: {a.test: {headers: {A: '${UNSET_NAME}'}}}", "line 2.*UNSET_NAME"),
        ("read: [missing]", "line 2.*missing"),
    ],
)
def test_wrong_settings_name_their_line(load, section, words):
    put("chordal.yaml", f"sandbox:\n  {section}")
    with pytest.raises(InvalidInput, match=words):
        load(sandbox)


def test_rules_allow_only_plain_commands_and_deny_any_part(load):
    command = load(sandbox).setup.capabilities["run_command"]

    def actions(policy, *lines):
        covering = [
            lambda text, line=line: command.covers(text, {"command": line}) for line in lines
        ]
        return {policy.rule(command.definition, None, covers).action for covers in covering}

    narrow = Policy(allow=["run_command(git status)"])
    assert actions(narrow, "git status", " git  'status' -s *.py\n", "git status 'a;$b'") == {
        "allow"
    }
    assert actions(
        narrow,
        *("git status && touch x", "git status $(id)", "git status `id`", 'git status "$(id)"'),
        *("git status\ntouch x", "git status >x", "git status <(id)", "git status | sh"),
        *("git statusx", "./git status", "A=1 git status", "git status '", "git", ""),
        *("git status #'\ntouch x #'", "git status $'\\'' ; touch x #'", "git status &"),
    ) == {"ask"}
    wide = Policy(allow=["run_command"], deny=["run_command(rm)", "run_command(git push)"])
    assert actions(wide, "ls *.py | wc -l", "git status; make >log", "rmdir x") == {"allow"}
    assert actions(
        wide, "rm x", "ls && rm x", "/bin/rm x", "A=1 'r'm x", "(git push)", "ls\nr\\\nm x", "rm $A"
    ) == {"deny"}
    assert actions(
        wide,
        *("xargs rm", "sh -c 'rm x'", "git -C . push", "$A x", "/bin/r? x", "rm 'x", "echo x | sh"),
        *("if true; then rm x; fi", ">log rm x", "git pu{sh,}", "ls #'\nrm x #'"),
    ) == {"ask"}
