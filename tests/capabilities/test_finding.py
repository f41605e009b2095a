import os
import sys
from pathlib import Path

import pytest

from chordal import Call, CallError, Settings, Setup
from chordal.config.project import Project
from chordal_capabilities import code, files
from support.plugins import put

pytestmark = pytest.mark.needs("rg")
KEY = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\n" + "b3Bl" * 17


@pytest.fixture
def use(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("CHORDAL_HOME", "state")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    settings = Settings.load()
    setup = Setup(settings, Project.load(settings))
    files.load(setup)
    code.load(setup)
    return lambda name, /, **arguments: setup.capabilities[name].run(Call(), arguments)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_an_edit_keeps_line_ends_mark_and_mode(use, end):
    put("run", f"\ufeffone{end}two{end}three")
    Path("run").chmod(0o751)
    use("edit_file", path="run", old_text="one\ntwo\n", new_text="1\n\\1\n\n")
    assert Path("run").read_bytes() == f"\ufeff1{end}\\1{end}{end}three".encode()
    assert Path("run").stat().st_mode & 0o777 == 0o751


def test_an_edit_needs_one_exact_match(use):
    put("a", text := "x = 1\r\n  y  = aaa\r\nx = 1\r\n")
    put("latin", "é".encode("latin-1"))
    for path, old, words in [
        ("a", "x = 1", "lines 1 and 3"),
        ("a", "aa", "more than once"),
        ("a", "y = aaa", "other spacing"),
        ("a", "aaa\n\nx", "not in a"),
        ("a", "", "is empty"),
        ("latin", "e", "another encoding"),
        ("absent", "e", "does not exist"),
    ]:
        with pytest.raises(CallError, match=words):
            use("edit_file", path=path, old_text=old, new_text="z")
    assert Path("a").read_bytes() == text.encode()
    use("edit_file", path="a", old_text="x = 1", new_text="z", replace_all=True)
    assert Path("a").read_bytes() == b"z\r\n  y  = aaa\r\nz\r\n"


def test_search_gives_lines_context_and_counts(use):
    put("b.txt", "\ufeffhay\r\nNeedle (1)\r\nhay\r\nhay\r\n")
    put("src/a\n.py", "-needle\n" + "needle" * 500)
    put("blob", b"\0needle")
    put("build/out", "needle")
    put(".gitignore", "build/")

    def search(pattern, **options):
        return use("search_files", pattern=pattern, **options)

    assert search(r"\(1\)$", context=1) == "b.txt-1-hay\nb.txt:2:Needle (1)\nb.txt-3-hay"
    assert search("needle", ignore_case=True, count=True) == "b.txt: 1\n'src/a\\n.py': 2"
    assert search("-needle", glob="*.py") == "'src/a\\n.py':1:-needle"
    assert len(search("needle", path="src")) < 500
    assert search("(1", literal=True, path="b.txt") == "b.txt:2:Needle (1)"
    assert search("needle", path="build") == "build/out:1:needle"
    assert search("needle", glob="*.rs").startswith("[No match.")
    for pattern, options, words in [
        ("(", {}, "unclosed group"),
        ("a\0", {}, "no NUL"),
        ("a", {"glob": "{"}, "glob"),
        ("a", {"path": "blob"}, "binary"),
        ("a", {"path": "absent"}, "does not exist"),
    ]:
        with pytest.raises(CallError, match=words):
            search(pattern, **options)


def test_pages_give_each_result_once_and_in_order(use):
    for name in "cab":
        put(f"src/{name}.py", "hit\nmiss\nhit\nhit\n")
    pages = [use("search_files", pattern="hit", offset=at, limit=2) for at in range(0, 10, 2)]
    assert pages[1].endswith("\n[There are more. Go on with offset=4.]")
    lines = [line for page in pages for line in page.splitlines() if line[0] != "["]
    assert lines == [f"src/{name}.py:{line}:hit" for name in "abc" for line in (1, 3, 4)]
    assert pages[-1] == "src/c.py:4:hit"
    assert use("glob_files", pattern="./src/*.{py,rs}", offset=1) == "src/b.py\nsrc/c.py"
    assert "no more than 3" in use("glob_files", pattern="*.py", offset=3)


@pytest.mark.parametrize("glob", ["*", "**/*", ".env*", "**/.ssh/**", "!x", "state/**"])
def test_no_glob_or_ignore_file_reveals_what_is_hidden(use, glob):
    secret = "def secret(): ...\n"
    for path in (".env", ".env.py", "a/.ssh/x.py", "state/x.py", "tls.PEM", "../outside/x.py"):
        put(path, secret)
    put("deploy.py", f'{secret}"""{KEY}"""')
    put(".rgignore", "!.env*\n!.ssh\n!state\n!*.PEM\n.rgignore")
    os.link(".env", "hard.py")
    Path("soft.py").symlink_to(".env")
    Path("out").symlink_to("../outside")
    Path(".ignore").symlink_to(".env")
    put("open.py", secret)
    shown = ["open.py"] * (glob in ("*", "**/*", "!x"))

    def named(name, /, **arguments):
        lines = use(name, **arguments).splitlines()
        return [line.split(":")[0] for line in lines if not line.startswith(("[No", " ", ".rgi"))]

    assert named("search_files", pattern="secret", glob=glob) == shown
    assert named("search_files", pattern="secret", glob=glob, count=True) == shown
    assert named("glob_files", pattern=glob) == shown
    assert named("outline_code", path=".") == named("find_symbol", name="secret") == ["open.py"]
    for path in ("soft.py", "deploy.py", "a/.ssh", "out"):
        for name, more in (("search_files", {"pattern": "s"}), ("outline_code", {})):
            with pytest.raises(CallError, match=r"is hidden|outside the workspace"):
                use(name, path=path, **more)


def test_without_ripgrep_the_error_says_how_to_get_it(use, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CallError, match="apt install ripgrep"):
        use("search_files", pattern="a")


def test_without_ripgrep_the_same_files_are_found(use, monkeypatch):
    paths = "a.py b.txt src/c.py src/d.ts src/gen/e.py src/keep.log x.log build/f.py .env.py"
    for path in f"{paths} .git/g.py top.py src/top.py docs/a/b.md state/h.py".split():
        put(path, "def total(): ...")
    put(".gitignore", "# note\r\nbuild/\r\n*.log\r\n/top.py\r\ndocs/**\r\n")
    put("src/.gitignore", "gen\n!keep.log")
    Path("link.py").symlink_to("a.py")
    globs = ["*", "*.py", "./src/**/*.{py,ts}", "src/*", "!*.py", "!src", "*.log", "**/gen/**"]

    def found():
        return [
            [use("glob_files", pattern=glob, path=path) for glob in globs]
            + [use("outline_code", path=path), use("find_symbol", name="total", path=path)]
            for path in (".", "src", "build")
        ]

    expected = found()
    monkeypatch.setenv("PATH", "")
    assert found() == expected


SHOP = '''\
LIMIT: int = 5
class Cart(Base):
    """Things to buy."""
    @property
    async def total(self, tax=0) -> int:
        cents = 0
if True:
    def total(): "def fake(): ..."
'''


def test_python_is_outlined_and_looked_up_by_its_syntax_tree(use):
    put("shop/cart.py", "\ufeff" + SHOP.replace("\n", "\r\n"))
    put("shop/broken.py", "\ndef total(:")
    put("notes.txt")
    broken, *lines = use("outline_code", path="shop").splitlines()
    assert broken.startswith("[shop/broken.py was not read") and "line 2" in broken
    assert lines == [
        "shop/cart.py",
        "  1 LIMIT: int",
        "  2-6 class Cart(Base)  # Things to buy.",
        "    4-6 async def total(self, tax=0) -> int",
        "  8 def total()  # def fake(): ...",
    ]
    assert use("find_symbol", name="Cart.total").splitlines() == [
        broken,
        "shop/cart.py:4-6 Cart.total: async def total(self, tax=0) -> int",
    ]
    assert ":8 total" in use("find_symbol", name="shop.cart.total")
    assert use("find_symbol", name="fake").startswith("[No definition")
    assert "use search_files" in use("outline_code", path="notes.txt")


SOURCES = {
    "js": "class Cart {\n  total(tax) {\n  }\n}",
    "ts": "export class Cart {\n  total(tax: number) {\n  }\n}",
    "tsx": "class Cart {\n  total(tax) {\n return <a/> }\n}",
    "java": "class Cart {\n  int total(int tax) {\n  }\n}",
    "cs": "class Cart {\n  int total(int tax) {\n  }\n}",
    "cpp": "class Cart {\n  int total(int tax) {\n  }\n};",
    "rs": "impl Cart {\n  fn total(tax: u8) {\n  }\n}",
    "rb": "class Cart\n  def total(tax)\n  end\nend",
    "go": "package shop\nfunc (c *Cart) total(tax int) {\n}",
}


def test_other_languages_are_looked_up_too(use):
    for ending, source in SOURCES.items():
        put(f"a.{ending}", source)
    found = use("find_symbol", name="Cart.total").splitlines()
    assert [line.split()[0] for line in found] == [f"a.{end}:2-3" for end in sorted(SOURCES)]
    assert use("outline_code", path="a.ts") == (
        "a.ts\n  1-4 export class Cart\n    2-3 total(tax: number)"
    )


@pytest.mark.parametrize("has_ripgrep", [True, False])
def test_a_glob_finds_accents_however_the_disk_spells_them(use, monkeypatch, has_ripgrep):
    names = ["B\xfcro/Mu\u0308ller.txt", "Bu\u0308ro/M\xfcller.txt"]
    for name in (*names, "Buro/Muller.txt"):
        put(name)
    if not has_ripgrep:
        monkeypatch.setenv("PATH", "")
    for glob in ("M\xfcller*", "Mu\u0308ller*", "B\xfcro/*\xfc*.{txt,md}"):
        assert sorted(use("glob_files", pattern=glob).splitlines()) == sorted(names)
    assert "Buro" not in use("glob_files", pattern="M[\xfc]ller*")
