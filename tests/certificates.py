"""Certificates for TLS tests."""

import subprocess

from tests.servers import LOOPBACK, find_program


def make_self_signed_certificate(directory, name, address=LOOPBACK):
    """Create a certificate that is its own CA, and return its path and its key's."""
    return _make_certificate(directory, name, "-addext", f"subjectAltName=IP:{address}")


def make_ca_signed_certificate(directory, name):
    """Create a CA with OpenSSL's default extensions, and return its certificate, one that it signed, and that key."""
    ca, ca_key = _make_certificate(directory, f"{name}-ca")
    extensions = ["-addext", f"subjectAltName=IP:{LOOPBACK}", "-addext", "basicConstraints=CA:FALSE"]
    return ca, *_make_certificate(directory, name, "-CA", ca, "-CAkey", ca_key, *extensions)


def _make_certificate(directory, name, *options):
    certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", key]
    request = ["req", "-x509", "-days", "2", "-subj", f"/CN={name}", *options, *new_key, "-out", certificate]
    subprocess.run([find_program("openssl"), *request], check=True, capture_output=True)
    return certificate, key
