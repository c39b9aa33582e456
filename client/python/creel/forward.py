"""Leads a local port to one of a container's, through the resource manager."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import time
from typing import IO

from ._api import Api, log, route
from ._connections import cut
from .errors import CreelError, Refused
from .events import describe_end
from .job import end_of_stderr

HEADER = struct.Struct(">BI")
INPUT, OUTPUT = 0, 1
MAX_FRAME_BYTES = 64 << 10


class Forward:
    """It listens on `port` of 127.0.0.1, which every account on this machine can reach."""

    def __init__(self, api: Api, container: str, port: int, local_port: int, wait: float) -> None:
        if not 0 < port < 65536:
            raise ValueError(f"a port is from 1 to 65535, not {port}")
        self._api, self._path = api.within(0), route("containers", container, "forward", port=port)
        self._wait_for_port(api, container, time.monotonic() + wait)
        self._listener = socket.create_server(("127.0.0.1", local_port))
        self.port: int = self._listener.getsockname()[1]
        self._open: set[socket.socket] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._accept, name="creel-forward", daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops listening, and ends the connections that it carries."""
        if not self._is_closed:
            self._is_closed = True
            # Closing a listener does not wake the thread that waits on it, on every system.
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", self.port)).close()
            self._thread.join()
            for connection in list(self._open):
                cut(connection)

    def _wait_for_port(self, api: Api, container: str, deadline: float) -> None:
        while True:
            try:
                remote, frames = api.upgrade(self._path)
                with remote, frames:
                    return
            except Refused as refusal:
                is_early = refusal.field == "port" or refusal.code == "not_running"
                if not is_early or time.monotonic() >= deadline:
                    raise
            found = api.get(route("containers", container))
            if found["state"] == "completed":
                how = describe_end(found["reason"], found["exit_code"], found["diagnostics"])
                raise CreelError(f"{container} has ended: {how}{end_of_stderr(api, container)}")
            time.sleep(0.2)

    def _accept(self) -> None:
        with self._listener:
            while True:
                local, _ = self._listener.accept()
                if self._is_closed:
                    return local.close()
                self._open.add(local)
                threading.Thread(target=self._carry, args=[local], daemon=True).start()

    def _carry(self, local: socket.socket) -> None:
        try:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            remote, frames = self._api.upgrade(self._path)
            with remote, frames:
                self._open.add(remote)
                sender = threading.Thread(target=_send, args=[local, remote], daemon=True)
                sender.start()
                try:
                    _receive(frames, local)
                except (OSError, struct.error):
                    # A reset, so that a reply that was cut short does not pass for a whole one.
                    local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    cut(remote)
                    local.shutdown(socket.SHUT_RD)
                finally:
                    sender.join()
                    self._open.discard(remote)
        except CreelError as error:
            log.warning("creel: cannot forward a connection: %s", error)
        except OSError:
            return  # The local end has gone.
        finally:
            self._open.discard(local)
            local.close()


def _send(local: socket.socket, remote: socket.socket) -> None:
    try:
        while piece := local.recv(MAX_FRAME_BYTES):
            remote.sendall(HEADER.pack(INPUT, len(piece)) + piece)
        remote.sendall(HEADER.pack(INPUT, 0))
    except OSError:
        cut(remote)


def _receive(frames: IO[bytes], local: socket.socket) -> None:
    while True:
        kind, size = HEADER.unpack(frames.read(HEADER.size))
        body = frames.read(min(size, MAX_FRAME_BYTES))
        if len(body) != size:
            raise ConnectionError("a frame is cut short or malformed")
        if kind == OUTPUT:
            if not body:
                return local.shutdown(socket.SHUT_WR)
            local.sendall(body)
