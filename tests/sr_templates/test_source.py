"""The patient and study attributes that results copy."""

from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset
from pydicom.valuerep import DA, TM

from sr_templates.source import copy_patient_and_study
from tests.scans import make_item


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("0123456789.: -\\MU", max_size=12))
def test_copy_patient_and_study_leaves_a_date_time_or_sex_valid_or_empty(value):
    result = Dataset()
    copy_patient_and_study(result, make_item(PatientBirthDate=value, StudyTime=value, PatientSex=value))
    assert result.get("PatientSex", "") in ("", "M")
    assert "PatientBirthDate" not in result or DA(result.PatientBirthDate).strftime("%Y%m%d") == result.PatientBirthDate
    assert "StudyTime" not in result or TM(result.StudyTime) is not None
