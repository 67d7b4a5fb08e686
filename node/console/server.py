"""The console's HTTP server, on its own thread. A failure here never stops the DICOM services."""

import logging
import select
import socket
import threading
from typing import TYPE_CHECKING

from node.config import Config
from node.dicom.rejections import RejectionLog
from node.models.registry import ModelRegistry
from node.processing.pool import WorkerPool
from node.storage.database import Database
from node.tls import make_server_context

if TYPE_CHECKING:
    import uvicorn

log = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 2
_MAX_CONNECTIONS = 256


class ConsoleServer:
    def __init__(self, config: Config, database: Database, workers: WorkerPool, rejections: RejectionLog) -> None:
        self._config = config
        self._database = database
        self._workers = workers
        self._rejections = rejections
        self._tls = make_server_context(config.web.tls, "web.tls") if config.web.tls else None
        self._server: uvicorn.Server | None = None
        self._stop_reader, self._stop_writer = socket.socketpair()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        web = self._config.web
        try:
            family = socket.AF_INET6 if ":" in web.host else socket.AF_INET
            listener = socket.create_server((web.host, web.port), family=family)
        except OSError as error:
            log.error("no console, though scans are still analysed: web.port %d: %s", web.port, error.strerror)
            return
        # asyncio leaves Nagle's algorithm on for a socket made this way, and each response body would then wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._thread = threading.Thread(target=self._serve, args=(listener,), name="console", daemon=True)
        self._thread.start()
        log.info("the console is at %s", web.url)
        if not self._tls and not listener.getsockname()[0].startswith(("127.", "::1")):
            log.warning("the console sends passwords and patients' names over the network unencrypted: set web.tls")

    def stop(self) -> None:
        self._stop_writer.close()
        if self._server:
            self._server.should_exit = True
        if self._thread:
            self._thread.join(_STOP_TIMEOUT_SECONDS + 1)

    def _serve(self, listener: socket.socket) -> None:
        with listener, self._stop_reader:
            # The web libraries load at the first connection, which saves their memory at a site without readers.
            if self._stop_reader not in select.select([listener, self._stop_reader], [], [])[0]:
                self._server = self._create_server()
                # `stop` may have been called during the import.
                if not select.select([self._stop_reader], [], [], 0)[0]:
                    self._server.run([listener])

    def _create_server(self) -> "uvicorn.Server":
        import uvicorn

        from node.console.app import create_app
        from node.console.context import AppContext

        tls, registry = self._tls, ModelRegistry(self._config.node.data_dir)
        settings = uvicorn.Config(
            create_app(AppContext(self._config, self._database, self._workers, self._rejections, registry)),
            ssl_context_factory=(lambda *_: tls) if tls else None,
            log_config=None,
            # A query string may hold a patient's name.
            access_log=False,
            # A client could put any address in these headers, and so bypass the sign-in rate limit.
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            ws="none",
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=_STOP_TIMEOUT_SECONDS,
        )
        return uvicorn.Server(settings)
