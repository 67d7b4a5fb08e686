"""An HTTP client for the console."""

import html
import json
import re
import ssl
from contextlib import contextmanager

import httpx

from node.accounts.audit import Actor
from node.accounts.users import add_user
from node.console import ConsoleServer
from node.storage.database.accounts import Role
from tests.servers import TIMEOUT_SECONDS

PASSWORD = "correct horse"
JSON_HEADERS = {"Accept": "application/json"}
_EMPTY_TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""Loading the default CA certificates takes longer than most of these tests."""


def create_user(node, name, role=Role.READER, full_name=""):
    with node.database.write() as session:
        add_user(session, name, PASSWORD, role=role, full_name=full_name, by=Actor("test"))


@contextmanager
def serve_console(node):
    """Serve the console of a node that is not started, in this process and without workers."""
    server = ConsoleServer(node.config, node.database, workers=None, rejections=None)
    server.start()
    try:
        yield
    finally:
        server.stop()


class ConsoleClient(httpx.Client):
    def __init__(self, node, verify=_EMPTY_TLS_CONTEXT, **options):
        # A proxy named by the environment would be asked for the loopback address.
        super().__init__(
            base_url=node.config.web.url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=verify, **options
        )

    def get_csrf_token(self):
        return re.search(r'name="token" content="(.+?)"', self.get("/sign-in").text)[1]

    def submit_form(self, path, **fields):
        return self.post(path, data={"token": self.get_csrf_token(), **fields})

    def sign_in(self, name, password=PASSWORD):
        return self.submit_form("/sign-in", name=name, password=password)

    def open_scan(self, scan):
        """Fetch a scan's page, and return the state passed to its script and the URL of its pixels."""
        page = self.get(f"/scans/{scan.id}").text
        inputs, state = re.search(r"""data-inputs="(\d+)" data-state='(.+?)'""", page).groups()
        return json.loads(state) | {"pixels": f"/scans/{scan.id}/pixels?inputs={inputs}"}

    def post_review(self, scan, path, state, marks=(), **flags):
        body = {"version": state["version"], "marks": list(marks), **flags}
        return self.post(
            f"/scans/{scan.id}/{path}", json=body, headers=JSON_HEADERS | {"X-Token": self.get_csrf_token()}
        )

    def get_text(self, path, **query):
        """Fetch a page and return its text without markup."""
        response = self.get(path, params=query or None)
        assert response.status_code == 200, response.text
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())
