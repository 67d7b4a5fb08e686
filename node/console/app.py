"""Builds the FastAPI application: routers, middleware and error responses."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.middleware.sessions import SessionMiddleware

from node.console.auth import SIGN_IN_PATH, require_administrator, require_user, verify_csrf_token
from node.console.context import AppContext
from node.console.pages import audit, models, monitoring, operations, scan, sign_in, worklist
from node.console.rendering import render_page
from node.errors import NodeError
from node.review.record import ConflictError
from pipeline.inference.bundle import BundleError

log = logging.getLogger(__name__)

_IDLE_TIMEOUT_SECONDS = 3600
_MAX_BODY_BYTES = 256_000
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(context: AppContext) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        dependencies=[Depends(verify_csrf_token)],
        max_body_size=_MAX_BODY_BYTES,
        # Environment variables could otherwise export request URLs to a host that is not configured.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.context = context
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    for page in (monitoring, sign_in):
        app.include_router(page.router)
    for page in (worklist, scan, models):
        app.include_router(page.router, dependencies=[Depends(require_user)])
    for page in (operations, audit):
        app.include_router(page.router, dependencies=[Depends(require_administrator)])

    for error_type in (HTTPException, RequestValidationError, NodeError, BundleError):
        app.add_exception_handler(error_type, _handle_error)
    app.middleware("http")(_finalize_response)
    app.add_middleware(
        SessionMiddleware,
        # Never stored, so a restart ends all sessions.
        secret_key=secrets.token_urlsafe(),
        # Browsers share cookies between the ports of a host.
        session_cookie=f"bonescan-{context.config.web.port}",
        max_age=_IDLE_TIMEOUT_SECONDS,
        https_only=context.config.web.tls is not None,
    )
    return app


async def _finalize_response(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Turn an unexpected exception into an error page, and add the security headers."""
    try:
        response = await call_next(request)
    except Exception:
        log.exception("the console failed on %s %s", request.method, request.url.path)
        response = _render_error(request, HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error. See the node's log.")
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _render_error(request, HTTPStatus(error.status_code), error.detail)
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        return _render_error(request, HTTPStatus.BAD_REQUEST, f"{first_error['loc'][-1]}: {first_error['msg']}.")
    status = HTTPStatus.CONFLICT if isinstance(error, ConflictError) else HTTPStatus.BAD_REQUEST
    return _render_error(request, status, str(error))


def _render_error(request: Request, status: HTTPStatus, message: str) -> Response:
    if request.headers.get("accept") == "application/json":
        return JSONResponse({"error": message}, status)
    if status is HTTPStatus.UNAUTHORIZED:
        return _redirect_to_sign_in(request)
    return render_page(request, "error.html", status=status, phrase=status.phrase, message=message)


def _redirect_to_sign_in(request: Request) -> Response:
    """Redirect to the sign-in page, which returns to the requested page, or to the page of a rejected form."""
    is_form = request.method != "GET"
    url = urlsplit(request.headers.get("referer", "/") if is_form else str(request.url))
    target = f"{url.path}?{url.query}".rstrip("?")
    parameters = {"next": target} if target != "/" else {}
    if is_form and request.url.path not in (SIGN_IN_PATH, "/sign-out"):
        parameters["interrupted"] = "1"
    return RedirectResponse(f"{SIGN_IN_PATH}?{urlencode(parameters)}".rstrip("?"), HTTPStatus.SEE_OTHER)
