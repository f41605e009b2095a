import os
import subprocess
import sys
from pathlib import Path

import pytest

from chordal import Call, CallError, Settings, Setup
from chordal.config.project import Project
from chordal.core.policy import Policy
from chordal.user_modules import import_user_module
from chordal_capabilities import files
from chordal_capabilities.files.text import MAX_CHARS, MAX_ENTRIES
from chordal_capabilities.workspace import Workspace
from support.plugins import put

APPROVED = Call(approved_by="ops")
KEY = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\n" + "b3Bl" * 17


class Files:
    """The three capabilities, called as a worker calls them."""

    def __init__(self):
        settings = Settings.load()
        self.setup = Setup(settings, Project.load(settings))
        files.load(self.setup)
        self.writer = self.setup.capabilities["write_file"]

    def read(self, path, **lines):
        return self.setup.capabilities["read_file"].run(Call(), {"path": path, **lines})

    def list(self, path="."):
        return self.setup.capabilities["list_directory"].run(Call(), {"path": path})

    def write(self, path, content="new", call=None):
        return self.writer.run(call or Call(), {"path": path, "content": content})

    def ask(self, path):
        return self.writer.ask(Call(), {"path": path, "content": "new"})

    def preview(self, path, content="new"):
        return self.writer.preview(Call(), {"path": path, "content": content})


@pytest.fixture
def tools(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("CHORDAL_HOME", "var/state")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    return Files()


def assert_refused(tools, path, words):
    for action in (tools.read, tools.list, tools.ask, tools.preview):
        with pytest.raises(CallError, match=words):
            action(path)
    with pytest.raises(CallError, match=words):
        tools.write(path, call=APPROVED)


def assert_protected(tools, *paths):
    loosest = Policy(autonomy="proactive", allow=("*",))
    for path in paths:
        assert loosest.rule(tools.writer.definition, tools.ask(path)).action == "ask", path
        with pytest.raises(CallError, match="nobody approved"):
            tools.write(path)


def test_what_is_written_can_be_listed_and_read(tools):
    assert tools.list() == "[The directory is empty.]"
    assert tools.ask("notes/día 1.txt") is None
    tools.write("notes/día 1.txt", "uno\r\ndos")
    tools.write("a\nb", "")
    assert tools.list() == "'a\\nb'\nnotes/"
    assert tools.list("notes") == "día 1.txt"
    assert tools.read(str(Path("notes/día 1.txt").resolve())) == "uno\r\ndos"
    assert tools.read("a\nb") == ""


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_range_of_lines(tools, end):
    put("a", "\ufeff" + end.join("1234"))
    assert tools.read("a", end_line=1) == f"1{end}"
    assert tools.read("a", start_line=3, end_line=9) == f"3{end}4"
    with pytest.raises(CallError, match="ends at line 4"):
        tools.read("a", start_line=5)
    with pytest.raises(CallError, match="before start_line"):
        tools.read("a", start_line=2, end_line=1)


def test_large_files_and_folders_come_in_parts(tools):
    line = "x" * 99 + "\n"
    put("log", line * 1500)
    os.truncate("log", 2**40)
    assert tools.read("log") == line * 1000 + "[The file goes on. Read from start_line=1001.]"
    assert "too large" in tools.preview("log")
    for length in range(MAX_CHARS, MAX_CHARS + 4):
        put("wide", "y" * length + "\r\nnext")
        assert "Line 1 is cut" in tools.read("wide")
        assert tools.read("wide", start_line=2) == "next"
    for number in range(MAX_ENTRIES + 1):
        put(f"many/{number}")
    assert tools.list("many").endswith("[Only the first 1,000 of about 1,001 are listed.]")


def test_what_is_not_a_text_file_is_named_as_such(tools):
    for content in (b"\x89PNG\0", "é".encode("latin-1"), "a".encode("utf-16"), b"a\0"):
        put("odd", content)
        with pytest.raises(CallError, match="is binary, or text in another encoding"):
            tools.read("odd")
    os.mkfifo("pipe")
    Path("loop").symlink_to("loop")
    wrong = {"pipe": "is a pipe", "": "is a folder", "odd/a": "Not a directory", "loop": "links"}
    for path, words in (wrong | {"a\0": "NUL", "a" * 300: "too long"}).items():
        for action in (tools.read, tools.ask, tools.write):
            with pytest.raises(CallError, match=words):
                action(path)
    with pytest.raises(CallError, match="absent does not exist"):
        tools.read("absent")
    with pytest.raises(CallError, match="names a folder"):
        tools.ask("absent/")


def test_a_write_keeps_the_mode_and_the_link(tools):
    put("run.sh", "old")
    Path("run.sh").chmod(0o750)
    Path("link").symlink_to("run.sh")
    assert tools.preview("link").startswith("--- a/run.sh\n")
    tools.write("link")
    assert (Path("run.sh").read_text(), Path("run.sh").stat().st_mode & 0o777) == ("new", 0o750)
    Path("run.sh").chmod(0o440)
    with pytest.raises(CallError, match="read-only"):
        tools.ask("link")


def test_a_write_that_fails_leaves_the_old_file(tools, monkeypatch):
    def full(_):
        raise OSError(28, os.strerror(28))

    put("a", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CallError, match="No space left"):
        tools.write("a")
    assert (tools.list(), tools.read("a")) == ("a", "old")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (None, "a\n"),
        ("a\nb", "a\nb\n"),
        ("a\r\n", "a\n"),
        ("a\n", ""),
        ("1\n2\n" * 3000 + "a\n" + "3\n" * 9, "1\n2\n" * 3000 + "b\n" + "3\n" * 9),
        ("0\n" * 9 + "1\n" * 2001, "0\n" * 9 + "2\n" * 2001),
    ],
    ids=["new", "ending", "crlf", "emptied", "deep", "long"],
)
@pytest.mark.needs("git")
def test_the_preview_is_a_patch_that_makes_the_same_change(tools, old, new):
    if old is not None:
        put("f", old)
    subprocess.run(["git", "apply"], input=tools.preview("f", new).encode(), check=True)
    assert Path("f").read_bytes() == new.encode()
    assert tools.preview("f", new) == "f would not change."


