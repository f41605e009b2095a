"""Making commits that no branch has yet. Until they land, there is nothing to take back."""

import re

from chordal import CallError
from chordal_capabilities.fleet import manifests
from chordal_capabilities.git import Repository


def contains(git: Repository, commit: str, other: str) -> bool:
    return not git.read("rev-list", "-1", other, "--not", commit, "--").strip()


def merged(git: Repository, target: str, source: str, message: str, forward: bool = True) -> str:
    """The commit that has both. With `forward`, the source itself where that will do."""
    if contains(git, target, source):
        return target
    if forward and contains(git, source, target):
        return source
    try:
        tree = _id(git.change("merge-tree", "--write-tree", "--name-only", target, source))
    except CallError as error:
        problems = re.findall(r"^CONFLICT.*", str(error), re.M)[:20] or [str(error)]
        raise CallError("\n".join([f"{message} failed. Nothing was changed.", *problems])) from None
    return _commit(git, tree, message, target, source)


def repinned(git: Repository, base: str, package: str, version: str) -> str:
    """A commit in which the manifests ask for this version, or `base` if none has a pin to move."""
    entries = git.names("ls-tree", base)
    changed = [*entries]
    for position, entry in enumerate(entries):
        facts, _, file = entry.partition("\t")
        mode, _, blob = facts.split()
        if mode.startswith("100") and manifests.PINNING.fullmatch(file):
            old = git.read("cat-file", "blob", blob, limit=manifests.MAX_BYTES)
            if (new := manifests.repinned(file, old, package, version)) != old:
                if "\ufffd" in old + "".join(entries):
                    raise CallError(f"{file}, or the name of a file beside it, is not UTF-8.")
                blob = _id(git.change("hash-object", "-w", "--stdin", input=new))
                changed[position] = f"{mode} blob {blob}\t{file}"
    if changed == entries:
        return base
    tree = _id(git.change("mktree", "-z", input="".join(f"{entry}\0" for entry in changed)))
    return _commit(git, tree, f"Update {package} to {version}", base)


def _commit(git: Repository, tree: str, message: str, *parents: str) -> str:
    words = [word for parent in parents for word in ("-p", parent)]
    return _id(git.change(*git.identity(), "commit-tree", tree, *words, "-m", message))


def _id(output: str) -> str:
    """Git may print warnings beside it."""
    return str(re.findall(r"^[0-9a-f]{40,64}$", output, re.M)[0])
