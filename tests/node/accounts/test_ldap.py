"""Sign-in against a real OpenLDAP server."""

import socket
import subprocess

import pytest

from node.accounts.audit import Actor
from node.accounts.ldap import authenticate_account, verify_directory
from node.accounts.users import add_user, authenticate_user, set_password
from node.config import Config
from node.console import auth
from node.errors import DirectoryError, NodeError
from node.storage.database.accounts import Role
from tests.certificates import make_ca_signed_certificate, make_self_signed_certificate
from tests.console_client import ConsoleClient, create_user, serve_console
from tests.running_node import RunningNode
from tests.servers import LOOPBACK, Server, find_free_port, find_program

BASE_DN = "dc=example,dc=org"
PASSWORD = "pässword\u00a0(1)*"


class OpenLdap(Server):
    """Requires TLS, and accepts a bind with an empty password as anonymous, as Active Directory does."""

    def __init__(self, directory):
        super().__init__(directory)
        self.start_tls_port = find_free_port()
        self.ca, certificate, key = make_ca_signed_certificate(directory, "ldap")
        self.config_path = directory / "slapd.conf"
        schemas = "".join(f"include /etc/ldap/schema/{name}.schema\n" for name in ("core", "cosine", "inetorgperson"))
        self.config_path.write_text(
            f"{schemas}modulepath /usr/lib/ldap\nmoduleload back_mdb\nmoduleload ppolicy\n"
            f"TLSCertificateFile {certificate}\nTLSCertificateKeyFile {key}\nsecurity tls=1\nallow bind_anon_dn\n"
            f"database mdb\nsuffix {BASE_DN}\ndirectory {directory}\n"
            f"overlay ppolicy\nppolicy_default cn=policy,{BASE_DN}\n"
            "access to attrs=userPassword by * auth\naccess to * by users read by * auth\n"
        )
        command = [find_program("slapadd"), "-f", self.config_path]
        subprocess.run(command, input=self._build_ldif().encode(), check=True, capture_output=True)

    def build_command(self):
        urls = f"ldap://{LOOPBACK}:{self.start_tls_port} ldaps://{LOOPBACK}:{self.port}"
        return [find_program("slapd"), "-d", "0", "-f", self.config_path, "-h", urls]

    def get_section(self, **changes):
        """Return the `[ldap]` table that names this server."""
        return {
            "url": f"ldaps://{LOOPBACK}:{self.port}",
            "tls": {"ca": str(self.ca)},
            "bind_dn": f"cn=service,{BASE_DN}",
            "bind_password": PASSWORD,
            "base_dn": BASE_DN,
            "name_attribute": "uid",
            "reader_group": f"cn=readers,{BASE_DN}",
            "administrator_group": f"cn=administrators,{BASE_DN}",
        } | changes

    def get_settings(self, **changes):
        return Config.model_validate({"ldap": self.get_section(**changes)}, context=self.directory).ldap

    @staticmethod
    def _build_ldif():
        def format_person(common_name, uid, *lines):
            return f"cn={common_name}", "objectClass: inetOrgPerson", f"uid: {uid}", f"userPassword: {PASSWORD}", *lines

        def format_group(name, *members):
            return f"cn={name}", "objectClass: groupOfNames", *(f"member: cn={member},{BASE_DN}" for member in members)

        entries = [
            (
                "cn=policy",
                "objectClass: device",
                "objectClass: pwdPolicy",
                "pwdAttribute: userPassword",
                "pwdLockout: TRUE",
            ),
            format_person("service", "service", "sn: Service"),
            format_person(r"Núñez\, Ada (NM)", "Ada", "sn: Núñez", "givenName: Ada"),
            format_person("sam", "sam", "sn: Sam", "displayName: Sam Admin"),
            format_person("disabled", "disabled", "sn: Disabled", "pwdAccountLockedTime: 000001010000Z"),
            format_person("porter", "porter", "sn: Porter"),
            format_group("readers", r"Núñez\, Ada (NM)", "sam", "disabled"),
            format_group("administrators", "sam"),
        ]
        root = f"dn: {BASE_DN}\nobjectClass: domain\ndc: example\n"
        return "\n".join([root, *("\n".join([f"dn: {rdn},{BASE_DN}", *lines, ""]) for rdn, *lines in entries)])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with OpenLdap(tmp_path_factory.mktemp("ldap")) as server:
        yield server


