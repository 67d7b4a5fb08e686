"""Checks that each configured peer answers, and accepts the services that the node will request."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pydicom import uid

from node.archive.client import describe_missing_service, make_archive_contexts
from node.config import Archive, Config, Destination, NodeSection, Peer
from node.dicom.scu import services
from node.dicom.scu.association import PeerAssociation
from node.errors import NodeError
from sr_templates.result import ObjectType

SOP_CLASSES = {
    ObjectType.SR: uid.ComprehensiveSRStorage,
    ObjectType.GSPS: uid.GrayscaleSoftcopyPresentationStateStorage,
    ObjectType.SC: uid.SecondaryCaptureImageStorage,
    ObjectType.SEG: uid.SegmentationStorage,
    ObjectType.REJECTION: uid.KeyObjectSelectionDocumentStorage,
    ObjectType.SUPERSESSION: uid.KeyObjectSelectionDocumentStorage,
}


@dataclass(frozen=True)
class PeerStatus:
    name: str
    peer: Peer
    problem: str | None = None
    warnings: tuple[str, ...] = ()


def verify_peers(config: Config) -> list[PeerStatus]:
    """Verify the destinations and the archive concurrently, so that silent ones cost one timeout in all."""
    with ThreadPoolExecutor(len(config.destinations) + 1) as pool:
        futures = [pool.submit(_verify_destination, config.node, destination) for destination in config.destinations]
        if config.archive:
            futures.append(pool.submit(_verify_archive, config.node, config.archive))
    return [future.result() for future in futures]


def _verify_destination(node: NodeSection, destination: Destination) -> PeerStatus:
    name = f"destination {destination.name}"
    sop_classes = {object_type: SOP_CLASSES[object_type] for object_type in destination.objects}
    contexts = [services.ECHO, *services.make_storage_contexts(sop_classes.values())]
    try:
        with PeerAssociation(node, destination, contexts) as association:
            services.send_echo(association)
    except NodeError as error:
        return PeerStatus(name, destination, str(error))
    warnings = tuple(
        f'it does not accept {sop_class.name}; enable that there, or leave "{object_type}" out of its objects'
        for object_type, sop_class in sop_classes.items()
        if not association.accepts(sop_class)
    )
    return PeerStatus(name, destination, warnings=warnings)


def _verify_archive(node: NodeSection, archive: Archive) -> PeerStatus:
    try:
        with PeerAssociation(node, archive, [services.ECHO, *make_archive_contexts(archive)]) as association:
            services.send_echo(association)
    except NodeError as error:
        return PeerStatus("archive", archive, str(error))
    return PeerStatus("archive", archive, describe_missing_service(association, archive))
