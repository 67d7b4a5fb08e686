"""`node backup`, `node restore` and `node release`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption
from node.cli.terminal import format_local_time


def backup(
    path: Annotated[Path, typer.Argument(help="A new or empty directory.")], config: ConfigOption = DEFAULT_CONFIG
) -> None:
    """Take a consistent copy of the database, the scans, the results and the models. The node may be running."""
    from node.config import Config
    from node.storage.backup.create import create_backup

    summary = create_backup(Config.load(config), path)
    for name in summary.missing_files:
        typer.echo(f"warning: the database names {name}, which is missing from the data directory", err=True)
    typer.echo(f"Backed up {summary.file_count} files to {path}.")


def restore(
    path: Annotated[Path, typer.Argument(help="A directory written by `node backup`.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Replace a stopped node's data with a backup. Existing data is moved aside, and pending deliveries are held."""
    from node.config import Config
    from node.storage.backup.restore import restore_backup

    summary = restore_backup(Config.load(config), path)
    typer.echo(f"Restored the backup of {format_local_time(summary.backup_time)}.")
    if summary.previous_directory:
        typer.echo(f"The previous files are in {summary.previous_directory}.")
    if summary.previous_schema:
        typer.echo(f"The previous tables are in the PostgreSQL schema {summary.previous_schema}.")
    typer.echo(
        f"Deliveries held: {summary.held_count}, and those of any scan that was not yet analysed.\n"
        "Repeat with `node retract` every retraction made since the backup, then send the rest with `node release`."
    )


def release(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Send the deliveries that `node restore` held."""
    from node.accounts.audit import Actor
    from node.config import Config
    from node.delivery.hold import release_deliveries
    from node.storage.database import Database

    with closing(Database.open(Config.load(config))) as database, database.write() as session:
        count = release_deliveries(session)
        Actor.from_command_line().log(session, "released deliveries", f"{count} held since a restore")
    typer.echo(f"Deliveries released: {count}.")
    if not database.directory.wake_service():
        typer.echo("The node is not running. It sends them when it starts.")
