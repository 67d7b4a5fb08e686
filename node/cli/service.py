"""`node serve`, `node status` and `node check`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from node.errors import NodeError

if TYPE_CHECKING:
    from node.config import LdapSection


def serve(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Receive scans, analyse them and send the results, until stopped."""
    from node.config import Config
    from node.service import run_service

    run_service(Config.load(config))


def status(
    config: ConfigOption = DEFAULT_CONFIG,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many scans to list.")] = 20,
    find: Annotated[str, typer.Option(metavar="ID", help="Only this study UID, accession number or patient ID.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Show recent scans, their states and reasons, and the outbox."""
    from node.cli.status_report import collect_status, format_status
    from node.config import Config

    report = collect_status(Config.load(config), limit=limit, find=find)
    typer.echo(json.dumps(asdict(report), default=str) if as_json else format_status(report))


def check(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Validate the configuration, and call each peer and the LDAP directory. Exits with 1 if one fails."""
    from node.config import Config
    from node.dicom.verification import verify_peers

    settings = Config.load(config)
    typer.echo(f"{config} is valid")
    if not settings.node.allowed_callers:
        typer.echo("warning: node.allowed_callers is empty, so every sender will be refused")
    if not settings.destinations:
        typer.echo("no destination: the node runs in shadow mode and sends nothing")
    statuses = verify_peers(settings)
    for status in statuses:
        outcome = f"FAILED: {status.problem}" if status.problem else "ok"
        typer.echo(f"{status.name} ({status.peer.ae_title} at {status.peer.host}:{status.peer.port}): {outcome}")
        for warning in status.warnings:
            typer.echo(f"  warning: {warning}")
    directory_failed = settings.ldap and not _check_directory(settings.ldap)
    if directory_failed or any(status.problem for status in statuses):
        raise typer.Exit(1)


def _check_directory(settings: "LdapSection") -> bool:
    from node.accounts.ldap import verify_directory

    try:
        verify_directory(settings)
    except NodeError as error:
        typer.echo(f"ldap ({settings.url}): FAILED: {error}")
        return False
    typer.echo(f"ldap ({settings.url}): ok")
    return True
