"""The prior of the result that a reader sees, which the page shows and a signature keeps."""

from contextlib import suppress

from node.archive.priors import store_archive_prior
from node.config import Config
from node.errors import NodeError
from node.processing.priors import get_used_prior, load_prior_files
from node.processing.tasks import PriorFiles
from node.storage.database import Database
from node.storage.database.scans import ArchiveState, ScanRow, ScanState


def get_result_prior(config: Config, database: Database, scan_id: int) -> PriorFiles | None:
    """Return the prior that the scan's latest result was compared with, and never a newer one."""
    restore_missing_prior(config, database, scan_id)
    with database.read() as session:
        scan = session.get_one(ScanRow, scan_id)
        if scan.state is not ScanState.ANALYSED or not scan.results[-1].analysis["comparison"]:
            return None
        return load_prior_files(session, database.directory, scan, get_used_prior(scan.results[-1]))


def restore_missing_prior(config: Config, database: Database, scan_id: int) -> None:
    """Ask the archive, once, for a prior that the latest result used and that the node does not hold."""
    if not (config.archive and config.archive.priors):
        return
    with database.read() as session:
        scan = session.get_one(ScanRow, scan_id)
        if scan.state is not ScanState.ANALYSED or scan.archive_state is not ArchiveState.NOT_REQUESTED:
            return
        prior = get_used_prior(scan.results[-1])
        if not prior or prior.result_id or scan.archive_priors:
            return
    with suppress(NodeError):
        store_archive_prior(config, database, scan_id)
    with database.write() as session:
        scan = session.get_one(ScanRow, scan_id)
        if scan.state is ScanState.ANALYSED:
            scan.archive_state = ArchiveState.ANSWERED
