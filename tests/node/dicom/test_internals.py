"""The assumptions that node/dicom/internals.py makes about pynetdicom. A failure here calls for a change there."""

import socket
from io import BytesIO

import pytest
from pynetdicom.pdu_primitives import P_DATA

from node.config import NodeSection, Peer
from node.dicom import internals
from node.dicom.connection import wrap_socket
from node.dicom.entity import make_application_entity
from node.dicom.scu import services
from node.dicom.scu.association import PeerAssociation
from tests.faulty_peers import FaultyPacs
from tests.servers import LOOPBACK, wait_until

COMMAND_FRAGMENT, DATASET_FRAGMENT = b"\1", b"\0"


@pytest.fixture
def association():
    """A requestor that has not sent its request."""
    with (
        socket.create_server((LOOPBACK, 0)) as listener,
        wrap_socket(socket.create_connection(listener.getsockname()), None) as connection,
    ):
        yield internals.make_requestor(make_application_entity("NODE"), connection, listener.getsockname())


def receive_fragment(association, fragment):
    primitive = P_DATA()
    primitive.presentation_data_value_list = [[1, fragment]]
    association.dimse.receive_primitive(primitive)


def test_requestor_works_without_its_thread_and_its_provider_ends_with_it():
    with FaultyPacs().serve() as pacs:
        with PeerAssociation(NodeSection(), Peer(**pacs.peer), [services.ECHO]) as peer:
            with peer.request(services.ECHO.sop_class) as requestor:
                assert requestor.ident is None and requestor.dul.daemon
                assert not internals.has_provider_ended(requestor) and not internals.is_peer_closing(requestor)
            services.send_echo(peer)
        assert requestor.is_released
        wait_until(lambda: internals.has_provider_ended(requestor))


def test_requestor_pause_flag_still_exists():
    assert "_is_paused" in vars(internals.Association(make_application_entity("NODE"), "requestor"))


def test_message_writes_its_dataset_to_the_given_buffer_and_reports_its_command_size(association):
    buffer = BytesIO()
    internals.set_dataset_buffer(association, lambda: buffer)
    receive_fragment(association, COMMAND_FRAGMENT + b"abc")
    internals.set_dataset_buffer(association, lambda: pytest.fail("the buffer was replaced within a message"))
    receive_fragment(association, DATASET_FRAGMENT + b"data")
    assert (buffer.getvalue(), internals.get_command_size(association)) == (b"data", 3)


def test_interrupt_waits_ends_both_waits(association):
    internals.interrupt_waits(association)
    assert internals.count_queued_requests(association) == 1
    assert association.dimse.get_msg(block=True) == (None, None)
    assert association.dul.receive_pdu(wait=True) is None
