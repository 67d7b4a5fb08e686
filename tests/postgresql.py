"""A PostgreSQL server for tests."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.certificates import make_self_signed_certificate
from tests.servers import LOOPBACK, find_free_port


class PostgresqlServer:
    """Offers TLS. It refuses to run as root, so `directory` must be one that `nobody` can reach."""

    def __init__(self, directory):
        self._psycopg = pytest.importorskip("psycopg")
        installed = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
        self._programs = Path(next(filter(None, installed), None) or pytest.skip("PostgreSQL is not installed")).parent
        self._directory = directory
        self._user = "nobody" if os.geteuid() == 0 else None
        self._port = find_free_port()
        self._names = (f"node{index}" for index in itertools.count())
        self._certificate, self._key = make_self_signed_certificate(directory, "server")
        for path in (directory, self._certificate, self._key) if self._user else ():
            shutil.chown(path, self._user)
        self._run("initdb", "--username=admin", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def start(self):
        tls = f"-c ssl=on -c ssl_cert_file={self._certificate} -c ssl_key_file={self._key}"
        self._run("pg_ctl", "start", "--log=log", f"--options=-h {LOOPBACK} -p {self._port} -k '' -c fsync=off {tls}")

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=fast")

    def create_database(self, encoding="UTF8"):
        """Create an empty database whose owner is no superuser, and return its URL."""
        name = next(self._names)
        with self._psycopg.connect(f"postgresql://admin@{LOOPBACK}:{self._port}/postgres", autocommit=True) as admin:
            admin.execute(f"CREATE ROLE {name} LOGIN")
            admin.execute(f"CREATE DATABASE {name} OWNER {name} ENCODING '{encoding}' TEMPLATE template0")
        return f"postgresql://{name}@{LOOPBACK}:{self._port}/{name}"

    def _run(self, name, *arguments):
        command = [self._programs / name, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._directory, user=self._user, check=True, stdout=subprocess.DEVNULL)
