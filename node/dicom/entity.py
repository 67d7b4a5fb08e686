"""The node's application entity, and pynetdicom's documented global settings."""

import sys

from pynetdicom import AE, _config

from node.dicom.connection import MAX_PDU_BYTES

IMPLEMENTATION_CLASS_UID = "2.25.141913652866218440195829537140652717291"
IMPLEMENTATION_VERSION_NAME = "BONESCAN_NODE"

# The standard handlers format every message for the log, patient names included.
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
# Send a file's bytes unchanged, without parsing and encoding them again.
_config.STORE_SEND_CHUNKED_DATASET = True
# The default validator aborts the association on an over-long UID. The storage SCP refuses it with a status.
_config.VALIDATORS["UI"] = lambda _uid: (True, "")


def make_application_entity(ae_title: str) -> AE:
    """Build an entity without pynetdicom's timeouts and association limit, which the node enforces itself."""
    entity = AE(ae_title)
    entity.implementation_class_uid = IMPLEMENTATION_CLASS_UID
    entity.implementation_version_name = IMPLEMENTATION_VERSION_NAME
    entity.maximum_pdu_size = MAX_PDU_BYTES
    entity.maximum_associations = sys.maxsize
    entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = None
    return entity
