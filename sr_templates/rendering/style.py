"""The colours, and the name of each lesion class, which all result objects share."""

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis import LesionClass

Colour = tuple[int, int, int]
RgbImage = NDArray[np.uint8]

WHITE: Colour = (255, 255, 255)
DARK_GREY: Colour = (28, 32, 38)
GREY: Colour = (104, 110, 120)
LIGHT_GREY: Colour = (218, 221, 226)

CLASS_COLOURS: dict[LesionClass, Colour] = {
    LesionClass.METASTASIS: (225, 25, 25),
    LesionClass.EQUIVOCAL: (240, 190, 0),
    LesionClass.BENIGN: (0, 160, 60),
}
CLASS_NAMES = {LesionClass.METASTASIS: "suspicious", LesionClass.EQUIVOCAL: "equivocal", LesionClass.BENIGN: "benign"}
