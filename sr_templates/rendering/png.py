"""Converts the summary image to PNG."""

from io import BytesIO

import cv2
from pydicom.pixels.utils import pixel_array


def encode_png(secondary_capture: bytes) -> bytes:
    """Encode the pixels of a result's Secondary Capture file as a PNG file."""
    image = pixel_array(BytesIO(secondary_capture))
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
