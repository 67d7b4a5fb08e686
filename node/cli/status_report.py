"""Collects and formats the output of `node status`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, or_, select

from node.cli.terminal import format_local_time, format_table, sanitize_text
from node.config import MEGABYTE, Config
from node.models.registry import ModelRegistry
from node.storage.database import Database
from node.storage.database.scans import ScanRow, ScanState
from node.storage.overview import (
    DestinationState,
    build_manual_removal_filter,
    count_scans_by_state,
    count_unassigned_instances,
    get_destination_states,
)


@dataclass(frozen=True)
class ScanSummary:
    id: int
    received_at: datetime
    caller: str
    accession_number: str
    study_uid: str
    state: ScanState
    suspicious: bool | None
    reason: str | None
    flag: str | None


@dataclass(frozen=True, kw_only=True)
class NodeStatus:
    running: bool
    free_megabytes: int
    counts: dict[ScanState, int]
    objects_not_yet_read: int
    objects_to_remove_by_hand: int
    model_notice: str | None
    """Set while the active model is one that an older release shipped."""
    scans: list[ScanSummary]
    """The newest first."""
    destinations: list[DestinationState]


def collect_status(config: Config, *, limit: int, find: str) -> NodeStatus:
    columns = [getattr(ScanRow, name) for name in ScanSummary.__dataclass_fields__]
    recent = select(*columns).order_by(ScanRow.id.desc()).limit(limit)
    if find:
        recent = recent.where(
            or_(ScanRow.study_uid == find, ScanRow.accession_number == find, ScanRow.patient_id == find)
        )
    with closing(Database.open(config)) as database, database.read() as session:
        return NodeStatus(
            running=database.directory.wake_service(),
            free_megabytes=database.directory.get_free_bytes() // MEGABYTE,
            counts=count_scans_by_state(session),
            objects_not_yet_read=count_unassigned_instances(session),
            objects_to_remove_by_hand=session.scalar(select(func.count()).where(build_manual_removal_filter(config)))
            or 0,
            model_notice=ModelRegistry(config.node.data_dir).get_upgrade_notice(),
            scans=[ScanSummary(*row) for row in session.execute(recent)],
            destinations=get_destination_states(session, config),
        )


def format_status(status: NodeStatus) -> str:
    counts = [f"{count} {state.replace('_', ' ')}" for state, count in status.counts.items() if count]
    lines = [
        f"The node is {'running' if status.running else 'not running'}, with {status.free_megabytes:,} MB free.",
        f"Scans: {', '.join(counts) or 'none yet'}.",
    ]
    if status.objects_not_yet_read:
        lines.append(f"Objects received and not yet read: {status.objects_not_yet_read}.")
    if count := status.objects_to_remove_by_hand:
        lines.append(f"Retracted objects to remove by hand: {count}. The console's operations page lists them.")
    if status.model_notice:
        lines.append(status.model_notice)
    if status.scans:
        heading = ("Scan", "Received", "From", "Accession", "Study", "State", "Outcome")
        lines += ["", *format_table([heading, *map(_format_cells, status.scans)])]
    lines += ["", "Outbox:" if status.destinations else "Outbox: shadow mode. With no destination, nothing is sent."]
    for destination in status.destinations:
        lines += _format_destination(destination)
    return "\n".join(lines)


def _format_cells(scan: ScanSummary) -> Sequence[str]:
    verdict = {True: "suspicious", False: "no suspicious hot spot was marked", None: ""}[scan.suspicious]
    outcome = scan.reason or (verdict if scan.state is ScanState.ANALYSED else "")
    state = scan.state.replace("_", " ")
    return (
        str(scan.id),
        format_local_time(scan.received_at),
        scan.caller,
        scan.accession_number,
        scan.study_uid,
        state,
        "; ".join(filter(None, [outcome, scan.flag])),
    )


def _format_destination(destination: DestinationState) -> Iterator[str]:
    since = f" since {format_local_time(destination.oldest_pending_at)}" if destination.oldest_pending_at else ""
    yield f"  {destination.name}: {destination.sent} sent, {destination.pending} pending{since}"
    if destination.held:
        yield f"    {destination.held} held since a restore, until `node release`."
    if not destination.configured:
        yield "    It is no longer in the configuration, so these wait until its name is back."
    for problem in destination.problems:
        yield sanitize_text(f"    {problem.count} {problem.type.upper()}: {problem.error}")
