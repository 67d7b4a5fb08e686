"""Plain text for a terminal."""

from collections.abc import Sequence
from datetime import datetime


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align `rows` in columns, one line each, never wrapped or truncated, so that a UID can be copied."""
    rows = [[sanitize_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_local_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S}"


def sanitize_text(text: str) -> str:
    """Replace unprintable characters, so that a sender's text cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)
