"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG = Path("config.toml")
ConfigOption = Annotated[Path, typer.Option("--config", metavar="FILE", help="The node's configuration.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for other programs.")]
