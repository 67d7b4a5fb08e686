"""TLS contexts from the configuration."""

import ssl

from node.config import ClientTls, ServerTls
from node.errors import NodeError

# Without a password argument, OpenSSL would prompt on the terminal for that of an encrypted key.
_NO_PASSWORD = ""


def make_server_context(tls: ServerTls, config_key: str) -> ssl.SSLContext:
    """Build a server context. `config_key` names the configuration table in an error."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(tls.certificate, tls.key, _NO_PASSWORD)
        if tls.client_ca:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise NodeError(
            f"{config_key}: should name PEM files, with the certificate's own unencrypted key: {error}"
        ) from error
    return context


def make_client_context(tls: ClientTls) -> ssl.SSLContext:
    """Build a client context that verifies the peer's certificate chain and host name."""
    # Not `ssl.create_default_context`: from Python 3.13 it rejects a CA certificate without a key usage extension,
    # which is what `openssl req -x509` makes.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        if tls.ca:
            context.load_verify_locations(tls.ca)
        else:
            context.load_default_certs()
        if tls.certificate:
            context.load_cert_chain(tls.certificate, tls.key, _NO_PASSWORD)
    except OSError as error:
        raise NodeError("tls: ca, certificate and key should be PEM files, with a matching, unencrypted key") from error
    return context
