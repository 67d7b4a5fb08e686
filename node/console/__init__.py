"""The web console: `server` listens, `app` builds the application, and `pages` has the routes."""

from node.console.server import ConsoleServer

__all__ = ["ConsoleServer"]
