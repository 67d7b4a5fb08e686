"""Disease of a known extent, made by multiplying the uptake in parts of a scan's own bones."""

import cv2
import numpy as np

from pipeline.analysis import LesionClass, Site
from pipeline.inference.skeleton import CELL, select_sites
from pipeline.measurement.anatomy import map_anatomy
from pipeline.measurement.burden import SKELETON
from pipeline.preprocessing.canvas import prepare_views
from pipeline.preprocessing.transform import AffineTransform, make_scaling
from tests.altered_scans import replace_counts


class HostScan:
    """A scan to add disease to. Regions are masks over the cells of the bone map of the view `view_index`."""

    def __init__(self, scan, model, view_index=1):
        self.scan, self.views = scan, map_anatomy(prepare_views(scan), model)
        self.view = self.views[view_index]
        self.y, self.x = np.indices(self.view.bones.shape)

    def select_part(self, site, rows=(0, 1), side=0):
        """Select the fraction `rows` of a bone's length. `side` is -1 or 1 for one half of the image."""
        cells = select_sites(self.view.bones, site)
        if side:
            cells &= side * (self.x - self.view.midline[:, None]) > 4
        start, stop = self.y[cells].min() + np.ptp(self.y[cells]) * np.array(rows)
        return cells & (self.y >= start) & (self.y <= stop)

    def select_large_lesions(self):
        return {
            "three vertebrae": self.select_part(Site.LUMBAR_SPINE, (0.15, 0.7)),
            "one vertebra": self.select_part(Site.THORACIC_SPINE, (0.6, 0.7)),
            "hemipelvis": self.select_part(Site.PELVIS, side=-1),
            "femur": self.select_part(Site.FEMUR, (0, 0.7), side=1),
            "sacrum": self.select_part(Site.SACRUM),
            "humerus": self.select_part(Site.HUMERUS, (0, 0.5), side=-1),
        }

    def draw_region(self, percent, rng, *, is_focal):
        """Add discs of bone until the involvement reaches `percent`: 2 to 3 cm wide, or up to 20 cm."""
        bones, region = self.view.bones, np.zeros(self.view.bones.shape, bool)
        centres = np.argwhere(bones > 0)
        while (missing := percent - self.compute_involvement(region)) > 0:
            row, column = centres[rng.integers(len(centres))]
            distances = np.where(bones == bones[row, column], np.hypot(self.y - row, self.x - column), np.inf)
            radius = rng.uniform(2.2, 3.5) if is_focal else rng.uniform(8, 22)
            while radius > 4 and self.compute_involvement((distances < radius) & ~region) > missing + 0.1:
                radius -= 2
            region |= distances < radius
        return region

    def compute_involvement(self, region):
        """Return the true involvement: each bone's diseased fraction times its fraction of the skeleton."""
        masks = ((bone.percent, select_sites(self.view.bones, *bone.sites)) for bone in SKELETON)
        return sum(percent * region[mask].mean() for percent, mask in masks if mask.any())

    def raise_uptake(self, region, factor, rng):
        """Multiply both views' counts by `factor` in `region`, with the camera's blur and counting noise."""
        images = []
        for view in self.views:
            counts = view.view.view.counts
            gain = (factor - 1) * cv2.GaussianBlur(self._map_to_stored(region, view), (0, 0), 2)
            images.append(counts + rng.poisson(cv2.GaussianBlur(counts, (0, 0), 2) * gain.clip(0)))
        return replace_counts(self.scan, images)

    def measure_coverage(self, analysis, region, classes=(LesionClass.METASTASIS,)):
        """Return the fraction of `region` inside the outlines of `classes`, on the view where it is highest."""
        fractions = []
        for view, result in zip(self.views, analysis.views, strict=True):
            truth = self._map_to_stored(region, view) > 0.5
            outlined = np.zeros(truth.shape, np.uint8)
            for finding in (finding for finding in result.findings if finding.kind in classes):
                cv2.fillPoly(outlined, [np.array(finding.outline, np.int32)], 1)
            assert truth.any()
            fractions.append(outlined[truth].mean())
        return max(fractions)

    def _map_to_stored(self, region, view):
        matrix = np.linalg.inv(view.view.transform.matrix) @ make_scaling(CELL, CELL)
        return AffineTransform(matrix, view.view.view.counts.shape).warp(
            region if view is self.view else region[:, ::-1]
        )
