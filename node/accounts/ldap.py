"""Authenticates users against an LDAP directory, such as Active Directory, over TLS."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ldap3 import BASE, NONE, SUBTREE, Connection, Server, Tls
from ldap3.core.exceptions import LDAPException
from ldap3.utils.conv import escape_filter_chars

from node.config import LdapSection
from node.errors import DirectoryError, NodeError
from node.storage.database.accounts import Role
from node.tls import make_client_context

_NESTED_MEMBER = "member:1.2.840.113556.1.4.1941:"
"""Active Directory's match through nested groups. Other servers evaluate it as undefined (RFC 4511, 4.5.1.7.7)."""
_FULL_NAME_ATTRIBUTES = ("sn", "givenName", "displayName", "cn")


@dataclass(frozen=True, kw_only=True)
class DirectoryAccount:
    full_name: str
    authenticated: bool
    """False after a wrong password, and for a disabled or locked account."""
    role: Role | None
    """None unless the account is authenticated and in a mapped group."""


class _VerifyingTls(Tls):
    """Uses the node's client context. ldap3's own verifies differently on each Python version."""

    def __init__(self, settings: LdapSection) -> None:
        super().__init__()
        try:
            self._context = make_client_context(settings.tls)
        except NodeError as error:
            raise DirectoryError(f"ldap.{error}") from error

    def wrap_socket(self, connection: Any, do_handshake: bool = False) -> None:
        connection.socket = self._context.wrap_socket(connection.socket, server_hostname=connection.server.host)


def authenticate_account(settings: LdapSection, name: str, password: str) -> DirectoryAccount | None:
    """Look up the account `name` and bind as it. Return None if the directory has no such account.

    Raises `DirectoryError` if the directory is unreachable or does not match `settings`.
    """
    with _connect_as_service(settings) as service:
        if not (entry := _find_entry(service, settings, name)):
            return None
        # A bind with an empty password is anonymous, and some servers accept it (RFC 4513, 5.1.2).
        with _connect(settings, entry["dn"], password) as connection:
            authenticated = bool(password and connection.bind())
        groups = _get_role_groups(settings) if authenticated else {}
        role = next((role for role, dn in groups.items() if _is_member(service, dn, entry["dn"], name)), None)
        return DirectoryAccount(full_name=_get_full_name(entry) or name, authenticated=authenticated, role=role)


def verify_directory(settings: LdapSection) -> None:
    """Raise `DirectoryError` unless the service account can bind, and read the base and each mapped group."""
    with _connect_as_service(settings) as service:
        for dn in (settings.base_dn, *_get_role_groups(settings).values()):
            _search(service, dn, "(objectClass=*)")


@contextmanager
def _connect(settings: LdapSection, bind_dn: str | None, password: str | None) -> Iterator[Connection]:
    """Open an encrypted connection that is not yet bound."""
    server = Server(settings.url, get_info=NONE, tls=_VerifyingTls(settings), connect_timeout=settings.timeout_seconds)
    connection: Any = Connection(
        server,
        bind_dn,
        # Bytes, because ldap3 would apply SASLprep to a string and so change some passwords.
        password.encode() if password else None,  # type: ignore[arg-type]
        # Following a referral would send the credentials to a host that is not configured.
        auto_referrals=False,
        read_only=True,
        check_names=False,
        receive_timeout=settings.timeout_seconds,
    )
    try:
        connection.open()
        if not server.ssl and not connection.start_tls():
            raise DirectoryError(f"{settings.url} did not start TLS")
        yield connection
    except LDAPException as error:
        raise DirectoryError(f"{settings.url}: {connection.last_error or error}") from error
    finally:
        with suppress(LDAPException):
            connection.unbind()


@contextmanager
def _connect_as_service(settings: LdapSection) -> Iterator[Connection]:
    with _connect(settings, settings.bind_dn, settings.bind_password) as connection:
        if not connection.bind():
            description = connection.result["description"]
            raise DirectoryError(f"{settings.url} refused ldap.bind_dn {settings.bind_dn!r}: {description}")
        yield connection


def _search(connection: Any, base_dn: str, search_filter: str, **options: Any) -> list[dict[str, Any]]:
    connection.search(base_dn, search_filter, **{"search_scope": BASE} | options)
    if connection.result["result"]:
        raise DirectoryError(f"the search of {base_dn!r} failed: {connection.result['description']}")
    return [entry for entry in connection.response if entry["type"] == "searchResEntry"]


def _find_entry(connection: Connection, settings: LdapSection, name: str) -> dict[str, Any] | None:
    attribute = settings.name_attribute
    search_filter = f"({attribute}={escape_filter_chars(name)})"
    attributes = [attribute, *_FULL_NAME_ATTRIBUTES]
    entries = _search(connection, settings.base_dn, search_filter, search_scope=SUBTREE, attributes=attributes)
    # The server also matches other spellings, each of which would be a separate user with its own rate limit.
    entries = [entry for entry in entries if name in map(str.casefold, _get_values(entry, attribute))]
    if len(entries) > 1:
        raise DirectoryError(f"{len(entries)} entries under ldap.base_dn have the {attribute} {name!r}")
    return entries[0] if entries else None


def _get_role_groups(settings: LdapSection) -> dict[Role, str]:
    """Return the group DN of each mapped role, the most privileged first."""
    groups = {Role.ADMINISTRATOR: settings.administrator_group, Role.READER: settings.reader_group}
    return {role: dn for role, dn in groups.items() if dn}


def _is_member(connection: Connection, group_dn: str, user_dn: str, name: str) -> bool:
    values = {"member": user_dn, _NESTED_MEMBER: user_dn, "uniqueMember": user_dn, "memberUid": name}
    clauses = "".join(f"({attribute}={escape_filter_chars(value)})" for attribute, value in values.items())
    return bool(_search(connection, group_dn, f"(|{clauses})"))


def _get_full_name(entry: dict[str, Any]) -> str:
    """Return `Family^Given` if the entry has both, and otherwise its display name."""
    family, given, display, common = (next(iter(_get_values(entry, name)), "") for name in _FULL_NAME_ATTRIBUTES)
    return f"{family}^{given}" if family and given else display or common


def _get_values(entry: dict[str, Any], attribute: str) -> list[str]:
    return [value.decode(errors="replace") for value in entry["raw_attributes"].get(attribute) or ()]
