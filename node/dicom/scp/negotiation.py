"""Which callers and which presentation contexts are accepted."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum

from pydicom import uid
from pydicom.uid import UID
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.presentation import PresentationContext, build_context

from node.config import NodeSection
from pipeline.dicom.objects import TRANSFER_SYNTAXES

VERIFICATION = "1.2.840.10008.1.1"
ANALYSED_CLASSES = (
    uid.NuclearMedicineImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
)
_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)
_STORAGE_ROOT = "1.2.840.10008.5.1.4.1.1."


class RejectionCode(Enum):
    """The result, source and reason of an A-ASSOCIATE-RJ (PS3.8, table 9-21)."""

    CALLING_AE_TITLE = (1, 1, 3)
    CALLED_AE_TITLE = (1, 1, 7)
    LOCAL_LIMIT_EXCEEDED = (2, 3, 2)


def get_rejection_reason(request: A_ASSOCIATE, address: str, node: NodeSection) -> tuple[RejectionCode, str] | None:
    """Return the code for the caller and the reason for the log, or None if the association is allowed."""
    networks = [caller.address for caller in node.allowed_callers if caller.ae_title == request.calling_ae_title]
    if not networks:
        return RejectionCode.CALLING_AE_TITLE, "its AE title is not in node.allowed_callers"
    if not any(network is None or ipaddress.ip_address(address) in network for network in networks):
        return RejectionCode.CALLING_AE_TITLE, "node.allowed_callers gives another address for its AE title"
    if request.called_ae_title != node.ae_title:
        reason = f"it called {request.called_ae_title!r}, and node.ae_title is {node.ae_title!r}"
        return RejectionCode.CALLED_AE_TITLE, reason
    return None


def select_contexts(proposed: Iterable[PresentationContext]) -> list[PresentationContext]:
    """Support every proposed storage class, so that a send job never fails on an instance that will be skipped."""
    syntaxes_by_class: dict[str, dict[str, None]] = defaultdict(dict)
    for context in proposed:
        syntaxes_by_class[context.abstract_syntax or ""] |= dict.fromkeys(context.transfer_syntax)
    return [
        build_context(sop_class, _rank_syntaxes(sop_class, syntaxes))
        for sop_class, syntaxes in syntaxes_by_class.items()
        if sop_class == VERIFICATION or _is_storage_class(sop_class)
    ]


def _rank_syntaxes(sop_class: str, proposed: Iterable[str]) -> list[str]:
    """Keep the sender's order, but put last the syntaxes that lose counts or the VRs of private attributes."""
    usable = [syntax for syntax in proposed if syntax in TRANSFER_SYNTAXES or sop_class not in ANALYSED_CLASSES]
    usable.sort(key=lambda syntax: (syntax in _LOSSY_SYNTAXES, syntax == uid.ImplicitVRLittleEndian))
    return usable or [uid.ExplicitVRLittleEndian]


def _is_storage_class(sop_class_uid: str) -> bool:
    """Exclude storage commitment, which would let a sender delete the only other copy."""
    if sop_class_uid.startswith(_STORAGE_ROOT):
        return True
    sop_class = UID(sop_class_uid, validation_mode=0)
    is_private = bool(sop_class) and sop_class.is_private
    return is_private or ("Storage" in sop_class.name and "Commitment" not in sop_class.name)