@pytest.mark.parametrize("start_tls", [False, True])
def test_authenticate_user_maps_groups_to_roles_and_takes_full_name(server, database, start_tls):
    settings = server.get_settings(**{"url": f"ldap://{LOOPBACK}:{server.start_tls_port}"} if start_tls else {})
    users = [authenticate_user(database, name, PASSWORD, settings).user for name in ("ada", "sam")]
    assert [(user.role, user.full_name) for user in users] == [
        (Role.READER, "Núñez^Ada"),
        (Role.ADMINISTRATOR, "Sam Admin"),
    ]


@pytest.mark.parametrize(
    ("name", "password"),
    [("ada", ""), ("ada", "wrong"), *((name, PASSWORD) for name in ("disabled", "porter", "nobody", "", "\uff41da"))],
)
def test_authenticate_user_rejects(server, database, name, password):
    assert authenticate_user(database, name, password, server.get_settings()).user is None


@pytest.mark.parametrize("name", ["*", "ad*", "ada)(uid=*", "ad\\61", "ada\0"])
def test_filter_characters_in_name_match_no_account(server, database, name):
    assert authenticate_account(server.get_settings(), name, PASSWORD) is None
    assert authenticate_user(database, name, PASSWORD, server.get_settings()).user is None


def test_role_change_ends_sessions_at_next_sign_in(server, database):
    before = authenticate_user(database, "sam", PASSWORD, server.get_settings()).user
    after = authenticate_user(database, "sam", PASSWORD, server.get_settings(administrator_group=None)).user
    assert after.role is Role.READER
    assert after.session_stamp != before.session_stamp


def test_name_is_never_both_local_and_in_directory(server, database):
    authenticate_user(database, "ada", PASSWORD, server.get_settings())
    with database.write() as session:
        add_user(session, "sam", "local password", role=Role.READER, by=Actor("test"))
        with pytest.raises(NodeError, match="cannot have a local password"):
            set_password(session, "ada", "local password", by=Actor("test"))
        with pytest.raises(NodeError, match="cannot have a local password"):
            add_user(session, "ada", "local password", role=Role.READER, by=Actor("test"))
    assert authenticate_user(database, "sam", PASSWORD, server.get_settings()).user is None
    assert authenticate_user(database, "ada", "").user is authenticate_user(database, "ada", PASSWORD).user is None


def test_verify_directory_names_cause(server, tmp_path):
    verify_directory(server.get_settings())
    other_ca = {"ca": str(make_self_signed_certificate(tmp_path, "other")[0])}
    for changes, cause in (
        ({"tls": other_ca}, "certificate verify failed"),
        ({"tls": other_ca, "url": f"ldap://{LOOPBACK}:{server.start_tls_port}"}, "certificate verify failed"),
        ({"url": f"ldaps://localhost:{server.port}"}, "not valid for 'localhost'"),
        ({"bind_password": "wrong"}, "refused ldap.bind_dn"),
        ({"reader_group": f"cn=missing,{BASE_DN}"}, "cn=missing.*noSuchObject"),
    ):
        with pytest.raises(DirectoryError, match=cause):
            verify_directory(server.get_settings(**changes))


def test_verify_directory_times_out_on_silent_server(server):
    with socket.create_server((LOOPBACK, 0)) as listener, pytest.raises(DirectoryError, match="timed out"):
        verify_directory(server.get_settings(url=f"ldaps://{LOOPBACK}:{listener.getsockname()[1]}", timeout_seconds=1))


def test_console_signs_in_directory_user_and_only_local_users_during_outage(server, tmp_path, monkeypatch):
    node = RunningNode(tmp_path, ldap=server.get_section())
    create_user(node, "root", Role.ADMINISTRATOR)
    with serve_console(node), ConsoleClient(node) as client:
        assert client.sign_in("ada", "").status_code == 401
        assert client.sign_in("porter", PASSWORD).status_code == 403
        assert client.sign_in("ADA", PASSWORD).status_code == 303
        assert "Núñez, Ada" in client.get_text("/")
        assert client.get("/audit").status_code == 403
        monkeypatch.setattr(auth, "MAX_DIRECTORY_SESSION_SECONDS", 0)
        assert client.get("/").status_code == 303
        server.stop()
        try:
            assert client.sign_in("ada", PASSWORD).status_code == 503
            assert client.sign_in("root").status_code == 303
            assert "ada 127.0.0.1 failed to sign in the directory is unavailable" in client.get_text("/audit")
            checked = node.run_command("check")
            assert (checked.returncode, "FAILED" in checked.stdout) == (1, True)
        finally:
            server.start()
