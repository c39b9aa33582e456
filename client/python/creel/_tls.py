"""Decides whose certificates to trust."""

from __future__ import annotations

import base64
import hashlib
import socket
import ssl
from collections.abc import Iterator

from .errors import CreelError

HANDSHAKE_RECORD, CERTIFICATE_MESSAGE = 22, 11
MAX_HANDSHAKE_BYTES = 1 << 20


class Trust:
    """The authority that the token names, or those in a file, or else the system's."""

    def __init__(self, authority: str | None, ca_file: str | None) -> None:
        self._authority = authority
        self._context: ssl.SSLContext | None = None
        if ca_file:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            try:
                self._context.load_verify_locations(ca_file)
            except OSError as error:
                raise CreelError(f"cannot trust the authorities in {ca_file}: {error}") from None
            # A file that leaves out the token's authority overrules it, as for a proxy's sake.
            self._pin(self._context.get_ca_certs(binary_form=True))

    def context(self, address: tuple[str, int], timeout: float) -> ssl.SSLContext:
        if self._context is None and self._authority is None:
            self._context = ssl.create_default_context()
        if self._context is None:
            self._pin(presented_chain(address, timeout))
        if self._context is None:
            raise ConnectionError(
                "its certificate is not from the authority that the token names, so it is not "
                "a resource manager of the token's cluster, or the token was cut short"
            )
        return self._context

    def _pin(self, certificates: list[bytes]) -> None:
        for certificate in certificates:
            digest = hashlib.sha256(certificate).digest()
            if base64.urlsafe_b64encode(digest).decode().rstrip("=") == self._authority:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                # It signs only this cluster's resource managers, so any name will do.
                context.check_hostname = False
                context.load_verify_locations(cadata=certificate)
                self._context = context


def presented_chain(address: tuple[str, int], timeout: float) -> list[bytes]:
    """The certificates that a server shows. Nothing is checked, and nothing but a hello is sent.

    Before Python 3.13, `ssl` gives only the first of them. TLS 1.2 has them all in clear text.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    hello = ssl.MemoryBIO()
    try:
        context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname=address[0]).do_handshake()
    except ssl.SSLWantReadError:
        hello.write_eof()
    with socket.create_connection(address, timeout) as server, server.makefile("rb") as records:
        server.sendall(hello.read())
        messages = b""
        while len(messages) < MAX_HANDSHAKE_BYTES:
            header = records.read(5)
            if len(header) < 5 or header[0] != HANDSHAKE_RECORD or header[3:] == b"\0\0":
                break
            messages += records.read(int.from_bytes(header[3:], "big"))
            for kind, body in _items(messages, 1):
                if kind[0] == CERTIFICATE_MESSAGE:
                    return [certificate for _, certificate in _items(body[3:], 0)]
    raise ConnectionError("it does not speak TLS, and the token is of a cluster that does")


def _items(data: bytes, tag_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """The whole items of a list, where each has a tag, a size in three bytes, and a body."""
    start = tag_bytes + 3
    while (end := start + int.from_bytes(data[tag_bytes:start], "big")) <= len(data):
        yield data[:tag_bytes], data[start:end]
        data = data[end:]
