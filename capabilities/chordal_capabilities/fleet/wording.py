"""Rows for the terminal and for Slack."""

from typing import Any

STATUS = ("NAME", "BRANCH", "CHANGED", "AHEAD", "BEHIND", "TAG", "IDLE", "TEST", "LAST COMMIT")
DETECTIONS = ("SEVERITY", "NAME", "FOUND", "PROPOSAL")


def status(facts: dict[str, Any]) -> tuple[str, ...]:
    last = facts.get("last_commit")
    return (
        facts["name"],
        facts.get("branch") or "(detached)",
        *(str(facts[count] or "-") for count in ("changed", "ahead", "behind")),
        facts["tags"][0] if facts["tags"] else "-",
        str(len(facts["idle"]) or "-"),
        facts.get("test") or "-",
        f"{last['id'][:8]} {last['date'][:10]} {last['subject']}" if last else "-",
    )


def detection(facts: dict[str, Any]) -> tuple[str, ...]:
    task = (
        facts["task_id"]
        and f" ({'raised as' if facts['new'] else 'already'} task {facts['task_id'][:8]})"
    )
    return facts["severity"], facts["name"], facts["text"], facts["proposal"] + (task or "")
