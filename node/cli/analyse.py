"""`node analyse`."""

from pathlib import Path
from typing import Annotated

import typer

from node.cli.options import JsonOption


def analyse(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="DICOM files, or directories of them.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the result objects and a PNG here.")] = None,
    as_json: JsonOption = False,
    faint: Annotated[bool, typer.Option("--all", help="List the faint candidates too, down to 0.01.")] = False,
    prior: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Compare with the patient's earlier scan in this.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this node's active model in place of the shipped one.")
    ] = None,
) -> None:
    """Analyse bone scans in files, with no node running. Exits with 1 if a scan failed."""
    from node.cli.batch import analyse_files

    if not analyse_files(paths, prior or [], config, out, as_json=as_json, with_faint=faint):
        raise typer.Exit(1)
