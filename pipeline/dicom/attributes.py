"""Reads attributes tolerantly: one that is absent, empty or malformed has no value."""

import math
import re
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any

from pydicom import Dataset, config
from pydicom.multival import MultiValue

# pydicom's warning about an invalid value quotes it, and it may be a patient's name.
config.settings.reading_validation_mode = config.IGNORE

_MAX_VALUE_BYTES = 2**16
"""No value that is read here comes near it, and a longer one may parse into millions of items."""
_MIN_YEAR = 1850
"""An earlier date is a placeholder, such as 00010101."""
_DATE = re.compile(r"\d{8}|\d{4}\W\d\d?\W\d\d?|\d\d?\W(\d\d?|[A-Za-z]{3})\W\d{4}")
_YEAR_ONLY = re.compile(r"((?:19|20)\d\d)(\W?[01]\d(\W?00)?)?")


def get_values(dataset: Dataset, key: str | int) -> list[Any]:
    """Return the values of the attribute with this keyword or tag, or the items of a sequence."""
    try:
        raw_element = dataset.get_item(key)
        if raw_element is None or getattr(raw_element, "length", 0) > _MAX_VALUE_BYTES:
            return []
        element = dataset[key]
    except Exception:  # pydicom parses a value on first use, and raises many types for a damaged one.
        return []
    value = element.value
    if isinstance(value, list | MultiValue) or element.VR == "SQ":
        return list(value)
    return [] if value is None or value == "" else [value]


def get_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    return [item for item in get_values(dataset, keyword) if isinstance(item, Dataset)]


def get_text(dataset: Dataset, *keywords: str) -> str:
    """Return the values of these attributes, joined by spaces."""
    parts = (str(value).strip() for keyword in keywords for value in get_values(dataset, keyword))
    # Some devices pad with NUL, which PostgreSQL cannot store.
    return " ".join(filter(None, parts)).replace("\0", "")


def get_numbers(dataset: Dataset, key: str | int) -> list[float]:
    """Return the attribute's values as finite numbers, or none if any is invalid. A decimal comma is accepted."""
    try:
        numbers = [float(str(value).strip("\0").replace(",", ".")) for value in get_values(dataset, key)]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def get_integer(dataset: Dataset, keyword: str, default: int = 0) -> int:
    return int(next(iter(get_numbers(dataset, keyword)), default))


def get_date(dataset: Dataset, *keywords: str) -> date | None:
    """Return the date in the first of these attributes that holds exactly one."""
    candidates = (get_date_candidates(dataset, keyword) for keyword in keywords)
    return next((dates[0] for dates in candidates if len(dates) == 1), None)


def get_date_candidates(dataset: Dataset, keyword: str) -> list[date]:
    """Return the dates that the attribute may mean, earliest first.

    01/02/2016 may mean two. For a year without a day (2016, 20160000) they are its first and last days.
    """
    text = get_text(dataset, keyword)
    if match := _DATE.match(text):
        # No locale puts the month first in a date with dots.
        month_first = () if "." in match[0] else ("%m%d%Y", "%m-%d-%Y")
        normalised = re.sub(r"\W", "-", match[0])
        if dates := (
            _parse_dates(normalised, "%Y%m%d", "%Y-%m-%d")
            or _parse_dates(normalised, "%d%m%Y", "%d-%m-%Y", "%d-%b-%Y", *month_first)
        ):
            return dates
    year = _YEAR_ONLY.fullmatch(text)
    return [date(int(year[1]), 1, 1), date(int(year[1]), 12, 31)] if year else []


def get_acquisition_start(dataset: Dataset) -> datetime | None:
    """Return when the acquisition started, by the camera's clock."""
    start_date = get_date(dataset, "AcquisitionDate", "AcquisitionDateTime", "SeriesDate", "StudyDate")
    time_texts = (
        get_text(dataset, "AcquisitionTime"),
        _DATE.sub("", get_text(dataset, "AcquisitionDateTime"), count=1).lstrip("T "),
        get_text(dataset, "SeriesTime"),
    )
    for text in time_texts:
        # Colons are the format before DICOM 3.0, which old cameras still write.
        if start_date and (digits := re.match(r"\d{2,6}", re.sub(r"^(?=\d:)", "0", text).replace(":", ""))):
            with suppress(ValueError):
                return datetime.combine(start_date, time.fromisoformat(digits[0]))
    return None


def _parse_dates(text: str, *date_formats: str) -> list[date]:
    dates = set()
    for date_format in date_formats:
        with suppress(ValueError):
            dates.add(datetime.strptime(text, date_format).date())
    return sorted(parsed for parsed in dates if parsed.year >= _MIN_YEAR)
