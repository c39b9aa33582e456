"""Connections to a cluster's resource managers, and finding the one that leads."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from ._login import Login, authority_of
from ._tls import Trust

CONNECT_SECONDS = 10
PROBE_SECONDS = 1.5
MAX_IDLE = 8


def cut(connection: socket.socket | None) -> None:
    """Ends a read or a write that another thread is waiting in."""
    if connection is not None:
        with contextlib.suppress(OSError):
            # A TLS socket's own method would drop its TLS state under that thread.
            socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Connections:
    """Threads and tokens share it. `http.client` knows nothing of the environment's proxies."""

    def __init__(self, login: Login) -> None:
        self.urls = login.urls
        self.has_answered = False
        self._trust = Trust(authority_of(login.token), login.ca_file)
        self._current, self._leads = self.urls[0], len(self.urls) == 1
        self._idle: list[tuple[tuple[str, int], HTTPConnection]] = []
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._idle)

    def choose(self) -> str:
        """The leader if one can be found, and otherwise each in turn."""
        if not self._leads and (leader := next(filter(self._is_ready, self.urls), None)):
            self.follow(leader)
        return self._current

    def follow(self, leader: str) -> None:
        self._current, self._leads = leader, True

    def note_failure(self, url: str) -> None:
        if url == self._current:
            after = self.urls.index(url) + 1 if url in self.urls else 0
            self._current, self._leads = self.urls[after % len(self.urls)], len(self.urls) == 1

    def take_idle(self, url: str) -> HTTPConnection | None:
        with self._lock:
            while self._idle:
                key, connection = self._idle.pop()
                # A forked child must not speak on its parent's connection.
                if key == (url, os.getpid()):
                    return connection
                connection.close()
        return None

    def put_back(self, url: str, connection: HTTPConnection) -> None:
        with self._lock:
            if connection.sock is not None and len(self._idle) < MAX_IDLE:
                self._idle.append(((url, os.getpid()), connection))
            else:
                connection.close()

    def open(self, url: str, timeout: float = CONNECT_SECONDS) -> HTTPConnection:
        parts = urlsplit(url)
        host = parts.hostname or ""
        connection: HTTPConnection
        if parts.scheme == "https":
            address = (host, parts.port or 443)
            context = self._trust.context(address, timeout)
            connection = HTTPSConnection(*address, timeout=timeout, context=context)
        else:
            connection = HTTPConnection(host, parts.port or 80, timeout=timeout)
        try:
            connection.connect()
            if parts.scheme == "http" and not _is_loopback(host):
                _check_takes_clear_text(connection, parts.path)
        except BaseException:
            connection.close()
            raise
        return connection

    @contextlib.contextmanager
    def watching(self, url: str, connection: socket.socket) -> Iterator[None]:
        """Cuts a call if another comes to lead, since a frozen leader closes no connection."""
        others, done = [other for other in self.urls if other != url], threading.Event()

        def watch() -> None:
            while not done.wait(PROBE_SECONDS):
                leader = next(filter(self._is_ready, others), None)
                # It may be the same one by another name, which is only slow.
                if leader and not self._is_ready(url) and not done.is_set():
                    self.follow(leader)
                    return cut(connection)

        if others:
            # No thread may start while Python exits.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=watch, name="creel-watch", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _is_ready(self, url: str) -> bool:
        try:
            with contextlib.closing(self.open(url, PROBE_SECONDS)) as connection:
                connection.request("GET", urlsplit(url).path + "/readyz")
                with connection.getresponse() as reply:
                    return reply.status == 200 and "x-request-id" in reply.headers
        except (OSError, HTTPException):
            return False


def _close_all(idle: list[tuple[tuple[str, int], HTTPConnection]]) -> None:
    while idle:
        idle.pop()[1].close()


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False  # A name may stand for any address.
    return address.is_loopback or address.is_unspecified


def _check_takes_clear_text(connection: HTTPConnection, prefix: str) -> None:
    """A call with no token goes first, so that a slip in the URL gives nothing away."""
    connection.request("GET", prefix + "/healthz")
    with connection.getresponse() as reply:
        body = reply.read(4096)
    if b"tls_required" in body:
        raise ConnectionError("it speaks TLS; give its URL with https://")
    if reply.status != 200 or "x-request-id" not in reply.headers:
        raise ConnectionError(f"it answered {reply.status}, but not as a resource manager does")
    if connection.sock is None:
        connection.connect()
