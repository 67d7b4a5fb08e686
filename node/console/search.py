"""Substring search in SQL that ignores case and accents, alike on SQLite and PostgreSQL."""

import re
import unicodedata
from collections import defaultdict
from functools import cache

from sqlalchemy import ColumnElement
from sqlalchemy.orm import InstrumentedAttribute

_COMBINING_MARKS = "[\u0300-\u036f]*"
_UNDECOMPOSABLE = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th", "\u2019": "'"}
)
_CODE_POINT_RANGES = (range(0x20, 0x530), range(0x1E00, 0x2020))
"""The Latin, Greek and Cyrillic letters, and the typographic apostrophe."""


def split_words(text: str) -> list[str]:
    """Split `text` at spaces, commas and the component separator of a DICOM name."""
    return re.findall(r"[^\s,^]+", text)


def match_substring(column: ColumnElement[str] | InstrumentedAttribute[str], word: str) -> ColumnElement[bool]:
    """Return the condition that `column` contains `word`, in which no character is a wildcard."""
    variants = _get_variants()

    def match_letter(letter: str) -> str:
        return f"[{re.escape(variants.get(letter, letter + letter.upper()))}]{_COMBINING_MARKS}"

    def match_token(token: str) -> str:
        letters = "".join(map(match_letter, token))
        return f"(?:{letters}|[{variants[token]}])" if len(token) > 1 else letters

    return column.regexp_match("".join(map(match_token, re.findall("ss|ae|oe|th|.", _fold_text(word) or word))))


def _fold_text(text: str) -> str:
    base_letters = re.sub(_COMBINING_MARKS, "", unicodedata.normalize("NFD", text.casefold()))
    return unicodedata.normalize("NFC", base_letters).translate(_UNDECOMPOSABLE)


@cache
def _get_variants() -> dict[str, str]:
    """Map each folded letter or digraph to all the characters that fold to it."""
    variants: dict[str, str] = defaultdict(str)
    for code_points in _CODE_POINT_RANGES:
        for character in map(chr, code_points):
            variants[_fold_text(character)] += character
    return dict(variants)
