"""Real scans, and the ways in which cameras and workstations store one scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
from pydicom import Dataset, uid

from pipeline.dicom.objects import read_instance
from pipeline.inference.screening import THUMBNAIL_MM
from pipeline.scan import Box, ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from training.data.bs80k import read_cases
from training.screening.bodies import Body

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real scans are not in ../shared")


@cache
def read_validation_cases():
    return [case for case in read_cases(SHARED / "bs80k") if case.split == "validation"]


def read_shared_scan(patient):
    """Read one patient of BS-80K."""
    return next(case for case in read_cases(SHARED / "bs80k") if case.name == patient).read()


def read_real_scans(count):
    """Read the first `count` validation scans of BS-80K."""
    return [case.read() for case in read_validation_cases()[:count]]


def encode_dataset(dataset):
    file = BytesIO()
    dataset.save_as(file)
    return file.getvalue()


def round_trip_dataset(dataset):
    """Encode `dataset` as a file, and parse it again."""
    return read_instance(encode_dataset(dataset))


def make_item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def make_energy_window(lower, upper):
    return make_item(EnergyWindowRangeSequence=[make_item(EnergyWindowLowerLimit=lower, EnergyWindowUpperLimit=upper)])


def map_counts(scan, function, **fields):
    """Return the scan with `function` applied to each view's counts."""
    return replace(scan, views=tuple(replace(view, counts=function(view.counts), **fields) for view in scan.views))


def alter_body(scan, function, seed=0):
    """Apply `function(counts, body, rng)` of `training.screening.bodies` to the same side of both views.

    The result has the detail of a thumbnail, and the pixel size and total counts of `scan`.
    """
    views = []
    for view in scan.views:
        is_posterior = view.aspect is ViewPosition.POSTERIOR
        body = Body.from_view(replace(mirror_view(view), aspect=ViewPosition.ANTERIOR) if is_posterior else view)
        scale = THUMBNAIL_MM / view.spacing_mm[0]
        counts = cv2.resize(function(body.counts, body, np.random.default_rng(seed)), None, fx=scale, fy=scale)
        # The frames of one instance have one shape, whatever `function` adds on top.
        counts = np.pad(counts, ((max(0, round(1.25 * len(view.counts)) - len(counts)), 0), (0, 0)))
        counts *= view.counts.sum() / counts.sum()
        views.append(replace(view, counts=np.fliplr(counts) if is_posterior else counts))
    return replace_views(scan, *views)


def replace_views(scan, *views):
    return replace(scan, views=views)


def mirror_view(view):
    return replace(view, counts=view.counts[:, ::-1])


def add_ge_tags(dataset, names, *, orientations=None):
    """Add GE's private tags in a block other than the first, as an archive may leave them."""
    dataset.private_block(0x0011, "ANOTHER VENDOR", create=True).add_new(0x12, "LO", ["DECOY_F", "DECOY_E"])
    block = dataset.private_block(0x0011, "GEMS_GENIE_1", create=True)
    block.add_new(0x12, "LO", names)
    block.add_new(0x1F, "SL", orientations or [0] * len(names))
    return dataset


def store_posterior_first(scan):
    return [make_nm_dataset(replace_views(scan, *scan.views[::-1]))]


def store_without_view_tags(scan):
    return [make_nm_dataset(replace_views(scan, *scan.views[::-1]), DetectorInformationSequence=None)]


def store_with_swapped_tags(scan):
    anterior, posterior = scan.views
    return [
        make_nm_dataset(
            replace_views(scan, replace(posterior, aspect=anterior.aspect), replace(anterior, aspect=posterior.aspect))
        )
    ]


def store_one_instance_per_view(scan):
    datasets = make_view_datasets(scan, DetectorInformationSequence=None)
    for dataset, name in zip(datasets, ("Ön 3 saat post enjeksiyon", "Arka 3 saat post enjeksiyon"), strict=True):
        dataset.update({"SeriesDescription": name, "SeriesInstanceUID": uid.generate_uid()})
    return datasets[::-1]


def store_as_xeleris(scan):
    detectors = [make_item(ImageOrientationPatient=[-1, 0, 0, 0, 0, -1], ViewCodeSequence=[]) for _ in scan.views]
    dataset = make_nm_dataset(scan, Modality="OT", PixelRepresentation=1, DetectorInformationSequence=detectors)
    dataset.RadiopharmaceuticalInformationSequence = [make_item(Radiopharmaceutical="YYYY")]
    return [add_ge_tags(dataset, ["WB_EM_E", "WB_EM_F"])]


