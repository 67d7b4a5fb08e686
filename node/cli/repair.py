"""`node retry` and `node retract`. A running node acts on their changes immediately."""

from typing import Annotated

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption

_SCAN_HELP = "A scan's number in `node status`, or a study UID."


def retry(
    scan: Annotated[str | None, typer.Argument(help=f"{_SCAN_HELP} Every failed scan, if left out.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Analyse failed or skipped scans again, and try pending deliveries now."""
    from node.accounts.audit import Actor
    from node.cli.lookup import find_scans_to_retry
    from node.config import Config
    from node.delivery.retry import retry_deliveries, retry_scan
    from node.storage.database import Database

    database, actor = Database.open(Config.load(config)), Actor.from_command_line()
    with database.write() as session:
        scans = find_scans_to_retry(session, scan)
        numbers = [row.id for row in scans]
        for row in scans:
            actor.log(session, "retried", scan=row)
            retry_scan(session, row)
        if deliveries := retry_deliveries(session):
            actor.log(session, "retried deliveries", "every destination")
    typer.echo(f"Scans queued again: {', '.join(map(str, numbers)) or 'none'}. Deliveries due now: {deliveries}.")
    if not database.directory.wake_service():
        typer.echo("The node is not running. It takes these up when it starts.")


def retract(scan: Annotated[str, typer.Argument(help=_SCAN_HELP)], config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Withdraw a scan that was filed under the wrong patient, and list what was already delivered."""
    from node.accounts.audit import Actor
    from node.cli.lookup import find_scans
    from node.config import Config
    from node.delivery.retraction import find_retraction_group, format_retraction_report, retract_scan
    from node.storage.database import Database

    settings = Config.load(config)
    database = Database.open(settings)
    with database.write() as session:
        scans = find_scans(session, scan)
        for row in scans:
            retract_scan(session, row, "retracted by an administrator", Actor.from_command_line())
        group = dict.fromkeys(other for row in scans for other in find_retraction_group(session, row))
        lines = [line for row in group for line in format_retraction_report(session, settings, row)]
    database.directory.wake_service()
    typer.echo("\n".join(lines))