def test_changes_far_apart_are_small_hunks_and_a_cut_diff_gives_its_totals(tools):
    lines = [f"line {n % 7}\n" for n in range(50_000)]
    Path("f").write_text("".join(lines))
    lines[10], lines[49_000] = "first\n", "second\nthird\n"
    marked = [line for line in tools.preview("f", "".join(lines)).splitlines() if line[0] != " "]
    first, second = "@@ -8,7 +8,7 @@", "@@ -48998,7 +48998,8 @@"
    assert marked[2:] == [first, "-line 3", "+first", second, "-line 0", "+second", "+third"]
    assert "50,000 lines are removed and 6,000 added" in tools.preview("f", "new\n" * 6000)


def test_nothing_outside_the_workspace_is_touched(tools, tmp_path):
    put("../work-other/a", "theirs")
    Path("out").symlink_to("../work-other")
    Path("dangling").symlink_to("../new")
    for path in ("../work-other/a", str(tmp_path), "out/a", "out/../new", "dangling", "~/a"):
        assert_refused(tools, path, "outside the workspace")
    Path("loop").symlink_to("loop")
    assert_refused(tools, "loop/../out", "loop of links|outside")


def test_a_link_that_appears_after_the_check_is_not_followed(tools, monkeypatch):
    put("../other/a", "theirs")
    Path("out").symlink_to("../other")
    monkeypatch.setattr(Workspace, "resolve", lambda self, path: self.root / path)
    for action in (tools.read, tools.write):
        with pytest.raises(CallError):
            action("out/a")
    assert Path("../other/a").read_text() == "theirs"


def test_secrets_are_hidden_by_any_route(tools):
    named = [".env.sandbox", "app/.ENV", ".envs/a", "app/id_rsa", "app/TLS.Key", "var/state/a"]
    for path in [*named, "app/values", "app/id_rsa.pub"]:
        put(path)
    put("app/deploy", KEY)
    put("app/account.json", f'{{"private_key": {KEY!r}}}')
    put("app/scan.txt", KEY.splitlines()[0])
    Path(".env").symlink_to("app/values")
    Path("soft").symlink_to("var/state")
    Path("hard").hardlink_to(".env.sandbox")
    others = ["app/values", "app/deploy", "app/account.json", "soft/a", "hard", "VAR/State/new"]
    for path in [*named, *others, ".env", "app/../.env.new"]:
        assert_refused(tools, path, "is hidden")
    assert tools.list() == "app/\nvar/"
    assert tools.list("app") == "id_rsa.pub\nscan.txt"


