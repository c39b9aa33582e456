"""Sends files to the cluster's store. Only the chunks that it lacks travel."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from http.client import HTTPResponse
from pathlib import Path
from typing import IO, Any

from ._api import Api, log, route, to_json
from ._ignore import Rules

CHUNK_BYTES = 4 << 20
HEADER_BYTES = 36
MAX_PACK_BYTES = 2 * (CHUNK_BYTES + HEADER_BYTES)
MAX_PACK_CHUNKS = 512
MAX_FILE_BYTES = 200 << 30
MAX_TREE_ENTRIES = 250_000
MIN_PART_BYTES, MAX_PART_BYTES = 32 << 10, 512 << 10


def chunks_of(content: IO[bytes] | bytes | memoryview) -> Iterator[bytes]:
    if isinstance(content, (bytes, memoryview)):
        for start in range(0, len(content), CHUNK_BYTES):
            yield bytes(content[start : start + CHUNK_BYTES])
        return
    while chunk := content.read(CHUNK_BYTES):
        yield chunk
        # Only the last may be short, even of a file that is growing.
        if len(chunk) < CHUNK_BYTES:
            return


def send_content(
    api: Api, content: IO[bytes] | bytes | memoryview, name: str = "file", user: str | None = None
) -> str:
    """Stores a tree of one file, and returns its hash."""
    upload = Upload(api, user)
    return upload.finish([upload.add_file(name, 0o644, 0, chunks_of(content))])


def send_path(api: Api, path: Path, user: str | None = None) -> str:
    """Stores a folder, or a tree of one file, and returns its hash."""
    root = path.resolve(strict=True)
    # All is listed first, so that a fault is found before a long transfer.
    listed = _list_folder(root) if root.is_dir() else [("file", root, root.stat())]
    for _, source, found in listed:
        if found.st_size > MAX_FILE_BYTES:
            raise ValueError(f"{source} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    upload, entries = Upload(api, user), []
    for name, source, found in listed:
        mode = found.st_mode & 0o777
        if stat.S_ISREG(found.st_mode):
            modified = max(found.st_mtime_ns // 1_000_000, 0)
            with source.open("rb") as file:
                entries.append(upload.add_file(name, mode, modified, chunks_of(file)))
        elif stat.S_ISLNK(found.st_mode):
            target = _as_utf8(os.readlink(source), source)
            entries.append({**_entry(name, "link", 0o777), "target": target})
        else:
            entries.append(_entry(name, "folder", mode))
    tree = upload.finish(entries)
    log.info("creel: stored %s; %d bytes had to be sent", path, upload.bytes_sent)
    return tree


def _entry(path: str, kind: str, mode: int) -> dict[str, Any]:
    return {"path": path, "kind": kind, "mode": mode, "modified_ms": 0, "bytes": 0}


def _as_utf8(text: str, of: Path) -> str:
    try:
        return os.fsencode(text).decode()
    except UnicodeError:
        cure = "rename it, or list it in .creelignore"
        raise ValueError(f"the name or the target of {str(of)!a} is not UTF-8; {cure}") from None


def _list_folder(root: Path) -> list[tuple[str, Path, os.stat_result]]:
    listed, links_out = [], []

    def visit(folder: Path, prefix: str, above: Rules) -> None:
        rules = above.inside(folder)
        for own_name in sorted(set(os.listdir(folder)) - {".git"}):
            path = folder / own_name
            found = path.lstat()
            kind = stat.S_IFMT(found.st_mode)
            is_kept = kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
            if not is_kept or rules.ignore(path, kind == stat.S_IFDIR):
                continue
            name = prefix + _as_utf8(own_name, path)
            listed.append((name, path, found))
            if len(listed) > MAX_TREE_ENTRIES:
                raise ValueError(
                    f"{root} has over {MAX_TREE_ENTRIES} files; list some in .creelignore"
                )
            if kind == stat.S_IFDIR:
                visit(path, name + "/", rules)
            elif kind == stat.S_IFLNK:
                target = os.path.normpath(os.path.join(prefix, os.readlink(path)))
                if target.split("/")[0] in ("", ".."):
                    links_out.append(name)

    visit(root, "", Rules.above(root))
    if links_out:
        names = ", ".join(links_out[:5]) + (", ..." if links_out[5:] else "")
        log.warning("creel: these links lead out of %s, and are sent as links: %s", root, names)
    return listed


class Upload:
    """Holds one pack at a time, so memory does not grow with the files."""

    def __init__(self, api: Api, user: str | None) -> None:
        self.bytes_sent = 0
        self._api, self._user = api, user
        self._pack: dict[str, bytes] = {}
        self._pack_bytes = 0

    def add_file(self, path: str, mode: int, modified: int, chunks: Iterable[bytes]) -> Any:
        entry = {**_entry(path, "file", mode), "modified_ms": modified}
        for chunk in chunks:
            entry["bytes"] += len(chunk)
            entry.setdefault("chunks", []).append(self._add(chunk))
        return entry

    def finish(self, entries: list[Any]) -> str:
        """Stores the tree. Names decide where its parts end, so one edit changes one part."""
        parts, items = [], bytearray()
        for entry in entries:
            items += b"," * bool(items) + to_json(entry)
            is_boundary = hashlib.sha256(entry["path"].encode()).digest()[0] == 0
            if len(items) >= (MIN_PART_BYTES if is_boundary else MAX_PART_BYTES):
                parts.append(self._add(b'{"entries":[%b]}' % bytes(items)))
                items.clear()
        if items or not parts:
            parts.append(self._add(b'{"entries":[%b]}' % bytes(items)))
        tree = parts[0] if len(parts) == 1 else self._add(to_json({"parts": parts}))
        self._flush()
        return tree

    def _add(self, chunk: bytes) -> str:
        name, size = hashlib.sha256(chunk).hexdigest(), HEADER_BYTES + len(chunk)
        if name not in self._pack:
            if len(self._pack) == MAX_PACK_CHUNKS or self._pack_bytes + size > MAX_PACK_BYTES:
                self._flush()
            self._pack[name] = chunk
            self._pack_bytes += size
        return name

    def _flush(self) -> None:
        asked = {"chunks": list(self._pack)}
        missing = self._api.call("POST", route("storage", "missing", user=self._user), asked)
        body = bytearray()
        for name in missing["chunks"]:
            body += bytes.fromhex(name) + len(self._pack[name]).to_bytes(4, "big")
            body += self._pack[name]
        if body:
            path = route("storage", "packs", user=self._user)
            headers = {"Content-Type": "application/octet-stream"}
            self._api.send("POST", path, body, HTTPResponse.read, headers)
        self.bytes_sent += len(body)
        self._pack, self._pack_bytes = {}, 0
