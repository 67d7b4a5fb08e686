import struct
import subprocess
import tracemalloc
import zlib
from io import BytesIO

import numpy as np
import pytest
from pydicom import FileMetaDataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import get_decoder

from pipeline.analysis import RefusalError, Status
from pipeline.dicom import objects
from pipeline.dicom.attributes import get_items
from pipeline.dicom.objects import TRANSFER_SYNTAXES, read_instance
from pipeline.dicom.pixels import decode_frames
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.scans import encode_dataset, map_counts, store_compressed
from tests.servers import find_program

SCAN = map_counts(make_phantom(), lambda counts: counts[200:328].clip(max=255))
FRAMES = [view.counts for view in SCAN.views]


def convert_with_dcmtk(directory, tool, option):
    make_nm_dataset(SCAN).save_as(directory / "plain.dcm")
    subprocess.run([find_program(tool), option, directory / "plain.dcm", directory / "converted.dcm"], check=True)
    return read_instance(directory / "converted.dcm")


def map_codestreams(dataset, change):
    dataset.PixelData = encapsulate(change(list(generate_frames(dataset.PixelData, number_of_frames=2))))
    return dataset


def get_failure_reason(dataset):
    with pytest.raises(RefusalError) as refusal:
        decode_frames(dataset, [1, 2])
    assert refusal.value.status is Status.FAILED
    return refusal.value.reason


def test_transfer_syntaxes_all_have_a_decoder():
    assert all(get_decoder(syntax).is_available for syntax in TRANSFER_SYNTAXES)


@pytest.mark.parametrize(
    "command",
    ["dcmconv +ti", "dcmconv +tb", "dcmconv +td", "dcmcrle +un", "dcmcjpeg +e1", "dcmcjpeg +el", "dcmcjpls +el"],
)
def test_decode_frames_is_exact_for_lossless_dcmtk_encodings(tmp_path, command):
    np.testing.assert_array_equal(decode_frames(convert_with_dcmtk(tmp_path, *command.split()), [1, 2]), FRAMES)


@pytest.mark.parametrize("command", ["dcmcjpeg +eb", "dcmcjpeg +ee", "dcmcjpls +en"])
def test_decode_frames_is_close_for_lossy_dcmtk_encodings(tmp_path, command):
    (frame,) = decode_frames(convert_with_dcmtk(tmp_path, *command.split()), [2])
    assert np.corrcoef(frame.ravel(), FRAMES[1].ravel())[0, 1] > 0.95


@pytest.mark.parametrize("photometric", ["PALETTE COLOR", "MONOCHROME1"])
def test_decode_frames_ignores_the_photometric_interpretation(photometric):
    np.testing.assert_array_equal(
        decode_frames(make_nm_dataset(SCAN, PhotometricInterpretation=photometric), [1, 2]), FRAMES
    )


def test_decode_frames_restores_inverted_monochrome1():
    dataset = make_nm_dataset(map_counts(SCAN, lambda counts: 4095 - counts), PhotometricInterpretation="MONOCHROME1")
    np.testing.assert_array_equal(decode_frames(dataset, [1, 2]), FRAMES)


def test_decode_frames_clips_negative_values():
    stored = (np.stack(FRAMES) - 5).astype("<i2")
    dataset = make_nm_dataset(SCAN, PixelRepresentation=1, PixelData=stored.tobytes())
    np.testing.assert_array_equal(decode_frames(dataset, [1, 2]), stored.clip(0))


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"NumberOfFrames": 2**31 - 1}, "the limit is 16"),
        ({"Rows": 65535, "Columns": 65535}, "the limit is 16,777,216"),
        ({"RescaleSlope": 1e30}, "the rescale slope is 1e+30"),
        ({"PixelData": None}, "no pixel data"),
        ({"PixelData": bytes(1000)}, "damaged or truncated"),
    ],
)
def test_decode_frames_fails_beyond_a_limit(attributes, reason):
    assert reason in get_failure_reason(make_nm_dataset(SCAN, **attributes))


