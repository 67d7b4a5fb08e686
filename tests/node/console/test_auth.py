import ssl

import pytest

from node.accounts.audit import Actor
from node.accounts.users import remove_user, set_password
from node.console import ConsoleServer
from node.console.rate_limit import MAX_PER_ADDRESS, MAX_PER_NAME, WINDOW_SECONDS, RateLimiter
from node.errors import NodeError
from tests.certificates import make_self_signed_certificate
from tests.console_client import JSON_HEADERS, PASSWORD, ConsoleClient, create_user, serve_console
from tests.running_node import RunningNode

READER_PAGES = [
    "/",
    "/worklist.csv",
    "/scans/1",
    "/scans/1/next",
    "/scans/1/pixels?inputs=1",
    "/scans/1/prior",
    "/scans/1/deliveries",
    "/models",
    "/models/drift.csv",
    "/models/a/report",
]
ADMINISTRATOR_PAGES = ["/operations", "/audit", "/audit.csv", "/scans/1/retract"]
ADMINISTRATOR_POSTS = [
    "/deliveries/retry",
    "/scans/1/retry",
    "/scans/1/resend",
    "/scans/1/removal",
    "/scans/1/retract",
    "/models/a/promote",
    "/models/a/rollback",
]
POSTS = [*ADMINISTRATOR_POSTS, "/scans/1/verdicts", "/scans/1/signature", "/first-look", "/sign-out"]


def test_routes_redirect_anonymous_client_to_sign_in(node):
    with ConsoleClient(node) as client:
        responses = [*map(client.get, READER_PAGES + ADMINISTRATOR_PAGES), *map(client.submit_form, POSTS)]
        assert {(response.status_code, response.headers["location"].partition("?")[0]) for response in responses} == {
            (303, "/sign-in")
        }
        assert client.get("/scans/1/prior", headers=JSON_HEADERS).status_code == 401


def test_administrator_routes_reject_reader(ada):
    responses = [*map(ada.get, ADMINISTRATOR_PAGES), *map(ada.submit_form, ADMINISTRATOR_POSTS)]
    assert {response.status_code for response in responses} == {403}


def test_post_requires_csrf_token_of_own_session(root, ada):
    for path in (*POSTS, "/sign-in"):
        assert root.post(path).status_code == 403
        assert root.post(path, data={"token": ada.get_csrf_token()}).status_code == 403
    assert root.post("/sign-out", data={"token": "é"}).status_code == 403
    assert root.get("/").status_code == 200


@pytest.mark.parametrize(
    ("next_url", "expected"),
    [("/models", "/models"), ("//example.invalid", "/"), ("/\\example.invalid", "/"), ("http://example.invalid", "/")],
)
def test_sign_in_redirects_only_to_local_urls(node, next_url, expected):
    with ConsoleClient(node) as client:
        fields = {"token": client.get_csrf_token(), "name": " Ben ", "password": PASSWORD}
        assert client.post("/sign-in", params={"next": next_url}, data=fields).headers["location"] == expected


def test_sign_in_blocks_name_after_wrong_passwords(node, root):
    create_user(node, "forgetful")
    with ConsoleClient(node) as client:
        assert [client.sign_in("forgetful", "not it").status_code for _ in range(MAX_PER_NAME)] == [401] * MAX_PER_NAME
        assert client.sign_in("forgetful").status_code == 429
        assert client.sign_in("typed in the wrong field").status_code == 401
        assert client.sign_in("ben").status_code == 303
    assert root.get_text("/audit", user="forgetful").count("127.0.0.1 failed to sign in") == MAX_PER_NAME
    assert root.get_text("/audit", user="forget", action="was blocked from signing in").count("forgetful") == 1
    assert "wrong field" not in root.get("/audit.csv").text


def test_rate_limiter_limits_address_within_window():
    now = 0
    limiter = RateLimiter(lambda: now)
    assert all(limiter.try_acquire(f"name {number}", "here") for number in range(MAX_PER_ADDRESS))
    assert not limiter.try_acquire("another", "here")
    assert limiter.try_acquire("another", "elsewhere")
    now += WINDOW_SECONDS
    assert limiter.try_acquire("another", "here")


