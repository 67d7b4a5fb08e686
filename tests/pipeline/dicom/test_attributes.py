from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from pipeline.dicom.attributes import get_date, get_date_candidates
from pipeline.dicom.layout import get_stated_spacing_mm


def make_raw_dataset(keyword, text):
    """Make a dataset with one unparsed element, as if it had been read from a file."""
    tag = Tag(keyword)
    return Dataset({tag: RawDataElement(tag, None, len(text), text.encode(), 0, True, True)})


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.dates(date(1900, 1, 1), date(2099, 12, 31)),
    st.sampled_from(["%Y%m%d", "%Y.%m.%d", "%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%dT10:15", "%d.%m.%Y", "%d-%b-%Y"]),
)
def test_get_date_parses_every_unambiguous_format(expected, date_format):
    assert get_date(make_raw_dataset("StudyDate", expected.strftime(date_format)), "StudyDate") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2016-1-2", [date(2016, 1, 2)]),
        ("31/01/2016", [date(2016, 1, 31)]),
        ("01/31/2016", [date(2016, 1, 31)]),
        ("20121945", [date(1945, 12, 20)]),
        ("01/02/2016", [date(2016, 1, 2), date(2016, 2, 1)]),
        ("2016", [date(2016, 1, 1), date(2016, 12, 31)]),
        ("20160000", [date(2016, 1, 1), date(2016, 12, 31)]),
        ("00000000", []),
        ("00010101", []),
        ("unknown", []),
    ],
)
def test_get_date_returns_a_date_only_if_there_is_one_candidate(text, expected):
    dataset = make_raw_dataset("PatientBirthDate", text)
    assert get_date_candidates(dataset, "PatientBirthDate") == expected
    assert get_date(dataset, "PatientBirthDate") == (expected[0] if len(expected) == 1 else None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2,40\\2,50", (2.4, 2.5)),
        (" 2.4\\2.4\0", (2.4, 2.4)),
        ("2,4", (2.4, 2.4)),
        ("0\\0", None),
        ("nan\\2", None),
        ("two\\two", None),
    ],
)
def test_get_stated_spacing_mm_accepts_a_decimal_comma(text, expected):
    assert get_stated_spacing_mm(make_raw_dataset("PixelSpacing", text)) == expected
