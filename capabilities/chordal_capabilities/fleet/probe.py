"""Run in the sandbox, with the standard library alone: asks Git about many repositories at once.

It reads `[[path, remote], ...]` and prints one object for each. A sandbox for each Git command
would cost several times as much as the commands do.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

SECONDS = 30
_FIELDS = "refname objectname committerdate:unix upstream:short upstream:track,nobracket"
_FORMAT = "--format=" + "%00".join(f"%({field})" for field in [*_FIELDS.split(), "worktreepath"])


def look(path: str, remote: str) -> dict[str, Any]:
    options = {"safe.directory": "*", "core.fsmonitor": "false", "core.hooksPath": "/dev/null"}

    def git(*words: str, end: str = "\n") -> list[str]:
        environment = os.environ | {"GIT_CONFIG_COUNT": str(len(options))}
        for at, (key, value) in enumerate(options.items()):
            environment |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value}
        command = ["git", "-C", path, "--git-dir=.git", "--work-tree=.", *words]
        done = subprocess.run(command, capture_output=True, env=environment, timeout=SECONDS)
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip()[:500])
        return done.stdout.decode(errors="replace").split(end)[:-1]

    config = dict(line.partition("\n")[::2] for line in git("config", "--list", "-z", end="\0"))
    # A status would run them, and this sandbox shows more than a filter may see.
    options |= {key: "" for key in config if key.startswith("filter.")}
    url = config.get(f"remote.{remote}.pushurl") or config.get(f"remote.{remote}.url")
    lines = git("status", "--porcelain=v2", "--branch", "--ignore-submodules=dirty", "-unormal")
    head = dict(line[2:].partition(" ")[::2] for line in lines if line[0] == "#")
    refs = [line.split("\0") for line in git("for-each-ref", "--sort=-creatordate", _FORMAT)]
    tips = {ref[0]: ref[1] for ref in refs}
    branches = {}
    for ref, commit, time, upstream, track, checkout in refs:
        if (name := ref.removeprefix("refs/heads/")) == ref:
            continue
        counts = dict(part.partition(" ")[::2] for part in track.split(", "))
        pushed, unpushed = tips.get(f"refs/remotes/{remote}/{name}"), "0"
        if url and pushed != commit:
            (unpushed,) = git("rev-list", "--count", commit, "--not", pushed or "--remotes")
        branches[name] = {
            "commit": commit,
            "time": int(time),
            "upstream": upstream or None,
            "ahead": int(counts.get("ahead", 0)),
            "behind": int(counts.get("behind", 0)),
            "unpushed": int(unpushed),
            "checkout": checkout or None,
        }
    last = None
    if head["branch.oid"] != "(initial)":
        words = ("log", "-1", "-z", "--no-show-signature", "--format=%H%x00%cI%x00%an%x00%s")
        values = git(*words, "--encoding=UTF-8", head["branch.oid"], "--", end="\0")
        last = dict(zip(("id", "date", "author", "subject"), values, strict=True))
    return {
        "branch": None if head["branch.head"] == "(detached)" else head["branch.head"],
        "changed": sum(line[0] != "#" for line in lines),
        "last_commit": last,
        "tags": [ref[10:] for ref in tips if ref.startswith("refs/tags/")],
        "branches": branches,
        "url": url,
    }


def _guarded(asked: list[str]) -> dict[str, Any]:
    try:
        return look(*asked)
    except subprocess.TimeoutExpired:
        return {"error": f"Git gave no answer in {SECONDS} s."}
    except (OSError, ValueError) as error:
        return {"error": str(error) or "Git failed."}


if __name__ == "__main__":
    with ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1))) as threads:
        json.dump([*threads.map(_guarded, json.load(sys.stdin))], sys.stdout)
