"""Parses an untrusted DICOM file in bounded memory."""

import zlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_dataset

from pipeline.analysis import RefusalError, Status
from pipeline.dicom.attributes import get_text

MAX_BYTES = 256 * 2**20
"""Of a file, and of a deflated one after inflation."""
MAX_ELEMENTS = 100_000
"""Including sequence items. Eight bytes of a file can take a kilobyte once parsed."""

TRANSFER_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.JPEGExtended12Bit,
    uid.JPEGBaseline8Bit,
)
"""All that can be decoded, with the lossy ones last, so that a sender that offers a choice never loses counts."""


def read_instance(source: Path | bytes, *, pixels: bool = True) -> Dataset:
    """Parse a DICOM file, with or without its preamble and file meta information.

    Raises `RefusalError`: skipped if `source` is not DICOM, failed if it cannot be read.
    """
    try:
        with BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            file.seek(_find_first_element(file.read(1024)))
            _check_limits(file)
            return _parse_file(file, pixels=pixels)
    except RefusalError:
        raise
    except Exception as error:  # pydicom raises many types for a damaged file, and may quote its contents.
        cause = isinstance(error, OSError) and error.strerror
        raise RefusalError(Status.FAILED, f"the instance cannot be read: {cause or 'damaged or truncated'}") from error


def _find_first_element(head: bytes) -> int:
    """Return the offset of the first data element of the file that starts with `head`."""
    if head[128:132] == b"DICM":
        return 132
    # Without a preamble a file starts in group 0002 or 0008, and soon names a SOP class or a transfer syntax.
    if head[:2] in (b"\x02\x00", b"\x08\x00") and b"1.2.840.10008." in head:
        return 0
    raise RefusalError(Status.SKIPPED, "not a DICOM file")


def _parse_file(file: BinaryIO, *, pixels: bool) -> Dataset:
    file.seek(0)
    dataset = dcmread(file, stop_before_pixels=not pixels, force=True)
    if pixels and not dataset:
        # When compressed pixel data is truncated, pydicom also drops the header, which names the patient.
        return _parse_file(file, pixels=False)
    if "SOPInstanceUID" not in dataset and "DirectoryRecordSequence" not in dataset:
        raise EOFError("the file has no SOP Instance UID")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    return dataset


def _check_limits(file: BinaryIO) -> None:
    """Raise `RefusalError` if the file, which is positioned on its first element, exceeds a limit."""
    start = file.tell()
    has_file_meta = file.read(2) == b"\x02\x00"
    file.seek(start)
    file_meta = Dataset()
    if has_file_meta:
        file_meta = read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    syntax, start = get_text(file_meta, "TransferSyntaxUID"), file.tell()
    is_deflated = syntax == uid.DeflatedExplicitVRLittleEndian
    if (is_deflated and _measure_inflated_bytes(file) > MAX_BYTES) or file.seek(0, 2) > MAX_BYTES:
        raise RefusalError(Status.FAILED, f"the instance is larger than {MAX_BYTES // 2**20} MiB")
    file.seek(start)
    if _has_too_many_elements(BytesIO(zlib.decompress(file.read(), -zlib.MAX_WBITS)) if is_deflated else file, syntax):
        raise RefusalError(Status.FAILED, f"the instance has too many elements; the limit is about {MAX_ELEMENTS:,}")


def _measure_inflated_bytes(file: BinaryIO) -> int:
    """Inflate in chunks, each of which grows to a few megabytes at most, and stop after `MAX_BYTES`."""
    inflater, byte_count = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while byte_count <= MAX_BYTES and not inflater.eof and (chunk := file.read(4096)):
        byte_count += len(inflater.decompress(chunk))
    return byte_count


def _has_too_many_elements(file: BinaryIO, syntax: str) -> bool:
    """Parse without the long values, and count the reads. pydicom has no limit, but reads about twice per element."""
    limited_file = _ReadLimitedFile(file, max_reads=2 * MAX_ELEMENTS)
    is_implicit, is_little_endian = syntax in (uid.ImplicitVRLittleEndian, ""), syntax != uid.ExplicitVRBigEndian
    # The full parse reports any other damage.
    with suppress(Exception):
        read_dataset(cast(BinaryIO, limited_file), is_implicit, is_little_endian, defer_size=1024)
    return limited_file.remaining_reads < 0


class _ReadLimitedFile:
    """A file that reports its end after `max_reads` reads."""

    def __init__(self, file: BinaryIO, *, max_reads: int) -> None:
        self.remaining_reads = max_reads
        self.seek, self.tell, self._read = file.seek, file.tell, file.read

    def read(self, size: int) -> bytes:
        self.remaining_reads -= 1
        return self._read(size) if self.remaining_reads >= 0 else b""
