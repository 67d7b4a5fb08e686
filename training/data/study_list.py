"""Read a physicist's list of studies: accession numbers or study UIDs, with or without a label column."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from training.data.tables import RawRow, Row, Table, TableError, make_table, normalise_heading, read_raw_rows

_ACCESSION_HEADING = re.compile(r"acc(ession)?_?(no|nr|num|number|id)?s?|0008_0050")
_UID_HEADING = re.compile(r"(study_?)?(instance_?)?uids?|0020_000d")
_PATIENT_HEADING = re.compile(r"patient_?(id|no|nr|number)?s?|mrn")
_METASTASES = r"((bone|bony|osseous|skeletal)_?)?(metastas[ie]s|mets)"
_LABEL_HEADING = re.compile(rf"label|result|mark|class|(ground_?)?truth|(is_?)?positive|abnormal|(has_)?{_METASTASES}")
_INVERTED_LABEL_HEADING = re.compile(rf"(is_?)?(normal|negative)|no_{_METASTASES}|{_METASTASES}_free")
_TUMOUR_STATUS_HEADING = re.compile(r"(.+_)?(er|pr|pgr|hr|her_?2|brca\d?|receptors?|nodes?|nodal)(_.+)?")
"""Columns of an oncology list that also say positive or negative. They are labels only if named explicitly."""

_LABEL_WORDS = {"positive": True, "pos": True, "abnormal": True, "negative": False, "neg": False, "normal": False}
_FLAGS = dict.fromkeys(["1", "1.0", "yes", "y", "true", "x", "✓", "✔"], True) | dict.fromkeys(
    ["0", "0.0", "no", "n", "false"], False
)
"""Their meaning depends on the heading."""
_LABEL_NAMES = {True: "positive", False: "negative"}

_UID = re.compile(r"(?=.{,64}$)[0-9]+(\.[0-9]+){2,}")
_ROUNDED_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+|[0-9][.,][0-9]+E[0-9]+", re.IGNORECASE)
_MAX_ACCESSION_LENGTH = 16
"""DICOM's limit, which is less than the length of any real UID."""


@dataclass(frozen=True, kw_only=True)
class StudyReference:
    """One study, by its accession number or else by its UID."""

    accession: str = ""
    study_uid: str = ""
    positive: bool | None = None
    line: int = 0

    @property
    def name(self) -> str:
        return self.accession or self.study_uid


@dataclass(frozen=True)
class StudyList:
    references: Sequence[StudyReference]
    """Each study once, with its label."""
    summary: str
    """A sentence that names the label column and counts the labels."""


def read_study_list(path: Path, *, expected_label: bool | None = None, label_column: str | None = None) -> StudyList:
    """Read a CSV or .xlsx list of studies. Raises `TableError` where a label or an identifier would be a guess.

    With `expected_label` None, every row must have a label. Otherwise the list holds only positives or only negatives:
    it needs no label column, and if it has one, a row with an empty label is skipped and the opposite label is refused.
    `label_column` is the heading of the label column, which is detected if None.
    """
    table = _read_table(path)
    if not table.rows:
        raise TableError(f"{path} lists no study")
    column = _find_named_column(path, table, label_column) if label_column else _detect_label_column(path, table)
    if column is None and expected_label is None:
        raise TableError(
            f"{path}: no column labels the studies; add one that says `positive` or `negative`, "
            f"or name one of {_format_headings(table, list(table.headings))} with --label-column"
        )
    labelled_rows = [row for row in table.rows if column is None or expected_label is None or row.cells[column]]
    references: dict[str, StudyReference] = {}
    for row in labelled_rows:
        try:
            positive = expected_label if column is None else _parse_label(table, row, column, expected_label)
            reference = _parse_reference(row, positive)
            first = references.setdefault(reference.name, reference)
            if first.positive != reference.positive:
                raise ValueError(f"{reference.name} has the opposite label on line {first.line}")
        except ValueError as error:
            raise TableError(f"{path}, line {row.line}: {error}") from None
    source = "no label column" if column is None else f"label column {table.headings[column]!r}"
    if not references:
        raise TableError(f"{path}: no study is ticked in the {source}; put an x in the row of each study to use")
    counts = Counter(reference.positive for reference in references.values())
    summary = f"{path}: {source}: {counts[True]} positive and {counts[False]} negative studies"
    if skipped_count := len(table.rows) - len(labelled_rows):
        summary += f"; skipped {skipped_count} rows with an empty label"
    return StudyList(list(references.values()), summary + ".")


def _is_study_column(name: str) -> bool:
    return bool(_ACCESSION_HEADING.fullmatch(name) or _UID_HEADING.fullmatch(name))


def _read_table(path: Path) -> Table:
    header, body = read_raw_rows(path, lambda names: any(map(_is_study_column, names)))
    # A title such as "Accession numbers" may stand above the header of a single column, and a total below the rows.
    body = [row for row in body if not _is_caption(normalise_heading(next(filter(None, row.cells))))]
    return make_table(path, header, body) if header else _infer_columns(path, body)


def _is_caption(first_cell: str) -> bool:
    return _is_study_column(first_cell) or first_cell in ("total", "grand_total", "sum")


