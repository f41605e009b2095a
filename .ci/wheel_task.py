"""Runs a task with the installed `chordal`: the embedded stack, the sandbox, a scripted model."""

import json
import os
import subprocess
import sys
from pathlib import Path

from chordal_workers.testing.model import ScriptedModel, call

project = Path("project")
project.mkdir()
(project / "launch.txt").write_text("The launch is on Friday.")
(project / "chordal.yaml").write_text("policy: {allow: [run_command]}")
model = ScriptedModel()
calls = [call("read_file", path="launch.txt"), call("run_command", command="cat launch.txt")]
prompt = model.script("Read the file launch.txt, and run a shell command.", calls)
environment = {name: value for name, value in os.environ.items() if not name.startswith("CHORDAL_")}
environment |= {
    "CHORDAL_HOME": str(Path("home").resolve()),
    "OPENAI_BASE_URL": model.url,
    "OPENAI_API_KEY": "scripted-key",
}
command = [Path(sys.executable).with_name("chordal"), "run", "--json", "--model=scripted", prompt]
result = json.loads(subprocess.check_output(command, cwd=project, env=environment, timeout=300))
if result["output"].count("Friday") != 2 or result["turns"] != 2:
    sys.exit(f"The task gave the wrong result: {result}")
print(result["output"])

hits = json.loads(subprocess.check_output([command[0], "docs", "search", "--json", "PENDING"]))
if not hits[0]["section"].startswith("troubleshooting#"):
    sys.exit(f"The manual's search gave the wrong result: {hits}")
