"""Takes away what an earlier fetch left in a task's folder, so that two runs are never mixed.

Its notes are those of `creel get`, so either can follow the other.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from ._fetch import Fetcher, remove_if_unchanged
from ._login import user_folder
from .errors import Refused


class Earlier:
    """The trees whose files each task's folder may have: one, unless a fetch was cut short."""

    def __init__(self, fetcher: Fetcher, base: Path) -> None:
        name = hashlib.sha256(os.fsencode(base.resolve())).hexdigest()
        self._file = user_folder("XDG_CACHE_HOME", ".cache") / "creel/fetched" / name
        self._fetcher, self._base = fetcher, base
        self._trees: dict[str, set[str]] = {}
        with contextlib.suppress(OSError, ValueError):
            self._trees = {k: set(v) for k, v in json.loads(self._file.read_bytes()).items()}

    def begin(self, trees: dict[str, str]) -> None:
        """Notes the tree that each folder is about to get."""
        for task, tree in trees.items():
            self._trees.setdefault(task, set()).add(tree)
        self.save()

    def make_way(self, task: str, tree: str, entries: list[Any]) -> None:
        """Only what is as it was fetched goes, and only while the store still has it."""
        for other in self._trees[task] - {tree}:
            with contextlib.suppress(Refused):
                old = self._fetcher.entries(other)
                new = {(it["path"], it["kind"] == "folder") for it in entries}
                for entry in sorted(old, key=lambda it: it["path"], reverse=True):
                    if (entry["path"], entry["kind"] == "folder") not in new:
                        remove_if_unchanged(self._base / task, entry)

    def note_whole(self, task: str, tree: str) -> None:
        self._trees[task] = {tree}

    def save(self) -> None:
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._file.parent, delete=False) as draft:
                json.dump(self._trees, draft, default=sorted)
            os.replace(draft.name, self._file)
