"""Globs, and the rules of `.gitignore` and `.creelignore`."""

from __future__ import annotations

import fnmatch
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ._login import user_folder


class Glob:
    """Matches a whole path. Only `**`, as a name of its own, reaches across folders."""

    def __init__(self, pattern: str) -> None:
        names = [name for name in pattern.split("/") if name not in ("", ".")] or ["**"]
        # `out/**` is what is in `out`, and not `out` itself.
        names += ["*"] if names[-1] == "**" else []
        self._names = [None if name == "**" else _compile(name) for name in names]

    def matches(self, path: Sequence[str]) -> bool:
        last = self._names[-1]
        if last and not last.match(path[-1]):
            return False
        reached = {0}
        for name in self._names:
            if name is None:
                reached = set(range(min(reached), len(path) + 1))
            else:
                reached = {at + 1 for at in reached if at < len(path) and name.match(path[at])}
            if not reached:
                return False
        return len(path) in reached


def _compile(name: str) -> re.Pattern[str]:
    def respell(found: re.Match[str]) -> str:
        return "[!" if not found[1] else f"[{found[1]}]" if found[1] in "*?[" else found[1]

    return re.compile(fnmatch.translate(re.sub(r"\\(.)|\[\^", respell, name)))


@dataclass(frozen=True)
class Rule:
    depth: int  # of the folder that its file is for
    glob: Glob
    is_for_folders: bool
    ignores: bool


def _read_rules(file: Path, folder: Path) -> tuple[Rule, ...]:
    """The last line comes first, since it wins."""
    if not file.is_file():
        return ()
    rules = []
    for line in file.read_text("utf-8-sig", "surrogateescape").split("\n"):
        line = re.sub(r"(?<!\\) +$", "", line)
        pattern = line.removeprefix("!").removesuffix("/")
        if pattern.strip("/") not in ("", ".") and not line.startswith("#"):
            glob = Glob(pattern if "/" in pattern else f"**/{pattern}")
            is_for_folders, ignores = line.endswith("/"), not line.startswith("!")
            rules.append(Rule(len(folder.parts), glob, is_for_folders, ignores))
    return tuple(reversed(rules))


def _ask_git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
    except OSError:
        return ""
    return done.stdout.strip()


@dataclass(frozen=True)
class Rules:
    """Those that hold in one folder. The first that matches decides."""

    own: tuple[Rule, ...] = ()
    git: tuple[Rule, ...] = ()
    personal: tuple[Rule, ...] = ()
    is_in_repository: bool = False

    @classmethod
    def above(cls, root: Path) -> Rules:
        named = _ask_git(root, "config", "--global", "--path", "core.excludesFile")
        file = Path(named) if named else user_folder("XDG_CONFIG_HOME", ".config") / "git/ignore"
        is_in_repository = any((folder / ".git").exists() for folder in (root, *root.parents))
        rules = cls(personal=_read_rules(file, root), is_in_repository=is_in_repository)
        # Outside a repository, the rules of the folders above were not written for this one.
        if is_in_repository:
            for folder in reversed(root.parents):
                rules = rules.inside(folder)
        return rules

    def inside(self, folder: Path) -> Rules:
        git = self.git
        if (folder / ".git").exists():
            file = ".git/info/exclude"
            # In a worktree or a submodule, `.git` only says where the real one is.
            if (folder / ".git").is_file():
                file = _ask_git(folder, "rev-parse", "--git-path", "info/exclude")
            git = _read_rules(folder / file, folder) + (() if self.is_in_repository else git)
        own = _read_rules(folder / ".creelignore", folder) + self.own
        return replace(self, own=own, git=_read_rules(folder / ".gitignore", folder) + git)

    def ignore(self, path: Path, is_folder: bool) -> bool:
        for rule in (*self.own, *self.git, *self.personal):
            if (is_folder or not rule.is_for_folders) and rule.glob.matches(
                path.parts[rule.depth :]
            ):
                return rule.ignores
        return False
