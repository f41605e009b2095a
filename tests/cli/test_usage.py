"""Help, bad input, plug-ins' commands and the manual."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from chordal.interfaces.cli.app import COMMANDS, Exit, build
from chordal.interfaces.cli.output import as_json, printable
from chordal_workers.console import SERVING
from chordal_workers.redis_server import free_port

MANUAL = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "chordal_workers", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "approve" in done.stdout
    assert not re.search(r"\| +(pydantic|celery|redis|rich|sqlalchemy)$", done.stderr, re.M)


def test_a_client_imports_nothing_that_only_workers_need():
    code = "import sys, chordal.interfaces.cli.lists, chordal.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "chordal.client" in loaded
    assert not {"anyio", "docstring_parser", "yaml", "sqlalchemy", "celery", "rich"} & {*loaded}


@pytest.mark.parametrize(
    ("arguments", "environment", "code", "cause"),
    [
        (["run", " "], {}, 2, "the prompt is empty"),
        (["run", "hi"], {"CHORDAL_MODEL": ""}, 2, "--model local"),
        (["run", "hi", "--context", "[1]"], {}, 2, "--context: expected a JSON object"),
        (["show", b"caf\xe9"], {}, 2, "is not UTF-8"),
        (["aprove"], {}, 2, "Did you mean 'approve'"),
        (["tasks"], {"CHORDAL_REDIS_URL": f"redis://127.0.0.1:{free_port()}"}, 5, "Can't reach"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_running(shell, arguments, environment, code, cause):
    out, error = shell(*arguments, code=code, **environment)
    assert cause in error and not out
    assert not shell.processes()


def test_a_broken_project_file_is_named_with_its_line(shell):
    (shell.project / "chordal.yaml").write_text("policy:\n  autonomy: reckless\n")
    assert "chordal.yaml, line 2" in shell.json("run", "hi", code=2)["error"]


def test_with_a_redis_of_ones_own_run_says_that_no_worker_consumes(shell, redis_server):
    process = shell.start("run", "hi", "-q", env={"CHORDAL_REDIS_URL": redis_server.url})
    assert "No worker consumes" in process.stderr.readline()
    assert not (shell.home / "stack").exists()


def test_a_plug_in_adds_a_group_of_commands(shell):
    info = shell.project / "shop-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: shop\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[chordal.commands]\nshop = shop:app\n")
    (shell.project / "shop.py").write_text(
        re.search(r"```python\n(import typer.*?)```", MANUAL, re.S)[1]
    )
    assert re.search(r"shop +The shop", shell("--help", PYTHONPATH=".")[0])
    assert shell.json("shop", "refunds", PYTHONPATH=".") == []


def test_the_manual_has_every_command_option_and_exit_code():
    group = typer.main.get_command(build(COMMANDS | SERVING))
    real = {"--help", "--version"}
    for name in COMMANDS | SERVING:
        assert f"`chordal {name}" in MANUAL
        found = group.get_command(None, name)
        for command in getattr(found, "commands", {name: found}).values():
            options = [option for each in command.params for option in each.opts]
            assert "--json" in options
            real |= {option for option in options if option.startswith("--")}
    assert {
        option.replace("--no-", "--") for option in re.findall(r"--[a-z][a-z-]+", MANUAL)
    } == real
    assert all(f"| {code.value} |" in MANUAL for code in Exit)


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_printed_text_has_no_control_characters_and_json_loses_nothing(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", printable(text) + as_json(text))
    assert json.loads(printable(as_json(text))) == text
