import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from chordal_workers.testing.cluster import WAIT_SECONDS
from chordal_workers.testing.model import ScriptedModel

CHORDAL = Path(sys.executable).with_name("chordal")


class Shell:
    """Runs the real command in a project of its own, on the embedded stack."""

    def __init__(self, folder, model):
        self.model, self.home, self.project = model, folder / "home", folder / "project"
        self.project.mkdir()
        self.cleanup = ExitStack()
        self.environment = os.environ | {
            "CHORDAL_HOME": str(self.home),
            "CHORDAL_MODEL": "scripted",
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "scripted-key",
        }

    def start(self, *arguments, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [CHORDAL, *arguments],
            cwd=self.project,
            env=self.environment | (env or {}),
            text=True,
            **pipes | options,
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def __call__(self, *arguments, code=0, **env):
        """Returns stdout and stderr."""
        process = self.start(*arguments, env=env)
        out, err = process.communicate(timeout=WAIT_SECONDS)
        assert process.returncode == code, err
        assert "Traceback" not in err
        return out, err

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options)[0])

    def processes(self):
        """Everything that runs for this project, whoever its parent now is."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd().startswith(str(self.project.parent)):
                    found.append(process)
        return found


def open_shell(folder):
    shell = Shell(folder, ScriptedModel())
    with shell.cleanup:
        shell.cleanup.callback(shell.model.close)
        yield shell


@pytest.fixture
def shell(tmp_path):
    yield from open_shell(tmp_path)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    """A shell whose project has `chordal up` running."""
    for shell in open_shell(tmp_path_factory.mktemp("up")):
        (shell.project / "chordal.yaml").write_text("capabilities: [tools]\n")
        (shell.project / "tools.py").write_text(
            "import os, sys\n"
            "from chordal import Call, capability\n"
            "@capability(effect='read')\n"
            "def greet(call: Call) -> str:\n"
            "    'Greet.'\n"
            "    call.note('greeted', {'warmly': True})\n"
            "    off_the_path = os.getcwd() not in sys.path\n"
            "    return f\"hello {os.environ.get('SHOP_REGION')} {off_the_path}\"\n"
        )
        process = shell.start("up", "--json", env={"SHOP_REGION": "north"})
        shell.facts = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
        yield shell
        process.terminate()
        assert process.wait(WAIT_SECONDS) == 0
        assert not shell.processes()
