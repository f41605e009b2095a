"""Real Git repositories, each with a bare remote."""

import os
import subprocess

ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    **{f"GIT_{who}_NAME": "ops" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "ops@example.com" for who in ("AUTHOR", "COMMITTER")},
}
LONG_AGO = "2020-01-01T00:00:00Z"


class Repo:
    def __init__(self, path):
        self.path = path

    @classmethod
    def make(cls, path, files, remote=None, develop=False):
        path.mkdir(parents=True)
        repo = cls(path)
        repo("init", "-q", "-b", "main", "--template=")
        repo.commit(files)
        if develop:
            repo("switch", "-qc", "develop")
        if remote:
            repo("init", "-q", "--bare", "-b", "main", "--template=", str(remote))
            repo.remote = cls(remote)
            repo("remote", "add", "origin", str(remote))
            repo("push", "-qu", "origin", "--all")
        return repo

    def __call__(self, *words, **environment):
        command = ["git", "-C", str(self.path), *words]
        environment = os.environ | ENVIRONMENT | environment
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout.strip()

    def commit(self, files, on=None, date=""):
        """`on` a branch, which is made if need be; then back to the one that was checked out."""
        if on:
            self("switch", "-q", *["-c"] * (not self("branch", "--list", on)), on)
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)
        self("add", "--force", *files)
        self("commit", "-qm", f"Change {', '.join(files)}", GIT_COMMITTER_DATE=date)
        if on:
            self("switch", "-q", "-")

    def snapshot(self):
        """All that a person could see of it."""
        return self("show-ref", "--head"), self("status", "--porcelain"), self("diff", "HEAD")
