"""Read bounding boxes from a COCO annotation file."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from pipeline.analysis import Label, LesionClass
from pipeline.scan import Box
from training.data.cases import TrainingError

FILE_NAME = "boxes.json"
_CLASSES = {"abnormal": LesionClass.METASTASIS, "normal": LesionClass.BENIGN} | {
    lesion_class.value: lesion_class for lesion_class in LesionClass
}
_Size = Annotated[FiniteFloat, Field(gt=0)]


class CocoImage(BaseModel, frozen=True):
    id: int | str
    file_name: str
    frame: int | None = None
    """The frame number in a DICOM file, from 1."""

    @property
    def path(self) -> Path:
        return parse_relative_path(self.file_name)


class _Category(BaseModel):
    id: int | str
    name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, _Size, _Size]


class _CocoFile(BaseModel):
    images: list[CocoImage]
    categories: list[_Category]
    annotations: list[_Annotation]


def parse_relative_path(text: str) -> Path:
    """Parse a path with POSIX or Windows separators."""
    return Path(text.replace("\\", "/"))


def read_boxes(path: Path) -> dict[CocoImage, tuple[Label, ...]]:
    """Read the labels of every listed image, including the images without a box."""
    try:
        coco = _CocoFile.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise TrainingError(f"cannot read {path}: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise TrainingError(f"{path}: {'.'.join(map(str, first['loc'])) or 'contents'}: {first['msg']}") from error
    category_names = {category.id: category.name.strip().casefold() for category in coco.categories}
    labels: dict[int | str, list[Label]] = {}
    for image in coco.images:
        if image.id in labels:
            raise TrainingError(f"{path}: two images have the same id, {image.id!r}")
        labels[image.id] = []
    for annotation in coco.annotations:
        name = category_names.get(annotation.category_id, str(annotation.category_id))
        if name not in _CLASSES:
            raise TrainingError(f"{path}: the category {name!r} is none of {', '.join(_CLASSES)}")
        if annotation.image_id not in labels:
            raise TrainingError(f"{path}: a box is on image {annotation.image_id!r}, which is not listed")
        x, y, width, height = annotation.bbox
        labels[annotation.image_id].append(Label(_CLASSES[name], Box(x, y, x + width, y + height)))
    return {image: tuple(labels[image.id]) for image in coco.images}
