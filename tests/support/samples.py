"""The sample project in `project/`, which the shared cluster runs."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "project"
FILES = {file.name: file.read_text() for file in FOLDER.iterdir() if file.is_file()}


def runs(cluster, task_id):
    """What the sample capabilities recorded for a task, in the order in which they ran."""
    file = cluster.project / "runs" / task_id
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
