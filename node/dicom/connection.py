"""The socket under an association: it limits the PDU size, measures inactivity and records why it was closed."""

import fcntl
import socket
import ssl
import struct
import termios
import time
from contextlib import suppress
from typing import Any

MAX_PDU_BYTES = 2**20
"""Announced to peers. A longer PDU closes the connection; pynetdicom would read any length into memory."""
TIMEOUT_POLL_SECONDS = 0.1

_PDU_HEADER = struct.Struct(">BxL")
_PDU_TYPES = range(1, 8)
_SEND_CHUNK_BYTES = 2**16


class Connection(socket.socket):
    """A connected, blocking socket. Its owner polls `get_idle_seconds` and calls `disconnect` on a timeout.

    pynetdicom's own timeouts apply to a whole PDU or message, so they would end a slow but steady transfer.
    """

    close_reason: str | None = None
    is_processing = False
    """Set while the peer is waiting for the node, which does not count as the peer's inactivity."""
    _is_disconnected = False
    _last_activity = 0.0
    _unacknowledged = b""
    _buffer = memoryview(b"")

    def connect(self, address: Any) -> None:
        """Do nothing: pynetdicom calls this, but the socket is connected already."""

    def recv(self, size: int, flags: int = 0) -> bytes:
        """Return up to `size` bytes of the current PDU, or none once the connection has failed."""
        if not self._buffer and not self._is_disconnected:
            try:
                self._buffer = memoryview(self._read_pdu())
            except OSError as error:
                self.disconnect(describe_socket_error(error))
        chunk, self._buffer = self._buffer[:size], self._buffer[size:]
        return bytes(chunk)

    def send(self, data: Any, flags: int = 0) -> int:
        """Send all of `data`, recording activity after each chunk."""
        remaining = memoryview(data)
        try:
            while remaining:
                remaining = remaining[super().send(remaining[:_SEND_CHUNK_BYTES]) :]
                self.record_activity()
        except OSError as error:
            self.disconnect(f"cannot send: {describe_socket_error(error)}")
            raise
        return len(data)

    def record_activity(self) -> None:
        self._last_activity = time.monotonic()

    def get_idle_seconds(self) -> float:
        """Return the time since the peer last sent or acknowledged a byte."""
        # The kernel buffers megabytes, so a slow link still carries data long after `send` has returned.
        with suppress(OSError, ValueError):
            unacknowledged = fcntl.ioctl(self, termios.TIOCOUTQ, bytes(4))
            if unacknowledged != self._unacknowledged:
                self._unacknowledged = unacknowledged
                self.record_activity()
        if self.is_processing:
            self.record_activity()
        return time.monotonic() - self._last_activity

    def set_close_reason(self, reason: str) -> None:
        """Record `reason` unless there is an earlier one."""
        self.close_reason = self.close_reason or reason

    def disconnect(self, reason: str) -> None:
        """Shut the connection down, which unblocks any thread that reads or writes it."""
        self.set_close_reason(reason)
        self._is_disconnected = True
        # `SSLSocket.shutdown` would also discard the TLS state that the reading thread is using.
        with suppress(OSError):
            socket.socket.shutdown(self, socket.SHUT_RDWR)

    def _read_pdu(self) -> bytearray:
        # After a reply Linux delays its ACKs, and a peer that uses Nagle's algorithm then waits 40 ms for one.
        if hasattr(socket, "TCP_QUICKACK"):
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        header = self._read_exactly(_PDU_HEADER.size)
        pdu_type, length = _PDU_HEADER.unpack(header)
        if pdu_type not in _PDU_TYPES:
            return header  # pynetdicom answers with an A-ABORT.
        if length > MAX_PDU_BYTES:
            raise ConnectionAbortedError(f"a PDU has {length} bytes, over the limit of {MAX_PDU_BYTES}")
        return header + self._read_exactly(length)

    def _read_exactly(self, size: int) -> bytearray:
        content = bytearray(size)
        remaining = memoryview(content)
        while remaining:
            if not (byte_count := self.recv_into(remaining)):
                raise ConnectionAbortedError("the peer closed the connection")
            remaining = remaining[byte_count:]
            self.record_activity()
        return content


class TlsConnection(Connection, ssl.SSLSocket):  # type: ignore[misc]
    """A `Connection` over TLS."""


def wrap_socket(raw_socket: socket.socket, tls_context: ssl.SSLContext | None, **tls_options: Any) -> Connection:
    """Take over a connected socket, keeping its timeout. `tls_options` are those of `SSLContext.wrap_socket`."""
    raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if tls_context:
        tls_context.sslsocket_class = TlsConnection
        connection: socket.socket = tls_context.wrap_socket(raw_socket, **tls_options)
    else:
        timeout_seconds = raw_socket.gettimeout()
        connection = Connection(fileno=raw_socket.detach())
        connection.settimeout(timeout_seconds)
    assert isinstance(connection, Connection)
    connection.record_activity()
    return connection


def describe_socket_error(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        cause = getattr(error, "verify_message", None) or (error.reason or "").lower().replace("_", " ")
        return f"TLS failed: {cause or error}"
    return "timed out" if isinstance(error, TimeoutError) else str(getattr(error, "strerror", None) or error)