def store_scatter_first(scan):
    scatter = map_counts(scan, lambda counts: 1.1 * cv2.GaussianBlur(counts, (0, 0), 3))
    dataset = make_nm_dataset(
        replace_views(scan, *scatter.views, *scan.views),
        NumberOfEnergyWindows=2,
        EnergyWindowVector=[1, 1, 2, 2],
        EnergyWindowInformationSequence=[make_energy_window(92, 125), make_energy_window(126, 154)],
        NumberOfDetectors=2,
        DetectorVector=[1, 2, 1, 2],
    )
    del dataset.DetectorInformationSequence[2:]
    return [dataset]


def store_side_by_side(scan):
    combined = replace(scan.views[0], counts=np.hstack([view.counts for view in scan.views]))
    return [make_nm_dataset(replace_views(scan, combined), DetectorInformationSequence=None)]


def store_compressed(scan, syntax=uid.JPEG2000Lossless):
    dataset = make_nm_dataset(scan)
    dataset.compress(syntax, generate_instance_uid=False)
    return [dataset]


def store_sixfold_counts(scan):
    return [make_nm_dataset(map_counts(scan, lambda counts: 6 * counts))]


def store_padded(scan, left=128):
    return [make_nm_dataset(map_counts(scan, lambda counts: np.pad(counts, ((0, 0), (left, 256 - left)))))]


def store_half_size_pixels(scan):
    """Distribute each pixel's counts at random over four pixels."""
    rng = np.random.default_rng(0)

    def split_pixels(counts):
        quarters = rng.multinomial(counts.astype(int), [0.25] * 4).reshape(*counts.shape, 2, 2)
        return quarters.transpose(0, 2, 1, 3).reshape(2 * len(counts), -1)

    return [
        make_nm_dataset(map_counts(scan, split_pixels, spacing_mm=tuple(mm / 2 for mm in scan.views[0].spacing_mm)))
    ]


def store_interpolated(scan):
    spacing_mm = tuple(mm / 2 for mm in scan.views[0].spacing_mm)
    return [
        make_nm_dataset(map_counts(scan, lambda counts: cv2.resize(counts, None, fx=2, fy=2), spacing_mm=spacing_mm))
    ]


def store_rescaled(scan):
    stored = map_counts(scan, lambda counts: 4 * counts + 1024)
    return [make_nm_dataset(stored, RescaleSlope=0.25, RescaleIntercept=-256)]


def store_without_type_2(scan):
    keywords = (
        "PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber SeriesNumber "
        "ReferringPhysicianName InstanceNumber Manufacturer PixelSpacing CountsAccumulated DetectorInformationSequence "
        "EnergyWindowInformationSequence RadiopharmaceuticalInformationSequence PatientOrientationCodeSequence"
    )
    return [make_nm_dataset(scan, **dict.fromkeys(keywords.split()))]


def store_mirrored_posterior(scan):
    """Mirror the posterior view, with no tag that says so."""
    return [make_nm_dataset(replace_views(scan, scan.views[0], mirror_view(scan.views[1])))]


@dataclass(frozen=True)
class Variant:
    store: Callable
    """Converts a scan to its instances."""
    map_box: Callable = lambda aspect, box: box
    """Maps a box of the plainly stored scan to the variant's pixels."""


def _shift_box(box, columns):
    return Box(box.x0 + columns, box.y0, box.x1 + columns, box.y1)


def _double_box(aspect, box):
    return Box(*(2 * coordinate for coordinate in box))


VARIANTS = {
    "posterior first": Variant(store_posterior_first),
    "no view tags": Variant(store_without_view_tags),
    "view tags swapped": Variant(store_with_swapped_tags),
    "one object a view, named in Turkish": Variant(store_one_instance_per_view),
    "GE's private tags, Modality OT, signed": Variant(store_as_xeleris),
    "scatter window first": Variant(store_scatter_first),
    "side by side": Variant(
        store_side_by_side, lambda aspect, box: _shift_box(box, 256 * (aspect is ViewPosition.POSTERIOR))
    ),
    "JPEG 2000, lossless": Variant(store_compressed),
    "six times the counts": Variant(store_sixfold_counts),
    "padded to 512 columns": Variant(store_padded, lambda aspect, box: _shift_box(box, 128)),
    "padded off centre": Variant(partial(store_padded, left=37), lambda aspect, box: _shift_box(box, 37)),
    "pixels of half the size": Variant(store_half_size_pixels, _double_box),
    "interpolated to half the size": Variant(store_interpolated, _double_box),
    "rescale slope and intercept": Variant(store_rescaled),
    "type 2 attributes missing": Variant(store_without_type_2),
    "mirrored posterior": Variant(
        store_mirrored_posterior,
        lambda aspect, box: box if aspect is ViewPosition.ANTERIOR else Box(256 - box.x1, box.y0, 256 - box.x0, box.y1),
    ),
}
