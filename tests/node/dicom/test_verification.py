import socket
import threading
from contextlib import contextmanager, suppress
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from node.cli import app
from node.config import Config
from node.dicom.verification import SOP_CLASSES, verify_peers
from sr_templates.result import ObjectType
from tests.certificates import make_ca_signed_certificate, make_self_signed_certificate
from tests.faulty_peers import FaultyArchive, FaultyPacs
from tests.servers import LOOPBACK, StoreScp, find_free_port


def run_check(directory, **ports):
    tables = [
        f'[[destinations]]\nname = "{name}"\nae_title = "PACS"\nhost = "{LOOPBACK}"\nport = {port}\n'
        for name, port in ports.items()
    ]
    (directory / "config.toml").write_text('[node]\nallowed_callers = ["XELERIS"]\n' + "".join(tables))
    return CliRunner().invoke(app, ["check", "--config", str(directory / "config.toml")])


def get_problem(peer):
    (status,) = verify_peers(Config.model_validate({"destinations": [{"name": "pacs", **peer}]}))
    return status.problem


@contextmanager
def serve_bytes(content):
    """Run a peer that answers any request with `content`."""

    def respond():
        with server.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(content)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as rest, suppress(OSError):
                rest.read()

    with socket.create_server((LOOPBACK, 0)) as server:
        threading.Thread(target=respond, daemon=True).start()
        yield {"ae_title": "PACS", "host": LOOPBACK, "port": server.getsockname()[1]}


def test_check_prints_each_destination_and_fails_if_one_does(tmp_path):
    with StoreScp(tmp_path / "pacs") as pacs:
        assert run_check(tmp_path, pacs=pacs.port).exit_code == 0
        result = run_check(tmp_path, gone=find_free_port(), pacs=pacs.port)
    _, gone, alive = result.output.splitlines()
    assert result.exit_code == 1
    assert gone.startswith("destination gone") and gone.endswith("Connection refused")
    assert alive == f"destination pacs (PACS at {LOOPBACK}:{pacs.port}): ok"
    assert not (tmp_path / "data").exists()


def test_check_names_shadow_mode(tmp_path):
    result = run_check(tmp_path)
    assert result.exit_code == 0
    assert "shadow mode" in result.output


def test_check_warns_of_a_rejected_class(tmp_path):
    with FaultyPacs().serve(rejected_class=SOP_CLASSES[ObjectType.GSPS]) as pacs:
        assert 'leave "gsps" out' in run_check(tmp_path, pacs=pacs.port).output


def test_verify_archive_without_c_get_suggests_c_move():
    with FaultyArchive([]).serve(supports_get=False) as archive:
        (status,) = verify_peers(Config.model_validate({"archive": archive.peer}))
    assert "[archive.move]" in status.problem


@pytest.mark.parametrize(("grants_storage_role", "expected"), [(True, None), (False, "storage SCP role")])
def test_verify_archive_requires_the_storage_role_for_c_get(grants_storage_role, expected):
    with FaultyArchive([]).serve(grants_storage_role=grants_storage_role) as archive:
        (status,) = verify_peers(Config.model_validate({"archive": archive.peer}))
    assert expected in status.problem if expected else status.problem is None


def test_version_option_prints_the_package_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"bonescan-node {version('bonescan-node')}\n"


def test_tls_accepts_a_private_ca_without_key_usage(tmp_path):
    ca, certificate, key = make_ca_signed_certificate(tmp_path, "pacs")
    with StoreScp(tmp_path / "pacs", "--enable-tls", key, certificate, "--ignore-peer-cert") as pacs:
        assert get_problem(pacs.peer | {"tls": {"ca": ca}}) is None


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (bytes([3, 0, 0, 0, 0, 4, 0, 1, 1, 7]), "association rejected: Called AE title not recognised"),
        (bytes([7, 0, 0, 0, 0, 4, 0, 0, 0, 0]), "aborted"),
        (b"HTTP/1.1 400 Bad Request\r\n", "not DICOM"),
        (bytes([2, 0, 255, 255, 255, 255]), "a PDU has 4294967295 bytes"),
        (b"", "closed the connection"),
    ],
)
def test_verify_destination_names_the_cause_of_a_failure(content, expected):
    with serve_bytes(content) as peer:
        assert expected in get_problem(peer)


def test_tls_rejects_an_untrusted_or_misnamed_peer(tmp_path):
    certificate, key = make_self_signed_certificate(tmp_path, "pacs", address="192.0.2.1")
    stranger, _ = make_self_signed_certificate(tmp_path, "stranger")
    with StoreScp(tmp_path / "pacs", "--enable-tls", key, certificate, "--ignore-peer-cert") as pacs:
        assert "TLS failed: self-signed certificate" in get_problem(pacs.peer | {"tls": {"ca": stranger}})
        assert "TLS failed: IP address mismatch" in get_problem(pacs.peer | {"tls": {"ca": certificate}})
        assert "PEM files" in get_problem(pacs.peer | {"tls": {"ca": key}})
