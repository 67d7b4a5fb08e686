"""Everything that depends on how pynetdicom works inside. tests/node/dicom/test_internals.py checks each assumption.

No method of pynetdicom is replaced, here or elsewhere.
"""

from collections.abc import Callable
from io import BytesIO

from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.transport import AddressInformation, AssociationSocket

from node.dicom.connection import Connection


def make_requestor(entity: AE, connection: Connection, peer_address: tuple[str, int]) -> Association:
    """Build an association on `connection`. Call its `request`, but never start its thread.

    `AE.associate` connects by itself, with no send timeout, and only logs why it failed. It also starts a thread that
    serves the peer's requests, and under load that thread can take a response from the queue and discard it.
    """
    association = Association(entity, "requestor")
    association.requestor.address_info = AddressInformation.from_tuple(connection.getsockname())
    association.acceptor.address_info = AddressInformation.from_tuple(peer_address)
    transport = AssociationSocket(association, address=AddressInformation(association.requestor.address, 0))
    assert transport.socket
    transport.socket.close()
    transport.socket = connection
    association.set_socket(transport)
    association._is_paused = True  # Every request waits for this flag, which the thread would set.
    detach_provider(association)
    return association


def detach_provider(association: Association) -> None:
    """Make the upper layer's thread a daemon, so that a peer that hangs cannot keep the process alive."""
    association.dul.daemon = True


def has_provider_ended(association: Association) -> bool:
    return association.dul.ident is not None and not association.dul.is_alive()


def join_provider(association: Association, timeout_seconds: float) -> None:
    association.dul.join(timeout_seconds)


def is_peer_closing(association: Association) -> bool:
    """Return whether the peer has sent a release request or an abort that has not been processed."""
    return association.dul.peek_next_pdu() is not None


def interrupt_waits(association: Association) -> None:
    """End any wait for an association message or a response, which nothing else does once the upper layer has died."""
    association.dul.to_user_queue.put(None)  # type: ignore[arg-type]
    association.dimse.msg_queue.put((None, None))


def set_dataset_buffer(association: Association, make_buffer: Callable[[], BytesIO]) -> None:
    """Have a message that is about to start write its data set to `make_buffer()`. pynetdicom's has no size limit."""
    if association.dimse.message is None:
        association.dimse.message = DIMSEMessage()
        association.dimse.message.data_set = make_buffer()


def get_command_size(association: Association) -> int:
    """Return the bytes received so far of the current message's command set."""
    return association.dimse.message.encoded_command_set.tell() if association.dimse.message else 0


def count_queued_requests(association: Association) -> int:
    return association.dimse.msg_queue.qsize()
