"""`node models`."""

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption

if TYPE_CHECKING:
    from node.models.registry import ModelEntry, ModelRegistry

app = typer.Typer(help="List, promote, roll back, export and import models.", no_args_is_help=True)
ModelArgument = Annotated[str, typer.Argument(metavar="ID", help="A model's ID, or a unique prefix of it.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Activate the model even if it measured worse in training.")]


@app.command("list")
def list_models(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """List the models, oldest first."""
    entries = _open_registry(config).list_entries()
    if as_json:
        typer.echo(json.dumps([_summarize_entry(entry) for entry in entries]))
        return
    typer.echo(f"{'ID':14}{'CREATED':18}{'PARENT':14}NOTES")
    for entry in entries:
        created = f"{entry.card.created.astimezone():%Y-%m-%d %H:%M}" if entry.card else "-"
        parent = (entry.card and entry.card.parent) or "-"
        typer.echo(f"{entry.id:14}{created:18}{parent:14}{', '.join(_get_notes(entry))}".rstrip())


@app.command("show")
def show_model(
    model: Annotated[str | None, typer.Argument(metavar="[ID]", help="The active model when absent.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Check a model's files, and print its card as JSON."""
    from node.models.registry import open_verified_bundle

    registry = _open_registry(config)
    entry = registry.find(model or registry.get_active_id())
    typer.echo(
        json.dumps(
            _summarize_entry(entry) | open_verified_bundle(entry.directory).card.model_dump(mode="json"), indent=2
        )
    )


@app.command("promote")
def promote_model(model: ModelArgument, config: ConfigOption = DEFAULT_CONFIG, force: ForceOption = False) -> None:
    """Make a model the active one. A running node uses it from its next scan."""
    entry = _open_registry(config).promote(model, force=force)
    _report_activation(config, "forced a promotion" if force else "promoted a model", entry)


@app.command("rollback")
def roll_back_model(config: ConfigOption = DEFAULT_CONFIG, force: ForceOption = False) -> None:
    """Undo the last promotion."""
    _report_activation(config, "rolled a model back", _open_registry(config).rollback(force=force))


@app.command("export")
def export_model(
    model: ModelArgument,
    file: Annotated[Path | None, typer.Argument(help="model-ID.zip when absent.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write a model to one file, without its training report, which shows patients' scans."""
    from node.models.bundle_file import export_bundle

    entry = _open_registry(config).find(model)
    file = file or Path(f"model-{entry.id}.zip")
    export_bundle(entry, file)
    typer.echo(f"model {entry.id} is in {file}")


@app.command("import")
def import_model(
    source: Annotated[Path, typer.Argument(help="An exported file, or a bundle's directory.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Check a model and list it. The active model does not change."""
    from node.models.bundle_file import import_bundle

    entry = import_bundle(_open_registry(config), source)
    next_step = "it is the active one" if entry.active else f"`node models promote {entry.id}` makes it active"
    typer.echo(f"model {entry.id} is listed; {next_step}")


def _open_registry(config: Path) -> "ModelRegistry":
    from node.config import Config
    from node.models.registry import ModelRegistry
    from node.storage.directory import DataDirectory

    directory = DataDirectory(Config.load(config).node.data_dir)
    directory.create()
    return ModelRegistry(directory.path)


def _report_activation(config: Path, action: str, active: "ModelEntry") -> None:
    from node.accounts.audit import Actor
    from node.config import Config
    from node.storage.database import Database

    typer.echo(f"model {active.id} is active")
    with closing(Database.open(Config.load(config))) as database, database.write() as session:
        Actor.from_command_line().log(session, action, active.id)


def _summarize_entry(entry: "ModelEntry") -> dict[str, Any]:
    summary = {"id": entry.id, "active": entry.active, "shipped": entry.shipped, "folder": str(entry.directory)}
    card_fields = {"created", "parent", "recipe", "measured_worse"}
    card = entry.card.model_dump(mode="json", include=card_fields) if entry.card else {}
    return summary | {"report": entry.report and str(entry.report)} | card


def _get_notes(entry: "ModelEntry") -> list[str]:
    card = entry.card
    notes = {
        "active": entry.active,
        "shipped": entry.shipped,
        "damaged": card is None,
        "measured worse": card and card.measured_worse,
        "paper recipe": card and card.recipe == "paper",
        "has a report": entry.report,
    }
    return [note for note, applies in notes.items() if applies]
