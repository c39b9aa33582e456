"""Finds the cluster and the token, as the `creel` command does."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .errors import CreelError

URL = re.compile(
    r"(?:(https?)://)?((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-f:.]+\])"
    r"(?::(\d{1,5}))?((?:/[\w.~%-]*)*)",
    re.ASCII | re.IGNORECASE,
)
TOKEN = re.compile(r"creel\..+\.[\w-]{43}")


@dataclass(frozen=True)
class Login:
    urls: list[str]
    token: str = field(repr=False)
    ca_file: str | None


def authority_of(token: str) -> str | None:
    """The fingerprint that a token ends in, on a cluster with its own certificate authority."""
    found = re.fullmatch(r"creel\..*\.[^.~]*~([^.]*)", token)
    return found[1] if found else None


def parse_urls(text: str, token: str) -> list[str]:
    urls = []
    for item in text.strip().rstrip(",").split(","):
        found = URL.fullmatch(item.strip())
        # It is not repeated, since it may hold a password, or be a token in the wrong place.
        if not found or int(found[3] or 0) > 65535 or TOKEN.search(item):
            raise ValueError("a resource manager's URL is one such as http://127.0.0.1:8088")
        scheme = "https" if authority_of(token) is not None else (found[1] or "http").lower()
        port = f":{found[3]}" if found[3] else ""
        urls.append(f"{scheme}://{found[2].lower()}{port}{found[4].rstrip('/')}")
    if len({url.split(":")[0] for url in urls}) > 1:
        raise ValueError("give https:// for all of the URLs, or for none")
    return urls


def find_login(url: str | None, token: str | None, ca_file: str | None) -> Login:
    url = url or os.environ.get("CREEL_URL")
    token = token or os.environ.get("CREEL_TOKEN")
    ca_file = ca_file or os.environ.get("CREEL_CA_FILE") or None
    if not (url and token):
        known = _known_cluster(url)
        if known is None:
            raise CreelError(
                "no token: run `creel login` for this URL, or set CREEL_TOKEN"
                if url
                else "no cluster: run `creel login URL`, set CREEL_URL and CREEL_TOKEN, "
                "or start one on this machine with `creel dev`"
            )
        url, token = url or ",".join(known.urls), token or known.token
        ca_file = ca_file or known.ca_file
    token = token.strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("a token is one word of printable ASCII")
    return Login(parse_urls(url, token), token, ca_file)


def _known_cluster(url: str | None) -> Login | None:
    """A kept token goes only to the cluster that it was kept for."""
    for login in _kept_logins():
        if not url or set(parse_urls(url, login.token)) <= set(login.urls):
            return login
    return None


def _kept_logins() -> Iterator[Login]:
    for _, url, token_file in sorted(_running_dev_clusters(), reverse=True):
        token = _read_private(Path(token_file)).decode().strip()
        yield Login(parse_urls(url, token), token, None)
    file = user_folder("XDG_CONFIG_HOME", ".config") / "creel/login.json"
    if file.exists():
        try:
            saved = json.loads(_read_private(file))
            urls = parse_urls(saved["url"], saved["token"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CreelError(f"{file} is damaged; run `creel login` again") from None
        yield Login(urls, saved["token"], saved.get("ca_file"))


def _running_dev_clusters() -> Iterator[tuple[float, str, str]]:
    for path in (user_folder("XDG_STATE_HOME", ".local/state") / "creel/dev").glob("*.json"):
        try:
            with path.open() as file:
                try:
                    # Nothing locks one that a crash has left, and another may have its port now.
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    dev = json.load(file)
                    yield path.stat().st_mtime, dev["url"], dev["token_file"]
        except (OSError, ValueError, KeyError):
            continue


def user_folder(variable: str, default: str) -> Path:
    folder = Path(os.environ.get(variable, ""))
    return folder if folder.is_absolute() else Path(os.path.expanduser("~")) / default


def _read_private(path: Path) -> bytes:
    found = path.stat()
    needs_group = os.geteuid() not in (0, found.st_uid)
    if found.st_mode & (0o026 if needs_group else 0o066):
        raise CreelError(f"{path} holds a token, and is open to others; run `chmod 600 {path}`")
    return path.read_bytes()
