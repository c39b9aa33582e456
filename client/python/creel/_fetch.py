"""Brings a folder on this machine into line with a stored tree.

A file takes its name only once it is whole. Until then it is a hidden draft, which the next try
goes on from. No step follows a link, so no entry can lead another outside the folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ._api import Api, route
from ._send import CHUNK_BYTES, HEADER_BYTES, MAX_PACK_BYTES, MAX_PACK_CHUNKS
from .errors import CreelError

SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class Fetcher:
    def __init__(self, api: Api, user: str) -> None:
        self._api, self._path = api, route("storage", "read", user=user)

    def entries(self, tree: str) -> list[Any]:
        root = json.loads(next(self._read([tree])))
        entries: list[Any] = root.get("entries", [])
        for part in self._chunks((name, CHUNK_BYTES // 8) for name in root.get("parts", ())):
            entries += json.loads(part).get("entries", ())
        return entries

    def write(self, base: Path, prefix: Sequence[str], entries: list[Any]) -> None:
        """Writes them in the folder that the names of `prefix` lead to from `base`."""
        with _folder(base, prefix) as root:
            # Two fetches would share their drafts. Some disks have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(root, fcntl.LOCK_EX)
            plans = [_sources(root, entry) for entry in entries]
            chunks = self._chunks(
                (name, _size_of(entry, at))
                for entry, sources in zip(entries, plans)
                for at, name in enumerate(entry.get("chunks", ()))
                if sources[at] is None
            )
            for entry, sources in zip(entries, plans):
                try:
                    _write_entry(root, entry, sources, chunks)
                except OSError as error:
                    path = base.joinpath(*prefix, entry["path"])
                    raise OSError(error.errno, error.strerror, str(path)) from None

    def _chunks(self, wanted: Iterable[tuple[str, int]]) -> Iterator[bytes]:
        """A pack's worth at a time, which bounds memory, and what an outage costs."""
        names: list[str] = []
        total = 0
        for name, size in wanted:
            if len(names) == MAX_PACK_CHUNKS or total + size > MAX_PACK_BYTES:
                yield from self._read(names)
                names, total = [], 0
            names.append(name)
            total += size
        if names:
            yield from self._read(names)

    def _read(self, names: list[str]) -> Iterator[bytes]:
        pack, end = self._api.read("POST", self._path, {"chunks": names}), 0
        for name in names:
            start = end + HEADER_BYTES
            end = start + int.from_bytes(pack[start - 4 : start], "big")
            chunk = pack[start:end]
            if hashlib.sha256(chunk).hexdigest() != name:
                raise CreelError(f"the stored chunk {name} is damaged")
            yield chunk


@contextlib.contextmanager
def _folder(base: Path | int, names: Sequence[str], makes: bool = True) -> Iterator[int]:
    """Opens a folder below `base`. To make one, a file or a link in its place is removed."""
    if isinstance(base, Path) and makes:
        base.mkdir(parents=True, exist_ok=True)
    folder = os.open(base, os.O_RDONLY) if isinstance(base, Path) else os.dup(base)
    try:
        for name in names:
            if makes:
                with contextlib.suppress(FileNotFoundError):
                    if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                        os.unlink(name, dir_fd=folder)
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            above = folder
            folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | SAFELY, dir_fd=above)
            os.close(above)
        yield folder
    finally:
        os.close(folder)


def checked_names(path: str) -> list[str]:
    names = path.split("/")
    if {"", ".", ".."} & set(names):
        raise CreelError(f"{path!r} is not a path inside its folder")
    return names


def remove_if_unchanged(root: Path, entry: Any) -> None:
    *above, name = checked_names(entry["path"])
    with contextlib.suppress(OSError), _folder(root, above, makes=False) as folder:
        now = os.lstat(name, dir_fd=folder)
        if entry["kind"] == "folder":
            os.rmdir(name, dir_fd=folder)
        elif (
            os.readlink(name, dir_fd=folder) == entry["target"]
            if entry["kind"] == "link"
            else (now.st_size, now.st_mtime_ns // 1_000_000)
            == (entry.get("bytes", 0), entry.get("modified_ms", 0))
        ):
            os.unlink(name, dir_fd=folder)


def _draft_of(entry: Any) -> str:
    return f".creel-{hashlib.sha256(entry['path'].encode()).hexdigest()[:16]}.part"


def _size_of(entry: Any, chunk: int) -> int:
    return min(int(entry["bytes"]) - chunk * CHUNK_BYTES, CHUNK_BYTES)


def _open(folder: int, name: str, flags: int, mode: str) -> IO[bytes]:
    return open(name, mode, opener=lambda *_: os.open(name, flags | SAFELY, 0o600, dir_fd=folder))


def _chunk_in(folder: int, name: str, entry: Any, at: int) -> bytes | None:
    with contextlib.suppress(OSError), _open(folder, name, os.O_RDONLY, "rb") as file:
        chunk = os.pread(file.fileno(), _size_of(entry, at), at * CHUNK_BYTES)
        if hashlib.sha256(chunk).hexdigest() == entry["chunks"][at]:
            return chunk
    return None


def _sources(root: int, entry: Any) -> list[str | None]:
    """For each chunk, the file that has it already: the last version, or the draft."""
    *above, name = checked_names(entry["path"])
    places, numbers = (name, _draft_of(entry)), range(len(entry.get("chunks", ())))
    with contextlib.suppress(OSError), _folder(root, above, makes=False) as folder:
        return [
            next((place for place in places if _chunk_in(folder, place, entry, at)), None)
            for at in numbers
        ]
    return [None for _ in numbers]


def _write_entry(root: int, entry: Any, sources: list[str | None], chunks: Iterator[bytes]) -> None:
    *above, name = checked_names(entry["path"])
    with _folder(root, above) as folder:
        if entry["kind"] == "folder":
            # Some disks keep no modes.
            with _folder(folder, [name]) as made, contextlib.suppress(OSError):
                os.fchmod(made, entry.get("mode", 0) & 0o777 | 0o700)
        elif entry["kind"] == "link":
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            os.symlink(entry["target"], name, dir_fd=folder)
        elif set(sources) == {name} and os.lstat(name, dir_fd=folder).st_size == entry["bytes"]:
            with _open(folder, name, os.O_RDONLY, "rb") as file:
                _set_metadata(file, entry)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_draft_of(entry), dir_fd=folder)
        else:
            draft = _draft_of(entry)
            with _open(folder, draft, os.O_WRONLY | os.O_CREAT, "wb") as file:
                for at, source in enumerate(sources):
                    chunk = _chunk_in(folder, source, entry, at) if source else next(chunks)
                    if chunk is None or len(chunk) != _size_of(entry, at):
                        raise CreelError(f"{entry['path']} was changed meanwhile; try again")
                    file.write(chunk)
                file.flush()
                file.truncate()
                _set_metadata(file, entry)
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _set_metadata(file: IO[bytes], entry: Any) -> None:
    with contextlib.suppress(OSError, OverflowError):
        os.fchmod(file.fileno(), entry.get("mode", 0) & 0o777)
        modified = entry.get("modified_ms", 0) * 1_000_000
        os.utime(file.fileno(), ns=(modified, modified))
