"""Read CSV and .xlsx tables as spreadsheets save them: any usual separator, title rows, empty rows, any header case."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

MAX_BYTES = 20_000_000
"""Of a file, and of the unpacked contents of a workbook."""
MAX_CELLS = 2_000_000
"""In the used range of a worksheet."""
_SEPARATORS = ",;\t|"
_MAX_HEADER_ROW = 50
"""The header is searched for in this many non-empty rows."""
_MAX_EXACT_NUMBER = 10**15
"""A spreadsheet keeps 15 significant digits of a number."""

HeaderTest = Callable[[list[str]], bool]
"""Decides from a row's normalised cells whether it is the header."""


class TableError(Exception):
    """The message names the file, the line where there is one, and the remedy."""


class RawRow(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    """Trimmed text by normalised column name. A column without a heading is named by its number."""


@dataclass(frozen=True)
class Table:
    headings: Mapping[str, str]
    """The heading as written, by normalised column name."""
    rows: Sequence[Row]


def read_table(path: Path, columns: Collection[str]) -> Sequence[Row]:
    """Read the rows under the header that has all of `columns`."""
    header, body = read_raw_rows(path, lambda names: set(columns) <= set(names))
    if header is None:
        raise TableError(f"{path}: found no header row with the columns {', '.join(columns)}")
    return make_table(path, header, body).rows


def read_raw_rows(path: Path, is_header: HeaderTest) -> tuple[RawRow | None, list[RawRow]]:
    """Read the header and the non-empty rows under it; or None and all non-empty rows, if no row is a header."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TableError(f"{path} is larger than {MAX_BYTES // 1_000_000} MB")
        content = path.read_bytes()
    except OSError as error:
        raise TableError(f"cannot read {path}: {error.strerror}") from error
    read_rows = _read_workbook if content.startswith(b"PK\3\4") else _read_csv
    rows = read_rows(path, content, is_header)
    if (header := _find_header(rows, is_header)) is None:
        return None, rows
    # Concatenated files repeat their header.
    return header, [row for row in rows if row.line > header.line and row.cells != header.cells]


def make_table(path: Path, header: RawRow, body: Sequence[RawRow]) -> Table:
    """Name the cells of each row of `body` by the columns of `header`."""
    headings: dict[str, str] = {}
    for number, heading in enumerate(header.cells, 1):
        name = normalise_heading(heading) or str(number)
        if name in headings:
            raise TableError(f"{path}, line {header.line}: two columns are named {name}")
        headings[name] = heading or f"column {number}"
    rows = []
    for row in body:
        if any(row.cells[len(headings) :]):
            raise TableError(f"{path}, line {row.line}: there are more cells than the header's {len(headings)} columns")
        rows.append(Row(row.line, dict.fromkeys(headings, "") | dict(zip(headings, row.cells, strict=False))))
    return Table(headings, rows)


def normalise_heading(heading: str) -> str:
    """Convert a heading to its column name: `Study UID` becomes `study_uid`."""
    return "_".join(re.findall(r"[^\W_]+", heading.casefold()))


def _find_header(rows: Sequence[RawRow], is_header: HeaderTest) -> RawRow | None:
    """Find the widest row that passes `is_header`; narrower ones are titles."""
    candidates = [row for row in rows[:_MAX_HEADER_ROW] if is_header(list(map(normalise_heading, row.cells)))]
    return max(candidates, key=_measure_width, default=None)


def _measure_width(row: RawRow | None) -> tuple[int, int]:
    return (sum(map(bool, row.cells)), len(row.cells)) if row else (0, 0)


def _read_csv(path: Path, content: bytes, is_header: HeaderTest) -> list[RawRow]:
    """Split by the separator that gives the widest header, or else by the one that most of the first rows contain."""
    # Names and notes in another encoding do no harm: the identifiers and labels are ASCII.
    text = content.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise TableError(f"{path} is neither .xlsx nor UTF-8 text; save it from the spreadsheet as CSV UTF-8 or .xlsx")

    def rank_separator(separator: str) -> tuple[tuple[int, int], int]:
        rows = _parse_csv(path, text, separator, is_preview=True)
        header = _find_header(rows, is_header)
        return _measure_width(header), 0 if header else sum(len(row.cells) > 1 for row in rows)

    return _parse_csv(path, text, max(_SEPARATORS, key=rank_separator), is_preview=False)


def _parse_csv(path: Path, text: str, separator: str, *, is_preview: bool) -> list[RawRow]:
    """Parse the non-empty rows. A preview is short and lenient, since quoting is valid only for the right separator."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=not is_preview)
    rows: list[RawRow] = []
    line = 1
    try:
        for cells in reader:
            if any(trimmed := [cell.strip() for cell in cells]):
                rows.append(RawRow(line, trimmed))
            if is_preview and len(rows) == _MAX_HEADER_ROW:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        if not is_preview:
            raise TableError(f"{path}, line {line}: a quotation mark is misplaced: {error}") from error
    return rows


def _read_workbook(path: Path, content: bytes, is_header: HeaderTest) -> list[RawRow]:
    """Read the one visible worksheet that has the header, or else the only one that is not empty."""
    import openpyxl

    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES // 1_000_000} MB")
        # openpyxl warns of styles and extensions that it drops, which hold no cell values.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except Exception as error:
        # The errors of openpyxl, zipfile and the XML parser share no other base class.
        raise TableError(f"cannot read {path} as an .xlsx workbook: {error}") from error
    sheets = {sheet: _read_worksheet(path, sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
    candidates = [sheet for sheet, rows in sheets.items() if _find_header(rows, is_header)]
    candidates = candidates or [sheet for sheet, rows in sheets.items() if rows]
    if not candidates:
        return []
    sheet, *others = candidates
    if others:
        raise TableError(
            f"{path}: the worksheets {sheet.title!r} and {others[0].title!r} could both be meant; keep one"
        )
    if hidden := next((row for row in sheets[sheet] if sheet.row_dimensions[row.line].hidden), None):
        raise TableError(f"{path}, line {hidden.line}: the row is hidden or filtered out; show it or delete it")
    return sheets[sheet]


def _read_worksheet(path: Path, sheet: "Worksheet") -> list[RawRow]:
    if sheet.max_row * sheet.max_column > MAX_CELLS:
        raise TableError(f"{path}: worksheet {sheet.title!r} spans {sheet.dimensions}, more than {MAX_CELLS:,} cells")
    rows = (
        RawRow(line, [_format_cell(cell.value, cell.number_format) for cell in cells])
        for line, cells in enumerate(sheet.iter_rows(min_row=1), 1)
    )
    return [row for row in rows if any(row.cells)]


def _format_cell(value: object, number_format: str) -> str:
    """Format a cell's value as the spreadsheet would export it to CSV."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if abs(value) >= _MAX_EXACT_NUMBER:
            return f"{value:.5E}"
        if value == int(value):
            return str(int(value)).zfill(len(number_format) if set(number_format) == {"0"} else 0)
    return "" if value is None else str(value).strip()
