"""The console's users: local ones with a password hash, and those of the LDAP directory."""

import re
import secrets
import threading
from dataclasses import dataclass

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError
from sqlalchemy.orm import Session

from node.accounts.audit import Actor
from node.config import LdapSection
from node.errors import NodeError
from node.storage.database import Database
from node.storage.database.accounts import Role, UserRow

MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 8, 256
_NAME_PATTERN = re.compile(r"\w[\w.@-]{0,63}")
_MAX_FULL_NAME_LENGTH = 63
# OWASP's minimum for Argon2id. The library's default would allocate 64 MB in the service at every sign-in.
_HASHER = PasswordHasher(time_cost=2, memory_cost=19_456, parallelism=1)
_HASH_LOCK = threading.Lock()
"""Bounds the memory that concurrent sign-ins take."""


@dataclass(frozen=True)
class Authentication:
    """The outcome of checking a name and a password."""

    known_name: str = ""
    """Empty if no account has the name, which is then often a password typed in the wrong field."""
    user: UserRow | None = None
    """None unless the user may sign in."""
    lacks_role: bool = False
    """The directory accepted the password, but the account is in no mapped group."""


def normalize_user_name(name: str) -> str:
    return name.strip().casefold()


def is_directory_user(user: UserRow) -> bool:
    """Return whether the directory authenticates `user`, who then has no local password."""
    return not user.password_hash


def add_user(session: Session, name: str, password: str, *, role: Role, full_name: str = "", by: Actor) -> None:
    """Create a local user."""
    full_name, name = full_name.strip() or name.strip(), normalize_user_name(name)
    if not _NAME_PATTERN.fullmatch(name):
        raise NodeError(
            f"a user's name is 1 to 64 letters, digits and . _ - @, beginning with a letter or a digit, not {name!r}"
        )
    if len(full_name) > _MAX_FULL_NAME_LENGTH or not full_name.isprintable():
        raise NodeError(f"a full name is one line of at most {_MAX_FULL_NAME_LENGTH} characters, not {full_name!r}")
    if existing := session.get(UserRow, name):
        _require_local_user(existing)
        raise NodeError(f"there is already a user {name}; `node users password {name}` sets a new password")
    user = UserRow(name=name, full_name=full_name, role=role, password_hash=_hash_password(password))
    end_sessions(user)
    session.add(user)
    by.log(session, "added a user", f"{name}, {role}")


def set_password(session: Session, name: str, password: str, *, by: Actor) -> None:
    """Replace a local user's password, and end their sessions."""
    user = _get_user(session, name)
    _require_local_user(user)
    user.password_hash = _hash_password(password)
    end_sessions(user)
    by.log(session, "set a password", user.name)


def remove_user(session: Session, name: str, *, by: Actor) -> None:
    """Delete a user, which ends their sessions. A directory user is created again at their next sign-in."""
    user = _get_user(session, name)
    session.delete(user)
    by.log(session, "removed a user", user.name)


def end_sessions(user: UserRow) -> None:
    """Invalidate every session cookie of `user`."""
    user.session_stamp = secrets.token_urlsafe()


def find_user(database: Database, name: str) -> UserRow | None:
    """Return the user with the normalized `name`, which may be any text."""
    with database.read() as session:
        return session.get(UserRow, name) if _NAME_PATTERN.fullmatch(name) else None


def authenticate_user(database: Database, name: str, password: str, ldap: LdapSection | None = None) -> Authentication:
    """Check `password` against the local user `name` if there is one, and otherwise against the directory.

    Raises `DirectoryError` if the directory is needed and unavailable.
    """
    user = find_user(database, name)
    if user and not is_directory_user(user):
        return Authentication(name, user if _verify_password(user.password_hash, password) else None)
    with _HASH_LOCK:
        # The response time must not tell which names are local users.
        _HASHER.hash(password)
    if ldap and _NAME_PATTERN.fullmatch(name):
        return _authenticate_directory_user(database, name, password, ldap)
    return Authentication(name if user else "")


def _authenticate_directory_user(database: Database, name: str, password: str, ldap: LdapSection) -> Authentication:
    """Bind as `name`, and copy the account's role and full name to its user row."""
    from node.accounts.ldap import authenticate_account

    account = authenticate_account(ldap, name, password)
    if not (account and account.authenticated):
        return Authentication(name if account else "")
    with database.write() as session:
        user = session.get(UserRow, name) or UserRow(name=name, password_hash="")
        if not is_directory_user(user):
            return Authentication(name)
        if user.role is not account.role:
            end_sessions(user)
        if not account.role:
            return Authentication(name, lacks_role=True)
        # A backslash would split the DICOM person name into several values.
        full_name = " ".join(re.sub(r"[\\\x00-\x1f\x7f]", " ", account.full_name).split())
        user.role, user.full_name = account.role, full_name[:_MAX_FULL_NAME_LENGTH]
        session.add(user)
    return Authentication(name, user)


def _get_user(session: Session, name: str) -> UserRow:
    if not (user := session.get(UserRow, normalize_user_name(name))):
        raise NodeError(f"there is no user {name!r}; `node users list` shows them all")
    return user


def _require_local_user(user: UserRow) -> None:
    if is_directory_user(user):
        raise NodeError(f"{user.name} signs in with the LDAP directory, and cannot have a local password")


def _hash_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise NodeError(
            f"a password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters, not {len(password)}"
        )
    return _HASHER.hash(password)


def _verify_password(password_hash: str, password: str) -> bool:
    with _HASH_LOCK:
        try:
            return _HASHER.verify(password_hash, password)
        except (VerificationError, InvalidHashError):
            return False
