"""Validates a compressed frame before it is decoded.

A decoder allocates whatever size the codestream declares, and the JPEG decoder pads a truncated one.
"""

import struct

from pydicom import uid

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_SEQUENTIAL_MARKERS = (0xC0, 0xC1)
_START_OF_SCAN = 0xDA
_MAX_TILES = 4096


def validate_codestream(stream: bytes, syntax: uid.UID, rows: int, columns: int) -> bytes:
    """Return the bytes to decode. Raises unless `stream` is complete and declares one greyscale image of this size."""
    if syntax == uid.RLELossless:
        return stream
    if _END_OF_IMAGE not in stream[-16:]:
        raise ValueError(f"the codestream of {len(stream):,} bytes has no end marker")
    if syntax in uid.JPEG2000TransferSyntaxes:
        _validate_jpeg_2000(stream, rows, columns)
        return stream
    return _validate_jpeg(stream, rows, columns)


def _validate_jpeg_2000(stream: bytes, rows: int, columns: int) -> None:
    """Check the SIZ segment (ISO 15444-1 A.5.1)."""
    start = stream.index(b"\xff\x4f\xff\x51") + 8
    right, bottom, left, top, tile_width, tile_height, _, _, components = struct.unpack_from(">8IH", stream, start)
    _validate_shape((bottom - top, right - left, components), rows, columns)
    if rows * columns > _MAX_TILES * tile_width * tile_height:
        raise ValueError(f"the codestream has over {_MAX_TILES} tiles of {tile_width} by {tile_height} pixels")


def _validate_jpeg(stream: bytes, rows: int, columns: int) -> bytes:
    """Check the segments up to the first scan (ISO 10918-1 B.2, which JPEG-LS shares)."""
    offset, frame_marker, marker = 2, None, None
    while marker != _START_OF_SCAN:
        while stream[offset + 1] == 0xFF:
            offset += 1
        marker, length = struct.unpack_from(">xBH", stream, offset)
        if marker in _START_OF_FRAME_MARKERS:
            frame_marker = marker
            _validate_shape(struct.unpack_from(">HHB", stream, offset + 5), rows, columns)
        elif marker in range(0xC5, 0xD0) or marker == 0xDE:
            raise ValueError(f"marker {marker:#x} is of hierarchical or arithmetic coding, which is not supported")
        offset += 2 + length
    if frame_marker is None:
        raise ValueError("the codestream has no start-of-frame segment")
    if frame_marker in _SEQUENTIAL_MARKERS:
        # A sequential scan always spans coefficients 0 to 63. Some encoders write zeros, which libjpeg rejects.
        return stream[: offset - 3] + b"\x00\x3f" + stream[offset - 1 :]
    return stream


def _validate_shape(declared: tuple[int, ...], rows: int, columns: int) -> None:
    if declared != (rows, columns, 1):
        raise ValueError(f"the codestream declares the shape {declared}, and the header {(rows, columns, 1)}")
