"""Makes calls, and repeats them through an outage. Every call of this package is safe to repeat."""

from __future__ import annotations

import json
import logging
import math
import random
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from ._connections import Connections, cut
from .errors import CreelError, Refused, Unreachable

T = TypeVar("T")
log = logging.getLogger("creel")

REPLY_SECONDS = 60
# A resource manager that answers, and whose store fails, is not waited for as one that is down.
STORE_SECONDS = 15


def route(*names: str, **query: Any) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return "/".join(["/v1", *(quote(name, safe="") for name in names)]) + (given and f"?{given}")


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()


def log_warnings(reply: Mapping[str, Any]) -> None:
    for warning in reply.get("warnings", ()):
        log.warning("creel: %s", warning["detail"])


class Interrupted(Exception):
    """A call was given up, since its `Interrupt` was set."""


class Interrupt:
    """Lets another thread end a call that is waiting for its reply."""

    def __init__(self) -> None:
        self.is_set = False
        self._socket: socket.socket | None = None
        self._lock = threading.RLock()

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            cut(self._socket)

    def guard(self, connection: socket.socket | None) -> None:
        with self._lock:
            self._socket = connection
            if self.is_set:
                cut(connection)


@dataclass(frozen=True)
class Api:
    connections: Connections
    token: str = field(repr=False)
    patience: float = math.inf

    def within(self, seconds: float) -> Api:
        return replace(self, patience=seconds)

    def call(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        data = None if body is None else to_json(body)
        content = self.send(method, path, data, _read_all, **options)
        return json.loads(content) if content else None

    def get(self, path: str) -> Any:
        return self.call("GET", path)

    def read(self, method: str, path: str, body: Any = None) -> bytes:
        return self.send(method, path, None if body is None else to_json(body), _read_all)

    def download(self, path: str, file: IO[bytes]) -> None:
        def copy(reply: HTTPResponse) -> None:
            file.seek(0)
            while piece := reply.read(1 << 20):
                try:
                    file.write(piece)
                except OSError as error:
                    # As an OSError it would pass for an outage.
                    raise CreelError(f"cannot keep a download on this machine: {error}") from error
            if reply.length:
                raise IncompleteRead(b"", reply.length)

        self.send("GET", path, None, copy)

    def pages(self, *names: str, **query: Any) -> Iterator[Any]:
        after = None
        while True:
            page = self.get(route(*names, **query, limit=1000, after=after))
            yield from page["items"]
            if (after := page.get("next")) is None:
                return

    def send(
        self,
        method: str,
        path: str,
        body: bytes | bytearray | None,
        read: Callable[[HTTPResponse], T],
        headers: Mapping[str, str] | None = None,
        wait: float = 0,
        interrupt: Interrupt | None = None,
    ) -> T:
        """What `read` makes of the reply. The resource manager may hold the call for `wait`."""
        all_headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        if body is not None:
            all_headers.setdefault("Content-Type", "application/json")
        guard = interrupt or Interrupt()

        def exchange(url: str, connection: HTTPConnection) -> T:
            try:
                guard.guard(connection.sock)
                connection.sock.settimeout(REPLY_SECONDS + wait)
                with self.connections.watching(url, connection.sock):
                    reply = _request(
                        connection, method, urlsplit(url).path + path, body, all_headers
                    )
                    with reply:
                        if reply.status >= 300:
                            raise self._refusal(url, reply)
                        result = read(reply)
            except BaseException:
                connection.close()
                raise
            finally:
                guard.guard(None)
            self.connections.has_answered = True
            self.connections.put_back(url, connection)
            return result

        def attempt(url: str) -> T:
            try:
                if idle := self.connections.take_idle(url):
                    try:
                        return exchange(url, idle)
                    except (ConnectionError, ssl.SSLError):
                        # It was closed while it lay idle, which is no outage.
                        if guard.is_set:
                            raise
                return exchange(url, self.connections.open(url))
            except (OSError, HTTPException) as error:
                if guard.is_set:
                    raise Interrupted from None
                raise no_reply(url, error) from None

        return self._repeat(attempt)

    def _repeat(self, attempt: Callable[[str], T]) -> T:
        connections, tries = self.connections, 0
        first_failures: dict[str, float] = {}
        while True:
            url = connections.choose()
            try:
                return attempt(url)
            except (Unreachable, Refused) as error:
                if not is_transient(error):
                    raise
                connections.note_failure(url)
                # Each gets a turn, and so does a leader that one of them names.
                if (tries := tries + 1) <= len(connections.urls):
                    continue
                now = time.monotonic()
                since = first_failures.setdefault("", now)
                # Until one has answered, the URL is more likely wrong than the cluster down.
                if not connections.has_answered or now - since >= self.patience:
                    raise
                has_store_failed = isinstance(error, Refused) and error.code == "storage_failed"
                if (
                    has_store_failed
                    and now - first_failures.setdefault("store", now) > STORE_SECONDS
                ):
                    raise
                if now == since:
                    log.warning("creel: %s; trying again", error)
            time.sleep(0.025 * 2 ** min(tries, 5) * random.uniform(0.5, 1))

    def _refusal(self, url: str, reply: HTTPResponse) -> Refused:
        try:
            problem = json.loads(reply.read(1 << 20))
            refusal = Refused(
                problem["detail"], reply.status, problem["code"], problem.get("field") or ""
            )
        except (ValueError, KeyError, TypeError):
            detail = f"{url} answered {reply.status}, but not as a resource manager does"
            return Refused(detail, reply.status)
        self.connections.has_answered = True
        leader = urlsplit(reply.headers.get("location", ""))
        if reply.status == 307 and leader.scheme == urlsplit(url).scheme:
            self.connections.follow(f"{leader.scheme}://{leader.netloc}")
        return refusal

    def upgrade(self, path: str) -> tuple[socket.socket, IO[bytes]]:
        """A stream's socket, and a reader of it that may hold its first bytes already."""
        headers = {"Authorization": f"Bearer {self.token}"}
        headers.update(Connection="upgrade", Upgrade="creel-stream")

        def attempt(url: str) -> tuple[socket.socket, IO[bytes]]:
            connection = None
            try:
                connection = self.connections.open(url)
                connection.sock.settimeout(REPLY_SECONDS)
                with _request(connection, "GET", urlsplit(url).path + path, None, headers) as reply:
                    if reply.status != 101:
                        raise self._refusal(url, reply)
                    # Taken from their owners, which would close them.
                    stream = connection.sock, reply.fp
                    connection.sock = reply.fp = None  # type: ignore[assignment]
                    return stream
            except (OSError, HTTPException) as error:
                raise no_reply(url, error) from None
            finally:
                if connection:
                    connection.close()

        return self._repeat(attempt)


def is_transient(error: Exception) -> bool:
    if isinstance(error, Refused):
        is_busy = error.status >= 500 or error.status == 408 or error.code == "not_leader"
        return is_busy and error.code != "node_unreachable"
    return isinstance(error, Unreachable)


def no_reply(url: str, error: Exception) -> Unreachable:
    cure = ""
    if isinstance(error, ssl.SSLCertVerificationError):
        cure = "; give its authority's certificate as ca_file or CREEL_CA_FILE"
    return Unreachable(f"no reply from {url}: {error}{cure}")


def _request(
    connection: HTTPConnection,
    method: str,
    path: str,
    body: bytes | bytearray | None,
    headers: Mapping[str, str],
) -> HTTPResponse:
    try:
        connection.request(method, path, body, headers)
    except (BrokenPipeError, ConnectionResetError) as error:
        # A large body may be refused before it has all been sent, and the refusal says why.
        log.debug("creel: %s while sending %s", error, path)
    return connection.getresponse()


def _read_all(reply: HTTPResponse) -> bytes:
    return reply.read()
