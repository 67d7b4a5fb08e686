"""The `node` command. A command's module imports what is heavy inside its function, so that `--help` is quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from node.cli import analyse, backup, demo, learn, models, repair, service, users
from node.errors import NodeError

app = typer.Typer(
    help="A DICOM node that marks hot spots on whole-body bone scans. For research use.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # A plain traceback shows no local variable, and those hold patients' names.
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(analyse.analyse)
app.command()(service.serve)
app.command()(service.status)
app.command()(repair.retry)
app.command()(repair.retract)
app.command()(service.check)
app.command()(backup.backup)
app.command()(backup.restore)
app.command()(backup.release)
app.command()(learn.train)
app.command()(learn.evaluate)
app.command()(learn.threshold)
app.command()(learn.find_normals)
app.add_typer(models.app, name="models")
app.add_typer(users.app, name="users")


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"bonescan-node {version('bonescan-node')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except NodeError as error:
        sys.exit(f"error: {error}")