@pytest.mark.parametrize("action", ["sign-out", "password", "removal"])
def test_session_cookie_is_invalid_after(node, action):
    create_user(node, action)
    with ConsoleClient(node) as client:
        client.sign_in(action)
        assert client.get("/").status_code == 200
        old_cookies = dict(client.cookies)
        if action == "sign-out":
            client.submit_form("/sign-out")
    with node.database.write() as session:
        if action == "password":
            set_password(session, action, "another one", by=Actor("test"))
        elif action == "removal":
            remove_user(session, action, by=Actor("test"))
    with ConsoleClient(node, cookies=old_cookies) as client:
        assert client.get("/").status_code == 303


def test_responses_carry_security_headers(ada):
    headers = ada.get("/").headers
    assert headers["cache-control"] == "no-store"
    assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(headers["content-security-policy"].split("; "))
    assert "httponly; samesite=lax" in headers["set-cookie"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/?page=0", 400),
        ("/?since=yesterday", 400),
        ("/?search=%00", 400),
        (f"/scans/{10**30}", 400),
        ("/scans/999999", 404),
        ("/docs", 404),
    ],
)
def test_invalid_url_returns_error_page(ada, path, status):
    response = ada.get(path)
    assert response.status_code == status
    assert 'role="alert"' in response.text


def test_oversize_request_is_rejected(ada):
    assert ada.submit_form("/first-look", on="x" * 300_000).status_code == 413


def test_new_console_explains_user_setup_and_serves_tls(tmp_path):
    certificate, key = make_self_signed_certificate(tmp_path, "console")
    node = RunningNode(tmp_path, web={"tls": {"certificate": certificate, "key": key}})
    with serve_console(node), ConsoleClient(node, verify=ssl.create_default_context(cafile=certificate)) as client:
        assert "node users add NAME" in client.get_text("/sign-in")
        assert client.sign_in("admin", "admin").status_code == 401
        added = node.run_command("users", "add", "Ada", "--role", "administrator", input=f"{PASSWORD}\n")
        assert added.stdout == "added the administrator ada\n"
        assert "node users add" not in client.get_text("/sign-in")
        assert "secure" in client.sign_in("ada").headers["set-cookie"]
        assert "added a user ada, administrator" in client.get_text("/audit")


def test_console_server_names_unreadable_certificate(tmp_path):
    (tmp_path / "junk").write_text("junk")
    node = RunningNode(tmp_path, web={"tls": {"certificate": "junk", "key": "junk"}})
    with pytest.raises(NodeError, match=r"^web\.tls: "):
        ConsoleServer(node.config, node.database, workers=None, rejections=None)


def test_console_server_logs_port_in_use_and_continues(node, caplog):
    with serve_console(node):
        assert f"no console, though scans are still analysed: web.port {node.web_port}" in caplog.text


@pytest.mark.parametrize("has_newer_session", [False, True])
def test_sign_in_accepts_form_with_expired_token(node, has_newer_session):
    fields = {"token": "from before a restart", "name": "ben", "password": PASSWORD}
    with ConsoleClient(node) as client:
        if has_newer_session:
            client.get_csrf_token()
        client.post("/sign-in", data=fields, headers={"Origin": "http://example.invalid"})
        assert client.get("/").status_code == 303
        response = client.post("/sign-in?next=/models", data=fields, headers={"Origin": node.config.web.url[:-1]})
        assert response.headers["location"] == "/models"
        assert client.get("/models").status_code == 200


def test_sign_in_returns_to_page_of_interrupted_action_and_reports_it(node):
    with ConsoleClient(node) as client:
        referer = {"Referer": f"{node.config.web.url}operations"}
        sign_in_url = client.post("/deliveries/retry", data={"token": "expired"}, headers=referer).headers["location"]
        assert "action was not done" in client.get_text(sign_in_url)
        assert client.submit_form(sign_in_url, name="root", password=PASSWORD).headers["location"] == "/operations"
        assert "action was not done" in client.get_text("/operations")


def test_background_refresh_does_not_extend_session(root):
    assert "set-cookie" in root.get("/operations").headers
    assert "set-cookie" not in root.get("/operations", headers={"X-Refresh": "1"}).headers
