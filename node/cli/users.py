"""`node users`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

app = typer.Typer(help="Manage the console's local users.", no_args_is_help=True)
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The user name.")]


@app.command("add")
def create_user(
    name: NameArgument,
    role: Annotated[
        Literal["reader", "administrator"], typer.Option(help="An administrator also operates the node.")
    ] = "reader",
    full_name: Annotated[str, typer.Option(help="The name in signed reports, such as 'Okafor^Ada'.")] = "",
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Add a user. The password is asked for, or read from standard input."""
    from node.accounts.audit import Actor
    from node.accounts.users import add_user, normalize_user_name
    from node.storage.database.accounts import Role

    password = _read_password()
    with _open_write_session(config) as session:
        add_user(session, name, password, role=Role(role), full_name=full_name, by=Actor.from_command_line())
    typer.echo(f"added the {role} {normalize_user_name(name)}")


@app.command("list")
def list_users(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """List the users."""
    from sqlalchemy import select

    from node.accounts.users import is_directory_user
    from node.storage.database.accounts import UserRow

    with _open_write_session(config) as session:
        users = session.scalars(select(UserRow).order_by(UserRow.name)).all()
    width = max((len(user.name) for user in users), default=0) + 4
    typer.echo(f"{'NAME':{width}}{'ROLE':16}FULL NAME" if users else "no users yet; `node users add NAME` adds one")
    for user in users:
        typer.echo(
            f"{user.name:{width}}{user.role:16}{user.full_name}{' (directory)' if is_directory_user(user) else ''}"
        )


@app.command("password")
def change_password(name: NameArgument, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Set a new password, and sign the user out."""
    from node.accounts.audit import Actor
    from node.accounts.users import set_password

    password = _read_password()
    with _open_write_session(config) as session:
        set_password(session, name, password, by=Actor.from_command_line())
    typer.echo(f"{name} has a new password")


@app.command("remove")
def delete_user(name: NameArgument, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Remove a user and end their sessions. Their signatures remain."""
    from node.accounts.audit import Actor
    from node.accounts.users import remove_user

    with _open_write_session(config) as session:
        remove_user(session, name, by=Actor.from_command_line())
    typer.echo(f"removed {name}")


def _read_password() -> str:
    """Read a password from the terminal or standard input. An option would show in the process list."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))


@contextmanager
def _open_write_session(config: Path) -> Iterator["Session"]:
    from node.config import Config
    from node.storage.database import Database

    with Database.open(Config.load(config)).write() as session:
        yield session