@pytest.mark.parametrize("command", ["dcmcjpeg +e1", "dcmcjpls +el", "dcmcrle +un"])
@pytest.mark.parametrize(
    "change", [lambda streams: streams[:1], lambda streams: [stream[: len(stream) // 4 * 2] for stream in streams]]
)
def test_decode_frames_fails_for_a_missing_or_truncated_frame(tmp_path, command, change):
    assert "damaged" in get_failure_reason(map_codestreams(convert_with_dcmtk(tmp_path, *command.split()), change))


@pytest.mark.parametrize(
    ("syntax", "layout"), [(uid.JPEGLSLossless, (">HH", 128, 256)), (uid.JPEG2000Lossless, (">II", 256, 128))]
)
def test_decode_frames_rejects_a_codestream_larger_than_its_header(syntax, layout):
    size, huge = struct.pack(*layout), struct.pack(layout[0], 60000, 60000)
    dataset = map_codestreams(
        *store_compressed(SCAN, syntax), lambda streams: [stream.replace(size, huge, 1) for stream in streams]
    )
    with pytest.raises(RefusalError) as refusal:
        decode_frames(dataset, [1])
    assert "declares the shape (60000, 60000, 1)" in str(refusal.value.__cause__)


@pytest.mark.filterwarnings("ignore:End of file")
def test_read_instance_keeps_the_header_of_a_truncated_file():
    dataset = read_instance(encode_dataset(*store_compressed(SCAN))[:-2000])
    assert dataset.StudyInstanceUID == SCAN.study_uid
    assert "truncated" in get_failure_reason(dataset)


def test_read_instance_limits_the_inflated_size(monkeypatch):
    monkeypatch.setattr(objects, "MAX_BYTES", 2**24)
    dataset = make_nm_dataset(SCAN)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    content = encode_dataset(dataset)
    oversized = content[: 144 + int.from_bytes(content[140:144], "little")] + zlib.compress(bytes(2**25), wbits=-15)
    tracemalloc.start()
    with pytest.raises(RefusalError, match="larger than 16 MiB"):
        read_instance(oversized)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize("item", [b"\xfe\xff\x00\xe0" + bytes(4), bytes(8)])
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_read_instance_limits_the_element_count(monkeypatch, syntax, item):
    monkeypatch.setattr(objects, "MAX_ELEMENTS", 1000)
    dataset = make_nm_dataset(SCAN)
    dataset.file_meta.TransferSyntaxUID = syntax
    content = encode_dataset(dataset)
    assert read_instance(content).PixelData
    sequence = struct.pack("<HH4si", 0x0008, 0x2112, b"SQ", -1) + item * 1_000_000
    body = zlib.compress(sequence, wbits=-15) if syntax.is_deflated else sequence
    with pytest.raises(RefusalError, match="too many elements"):
        read_instance(content[: 144 + int.from_bytes(content[140:144], "little")] + body)


def test_get_items_ignores_an_oversized_sequence():
    items = (b"\xfe\xff\x00\xe0" + bytes(4)) * 10_000
    sequence = struct.pack("<HH4sI", 0x0400, 0x0561, b"SQ", len(items)) + items
    assert (
        get_items(read_instance(encode_dataset(make_nm_dataset(SCAN)) + sequence), "OriginalAttributesSequence") == []
    )


def test_read_instance_skips_other_files_and_fails_for_a_missing_one(tmp_path):
    for source, status in (
        (b"notes", Status.SKIPPED),
        (b"\x08" + bytes(999), Status.SKIPPED),
        (tmp_path / "gone.dcm", Status.FAILED),
    ):
        with pytest.raises(RefusalError) as refusal:
            read_instance(source)
        assert refusal.value.status is status


@pytest.mark.parametrize(
    ("slope", "intercept", "dtype"), [(1, -1024, "<u2"), (0.01, 0, "<u2"), (1, 32768, "<i2"), (-1, 255, "<u2")]
)
def test_decode_frames_applies_the_rescale(slope, intercept, dtype):
    stored = np.rint((np.stack(FRAMES) - intercept) / slope).astype(dtype)
    attributes = {"RescaleSlope": slope, "RescaleIntercept": intercept, "PixelRepresentation": int(dtype == "<i2")}
    dataset = make_nm_dataset(SCAN, PixelData=stored.tobytes(), **attributes)
    np.testing.assert_allclose(decode_frames(dataset, [1, 2]), FRAMES, atol=1e-3)


def test_decode_frames_ignores_a_slope_of_zero():
    np.testing.assert_array_equal(decode_frames(make_nm_dataset(SCAN, RescaleSlope=0), [1, 2]), FRAMES)


@pytest.mark.parametrize("is_implicit", [True, False])
def test_read_instance_needs_no_preamble_or_file_meta(is_implicit):
    dataset, file = make_nm_dataset(SCAN), BytesIO()
    dataset.preamble, dataset.file_meta = None, FileMetaDataset()
    dataset.save_as(file, implicit_vr=is_implicit, little_endian=True)
    parsed = read_instance(file.getvalue())
    assert parsed.file_meta.TransferSyntaxUID.is_implicit_VR is is_implicit
    np.testing.assert_array_equal(decode_frames(parsed, [1, 2]), FRAMES)


def test_read_instance_reads_file_meta_without_a_preamble():
    content = encode_dataset(*store_compressed(SCAN))[132:]
    np.testing.assert_array_equal(decode_frames(read_instance(content), [1, 2]), FRAMES)
