"""An association that the node requests, with an inactivity timeout and a cause for every failure."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

from pydicom.uid import UID
from pynetdicom import build_context, build_role, evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ABORT_RQ, A_ASSOCIATE_RJ

from node.config import MEGABYTE, NodeSection, Peer
from node.dicom import internals
from node.dicom.connection import TIMEOUT_POLL_SECONDS, Connection, describe_socket_error, wrap_socket
from node.dicom.entity import make_application_entity
from node.errors import NodeError
from node.tls import make_client_context

DEADLINE_EXCEEDED = "time ran out"
_RELEASE_TIMEOUT_SECONDS = 1
_INVALID_PDU_EVENT = "Evt19"
"""In the state machine of PS3.8."""


class AssociationError(NodeError):
    """The association could not be established, or was lost."""


class RequestFailedError(NodeError):
    """One request failed. The association may still be usable."""


class RequestedContext(NamedTuple):
    """A presentation context to propose."""

    sop_class: str
    transfer_syntaxes: Sequence[str]
    as_scp: bool = False
    """The peer is to store this class to the node, as in C-GET."""


class PeerAssociation:
    """Unusable once it has raised `AssociationError`. A `with` block releases it, or aborts it after an error."""

    def __init__(
        self, node: NodeSection, peer: Peer, contexts: Sequence[RequestedContext], *, deadline: float = math.inf
    ) -> None:
        """Connect and negotiate. No operation waits past `deadline`, a value of `time.monotonic`."""
        self._timeout_seconds = peer.timeout_seconds
        self._deadline = deadline
        self._max_message_bytes = node.max_object_megabytes * MEGABYTE
        self._message_bytes = 0
        self._is_peer_active: Callable[[], bool] = lambda: False
        self._closed = threading.Event()
        self._connection, peer_address = _connect(peer, min(peer.timeout_seconds, deadline - time.monotonic()))
        self._association = self._make_association(node, peer, peer_address, contexts)
        self._watchdog = threading.Thread(target=self._enforce_timeouts, name="association watchdog", daemon=True)
        self._watchdog.start()
        self._association.request()
        self._connection.is_processing = True
        # pynetdicom also aborts when every context is rejected, which is then reported for each request.
        if not self._association.is_established and not self._association.rejected_contexts:
            raise self.abort_with_error()

    def accepts(self, sop_class: str, transfer_syntax: str | None = None, *, as_scp: bool = False) -> bool:
        """Return whether the peer accepted `sop_class` with the node as its SCU, or as its SCP."""
        return any(
            context.abstract_syntax == sop_class
            and transfer_syntax in (None, context.transfer_syntax[0])
            and (context.as_scp if as_scp else context.as_scu)
            for context in self._association.accepted_contexts
        )

    @contextmanager
    def request(self, sop_class: str, is_peer_active: Callable[[], bool] = lambda: False) -> Iterator[Association]:
        """Yield pynetdicom's association for one request of `sop_class`, during which the timeout applies.

        `is_peer_active` reports activity on other connections, such as the sub-operations of a C-MOVE.
        """
        if not self.accepts(sop_class):
            raise RequestFailedError(f"the peer does not accept {UID(sop_class).name}")
        if not self.is_open():
            raise self.abort_with_error()
        self._connection.record_activity()
        self._is_peer_active, self._connection.is_processing = is_peer_active, False
        try:
            yield self._association
        except RuntimeError:
            # pynetdicom raises this if the association has ended since the check above.
            if self.is_open():
                raise
            raise self.abort_with_error() from None
        finally:
            self._connection.is_processing = True

    def is_open(self) -> bool:
        association = self._association
        has_ended = internals.has_provider_ended(association) or internals.is_peer_closing(association)
        return association.is_established and not has_ended and not self._connection.close_reason

    def release(self) -> None:
        """End the association in order. It never raises, because earlier responses remain valid."""
        if self.is_open():
            self._limit_closing_time()
            self._association.release()
        self.abort()

    def abort(self) -> None:
        """Abort the association if it is open, and free its socket and threads."""
        if self.is_open():
            self._limit_closing_time()
            self._association.abort()
        self._connection.disconnect("the association has ended")
        self._closed.set()
        self._watchdog.join()
        internals.join_provider(self._association, _RELEASE_TIMEOUT_SECONDS)
        self._connection.close()

    def abort_with_error(self) -> AssociationError:
        """Abort the association, and return an error that says why a request got no response."""
        # The upper layer reports the end of the association just before it calls the handler that records the cause.
        internals.join_provider(self._association, _RELEASE_TIMEOUT_SECONDS)
        reason = self._connection.close_reason or "the peer ended the association"
        self.abort()
        return AssociationError(reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.abort()
        else:
            self.release()

    def _make_association(
        self, node: NodeSection, peer: Peer, peer_address: tuple[str, int], contexts: Sequence[RequestedContext]
    ) -> Association:
        entity = make_application_entity(node.ae_title)
        association = internals.make_requestor(entity, self._connection, peer_address)
        association.acceptor.ae_title = peer.ae_title
        requestor = association.requestor
        requestor.ae_title = entity.ae_title
        requestor.maximum_length = entity.maximum_pdu_size
        requestor.implementation_class_uid = entity.implementation_class_uid
        requestor.implementation_version_name = entity.implementation_version_name
        requestor.requested_contexts = [
            build_context(item.sop_class, list(item.transfer_syntaxes)) for item in contexts
        ]
        for index, context in enumerate(requestor.requested_contexts):
            context.context_id = 2 * index + 1
        for sop_class in sorted({context.sop_class for context in contexts if context.as_scp}):
            requestor.add_negotiation_item(build_role(sop_class, scp_role=True))
        association.bind(evt.EVT_DATA_RECV, self._limit_message_size)
        association.bind(evt.EVT_DIMSE_RECV, self._reset_message_size)
        association.bind(evt.EVT_PDU_RECV, self._record_rejection)
        association.bind(evt.EVT_FSM_TRANSITION, self._detect_invalid_pdu)
        return association

    def _limit_closing_time(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _RELEASE_TIMEOUT_SECONDS)

    def _enforce_timeouts(self) -> None:
        while not self._closed.wait(TIMEOUT_POLL_SECONDS):
            if self._is_peer_active():
                self._connection.record_activity()
            if time.monotonic() >= self._deadline:
                self._connection.disconnect(DEADLINE_EXCEEDED)
            elif self._connection.get_idle_seconds() > self._timeout_seconds:
                self._connection.disconnect(f"no answer within {self._timeout_seconds:g} s")
            if internals.has_provider_ended(self._association):
                internals.interrupt_waits(self._association)
                return

    def _limit_message_size(self, event: evt.Event) -> None:
        self._message_bytes += len(event.data)
        if self._message_bytes > self._max_message_bytes:
            self._connection.disconnect("the peer sent an object larger than node.max_object_megabytes")

    def _reset_message_size(self, _event: evt.Event) -> None:
        self._message_bytes = 0

    def _record_rejection(self, event: evt.Event) -> None:
        if isinstance(event.pdu, A_ABORT_RQ):
            self._connection.set_close_reason("the peer aborted the association")
        elif isinstance(event.pdu, A_ASSOCIATE_RJ):
            # `reason_str` raises for a reason that the standard does not list.
            with suppress(ValueError):
                self._connection.set_close_reason(f"association rejected: {event.pdu.reason_str}")
            self._connection.set_close_reason("association rejected")

    def _detect_invalid_pdu(self, event: evt.Event) -> None:
        if event.fsm_event == _INVALID_PDU_EVENT:
            self._connection.disconnect("the answer is not DICOM; check the port, and whether it needs TLS")


def _connect(peer: Peer, timeout_seconds: float) -> tuple[Connection, tuple[str, int]]:
    """Return the connection and its remote address, which cannot be queried once the peer has reset it."""
    if timeout_seconds <= 0:
        raise AssociationError(DEADLINE_EXCEEDED)
    try:
        tls_context = make_client_context(peer.tls) if peer.tls else None
        raw_socket = socket.create_connection((peer.host, peer.port), timeout_seconds)
        address = raw_socket.getpeername()
        return wrap_socket(raw_socket, tls_context, server_hostname=peer.host), address
    except NodeError as error:
        raise AssociationError(str(error)) from error
    except (OSError, UnicodeError) as error:
        raise AssociationError(f"cannot connect to {peer.host}:{peer.port}: {describe_socket_error(error)}") from error