def test_logins_are_hidden_when_the_workspace_is_the_home_folder(tools, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    logins = [".config/gh/hosts.yml", ".npmrc", ".kube/config", "app/prod.env"]
    for path in [*logins, ".local/state/chordal/other-1/api-token"]:
        put(path)
        assert_refused(tools, path, "is hidden")
    put("app/.npmrc")
    assert tools.list("app") == ".npmrc"


def test_what_changes_the_rules_needs_approval(tools):
    tools.setup.protected.append(Path.cwd() / "skills")
    put("docs/skill.md")
    Path("skills/a").mkdir(parents=True)
    Path("skills/a/SKILL.md").symlink_to("../../docs/skill.md")
    Path("innocent").symlink_to("chordal.yaml")
    assert_protected(tools, "chordal.yaml", "sub/Chordal.YAML", "innocent", "sub/.GIT")
    assert_protected(tools, ".git/hooks/pre-commit", "Skills/b/SKILL.md", "docs/skill.md")
    assert [tools.ask(path) for path in (".gitignore", "skills.md", "docs/b.md")] == [None] * 3
    tools.write("innocent", call=APPROVED)
    assert Path("chordal.yaml").read_text() == "new"


def test_what_a_worker_could_import_needs_approval(tools, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(Path.cwd() / "venv"))
    assert_protected(tools, "venv/lib/a.pth", "pydantic.py", "json/__init__.py")
    assert tools.ask("hello.py") is None and tools.ask("code/main.py") is None

    put("shop_tools.py", "import shop_rates\ndef f():\n    from shop_lazy import a")
    put("shop_rates.py")
    put("shop_lazy/a.py", "import shop_deep")
    for path in ("shop_deep.py", "report.py", "src/app.py", "backports/not-importable.py"):
        put(path)
    import_user_module(tools.setup.project.folder, "shop_tools", "a test")
    try:
        assert_protected(tools, "shop_tools.py", "shop_tools/__init__.py", "shop_tools.abi3.so")
        assert_protected(tools, "__pycache__/a.pyc", "a-1.dist-info/entry_points.txt")
        assert_protected(tools, "shop_rates.py", "shop_lazy/a.py", "shop_deep.py")
        assert tools.ask("hello.py") is None
        monkeypatch.syspath_prepend(Path.cwd())  # As an editable install would.
        assert_protected(tools, "brotli.py", "backports/zstd.py")
        for path in ("report.py", "src/new.py", "my-script.py", "json/a.txt", "shop_tools.md"):
            assert tools.ask(path) is None, path
    finally:
        del sys.modules["shop_tools"], sys.modules["shop_rates"]


@pytest.mark.parametrize(
    ("old", "content", "new"),
    [
        ("\ufeffa;b\r\n1;2\r\n", "a;b\n1;3\n", "\ufeffa;b\r\n1;3\r\n"),
        ("\ufeffa\n", "\ufeffb\n", "\ufeffb\n"),
        ("a\r\nb", "a\r\nb\nc", "a\r\nb\r\nc"),
        ('"a\nb"\r\n', '"a\nc"\r\n', '"a\nc"\r\n'),
        ("a\n", "b\n", "b\n"),
    ],
)
def test_a_rewritten_file_keeps_its_byte_order_mark_and_line_endings(tools, old, content, new):
    put("a", old)
    assert tools.preview("a", tools.read("a")) == "a would not change."
    tools.write("a", content)
    assert Path("a").read_bytes() == new.encode()


def test_a_name_is_found_however_its_accents_are_encoded(tools):
    put("Bu\u0308ro/Mu\u0308ller.txt", "Gru\u0308ße")
    assert tools.list("Büro") == "Mu\u0308ller.txt"
    edit = {"path": "Büro/Müller.txt", "old_text": "Grüße", "new_text": "Hallo"}
    tools.setup.capabilities["edit_file"].run(Call(), edit)
    assert tools.read("Büro/Müller.txt") == "Hallo"
    tools.write("Büro/Müller.txt", "new")
    assert [each.read_text() for each in Path().glob("B*/*")] == ["new"]
    put("Büro/Müller.txt", "twin")
    assert tools.read("Büro/Müller.txt") == "twin"


def test_a_missing_name_that_looks_like_another_is_told_the_other_unless_it_is_hidden(tools):
    put("Notes 9\u202fAM.txt")
    put("Deploy", KEY)
    with pytest.raises(CallError, match=r'but "Notes 9\\u202fAM.txt" does'):
        tools.read("notes 9 AM.txt")
    with pytest.raises(CallError, match=r"^deploy does not exist\.$"):
        tools.read("deploy")
