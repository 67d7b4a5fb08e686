"""Sessions, roles and CSRF protection."""

import secrets
import time
from http import HTTPStatus
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request

from node.accounts.audit import Actor
from node.accounts.users import find_user, is_directory_user
from node.console.context import Context
from node.storage.database.accounts import Role, UserRow

SIGN_IN_PATH = "/sign-in"
MAX_DIRECTORY_SESSION_SECONDS = 12 * 3600
"""The directory is asked only at sign-in, so this bounds how long a disabled account keeps a session."""
_SIGNED_OUT_MESSAGE = "You are no longer signed in."


def get_client_address(request: Request) -> str:
    return request.client.host if request.client else ""


def is_background_refresh(request: Request) -> bool:
    """Return whether a page's script sent `request` on a timer, which is no activity of the user."""
    return "x-refresh" in request.headers


def get_csrf_token(request: Request) -> str:
    """Return the session's CSRF token. Writing it back renews the cookie, and so restarts the idle timeout."""
    token = str(request.session.get("token") or secrets.token_urlsafe())
    if not is_background_refresh(request):
        request.session["token"] = token
    return token


def start_session(request: Request, user: UserRow) -> None:
    request.session.clear()
    request.session.update(user=user.name, stamp=user.session_stamp, started=time.time())
    get_csrf_token(request)


async def verify_csrf_token(request: Request) -> None:
    """Reject a state-changing request that lacks its session's token."""
    if request.method in ("GET", "HEAD") or _is_own_sign_in(request):
        return
    if "token" not in request.session:
        raise HTTPException(HTTPStatus.UNAUTHORIZED, _SIGNED_OUT_MESSAGE)
    token = request.headers.get("x-token") or (await request.form()).get("token")
    if not secrets.compare_digest(str(token).encode(), request.session["token"].encode()):
        raise HTTPException(
            HTTPStatus.FORBIDDEN, "The page was out of date or not the console's, so nothing was done. Open it again."
        )


def require_user(request: Request, context: Context) -> Actor:
    """Return the signed-in user as an audit actor, and put their row in `request.state.user`."""
    user = find_user(context.database, request.session.get("user", ""))
    if not user or user.session_stamp != request.session.get("stamp"):
        raise HTTPException(HTTPStatus.UNAUTHORIZED, _SIGNED_OUT_MESSAGE)
    if is_directory_user(user) and time.time() - request.session["started"] > MAX_DIRECTORY_SESSION_SECONDS:
        raise HTTPException(HTTPStatus.UNAUTHORIZED, _SIGNED_OUT_MESSAGE)
    request.state.user = user
    return Actor(user.name, get_client_address(request), user.full_name)


CurrentUser = Annotated[Actor, Depends(require_user)]


async def require_administrator(request: Request, actor: CurrentUser) -> Actor:
    if request.state.user.role is not Role.ADMINISTRATOR:
        raise HTTPException(HTTPStatus.FORBIDDEN, "Only an administrator may do that.")
    return actor


Administrator = Annotated[Actor, Depends(require_administrator)]


def _is_own_sign_in(request: Request) -> bool:
    """Return whether `request` is a sign-in from the console's own form, whose token may have expired."""
    if request.url.path != SIGN_IN_PATH:
        return False
    # A browser sends Origin with every POST, so a request without one is not forged by another site.
    if (origin := request.headers.get("origin")) is None:
        return "token" not in request.session
    return request.headers.get("sec-fetch-site") == "same-origin" or urlsplit(origin).netloc == request.url.netloc
