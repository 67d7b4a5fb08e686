"""The series and equipment attributes that all result objects have, and their encoding as files."""

from datetime import datetime
from importlib.metadata import version
from io import BytesIO
from typing import Any

from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

from pipeline.analysis import Status
from pipeline.dicom.attributes import get_integer
from pipeline.dicom.header import MANUFACTURER
from sr_templates.context import ResultContext
from sr_templates.result import ObjectType, ResultObject

_RELEASE = version("bonescan-node")
_FIRST_SERIES_NUMBER = 9001
"""Far above a camera's series numbers, so that a viewer opens on the scan itself."""
_NUMBERS_PER_RESULT = 10
"""Each later result is numbered this much lower, so that it sorts before the one that it supersedes."""
_MAX_RESULT_NUMBER = 800
_SERIES_ORDER = (
    ObjectType.SR,
    ObjectType.GSPS,
    ObjectType.SC,
    ObjectType.REJECTION,
    ObjectType.SEG,
    ObjectType.SUPERSESSION,
)
_REFUSAL_PREFIXES = {Status.NOT_ASSESSABLE: "NOT ASSESSABLE, ", Status.FAILED: "FAILED, "}


def get_result_number(result_object: Dataset) -> int:
    """Return which of its scan's results `result_object` belongs to, counting from 1."""
    series_number = get_integer(result_object, "SeriesNumber", _FIRST_SERIES_NUMBER)
    return 1 - (series_number - _FIRST_SERIES_NUMBER) // _NUMBERS_PER_RESULT


def make_series_arguments(object_type: ObjectType, description: str, result_number: int) -> dict[str, Any]:
    """Make highdicom's keyword arguments for an instance that is alone in a new series."""
    now = datetime.now()
    first_number = _FIRST_SERIES_NUMBER - _NUMBERS_PER_RESULT * (min(result_number, _MAX_RESULT_NUMBER) - 1)
    return {
        "series_instance_uid": generate_uid(prefix=None),
        "series_number": first_number + _SERIES_ORDER.index(object_type),
        "series_description": description,
        "series_date": now.date(),
        "series_time": now.time(),
        "sop_instance_uid": generate_uid(prefix=None),
        "instance_number": 1,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": MANUFACTURER,
        "software_versions": _RELEASE,
        "device_serial_number": None,
        "transfer_syntax_uid": ExplicitVRLittleEndian,
    }


def make_result_series_arguments(context: ResultContext, object_type: ObjectType, subject: str) -> dict[str, Any]:
    """Make the arguments for an object of a result. The description leads with the status: viewers truncate it."""
    number = get_result_number(context.predecessor) + 1 if context.predecessor else 1
    status = _REFUSAL_PREFIXES.get(context.analysis.status, "") + ("verified" if context.signature else "unverified")
    description = f"{status} {subject} {number}, bone scan (research use)"
    return make_series_arguments(object_type, description, number) | {
        "software_versions": [_RELEASE, f"model {context.analysis.model}"] if context.analysis.model else _RELEASE,
        "device_serial_number": context.settings.device_uid,
    }


def encode_object(dataset: Dataset, object_type: ObjectType) -> ResultObject:
    """Encode `dataset` as a DICOM file."""
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return ResultObject(
        type=object_type,
        sop_class_uid=str(dataset.SOPClassUID),
        sop_instance_uid=str(dataset.SOPInstanceUID),
        series_instance_uid=str(dataset.SeriesInstanceUID),
        content=buffer.getvalue(),
    )