def _infer_columns(path: Path, rows: Sequence[RawRow]) -> Table:
    """Name the columns of a list without a known header. It must have one column of studies."""
    if not rows:
        return Table({}, [])
    error = TableError(f"{path}: cannot tell which column lists the studies; head it `accession number` or `study UID`")
    # A title has words; an identifier has a digit and no space.
    start = next((i for i, row in enumerate(rows) if any(re.fullmatch(r"\S*\d\S*", cell) for cell in row.cells)), None)
    titles = [normalise_heading(cell) for row in rows[:start] for cell in row.cells]
    if start is None or any(map(_PATIENT_HEADING.fullmatch, titles)):
        raise error
    body, headings = rows[start:], []
    for index in range(max(len(row.cells) for row in body)):
        values = {row.cells[index].casefold() for row in body if index < len(row.cells)} - {""}
        if not values:
            headings.append("")
        elif values & _LABEL_WORDS.keys() or (not titles and values <= _FLAGS.keys()):
            has_title = start and index < len(rows[start - 1].cells) > 1 and rows[start - 1].cells[index]
            headings.append(rows[start - 1].cells[index] if has_title else "label")
        else:
            headings.append("accession")
    if headings.count("accession") != 1 or headings.count("label") > 1:
        raise error
    return make_table(path, RawRow(0, headings), body)


def _find_named_column(path: Path, table: Table, heading: str) -> str:
    if (name := normalise_heading(heading)) not in table.headings:
        raise TableError(f"{path} has no column {heading!r}, only {_format_headings(table, list(table.headings))}")
    return name


def _detect_label_column(path: Path, table: Table) -> str | None:
    """Find the one column that can hold the labels, by its heading or its values."""
    values = {
        name: {row.cells[name].casefold() for row in table.rows} - {""}
        for name in table.headings
        if not _is_study_column(name)
    }
    # An empty `Normal` column is a list in which nothing was ticked, not a list without labels.
    by_heading = [
        name
        for name in values
        if _INVERTED_LABEL_HEADING.fullmatch(name) or (_LABEL_HEADING.fullmatch(name) and values[name])
    ]
    by_value = [name for name in values if values[name] & _LABEL_WORDS.keys()]
    if not by_heading and all(map(_TUMOUR_STATUS_HEADING.fullmatch, by_value)):
        return None
    by_flags = [] if by_heading else [name for name in values if values[name] and values[name] <= _FLAGS.keys()]
    candidates = [name for name in values if name in (*by_heading, *by_value, *by_flags)]
    if len(candidates) > 1:
        raise TableError(
            f"{path}: the columns {_format_headings(table, candidates)} could each hold the labels; "
            "name the right one with --label-column"
        )
    return candidates[0]


def _format_headings(table: Table, names: Sequence[str]) -> str:
    return ", ".join(repr(table.headings[name][:70]) for name in names)


def _get_label_values(column: str) -> Mapping[str, bool]:
    is_inverted = bool(_INVERTED_LABEL_HEADING.fullmatch(column))
    return _LABEL_WORDS | {flag: is_set != is_inverted for flag, is_set in _FLAGS.items()}


def _parse_label(table: Table, row: Row, column: str, expected_label: bool | None) -> bool:
    text = row.cells[column]
    positive = _get_label_values(column).get(text.casefold())
    description = f"the label in {table.headings[column]!r} is {text[:70]!r}"
    if positive is None:
        raise ValueError(f"{description}; write `positive` or `negative`, or remove the row")
    if expected_label not in (None, positive):
        raise ValueError(
            f"{description}, so this study is {_LABEL_NAMES[positive]}, in a list that should hold only "
            f"{_LABEL_NAMES[not positive]} ones; give a mixed list with --studies"
        )
    return positive


def _parse_reference(row: Row, positive: bool | None) -> StudyReference:
    uid, accession = _get_cell(row, _UID_HEADING), _get_cell(row, _ACCESSION_HEADING)
    if uid and not _UID.fullmatch(uid):
        raise ValueError(f"{uid[:70]!r} is not a study UID")
    if uid or (len(accession) > _MAX_ACCESSION_LENGTH and _UID.fullmatch(accession)):
        return StudyReference(study_uid=uid or accession, positive=positive, line=row.line)
    _check_accession(accession)
    return StudyReference(accession=accession, positive=positive, line=row.line)


def _get_cell(row: Row, heading: re.Pattern[str]) -> str:
    """Get the first non-empty cell under a matching heading, without the `="..."` or `'` that marks it as text."""
    text = next((text for name, text in row.cells.items() if text and heading.fullmatch(name)), "")
    formula = re.fullmatch(r'="(.*)"', text)
    return formula[1] if formula else text.removeprefix("'")


def _check_accession(text: str) -> None:
    if not text:
        raise ValueError("there is no accession number or study UID; fill it in, or remove the row")
    if _ROUNDED_NUMBER.fullmatch(text):
        raise ValueError(
            f"the spreadsheet rounded an accession number to {text}; format the column as text, and enter it again"
        )
    # In a query, * and ? would match other patients' studies, and a backslash would separate two values.
    if len(text) > 64 or not (text.isascii() and text.isprintable()) or set(text) & set("*?\\"):
        raise ValueError(f"{text[:70]!r} is not an accession number")
