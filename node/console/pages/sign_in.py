"""Signing in and out."""

import logging
import re
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Form, Query, Request, Response
from sqlalchemy import exists, select

from node.accounts.audit import Actor
from node.accounts.users import MAX_PASSWORD_LENGTH, authenticate_user, end_sessions, find_user, normalize_user_name
from node.console.auth import SIGN_IN_PATH, CurrentUser, get_client_address, start_session
from node.console.context import AppContext, Context
from node.console.rate_limit import WINDOW_SECONDS
from node.console.rendering import redirect_to, render_page
from node.errors import DirectoryError
from node.storage.database.accounts import UserRow

log = logging.getLogger(__name__)
router = APIRouter()

Credential = Annotated[str, Form(max_length=MAX_PASSWORD_LENGTH)]
_LOCAL_URL = re.compile(r"/(?!/)[\w/?=&%.+*,:~-]*", re.ASCII)
_INTERRUPTED_NOTICE = "Your session had ended, so your last action was not done. Repeat it if it is still needed."


@router.get(SIGN_IN_PATH)
def show_sign_in(request: Request, context: Context) -> Response:
    return _render_form(request, context)


@router.post(SIGN_IN_PATH)
def sign_in(
    request: Request,
    context: Context,
    name: Credential = "",
    password: Credential = "",
    next_url: Annotated[str, Query(alias="next")] = "/",
) -> Response:
    name, address = normalize_user_name(name), get_client_address(request)

    def audit(known_name: str, action: str, detail: str = "") -> None:
        with context.database.write() as session:
            Actor(known_name, address).log(session, action, detail)

    if not context.sign_in_limiter.try_acquire(name, address):
        if context.blocked_audit_limiter.try_acquire(name, address):
            audit(name if find_user(context.database, name) else "", "was blocked from signing in")
        message = f"Too many wrong passwords. Try again in {WINDOW_SECONDS // 60} minutes."
        return _render_form(request, context, message, HTTPStatus.TOO_MANY_REQUESTS)
    try:
        outcome = authenticate_user(context.database, name, password, context.config.ldap)
    except DirectoryError as error:
        log.error("a sign-in failed, because the LDAP directory is unavailable: %s", error)
        audit(name if find_user(context.database, name) else "", "failed to sign in", "the directory is unavailable")
        message = "The directory is unavailable, so only local users can sign in. The node's log has the cause."
        return _render_form(request, context, message, HTTPStatus.SERVICE_UNAVAILABLE)
    if outcome.lacks_role:
        audit(name, "failed to sign in", "in no mapped group")
        return _render_form(request, context, "Your account is in no group that may sign in.", HTTPStatus.FORBIDDEN)
    if not outcome.user:
        audit(outcome.known_name, "failed to sign in")
        return _render_form(request, context, "The name or the password is wrong.", HTTPStatus.UNAUTHORIZED)
    audit(name, "signed in")
    context.sign_in_limiter.reset(name, address)
    start_session(request, outcome.user)
    return redirect_to(request, next_url if _LOCAL_URL.fullmatch(next_url) else "/", _get_interruption(request))


@router.post("/sign-out")
def sign_out(request: Request, context: Context, actor: CurrentUser) -> Response:
    with context.database.write() as session:
        end_sessions(session.get_one(UserRow, actor.name))
        actor.log(session, "signed out")
    request.session.clear()
    return redirect_to(request, SIGN_IN_PATH)


def _get_interruption(request: Request) -> str:
    return _INTERRUPTED_NOTICE if "interrupted" in request.query_params else ""


def _render_form(
    request: Request, context: AppContext, error: str = "", status: HTTPStatus = HTTPStatus.OK
) -> Response:
    with context.database.read() as session:
        has_users = context.config.ldap or session.scalar(select(exists(UserRow)))
    error = error or _get_interruption(request)
    return render_page(request, "sign_in.html", status=status, has_users=has_users, error=error)
