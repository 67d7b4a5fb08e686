"""Accepts connections, and supervises each on a thread of its own until its association ends."""

import logging
import socket
import ssl
import threading
from socketserver import TCPServer
from typing import Any

from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.transport import ThreadedAssociationServer

from node.config import NodeSection
from node.dicom import internals
from node.dicom.connection import TIMEOUT_POLL_SECONDS, Connection, wrap_socket
from node.dicom.entity import make_application_entity
from node.dicom.rejections import RejectionLog
from node.dicom.scp.negotiation import VERIFICATION, RejectionCode, get_rejection_reason, select_contexts
from node.dicom.scp.storage import StoreCallback, StoreHandler
from node.errors import NodeError
from node.tls import make_server_context

log = logging.getLogger(__name__)

MAX_ASSOCIATIONS = 100
MAX_PENDING_CONNECTIONS = 128
"""Connections without an accepted association. Past this count the oldest is closed."""
_STOP_TIMEOUT_SECONDS = 3
_RECENT_SECONDS = 5 * TIMEOUT_POLL_SECONDS


class StorageScp(ThreadedAssociationServer):
    """Binds `node.port` when constructed, and passes each received instance to `store` once started."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, node: NodeSection, store: StoreCallback, rejections: RejectionLog | None = None) -> None:
        self._node = node
        self._store = store
        self._rejections = rejections or RejectionLog()
        self._tls_context = make_server_context(node.tls, "node.tls") if node.tls else None
        self._connections_changed = threading.Condition()
        self._pending: list[Connection] = []
        self._associated: set[Connection] = set()
        self._thread_state = threading.local()
        try:
            super().__init__(
                make_application_entity(node.ae_title),
                (node.host, node.port),
                node.ae_title,
                [build_context(VERIFICATION)],
                evt_handlers=[(evt.EVT_CONN_OPEN, self._bind_handlers)],
            )
        except OSError as error:
            raise NodeError(
                f"node.host, node.port: cannot listen on {node.host}:{node.port}: {error.strerror}"
            ) from error

    def start(self, poll_seconds: float = 0.5) -> None:
        """Accept connections on a background thread, which notices `stop` within `poll_seconds`."""
        threading.Thread(target=self.serve_forever, args=[poll_seconds], name="storage SCP", daemon=True).start()

    def stop(self) -> None:
        """Give senders time to finish, then disconnect them. An unacknowledged instance is sent again."""
        TCPServer.shutdown(self)
        self.server_close()
        with self._connections_changed:
            self._connections_changed.wait_for(lambda: not self._associated, _STOP_TIMEOUT_SECONDS)
            for connection in (*self._pending, *self._associated):
                connection.disconnect("the node is stopping")
            self._connections_changed.wait_for(lambda: not self._associated, _STOP_TIMEOUT_SECONDS)

    def is_receiving(self) -> bool:
        """Return whether any association has been active in the last `_RECENT_SECONDS`."""
        with self._connections_changed:
            return any(connection.get_idle_seconds() < _RECENT_SECONDS for connection in self._associated)

    def get_request(self) -> tuple[socket.socket, Any]:
        """Accept a connection, but leave its TLS handshake to its own thread, where a silent client blocks no other."""
        raw_socket, address = super().get_request()
        raw_socket.settimeout(self._node.idle_timeout_seconds)
        connection = wrap_socket(raw_socket, self._tls_context, server_side=True, do_handshake_on_connect=False)
        with self._connections_changed:
            if len(self._pending) >= MAX_PENDING_CONNECTIONS:
                self._pending.pop(0).disconnect("too many connections")
            self._pending.append(connection)
        return connection, address

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve the connection `request` until it ends."""
        address = client_address[0].removeprefix("::ffff:")
        try:
            if self._wait_for_client(request, address):
                request.settimeout(None)
                self._thread_state.connection, self._thread_state.address = request, address
                super().finish_request(request, client_address)
                self._supervise(self._thread_state.association, request)
                self._log_outcome(self._thread_state.association, address)
        finally:
            self._unregister(request)
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("a connection from %s failed", client_address[0])

    def service_actions(self) -> None:
        """Skip the base class's periodic garbage collection, which stalls every thread."""

    def _wait_for_client(self, connection: Connection, address: str) -> bool:
        """Wait for the first byte and complete the TLS handshake. A port monitor gets no association or log line."""
        try:
            if not socket.socket.recv(connection, 1, socket.MSG_PEEK):
                return False
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
        except OSError as error:
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                self._rejections.record("", address, f"TLS failed: {error.strerror}")
            return False
        connection.record_activity()
        return True

    def _bind_handlers(self, event: evt.Event) -> None:
        """Set up a new association. pynetdicom calls this from `finish_request`, before it starts the association."""
        association, connection, address = event.assoc, self._thread_state.connection, self._thread_state.address
        self._thread_state.association = association

        def record_refusal(reason: str) -> None:
            self._rejections.record(association.requestor.ae_title, address, reason)

        internals.detach_provider(association)
        StoreHandler(connection, self._store, self._node.max_object_megabytes, record_refusal).bind(association)
        association.bind(evt.EVT_REQUESTED, self._negotiate, [connection, address])

    def _supervise(self, association: Association, connection: Connection) -> None:
        while association.is_alive():
            association.join(TIMEOUT_POLL_SECONDS)
            if connection.get_idle_seconds() > self._node.idle_timeout_seconds:
                connection.disconnect("idle timeout")
            if internals.has_provider_ended(association):
                internals.interrupt_waits(association)
                association.join()

    def _negotiate(self, event: evt.Event, connection: Connection, address: str) -> None:
        association, request = event.assoc, event.assoc.requestor.primitive
        try:
            assert request
            if rejection := get_rejection_reason(request, address, self._node) or self._admit(connection):
                code, reason = rejection
                self._rejections.record(request.calling_ae_title, address, reason)
                association.acse.send_reject(*code.value)
                association.kill()
            else:
                association.acceptor.supported_contexts = select_contexts(request.presentation_context_definition_list)
        except Exception:
            # pynetdicom would ignore the error, and accept a caller that has not been checked.
            log.exception("a connection from %s failed", address)
            association.abort(block=True)

    def _admit(self, connection: Connection) -> tuple[RejectionCode, str] | None:
        with self._connections_changed:
            if len(self._associated) >= MAX_ASSOCIATIONS:
                return RejectionCode.LOCAL_LIMIT_EXCEEDED, f"{MAX_ASSOCIATIONS} associations are open already"
            self._unregister(connection)
            self._associated.add(connection)
        return None

    def _unregister(self, connection: Connection) -> None:
        with self._connections_changed:
            if connection in self._pending:
                self._pending.remove(connection)
            self._associated.discard(connection)
            self._connections_changed.notify_all()

    def _log_outcome(self, association: Association, address: str) -> None:
        caller = association.requestor
        if not caller.primitive:
            self._rejections.record("", address, "no association request; is TLS set on one side only?")
        elif association.rejected_contexts and not association.accepted_contexts:
            classes = sorted({str(context.abstract_syntax) for context in association.rejected_contexts})
            reason = f"declined all that it proposed, for SOP classes {classes[:5]}"
            self._rejections.record(caller.ae_title, address, reason)
        elif not (association.is_released or association.is_rejected):
            log.warning("the association with %r at %s was aborted, dropped or idle", caller.ae_title, address)
