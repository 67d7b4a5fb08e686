"""`node demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Keep the summary image and the objects here.")] = Path(
        "demo"
    ),
    console: Annotated[bool, typer.Option("--console", help="Open the review console on example scans.")] = False,
) -> None:
    """Send a phantom through a real node to a stand-in PACS, and show what arrives."""
    from node.demo.examples import open_console
    from node.demo.phantom import run_phantom_demo
    from node.demo.site import run_demo_site

    with run_demo_site() as site:
        if console:
            open_console(site)
        else:
            run_phantom_demo(site, out)
